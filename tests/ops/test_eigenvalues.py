import math

import pytest
import torch
from gradient_checks import check_gradients
from operator_cases import assert_same, assert_same_error, cases, randn
from torch import linalg

import lampwork as lw


def awkward_matrices(rows, columns, dtype):
    """Ordinary, zero, of rank 1, with equal values, with values of every size, huge and tiny."""
    a = randn(rows, columns, dtype=dtype)
    limits = torch.finfo(dtype)
    graded = a * torch.logspace(0, -12, columns, dtype=dtype)
    others = a * 0, a[:, :1] * a[:1], torch.eye(rows, columns), torch.ones_like(a), graded
    return torch.stack([a, *others, a * limits.max**0.9, a * limits.tiny**0.9])


def assert_near(actual, expected, scale):
    """Within a few roundings of each matrix's own size."""
    errors = (actual - expected).abs().flatten(1).amax(1)
    assert (errors <= 32 * torch.finfo(actual.dtype).eps * scale).all(), errors / scale


def assert_orthonormal(columns):
    assert_near(columns.mT @ columns, torch.eye(columns.size(-1)), 1)


@pytest.mark.parametrize("shape, dtype", [((3, 3), torch.float32), ((4, 11), torch.float64)])
def test_singular_vectors_are_orthonormal_and_give_the_matrix_back(shape, dtype):
    a = awkward_matrices(*shape, dtype)
    u, values, vh = lw.script(lambda a: linalg.svd(a))(a)
    scale = values[:, 0]
    assert_near(values, linalg.svdvals(a), scale)
    assert_near(u * values[:, None] @ vh[:, : shape[0]], a, scale)
    assert_orthonormal(u)
    assert_orthonormal(vh)


@pytest.mark.parametrize("n, dtype", [(12, torch.float32), (3, torch.float64)])
def test_eigenvectors_are_orthonormal_and_give_the_matrix_back(n, dtype):
    a = awkward_matrices(n, n, dtype)
    values, vectors = lw.script(lambda a: linalg.eigh(a))(a)
    scale = values.abs().amax(1)
    assert_near(values, linalg.eigvalsh(a), scale)
    assert_near(vectors * values[:, None] @ vectors.mT, a.tril() + a.tril(-1).mT, scale)
    assert_orthonormal(vectors)


def matrices(*shape):
    return randn(*shape, dtype=torch.float64)


def summaries(a):
    return linalg.matrix_rank(a), linalg.pinv(a), linalg.matrix_norm(a, "nuc")


@pytest.mark.slow
@cases(
    (summaries, matrices(2, 5, 2) @ matrices(2, 4)),
    (lambda a: (linalg.cond(a), linalg.cond(a, 1), linalg.eigvalsh(a, "U")), matrices(4, 4)),
    (lambda a, b: linalg.lstsq(a, b), matrices(7, 3), matrices(7)),
    (lambda a, b: linalg.lstsq(a, b, driver="gels"), matrices(2, 5), matrices(2, 3)),
    (lambda a: linalg.svd(a), matrices(0, 3)),
    (lambda a: linalg.svdvals(a), torch.tensor([[1, math.inf], [0, 1]])),
    (lambda a: linalg.matrix_exp(a), matrices(3, 5, 5) * torch.tensor([0, 0.1, 3])[:, None, None]),
)
def test_same_as_eager(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda a: linalg.svd(a), torch.full((2, 2), math.nan)),
    (lambda a: linalg.eigh(a), torch.full((3, 3), math.inf)),
    (lambda a: linalg.eigh(a), randn(2, 3)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


def nearest_rotation(a):
    u, values, vh = linalg.svd(a, full_matrices=False)
    return u @ vh, values


def square_root(a):
    values, vectors = linalg.eigh(a @ a.mT)
    return vectors * values.sqrt() @ vectors.mT


@pytest.mark.slow
@cases(
    (nearest_rotation, matrices(2, 5, 3)),
    (square_root, matrices(3, 3)),
    (lambda a, b: linalg.lstsq(a, b).solution, matrices(5, 2), matrices(5, 2)),
    (lambda a: linalg.matrix_exp(a), matrices(3, 3)),
)
def test_gradients(program, arguments):
    check_gradients(program, [x.clone().requires_grad_() for x in arguments])


def test_unused_vectors_do_not_spoil_the_gradient_of_equal_values():
    a = torch.eye(3, requires_grad=True)
    results = lw.script(lambda a: linalg.eigh(a))(a), linalg.eigh(a)
    torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), a) for y in results))


def test_what_requires_grad_in_least_squares_and_a_pseudoinverse_is_as_in_eager():
    a, cut_off = (x.requires_grad_() for x in (torch.eye(3, 2), torch.tensor(0.1)))
    results = lw.script(lambda a: torch.linalg.lstsq(a, a * 2))(a)
    assert [y.requires_grad for y in results] == [True, True, False, False]
    with pytest.raises(RuntimeError, match="not differentiable"):
        lw.script(lambda a, cut_off: torch.linalg.pinv(a, rtol=cut_off))(a, cut_off)


def test_a_reflection_takes_a_negative_zero_for_positive():
    x = torch.tensor([[-0.0, 1.0], [2.0, 3.0], [1.0, 1.0]])
    assert lw.script(lambda x: torch.linalg.qr(x)[1])(x)[0, 0] < 0
