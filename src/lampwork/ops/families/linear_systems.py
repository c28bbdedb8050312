"""Inverses, solutions, Cholesky factors and determinants of dense matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lampwork.ir.expr import INDEX, ZERO, Expr, cast, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.matmul import matmul
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, prefer_torch, require
from lampwork.ops.symbolic.primitives import Element, compute
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dims
from lampwork.ops.toolkit.arguments import equal_shapes
from lampwork.ops.toolkit.elimination import cholesky_factor, eliminate, first_fault, substitute
from lampwork.ops.toolkit.jacobi import epsilon
from lampwork.ops.toolkit.matrices import (
    check_matrices,
    check_numerically,
    column_major,
    identity,
    leave_large_to_lapack,
    mirrored,
    over_one_batch,
    sweep_of,
    transposed,
    upper_triangle,
)

# LAPACK is faster for matrices with longer rows than this.
MOST_ROW_BYTES = 256
# Eager factors a matrix once however often it is broadcast, which is faster past this many rows.
_MOST_ROWS_REPEATED = 8
SINGULAR = "the matrix is singular"


def check_square(a: Tensor) -> None:
    check_matrices(a, square=True)
    leave_large_to_lapack(a, MOST_ROW_BYTES)


def check_info(info: Tensor, fault: str) -> None:
    check_numerically(info.shape, lambda *point: info.at(*point).eq(0), fault)


@op("aten::_linalg_check_errors(Tensor info, str api_name, *, bool is_matrix) -> ()")
def check_errors(info: Tensor, name: str, _: bool) -> None:
    check_numerically(info.shape, lambda *point: info.at(*point).eq(0), "a factorisation failed")


def _solved(a: Tensor, side: Element, width: Size) -> tuple[Element, Tensor]:
    """The solution, and which matrices are singular."""
    sweep, n = sweep_of(a), a.shape[-1]
    triangle, _, (side,) = eliminate(sweep, (a.at, n), (side, width))
    info = first_fault(sweep, triangle, n, lambda pivot: pivot.ne(0))
    return substitute(sweep, triangle, (side, width), upper=True), info


@op("aten::linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)")
def inverse_with_info(a: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
    check_square(a)
    x, info = _solved(a, identity(a.dtype), a.shape[-1])
    if checks:
        check_info(info, SINGULAR)
    return column_major(a.shape, x), info


@op("aten::linalg_inv(Tensor A) -> Tensor")
@op("aten::inverse(Tensor self) -> Tensor")
def inverse(a: Tensor) -> Tensor:
    return inverse_with_info(a, checks=True)[0]


@derivatives.pullback("inverse linalg_inv linalg_inv_ex")
def _inverse_pullback(g: Cotangents, y: Sequence[Tensor], *_: object) -> Tensor:
    return -matmul(mirrored(y[0]) @ g[0], mirrored(y[0]))


def is_vector_side(a: Tensor, b: Tensor) -> bool:
    return b.rank == 1 or (b.rank == a.rank - 1 and bool(equal_shapes(b.shape, a.shape[:-1])))


@op(
    "aten::linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)"
    " -> (Tensor result, Tensor info)"
)
def solve_with_info(given: Tensor, b: Tensor, left: bool, checks: bool) -> tuple[Tensor, Tensor]:
    check_square(given)
    is_vector = is_vector_side(given, b)
    require(left or not is_vector, "it solves for a vector on the left")
    b = b.unsqueeze(-1) if is_vector else b
    a, b = over_one_batch(mirrored(given, not left), mirrored(b, not left))
    is_quick = (a.shape[-1] <= _MOST_ROWS_REPEATED) | (given.count == a.count)
    prefer_torch(unless=is_quick, reason="LAPACK is faster where one matrix serves a whole batch")
    x, info = _solved(a, b.at, b.shape[-1])
    if given.rank != a.rank or not equal_shapes(given.shape, a.shape):
        info = _solved(given, identity(a.dtype), 0)[1]
    if checks:
        check_info(info, SINGULAR)
    if is_vector:
        return column_major(b.shape[:-1], lambda *point: x(*point, ZERO)), info
    return mirrored(column_major(b.shape, x), not left), info


@op("aten::linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor")
def solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    return solve_with_info(a, b, left, checks=True)[0]


def _summed_to(x: Tensor, like: Tensor) -> Tensor:
    result: Tensor = x.sum_to_size(list(like.shape))
    return result


def _through_matrix(by_side: Tensor, x: Tensor, left: bool) -> Tensor:
    """The cotangent of a system's matrix, given that of its right-hand side."""
    return -(by_side @ mirrored(x) if left else mirrored(x) @ by_side)


