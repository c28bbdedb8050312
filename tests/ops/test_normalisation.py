import math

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

IMAGES = randn(2, 6, 5, 7)
WEIGHT, BIAS, MEAN, VARIANCE = randn(4, 6).abs()


@pytest.mark.slow
@cases(
    (
        lambda x, w: (F.layer_norm(x, [5, 7]), F.layer_norm(x, [7], w, w), F.rms_norm(x, [7], w)),
        IMAGES,
        randn(7),
    ),
    (lambda x, w: F.layer_norm(x, [7], w), IMAGES.bfloat16(), randn(7)),
    *[
        (lambda x, w, b: (F.group_norm(x, 3, w, b), F.instance_norm(x, weight=w)), x, WEIGHT, BIAS)
        for x in (IMAGES, channels_last(IMAGES))
    ],
    *[
        (
            lambda x, m, v, w, train: F.batch_norm(x, m, v, w, None, train),
            channels_last(IMAGES),
            MEAN,
            VARIANCE,
            WEIGHT,
            train,
        )
        for train in (False, True)
    ],
    (lambda x, m, v: F.instance_norm(x, m, v), IMAGES, MEAN, VARIANCE),
    (
        lambda x, w, m, v: (F.group_norm(x, 3, w), F.batch_norm(x, m, v, w)),
        IMAGES,
        WEIGHT.masked_fill(WEIGHT > 1, math.inf),
        MEAN,
        VARIANCE,
    ),
    (lambda x: torch.native_layer_norm(x, [2], None, None, 0.1), torch.tensor([1, math.inf])),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x: F.layer_norm(x, [6]), IMAGES),
    (lambda x: F.group_norm(x, 4), IMAGES),
    (lambda x, m: F.batch_norm(x, m, m), IMAGES, randn(5)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)
