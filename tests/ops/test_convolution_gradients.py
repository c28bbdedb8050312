import pytest
import torch
from gradient_checks import check_gradients, leaves
from torch import nn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.Conv2d(4, 10, (3, 2), padding="same", groups=2), [(2, 4, 17, 18), (3, 4, 5, 4)]),
        (nn.Conv2d(3, 9, 3, stride=(2, 3), padding=(1, 4), dilation=(2, 1)), [(2, 3, 10, 9)]),
        (nn.Conv1d(3, 4, 2, padding=3), [(2, 3, 5)]),
        (nn.ConvTranspose2d(4, 6, 3, 1, 1, (2, 0), groups=2, dilation=3), [(2, 4, 5, 4)]),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_they_are_eagers(layer, shapes):
    torch.manual_seed(0)
    check_gradients(layer.double(), *map(leaves, shapes))
