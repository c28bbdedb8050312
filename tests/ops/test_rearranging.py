import pytest
import torch
import torch.nn.functional as F
from operator_cases import cases, channels_last, randn
from structural_cases import assert_same_on_each, ints


@pytest.mark.slow
@cases(
    (
        lambda x: (
            x.flip(0, 1),
            x.rot90(),
            x.repeat(2, 1, 3),
            x.tile(2),
            x.tril(),
            x.triu(1),
            x.diag(1),
            x.fill_diagonal_(9),
        ),
        randn(5, 3).t(),
    ),
    (
        lambda x, k: (x.roll(int(k), 1), x.roll(int(k))),
        *((randn(2, 5), *ints(k)) for k in (0, 2, -7, 2**62)),
    ),
    (lambda x, k: x.repeat(int(k)), *((randn(4), *ints(k)) for k in (0, 3, -1))),
    (lambda x, k: torch.diag_embed(x, int(k)), *((randn(2, 3), *ints(k)) for k in (0, 2, -1))),
    (
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)),
        channels_last(randn(2, 4, 2, 4)),
        randn(1, 3, 2, 2),
    ),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)
