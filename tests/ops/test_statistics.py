import math

import pytest
import torch
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    randn,
)


@pytest.mark.slow
@cases(
    (
        lambda x: (
            x.var(),
            x.var(1, False),
            x.std(0, correction=2),
            torch.var_mean(x, 1, keepdim=True),
        ),
        randn(5, 19),
    ),
    (lambda x: (x.var(0), x.std(0, correction=3)), randn(1, 5)),
    (lambda x: x.std(), randn(19) * 1e30),
    (lambda x: x.var(), randn(999) * 1e18),
    (lambda x: torch.var_mean(x, 1), torch.eye(3).masked_fill(torch.eye(3) > 0, math.inf)),
    (lambda x: x.var(1), torch.full((2, 19), 0.1, dtype=torch.float64)),
    (lambda x: (torch.cov(x), torch.corrcoef(x)), randn(3, 19)),
    (
        lambda y, x: (torch.trapezoid(y, x), torch.cumulative_trapezoid(y, dx=2, dim=0)),
        randn(5, 9),
        randn(9),
    ),
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_values(program, arguments):
    assert_same(program, arguments)


def test_variance_far_from_zero():
    assert_same(lambda x: x.var(1), [randn(4, 300) + 3000], rtol=1e-4, atol=0)


def test_weighted_covariance():
    def program(x, counts, weights):
        return x.cov(fweights=counts), x.cov(fweights=counts, aweights=weights, correction=2)

    arguments = [randn(3, 6), torch.tensor([1, 0, 3, 2, 1, 1]), randn(6).abs()]
    assert_same(program, arguments)
    assert_same_error(program, [*arguments[:2], -arguments[2]])
