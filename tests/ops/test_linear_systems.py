import math

import pytest
import torch
from gradient_checks import check_gradients
from operator_cases import assert_same, assert_same_error, cases, randn, without_torch

import lampwork as lw

# Unrolled, unrolled across a batch, in a loop, and in a loop with the batch innermost.
SHAPES = [(1, 1), (9, 3, 3), (7, 7), (2, 5, 5, 5)]


def matrices(*shape):
    return randn(*shape, dtype=torch.float64)


def positive(*shape):
    a = matrices(*shape)
    return a @ a.mT + torch.eye(shape[-1])


def factorisations(a, p):
    return (
        torch.linalg.inv(a),
        a.det(),
        torch.linalg.slogdet(a),
        a.logdet(),
        torch.linalg.cholesky(p),
    )


def solutions(a, b):
    return (
        torch.linalg.solve(a, b),
        torch.linalg.solve(a, b[..., 0]),
        torch.linalg.solve(a, b.mT, left=False),
    )


def substitutions(a, b):
    return (
        torch.linalg.solve_triangular(a, b, upper=True),
        torch.linalg.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True),
        torch.cholesky_solve(b, a),
        torch.cholesky_solve(b, a, upper=True),
        torch.linalg.cholesky(a + a.triu(1) / 100, upper=True),
    )


@pytest.mark.slow
@cases(
    *[(factorisations, matrices(*shape), positive(*shape)) for shape in SHAPES],
    *[(solutions, matrices(*shape), matrices(*shape[:-1], 6)) for shape in SHAPES[1:3]],
    *[(substitutions, positive(*shape), matrices(*shape[:-1], 2)) for shape in SHAPES[1:3]],
    (lambda a, b: torch.linalg.solve(a, b), matrices(2, 1, 3, 3), matrices(4, 3, 2)),
    *[(factorisations, matrices(*shape), positive(*shape)) for shape in ((0, 0), (0, 5, 5))],
    *[(lambda a: (a.inverse(), a.det()), torch.eye(n).roll(1, 0)) for n in (2, 6)],
    *[(lambda a: (a.det(), a.slogdet(), a.logdet()), torch.ones(n, n)) for n in (3, 5)],
    *[(lambda a: (a.inverse(), a.det()), torch.eye(n).fill_diagonal_(math.nan)) for n in (3, 5)],
)
def test_same_as_eager(program, arguments):
    assert_same(program, arguments)


@cases(
    *[(lambda a: torch.linalg.inv(a), torch.ones(n, n)) for n in (2, 6)],
    (lambda a: torch.linalg.solve(a, a), torch.stack([torch.eye(3), torch.zeros(3, 3)])),
    *[(lambda a: torch.linalg.cholesky(a), torch.ones(n, n)) for n in (2, 6)],
    (lambda a: torch.linalg.cholesky(a), torch.full((1, 1), math.nan)),
    (lambda a: torch.linalg.inv(a), randn(2, 3)),
    (lambda a, b: torch.linalg.solve(a, b), randn(3, 3), randn(2, 2)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


@pytest.mark.parametrize("n", [4, 24])
def test_as_accurate_as_eager(n):
    a = randn(64, n, n)

    def residual(inverse):
        left = a.double() @ inverse.double() - torch.eye(n)
        return (left.norm(dim=(1, 2)) / inverse.norm(dim=(1, 2))).mean()

    assert residual(lw.script(lambda a: a.inverse())(a)) < 2 * residual(a.inverse())


def test_sizes_may_vary_and_large_ones_go_to_torch():
    compiled = lw.script(lambda a: torch.linalg.inv(a))
    for n in (5, 9, 2, 12, 100):
        torch.testing.assert_close(compiled(matrices(n, n)), matrices(n, n).inverse())
    assert lw.explain(compiled, matrices(100, 100)).fallbacks


@pytest.mark.slow
def test_any_size_is_native_without_torch(tmp_path):
    def work(a, b):
        return torch.linalg.solve(a, b), torch.linalg.eigvalsh(a), torch.linalg.svdvals(a)

    arguments = positive(70, 70), matrices(70, 2)
    results = without_torch(work, arguments, tmp_path)
    torch.testing.assert_close(results, work(*arguments))


def test_info_names_the_first_bad_pivot():
    def infos(a):
        return torch.linalg.inv_ex(a).info, torch.linalg.cholesky_ex(a).info

    assert_same(infos, [torch.diag_embed(torch.tensor([[1.0, 0, 0], [1, 1, -1], [1, 1, 1]]))])


@pytest.mark.slow
@cases(
    (factorisations, matrices(2, 3, 3), positive(2, 3, 3)),
    (solutions, matrices(5, 5), matrices(5, 2)),
    (substitutions, positive(3, 3), matrices(3, 2)),
    (lambda a: (a.det(), torch.linalg.inv_ex(a + torch.eye(3))[0]), torch.ones(3, 3).double()),
    (lambda a: torch.cholesky_inverse(a.tril()), positive(3, 3)),
)
def test_gradients(program, arguments):
    check_gradients(program, [x.clone().requires_grad_() for x in arguments])
