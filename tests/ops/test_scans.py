import pytest
import torch
from gradient_checks import check_gradients
from operator_cases import assert_same, assert_same_error, cases, randn, specials
from structural_cases import assert_same_on_each, some_rows


@pytest.mark.slow
@cases(
    (
        lambda x: (x.cumsum(0), x.cumsum(-1), x.cumprod(1), x.diff(n=2)),
        randn(19, 5).t(),
        randn(0, 3),
        randn(3, 5, dtype=torch.uint8),
    ),
    (
        lambda x: (x.cummax(0), x.cummin(0), x.logcumsumexp(0)),
        specials(),
        randn(19).round(),
        randn(),
    ),
    (lambda x: x.cumsum(0)[-1], torch.full((100_000,), 0.1)),
    (lambda x, m: x[m].cumsum_(0), *map(some_rows, (0, 1, 5))),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)


@pytest.mark.slow
@cases(
    (lambda x: torch.linalg.vander(x), randn(7)),
    (lambda x: torch.linalg.vander(x, N=3), randn(5, 2).t()),
    (lambda x: torch.linalg.vander(x, N=6), specials()),
    (lambda x: torch.linalg.vander(x, N=2), randn()),
    (lambda x: torch.linalg.vander(x, N=4), randn(0)),
    (lambda x: torch.linalg.vander(x), randn(2, 6, dtype=torch.int32)),
)
def test_vander(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x: torch.linalg.vander(x), randn(1)),
    (lambda x: torch.linalg.vander(x), randn(3, dtype=torch.float16)),
)
def test_vander_errors(program, arguments):
    assert_same_error(program, arguments)


def test_vander_gradient_with_a_zero_among_the_points():
    points = [0.5, 0.0, -2.0, 1.5, 1.0, -0.25, 3.0]
    calls = [[torch.tensor(points[:n], dtype=torch.float64, requires_grad=True)] for n in (3, 7)]
    check_gradients(lambda x: torch.linalg.vander(x), *calls)
