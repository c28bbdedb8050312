"""Gaussian elimination, Cholesky's method and substitution, over a batch of matrices.

Each takes one step for each row `k`: it settles that row, and takes a multiple of it from each row
below.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, ZERO, Expr, Op, Reduction, apply, as_expr, cast, const, select
from lampwork.ops.symbolic.primitives import Element, compute, reduce_over
from lampwork.ops.symbolic.scalars import Size, least
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.matrices import Matrix, Sweep

INT32 = DType.INT32


class Elimination(NamedTuple):
    factors: Element  # The upper triangle, and below the diagonal the multiples that were taken.
    pivots: Element  # For each step, the row that it exchanged its own with, as an int32.
    sides: Sequence[Element]  # They give the same solutions with the upper triangle.


def _reduced(k: Expr, old: Element, settled: Element, multiple: Element) -> Element:
    """`old` with row `k` replaced by `settled`, and a multiple of that taken from those below."""

    def element(*point: Expr) -> Expr:
        *b, i, j = point
        below = old(*point) - multiple(*b, i) * settled(*b, j)
        return select(i < k, old(*point), select(i.eq(k), settled(*b, j), below))

    return element


def _exchange(sweep: Sweep, k: Expr, other: Element, matrix: Matrix) -> tuple[Element, Element]:
    """The matrix with row `k` in the place of the `other`, and that row as it was."""
    x, width = matrix
    rising = sweep.hold([width], lambda *p: x(*p[:-1], cast(other(*p[:-1]), INDEX), p[-1]))
    sinking = sweep.hold([width], lambda *p: x(*p[:-1], k, p[-1]))

    def exchanged(*point: Expr) -> Expr:
        *b, i, j = point
        return select(i.eq(cast(other(*b), INDEX)), sinking(*b, j), x(*point))

    return exchanged, rising


def eliminate(sweep: Sweep, a: Matrix, *sides: Matrix) -> Elimination:
    """The LU factorisation with partial pivoting, as LAPACK's `getrf` gives it."""
    widths = [width for _, width in (a, *sides)]

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        pivots, *matrices = current
        pivot_row = _pivot_row(sweep, k, matrices[0])
        pairs = [_exchange(sweep, k, pivot_row, x) for x in zip(matrices, widths, strict=True)]
        exchanged, top = pairs[0]

        def ratio(*point: Expr) -> Expr:
            pivot = top(*point[:-1], k)
            return exchanged(*point, k) / select(pivot.eq(0), 1, pivot)

        multiple = sweep.hold([sweep.height], ratio)
        reduced, *rest = (_reduced(k, *pair, multiple) for pair in pairs)

        def factors(*point: Expr) -> Expr:
            *b, i, j = point
            lower = select(j < k, exchanged(*point), multiple(*b, i))
            return select((i > k) & (j <= k), lower, reduced(*point))

        def noted(*point: Expr) -> Expr:
            return select(point[-2].eq(k), pivot_row(*point[:-2]), pivots(*point))

        return [noted, factors, *rest]

    no_pivots: Matrix = (lambda *_: const(0, INT32)), 1
    pivots, factors, *rest = sweep.run(step, no_pivots, a, *sides, steps=least(sweep.height, a[1]))
    return Elimination(factors, lambda *point: pivots(*point, ZERO), rest)


def _pivot_row(sweep: Sweep, k: Expr, a: Element) -> Element:
    """The first row from `k` on with the greatest magnitude in column `k`, or with a NaN."""
    n = sweep.height

    def find(*b: Expr) -> Expr:
        def magnitude(i: Expr) -> Expr:
            return select(i < k, -1, abs(a(*b, i, k)))

        peak = reduce_over(Reduction.MAX, [n], magnitude)

        def candidate(i: Expr) -> Expr:
            is_peak = magnitude(i).eq(peak) | magnitude(i).ne(magnitude(i))
            return select(is_peak, cast(i, INT32), cast(as_expr(n - 1), INT32))

        return reduce_over(Reduction.MIN, [n], candidate)

    return sweep.hold([], find)


def row_order(sweep: Sweep, pivots: Element, count: Size) -> Tensor:
    """For each place, the row that is there after the first `count` exchanges."""

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        exchanged, rising = _exchange(sweep, k, lambda *b: pivots(*b, k), (current[0], 1))
        return [lambda *p: select(p[-2].eq(k), rising(*p[:-2], p[-1]), exchanged(*p))]

    (order,) = sweep.run(step, (lambda *point: cast(point[-2], INT32), 1), steps=count)
    return compute((*sweep.batch, sweep.height), lambda *point: order(*point, ZERO))


def first_fault(
    sweep: Sweep, matrix: Element, count: Size, holds: Callable[[Expr], Expr]
) -> Tensor:
    """LAPACK's `info`: the first place on the diagonal that fails, counting from 1, or else 0."""
    diagonal = compute((*sweep.batch, count), lambda *point: matrix(*point, point[-1]))
    none = const(INT32.limits[1], INT32)

    def find(*b: Expr) -> Expr:
        def place(i: Expr) -> Expr:
            return select(holds(diagonal.at(*b, i)), none, cast(i + 1, INT32))

        first = reduce_over(Reduction.MIN, [count], place)
        return select(first.eq(none), 0, first)

    return compute(sweep.batch, find)


def cholesky_factor(sweep: Sweep, a: Element) -> Element:
    """The upper triangle `u` for which `u.T @ u` has the upper triangle of `a`. If there is none,
    some element of its diagonal is not positive."""

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        (x,) = current

        def scaled(*point: Expr) -> Expr:
            *b, j = point
            root = apply(Op.SQRT, x(*b, k, k))
            return select(j < k, 0, select(j.eq(k), root, x(*b, k, j) / root))

        row = sweep.hold([sweep.height], scaled)
        return [_reduced(k, x, row, row)]

    return sweep.run(step, (a, sweep.height))[0]


def substitute(
    sweep: Sweep, triangle: Element, side: Matrix, upper: bool, unit: bool = False
) -> Element:
    """The `x` for which `triangle @ x` is `side`. A `unit` triangle has ones on its diagonal."""
    given, width = side

    def place(i: Expr) -> Expr:
        return as_expr(sweep.height - 1) - i if upper else i

    def in_order(x: Element) -> Element:
        return lambda *point: x(*point[:-2], place(point[-2]), point[-1])

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        (x,) = current

        def column(*point: Expr) -> Expr:
            return in_order(triangle)(*point, place(k))

        def solved(*point: Expr) -> Expr:
            *b, j = point
            return x(*b, k, j) if unit else x(*b, k, j) / column(*b, k)

        return [_reduced(k, x, sweep.hold([width], solved), column)]

    return in_order(sweep.run(step, (in_order(given), width))[0])
