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

IMAGES = randn(2, 3, 9, 11)
TIES = IMAGES.round().masked_fill(IMAGES > 1.5, torch.nan).masked_fill(IMAGES < 0, -torch.inf)


@pytest.mark.slow
@cases(
    *[
        (
            lambda x: (
                F.max_pool2d(x, 3, 2, 1),
                F.avg_pool2d(x, 2),
                F.adaptive_avg_pool2d(x, (4, 1)),
            ),
            x,
        )
        for x in (IMAGES, channels_last(IMAGES))
    ],
    (lambda x: F.max_pool2d_with_indices(x, (3, 2), 2, 1, (1, 2), True), TIES),
    (lambda x: F.adaptive_max_pool2d_with_indices(x, (4, 5)), TIES),
    *[
        (lambda x, padding: F.avg_pool2d(x, 4, 3, 1, True, padding), IMAGES, padding)
        for padding in (False, True)
    ],
    (
        lambda x: (F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1, 1), F.adaptive_avg_pool1d(x, 15)),
        IMAGES[0],
    ),
    (lambda x: (F.max_pool3d(x, 2), F.avg_pool3d(x, 3, divisor_override=5)), IMAGES),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases((lambda x: F.max_pool2d(x, 10), IMAGES), (lambda x: F.avg_pool2d(x, 2, padding=2), IMAGES))
def test_errors(program, arguments):
    assert_same_error(program, arguments)
