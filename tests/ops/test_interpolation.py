import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients
from operator_cases import (
    assert_same,
    cases,
    channels_last,
    randn,
)

IMAGES = randn(2, 3, 5, 7)
RESIZINGS = [
    ("nearest", None),
    ("nearest-exact", None),
    ("bilinear", False),
    ("bilinear", True),
    ("bicubic", False),
]
SAMPLINGS = [
    ("bilinear", "zeros", False),
    ("nearest", "border", True),
    ("bicubic", "reflection", False),
]


def resize(x, mode, corners):
    by_size = F.interpolate(x, (8, 4), mode=mode, align_corners=corners)
    return by_size, F.interpolate(x, scale_factor=1.7, mode=mode, align_corners=corners)


@pytest.mark.slow
@cases(
    *[(resize, IMAGES, *options) for options in RESIZINGS],
    *[
        (lambda x, mode: F.interpolate(x, (8, 3), mode=mode, antialias=True), IMAGES, mode)
        for mode in ("bilinear", "bicubic")
    ],
    (lambda x: F.interpolate(x, scale_factor=2.0), channels_last(IMAGES)),
    (resize, IMAGES.double(), "bilinear", False),
    (lambda x: F.interpolate(x, 20, mode="linear"), IMAGES[0]),
    *[
        (lambda x, g, m, p, c: F.grid_sample(x, g, m, p, c), IMAGES, randn(2, 4, 6, 2), *options)
        for options in SAMPLINGS
    ],
)
def test_values(program, arguments):
    assert_same(program, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_gradients_of_sampling_on_pixels_and_borders(padding):
    def sample(x, grid):
        return F.grid_sample(x, grid, padding_mode=padding, align_corners=True)

    steps = torch.tensor([-3, -1.2, -1, 0, 0.3, 1, 3], dtype=torch.float64)
    grid = torch.cartesian_prod(steps, steps).view(1, 7, 7, 2)
    check_gradients(sample, [randn(1, 2, 5, 5).double().requires_grad_(), grid.requires_grad_()])
