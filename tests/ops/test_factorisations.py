import pytest
import torch
from gradient_checks import check_gradients
from operator_cases import assert_same, assert_same_error, cases, randn
from torch import linalg

import lampwork as lw


def matrices(*shape):
    return randn(*shape, dtype=torch.float64)


def factors(a):
    return linalg.lu(a), linalg.lu_factor_ex(a), linalg.qr(a), linalg.qr(a, "complete")


def packed_uses(a, b):
    packed, pivots = linalg.lu_factor(a)
    vectors, tau = torch.geqrf(a)
    return (
        linalg.lu_solve(packed, pivots, b),
        linalg.lu_solve(packed, pivots, b, adjoint=True),
        linalg.householder_product(vectors, tau),
        torch.ormqr(vectors, tau, b.mT, left=False),
    )


@pytest.mark.slow
@cases(
    *[(factors, matrices(*shape)) for shape in ((9, 3, 3), (2, 4), (20, 5), (0, 5))],
    (factors, torch.zeros(5, 5)),
    (lambda a: linalg.qr(a), matrices(6, 3) * 1e200),
    *[(packed_uses, matrices(2, n, n), matrices(2, n, 2)) for n in (2, 6)],
)
def test_same_as_eager(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda a: linalg.lu_factor(a), torch.zeros(3, 3)),
    (lambda a, p: linalg.lu_solve(a, p, a), torch.eye(2), torch.tensor([1, 3]).int()),
    (lambda a: linalg.qr(a, "partial"), torch.eye(2)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


@pytest.mark.slow
@cases(
    *[(lambda a: linalg.qr(a), matrices(*shape)) for shape in ((5, 3), (2, 3))],
    (lambda a: (linalg.lu(a)[1:], linalg.lu_factor(a)[0]), matrices(5, 5)),
)
def test_gradients(program, arguments):
    check_gradients(program, [x.clone().requires_grad_() for x in arguments])


def test_least_squares_of_singular_matrices_has_the_least_norm():
    a, b = (randn(40, 3, 3) > 0).float(), randn(40, 3, 2)
    x = lw.script(lambda a, b: torch.linalg.lstsq(a, b).solution)(a, b)
    torch.testing.assert_close(x, (a.double().pinverse(1e-9) @ b.double()).float())
