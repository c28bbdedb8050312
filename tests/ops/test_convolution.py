import pytest
import torch
import torch.nn.functional as F
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    channels_last,
    randn,
)

IMAGES = randn(2, 4, 9, 11)


@pytest.mark.slow
@cases(
    (lambda x, w, b: F.conv1d(x, w, b, 2, 1), randn(1, 5, 20), randn(19, 5, 3), randn(19)),
    (lambda x, w: F.conv1d(x, w, padding="same", dilation=3), randn(5, 20), randn(3, 5, 4)),
    *[
        (
            lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
            x,
            randn(6, 2, 3, 2),
            randn(6),
        )
        for x in (IMAGES, channels_last(IMAGES))
    ],
    (lambda x, w: F.conv2d(x, w, padding=1, groups=4), IMAGES, randn(4, 1, 3, 3)),
    (
        lambda x, w: F.conv2d(x, w),
        randn(1, 2, 5, 5, dtype=torch.int64),
        randn(3, 2, 2, 2, dtype=torch.int64),
    ),
    (lambda x, w: F.conv3d(x, w, padding=1), randn(1, 2, 4, 5, 6), randn(3, 2, 3, 3, 3)),
    (lambda x, w: F.conv_transpose1d(x, w, stride=4, padding=2), randn(1, 5, 9), randn(5, 3, 8)),
    (
        lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 3), 1, (1, 0), 2, (1, 2)),
        IMAGES,
        randn(4, 3, 3, 2),
        randn(6),
    ),
    (lambda x: F.fold(F.unfold(x, (2, 3), 2, 1, 2), (9, 11), (2, 3), 2, 1, 2), IMAGES),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x, w: F.conv2d(x, w), IMAGES, randn(2, 3, 3, 3)),
    (lambda x, w: F.conv2d(x, w), IMAGES, randn(2, 4, 10, 3)),
    (lambda x, w: F.conv2d(x, w, stride=0), IMAGES, randn(2, 4, 3, 3)),
    (lambda x, w: F.conv2d(x, w, padding=-1), IMAGES, randn(2, 4, 3, 3)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)