@derivatives.pullback("linalg_solve linalg_solve_ex")
def _solve_pullback(
    g: Cotangents, y: Sequence[Tensor], a: Tensor, b: Tensor, left: bool, *_: bool
) -> dict[str, Tensor]:
    is_vector = is_vector_side(a, b)
    cotangent, x = (t.unsqueeze(-1) if is_vector else t for t in (g[0], y[0]))
    by_side = solve_with_info(mirrored(a), cotangent, left, checks=False)[0]
    return {
        "A": _summed_to(_through_matrix(by_side, x, left), a),
        "B": _summed_to(by_side.squeeze(-1) if is_vector else by_side, b),
    }


@op(
    "aten::linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True,"
    " bool unitriangular=False) -> Tensor"
)
def solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unit: bool = False
) -> Tensor:
    check_square(a)
    a, b = over_one_batch(mirrored(a, not left), mirrored(b, not left))
    x = substitute(sweep_of(a), a.at, (b.at, b.shape[-1]), upper == left, unit)
    return column_major(mirrored(b, not left).shape, x if left else transposed(x))


@derivatives.pullback("linalg_solve_triangular")
def _triangular_pullback(
    g: Cotangents, y: Sequence[Tensor], a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool
) -> dict[str, Tensor]:
    by_side = solve_triangular(mirrored(a), g[0], not upper, left, unit)
    whole = _through_matrix(by_side, y[0], left)
    triangle = whole.triu(int(unit)) if upper else whole.tril(-int(unit))
    return {"self": _summed_to(triangle, a), "B": _summed_to(by_side, b)}


@op(
    "aten::triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False,"
    " bool unitriangular=False) -> (Tensor solution, Tensor cloned_coefficient)"
)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(mirrored(a, transpose), b, upper != transpose, unit=unit)
    a, _ = over_one_batch(a, b)
    return x, column_major(a.shape, a.at)


@op(
    "aten::linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False)"
    " -> (Tensor L, Tensor info)"
)
def cholesky_with_info(a: Tensor, upper: bool, checks: bool) -> tuple[Tensor, Tensor]:
    check_square(a)
    sweep = sweep_of(a)
    factor = upper_triangle(cholesky_factor(sweep, a.at if upper else transposed(a.at)))
    info = first_fault(sweep, factor, sweep.height, lambda root: root > 0)
    if checks:
        check_info(info, "the matrix is not positive definite")
    return column_major(a.shape, factor if upper else transposed(factor)), info


@op("aten::linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor")
@op("aten::cholesky(Tensor self, bool upper=False) -> Tensor")
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return cholesky_with_info(a, upper, checks=True)[0]


@derivatives.pullback("cholesky linalg_cholesky linalg_cholesky_ex")
def _cholesky_pullback(
    g: Cotangents, y: Sequence[Tensor], _: Tensor, upper: bool, *__: bool
) -> Tensor:
    lower, cotangent = mirrored(y[0], upper), mirrored(g[0], upper)
    inner = (mirrored(lower) @ cotangent).tril()
    symmetric = (inner + mirrored(inner.tril(-1))) * 0.5
    halfway = solve_triangular(mirrored(lower), symmetric, upper=True)
    return solve_triangular(lower, halfway, upper=False, left=False)


