"""The LU and QR factorisations, and the operators that use their packed forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, Expr, Reduction, as_expr, cast, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, or_zeros
from lampwork.ops.families.linear_systems import (
    MOST_ROW_BYTES,
    check_square,
    solve_triangular,
)
from lampwork.ops.symbolic.emission import check, fail, require
from lampwork.ops.symbolic.primitives import Element, check_each, compute, reduce_over
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import smaller
from lampwork.ops.toolkit.elimination import eliminate, first_fault, row_order, substitute
from lampwork.ops.toolkit.matrices import (
    check_matrices,
    column_major,
    identity,
    leave_large_to_lapack,
    mirrored,
    nothing,
    over_one_batch,
    sweep_of,
    transposed,
    upper_triangle,
)
from lampwork.ops.toolkit.promotion import broadcast_to, check_shape
from lampwork.ops.toolkit.reflections import Reflections, reflect, triangulate

Triple = tuple[Tensor, Tensor, Tensor]


def _check(a: Tensor) -> None:
    check_matrices(a)
    leave_large_to_lapack(a, MOST_ROW_BYTES)


@op(
    "aten::linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False)"
    " -> (Tensor LU, Tensor pivots, Tensor info)"
)
def lu_with_info(a: Tensor, pivot: bool = True, checks: bool = False) -> Triple:
    _check(a)
    check(pivot, RuntimeError, "LU without pivoting is not implemented on the CPU")
    sweep, count = sweep_of(a), smaller(*a.shape[-2:])
    factors, rows, _ = eliminate(sweep, (a.at, a.shape[-1]))
    info = first_fault(sweep, factors, count, lambda value: value.ne(0))
    if checks:
        check_each(info.shape, lambda *b: info.at(*b).eq(0), RuntimeError, "a pivot is zero")
    pivots = compute((*sweep.batch, count), lambda *point: rows(*point) + 1)
    return column_major(a.shape, factors), pivots, info


@op(
    "aten::_lu_with_info(Tensor self, bool pivot=True, bool check_errors=True)"
    " -> (Tensor LU, Tensor pivots, Tensor info)"
)
def unchecked_lu(a: Tensor, pivot: bool, _: bool) -> Triple:
    return lu_with_info(a, pivot)


@op("aten::linalg_lu_factor(Tensor A, *, bool pivot=True) -> (Tensor LU, Tensor pivots)")
def lu_factor(a: Tensor, pivot: bool) -> tuple[Tensor, Tensor]:
    return lu_with_info(a, pivot, checks=True)[:2]


def _order_of(packed: Tensor, pivots: Tensor) -> Tensor:
    """The rows of the original matrices, in the order that their factors have them."""
    height, count = packed.shape[-2], smaller(*packed.shape[-2:])
    check(pivots.dtype is DType.INT32, RuntimeError, "pivots must be int32")
    check_shape("pivots", pivots.shape, (*packed.shape[:-2], count))

    def is_row(*point: Expr) -> Expr:
        return (pivots.at(*point) >= 1) & (cast(pivots.at(*point), INDEX) <= as_expr(height))

    check_each(pivots.shape, is_row, RuntimeError, "pivots must be between 1 and {}", height)
    return row_order(sweep_of(packed), lambda *point: pivots.at(*point) - 1, count)


@op(
    "aten::lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True,"
    " bool unpack_pivots=True) -> (Tensor P, Tensor L, Tensor U)"
)
def lu_unpack(packed: Tensor, pivots: Tensor, data: bool = True, rows: bool = True) -> Triple:
    check_matrices(packed)
    *batch, height, width = packed.shape
    count, dtype = smaller(height, width), packed.dtype
    p, lower, upper = (nothing(dtype) for _ in range(3))

    def unit_lower(*point: Expr) -> Expr:
        return select(point[-2] > point[-1], packed.at(*point), identity(dtype)(*point))

    def moved(*point: Expr) -> Expr:
        *b, i, j = point
        return cast(cast(order.at(*b, j), INDEX).eq(i), dtype)

    if rows:
        order = _order_of(packed, pivots)
        p = compute((*batch, height, height), moved)
    if data:
        lower = compute((*batch, height, count), unit_lower)
        upper = compute((*batch, count, width), upper_triangle(packed.at))
    return p, lower, upper


@op("aten::linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)")
def lu(a: Tensor, pivot: bool) -> Triple:
    return lu_unpack(*lu_with_info(a, pivot)[:2])


@derivatives.pullback("linalg_lu")
def _lu_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor, *_: object) -> Tensor:
    require(a.shape[-2] == a.shape[-1], "its matrices are not square")
    (p, lower, upper), (by_lower, by_upper) = y, or_zeros(g[1:], y[1:])
    inner = (mirrored(lower) @ by_lower).tril(-1) + (by_upper @ mirrored(upper)).triu()
    halfway = solve_triangular(mirrored(upper), inner, upper=False, left=False)
    return p @ solve_triangular(mirrored(lower), halfway, upper=True, unit=True)


@derivatives.pullback("_lu_with_info linalg_lu_factor linalg_lu_factor_ex")
def _lu_factor_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor, *_: object) -> Tensor:
    require(a.shape[-2] == a.shape[-1], "its matrices are not square")
    return _lu_pullback([None, g[0], g[0]], lu_unpack(y[0], y[1]), a)


@op(
    "aten::linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True,"
    " bool adjoint=False) -> Tensor"
)
def lu_solve(packed: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    check_square(packed)
    order = _order_of(packed, pivots)
    packed, b = over_one_batch(packed, mirrored(b, not left))
    order = broadcast_to(order, packed.shape[:-1])
    solver = _solved_transposed if adjoint == left else _solved_plainly
    return mirrored(column_major(b.shape, solver(packed, order, b)), not left)


def _solved_plainly(packed: Tensor, order: Tensor, b: Tensor) -> Element:
    sweep, width = sweep_of(packed), b.shape[-1]

    def exchanged(*point: Expr) -> Expr:
        return b.at(*point[:-2], cast(order.at(*point[:-1]), INDEX), point[-1])

    halfway = substitute(sweep, packed.at, (exchanged, width), upper=False, unit=True)
    return substitute(sweep, packed.at, (halfway, width), upper=True)


def _solved_transposed(packed: Tensor, order: Tensor, b: Tensor) -> Element:
    sweep, width, factors = sweep_of(packed), b.shape[-1], transposed(packed.at)
    halfway = substitute(sweep, factors, (b.at, width), upper=False)
    x = substitute(sweep, factors, (halfway, width), upper=True, unit=True)

    def place_of(*point: Expr) -> Expr:
        def candidate(i: Expr) -> Expr:
            holds_it = cast(order.at(*point[:-1], i), INDEX).eq(point[-1])
            return select(holds_it, cast(i, DType.INT32), 0)

        return reduce_over(Reduction.MAX, [sweep.height], candidate)

    places = compute(order.shape, place_of)
    return lambda *point: x(*point[:-2], cast(places.at(*point[:-1]), INDEX), point[-1])


@op("aten::lu_solve(Tensor self, Tensor LU_data, Tensor LU_pivots) -> Tensor")
def solve_by_lu(b: Tensor, packed: Tensor, pivots: Tensor) -> Tensor:
    return lu_solve(packed, pivots, b, left=True, adjoint=False)


@op("aten::geqrf(Tensor self) -> (Tensor a, Tensor tau)")
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    _check(a)
    q = triangulate(sweep_of(a), (a.at, a.shape[-1]), a.dtype)
    return column_major(a.shape, q.packed), compute((*a.shape[:-2], q.number), q.tau)


def _reflections(packed: Tensor, tau: Tensor) -> Reflections:
    _check(packed)
    require(packed.dtype is tau.dtype, "its tensors differ in dtype")
    check(tau.rank == packed.rank - 1, RuntimeError, "tau must have one dim fewer than the input")
    check_shape("a batch of tau", tau.shape[:-1], packed.shape[:-2])
    fits = tau.shape[-1] <= smaller(*packed.shape[-2:])
    check(fits, RuntimeError, "there are more reflections than the input holds")
    return Reflections(packed.at, tau.at, tau.shape[-1])


@op("aten::linalg_householder_product(Tensor input, Tensor tau) -> Tensor")
@op("aten::orgqr(Tensor self, Tensor input2) -> Tensor")
def householder_product(packed: Tensor, tau: Tensor) -> Tensor:
    q, (height, width) = _reflections(packed, tau), packed.shape[-2:]
    check(height >= width, RuntimeError, "the matrices must not be wider than they are tall")
    return column_major(packed.shape, reflect(sweep_of(packed), q, (identity(tau.dtype), width)))


@op(
    "aten::ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False)"
    " -> Tensor"
)
def ormqr(packed: Tensor, tau: Tensor, other: Tensor, left: bool, transpose: bool) -> Tensor:
    q, c = _reflections(packed, tau), mirrored(other, not left)
    require(q.number == smaller(*packed.shape[-2:]), "it leaves out some reflections")
    require(c.dtype is packed.dtype, "its tensors differ in dtype")
    check_shape("matrices to multiply", c.shape[:-1], packed.shape[:-1])
    product = reflect(sweep_of(c), q, (c.at, c.shape[-1]), transpose == left)
    return column_major(other.shape, product if left else transposed(product))


@op('aten::linalg_qr(Tensor A, str mode="reduced") -> (Tensor Q, Tensor R)')
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    _check(a)
    if mode not in ("reduced", "complete", "r"):
        fail(RuntimeError, "mode must be 'reduced', 'complete' or 'r', not {!r}", mode)
    *batch, height, width = a.shape
    sweep = sweep_of(a)
    q = triangulate(sweep, (a.at, width), a.dtype)
    inner: Size = height if mode == "complete" else q.number
    r = column_major((*batch, inner, width), upper_triangle(q.packed))
    if mode == "r":
        return nothing(a.dtype), r
    return column_major((*batch, height, inner), reflect(sweep, q, (identity(a.dtype), inner))), r


@derivatives.pullback("linalg_qr")
def _qr_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor, mode: str) -> Any:
    height, width = a.shape[-2:]
    require(mode == "reduced" or (mode == "complete" and height <= width), "eager has none")
    (q, r), (by_q, by_r) = y, or_zeros(g, y)
    inner = by_r @ mirrored(r) - mirrored(q) @ by_q
    if height >= width:
        symmetric = inner.triu() + mirrored(inner.triu(1))
        return solve_triangular(mirrored(r), q @ symmetric + by_q, upper=False, left=False)
    skew = (mirrored(inner) - inner).tril()
    square = mirrored(r.narrow(-1, 0, height))
    leading = solve_triangular(square, q @ skew, upper=False, left=False)
    return leading.constant_pad_nd([0, width - height]) + q @ by_r


@op("aten::qr(Tensor self, bool some=True) -> (Tensor Q, Tensor R)")
def older_qr(a: Tensor, is_reduced: bool) -> tuple[Tensor, Tensor]:
    return qr(a, "reduced" if is_reduced else "complete")


@derivatives.pullback("qr")
def _older_qr_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor, is_reduced: bool) -> Any:
    return _qr_pullback(g, y, a, "reduced" if is_reduced else "complete")


derivatives.declare("linalg_lu linalg_qr qr", saves_result=True, once=True)
derivatives.declare(
    "_lu_with_info linalg_lu_factor linalg_lu_factor_ex",
    gives_statistics=True,
    saves_result=True,
    once=True,
)
