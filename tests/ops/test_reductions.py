import pytest
import torch
from gradient_checks import check_gradients
from operator_cases import (
    HALVES,
    INTEGERS,
    assert_same,
    assert_same_error,
    cases,
    randn,
)

TIES = torch.tensor([1, 3, torch.nan, 3, -torch.inf, 0, 3]).repeat(5)[:33].view(11, 3)


@pytest.mark.slow
@cases(
    (
        lambda x: (x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), x.prod(-1), x.amin([1, 2])),
        randn(3, 7, 19),
    ),
    (lambda x: (torch._is_all_true(x > 0), (x > 0)._is_any_true()), randn(5, 19)),
    *[
        (lambda x: (x.sum(0), x.amax(1), x.any(1), x.all(), x.max(0)), randn(5, 19, dtype=t))
        for t in (*HALVES, *INTEGERS, torch.bool)
    ],
    (lambda x: (x.max(1), x.min(0, keepdim=True), x.argmax(), x.t().argmin(), x.max()), TIES),
    (
        lambda x: (x.nansum(1), x.nanmean(1), x.logsumexp(1), x.count_nonzero(0), x.aminmax(dim=1)),
        TIES,
    ),
    (lambda x: (x.sum(0), x.mean(0), x.prod(), x.all(0), x.logsumexp(0), x.amax(1)), randn(0, 5)),
    (lambda x: (x.sum(0), x.max(-1), x.argmax(), x.mean()), torch.tensor(2.0)),
    (lambda x: (x.sum(dtype=torch.int32), x.mean(dtype=torch.float64), x.trace()), randn(5, 6) * 9),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x: x.sum(2), randn(3, 4)),
    (lambda x: x.sum((1, -1)), randn(3, 4)),
    (lambda x: x.mean(), torch.arange(3)),
    (lambda x: x.max(), randn(0)),
    (lambda x: x.max(1), randn(3, 0)),
    (lambda x: x[x > 9].argmax(), randn(5)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(1,), (0, 1), ()])
def test_a_nan_reaches_the_whole_gradient_of_its_row_in_amax(dims):
    def program(x):
        return x.amax(dims), x.amin(dims, keepdim=True), x.max()

    x = torch.tensor([[1.0, torch.nan, 2.0], [3.0, 3.0, 0.0]], requires_grad=True)
    check_gradients(program, [x], [x.detach().nan_to_num().requires_grad_()])