@op("aten::cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    check_square(factor)
    lower, b = over_one_batch(mirrored(factor, upper), b)
    sweep, width = sweep_of(lower), b.shape[-1]
    halfway = substitute(sweep, lower.at, (b.at, width), upper=False)
    x = substitute(sweep, transposed(lower.at), (halfway, width), upper=True)
    return column_major(b.shape, x)


def _through_factor(by_matrix: Tensor, factor: Tensor, upper: bool) -> Tensor:
    both = by_matrix + mirrored(by_matrix)
    return _summed_to(factor @ both if upper else both @ factor, factor)


@derivatives.pullback("cholesky_solve")
def _cholesky_solve_pullback(
    g: Cotangents, y: Sequence[Tensor], b: Tensor, factor: Tensor, upper: bool
) -> dict[str, Tensor]:
    by_side = cholesky_solve(g[0], factor, upper)
    by_matrix = _through_matrix(by_side, y[0], left=True)
    return {"self": _summed_to(by_side, b), "input2": _through_factor(by_matrix, factor, upper)}


@op("aten::cholesky_inverse(Tensor self, bool upper=False) -> Tensor")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    check_square(factor)
    n = factor.shape[-1]
    check_info(first_fault(sweep_of(factor), factor.at, n, lambda root: root.ne(0)), SINGULAR)
    return cholesky_solve(compute((n, n), identity(factor.dtype)), factor, upper)


@derivatives.pullback("cholesky_inverse")
def _cholesky_inverse_pullback(
    g: Cotangents, y: Sequence[Tensor], x: Tensor, upper: bool
) -> Tensor:
    return _through_factor(_inverse_pullback(g, y), x, upper)


def _signed_pivots(a: Tensor) -> Tensor:
    """Their product is the determinant."""
    check_square(a)
    n = a.shape[-1]
    factors, rows, _ = eliminate(sweep_of(a), (a.at, n))

    def pivot(*point: Expr) -> Expr:
        value = factors(*point, point[-1])
        return select(cast(rows(*point), INDEX).eq(point[-1]), value, -value)

    return compute(a.shape[:-1], pivot)


@op("aten::linalg_det(Tensor A) -> Tensor")
@op("aten::det(Tensor self) -> Tensor")
def determinant(a: Tensor) -> Tensor:
    result: Tensor = _signed_pivots(a).prod(-1)
    return result


def _for_each_entry(x: Tensor) -> Tensor:
    result: Tensor = x.unsqueeze(-1).unsqueeze(-1)
    return result


@derivatives.pullback("det linalg_det")
def _determinant_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor) -> Tensor:
    sweep, n = sweep_of(a), a.shape[-1]
    if n == 1:
        return _for_each_entry(g[0])
    factors, _, (side,) = eliminate(sweep, (transposed(a.at), n), (identity(a.dtype), n))

    def nudged(*point: Expr) -> Expr:
        # As in eager, a zero pivot is replaced, so a singular matrix has a slope of zero.
        is_zero = point[-2].eq(point[-1]) & factors(*point).eq(0)
        return select(is_zero, epsilon(a.dtype), factors(*point))

    inverted = compute(a.shape, substitute(sweep, nudged, (side, n), upper=True))
    return _for_each_entry(g[0] * y[0]) * inverted


@op("aten::linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)")
@op("aten::slogdet(Tensor self) -> (Tensor sign, Tensor logabsdet)")
def sign_and_log_determinant(a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _signed_pivots(a)
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@op("aten::logdet(Tensor self) -> Tensor")
def log_determinant(a: Tensor) -> Tensor:
    sign, logarithm = sign_and_log_determinant(a)
    return where(sign < 0, math.nan, logarithm)


@derivatives.pullback("linalg_slogdet slogdet")
def _signed_logarithm_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor) -> Tensor:
    require(g[1] is not None, "only its sign is used")
    return _for_each_entry(g[1]) * mirrored(inverse_with_info(a, checks=False)[0])


@derivatives.pullback("logdet")
def _logarithm_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor) -> Tensor:
    return _signed_logarithm_pullback([None, where(y[0].isnan(), 0, g[0])], y, a)


@op("aten::linalg_tensorinv(Tensor self, int ind=2) -> Tensor")
def tensor_inverse(x: Tensor, count: Size) -> Any:
    check(count > 0, RuntimeError, "`ind` must be positive, not {}", count)
    rows, columns = x.shape[:count], x.shape[count:]
    return inverse(x.reshape([math.prod(rows), math.prod(columns)])).reshape([*columns, *rows])


@op("aten::linalg_tensorsolve(Tensor self, Tensor other, int[]? dims=None) -> Tensor")
def tensor_solve(a: Tensor, b: Tensor, dims: Sequence[Size] | None) -> Any:
    last = wrap_dims(dims or [], a.rank)
    a = a.permute([*(dim for dim in range(a.rank) if dim not in last), *last])
    shape = a.shape[b.rank :]
    n = math.prod(shape)
    check(n == b.count, RuntimeError, "shapes {} and {} do not fit", list(a.shape), list(b.shape))
    return solve(a.reshape([n, n]), b.reshape([n])).reshape(list(shape))


derivatives.declare(
    "cholesky cholesky_inverse cholesky_solve det inverse linalg_cholesky linalg_det linalg_inv"
    " linalg_solve linalg_solve_triangular",
    saves_result=True,
    once=True,
)
derivatives.declare("linalg_slogdet logdet slogdet", once=True)
derivatives.declare(
    "linalg_cholesky_ex linalg_inv_ex linalg_solve_ex",
    gives_statistics=True,
    saves_result=True,
    once=True,
)
