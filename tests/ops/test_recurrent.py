import pytest
import torch
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    randn,
)


def weights(gates, inputs):
    return randn(gates * 5, inputs) / 3, randn(gates * 5, 5) / 3, *randn(2, gates * 5)


@pytest.mark.slow
@cases(
    (
        lambda x, h, u, v, a, b: torch.lstm_cell(x, (h, -h), u, v, a, b),
        randn(3, 6),
        randn(3, 5),
        *weights(4, 6),
    ),
    (
        lambda x, h, u, v, a, b: torch.gru_cell(x, h, u, v, a, b),
        randn(3, 6),
        randn(3, 5),
        *weights(3, 6),
    ),
    (
        lambda x, h, u, v: torch.rnn_relu_cell(x, h, u, v),
        randn(3, 6),
        randn(3, 5),
        *weights(1, 6)[:2],
    ),
    (
        lambda x, h, w: torch.lstm(x, (h, -h), w, True, 2, 0.0, False, True, True),
        randn(3, 7, 6),
        randn(4, 3, 5),
        [*weights(4, 6) * 2, *weights(4, 10) * 2],
    ),
    (
        lambda x, h, w: torch.gru(x, h, w, False, 1, 0.0, False, False, False),
        randn(7, 3, 6),
        randn(1, 3, 5),
        weights(3, 6)[:2],
    ),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x, h, u, v: torch.gru_cell(x, h, u, v), randn(3, 6), randn(2, 5), *weights(3, 6)[:2])
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)
