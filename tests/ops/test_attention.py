import pytest
import torch
import torch.nn.functional as F
from compiled_calls import agree
from operator_cases import (
    assert_same,
    cases,
    randn,
)

attend = F.scaled_dot_product_attention
QUERY, KEY, VALUE = randn(3, 2, 7, 4, 8).transpose(2, 3)
HIDDEN_ROW = randn(7, 7, dtype=torch.bool).index_fill(0, torch.tensor([2]), False)


@pytest.mark.slow
@cases(
    *[
        (lambda q, k, v, mask: attend(q, k, v, mask), QUERY, KEY, VALUE, mask)
        for mask in (None, HIDDEN_ROW, randn(4, 7, 7))
    ],
    (lambda q, k, v: attend(q, k, v, is_causal=True, scale=0.3), QUERY[0, :, :5], KEY[0], VALUE[0]),
    (lambda q, k, v: attend(q, k, v, enable_gqa=True), QUERY, KEY[:, :2], VALUE[:, :2]),
    (
        lambda q, k, v, mask: attend(q, k, v, mask, enable_gqa=True),
        QUERY,
        KEY[:, :2],
        VALUE[:, :2],
        randn(4, 7, 7),
    ),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@pytest.mark.slow
def test_a_long_causal_call_skips_the_later_keys():
    def causal(q, k, v):
        return attend(q, k, v, is_causal=True, enable_gqa=True)

    shapes = [[(1, heads, length, 8) for heads in (4, 2, 2)] for length in (601, 410, 33)]
    agree(causal, *[tuple(randn(*shape) for shape in call) for call in shapes])
