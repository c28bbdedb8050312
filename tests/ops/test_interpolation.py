import torch.nn.functional as F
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
