import torch
from operator_cases import (
    assert_same,
    cases,
    channels_last,
    randn,
)

MASKED = (randn(3, 21) * 1e4).index_fill(0, torch.tensor([1]), -torch.inf)


@cases(
    (lambda x: (x.softmax(-1), x.log_softmax(-1), x.softmax(0)), MASKED),
    (lambda x: (x.softmax(1), x.log_softmax(2)), channels_last(randn(2, 5, 6, 7))),
    (
        lambda x: (x.softmax(1), x.softmax(1, dtype=torch.float32)),
        randn(3, 21, dtype=torch.bfloat16),
    ),
    (lambda x: x.softmax(1), randn(3, 0)),
)
def test_values(program, arguments):
    assert_same(program, arguments)
