"""Gaussian elimination, Cholesky's method and substitution, over a batch of matrices.

Each takes one step for each row `k`: it settles that row, and takes a multiple of it from each row
below. A `Sweep` runs the steps, as one formula for tiny matrices and as a loop for the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import prod

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, Expr, Op, Reduction, apply, as_expr, cast, const, select
from lampwork.ir.loops.program import TINY
from lampwork.ops.symbolic.layout import Order, Sizes, typical
from lampwork.ops.symbolic.primitives import Element, accumulate, compute, reduce_over, update
from lampwork.ops.symbolic.scalars import Size, greatest, same
from lampwork.ops.symbolic.tensor import Tensor

# Given the row and the matrices as they stand, what each of them becomes. A new element may read
# the old one in its own place, and anything else only through `Sweep.hold`.
Step = Callable[[Expr, Sequence[Element]], Sequence[Element]]

# From this many matrices on, vectors across the batch beat vectors along short rows.
_LEAST_INTERLEAVED, _LONGEST_INTERLEAVED = 8, 12


class Sweep:
    """Works on matrices of `height` rows, each given as `element(*batch, row, column)`."""

    def __init__(self, batch: Sizes, height: Size) -> None:
        self.batch, self.height = batch, height
        self.is_unrolled = isinstance(height, int) and height <= TINY

    def hold(self, extents: Sizes, element: Element) -> Element:
        """Values for each matrix, which stay as they are while the matrices change."""
        if self.is_unrolled:
            return cache(element)
        return compute((*self.batch, *extents), element, self._order(len(extents))).at

    def run(self, step: Step, *matrices: tuple[Element, Size]) -> Sequence[Element]:
        """The matrices, each given with its width, after a step for every row."""
        if self.is_unrolled:
            elements = [self._by_rows(element) for element, _ in matrices]
            for k in range(self.height):
                elements = list(map(self._by_rows, step(const(k), elements)))
            return elements
        work = [
            compute((*self.batch, self.height, width), element, self._order(2))
            for element, width in matrices
        ]

        def body(k: Size, total: Size) -> Size:
            for x, new in zip(work, step(as_expr(k), [x.at for x in work]), strict=True):
                _rewrite(x, k, new)
            return total

        accumulate(self.height, body)
        return [x.at for x in work]

    def _order(self, count: int) -> Order | None:
        rank = len(self.batch)
        is_many = prod(map(typical, self.batch)) >= _LEAST_INTERLEAVED
        is_interleaved = is_many and typical(self.height) <= _LONGEST_INTERLEAVED
        return (*range(rank, rank + count), *range(rank)) if is_interleaved else None

    def _by_rows(self, element: Element) -> Element:
        """A row chosen at run time is a choice among formulas, so that all stay in registers."""

        @cache
        def at(*point: Expr) -> Expr:
            *batch, i, j = point
            if i.is_const:
                return element(*point)
            chosen = at(*batch, const(0), j)
            for row in range(1, self.height):
                chosen = select(i.eq(row), at(*batch, const(row), j), chosen)
            return chosen

        return at


def _rewrite(x: Tensor, first: Size, new: Element) -> None:
    """Overwrite the rows from `first` on. Single columns are quicker done whole, as one vector."""
    *batch, height, width = x.shape
    start = 0 if same(width, 1) else first

    def step(*point: Expr) -> tuple[Sequence[Expr], Expr]:
        place = (*point[:-2], point[-2] + start, point[-1])
        return place, new(*place)

    update(x, (*batch, greatest(height - start, 1), width), step)


def _reduced(k: Expr, old: Element, settled: Element, multiple: Element) -> Element:
    """`old` with row `k` replaced by `settled`, and a multiple of that taken from those below."""

    def element(*point: Expr) -> Expr:
        *b, i, j = point
        below = old(*point) - multiple(*b, i) * settled(*b, j)
        return select(i < k, old(*point), select(i.eq(k), settled(*b, j), below))

    return element


def eliminate(sweep: Sweep, a: Element, *sides: tuple[Element, Size]) -> Sequence[Element]:
    """An upper triangle with the determinant of `a`, and right-hand sides that give the same
    solutions with it. What lies below the diagonal means nothing."""
    n = sweep.height
    matrices = ((a, n), *sides)

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        pivot_row = _pivot_row(sweep, k, current[0])

        def exchange(x: Element, width: Size) -> tuple[Element, Element]:
            rising = sweep.hold([width], lambda *p: x(*p[:-1], pivot_row(*p[:-1]), p[-1]))
            # Negating the row that makes way keeps the determinant's sign.
            sinking = sweep.hold([width], lambda *p: -x(*p[:-1], k, p[-1]))

            def exchanged(*point: Expr) -> Expr:
                *b, i, j = point
                return select(i.eq(pivot_row(*b)), sinking(*b, j), x(*point))

            return exchanged, rising

        pairs = [exchange(x, width) for x, (_, width) in zip(current, matrices, strict=True)]
        exchanged, top = pairs[0]

        def ratio(*point: Expr) -> Expr:
            pivot = top(*point[:-1], k)
            return exchanged(*point, k) / select(pivot.eq(0), 1, pivot)

        multiple = sweep.hold([n], ratio)
        return [_reduced(k, *pair, multiple) for pair in pairs]

    return sweep.run(step, *matrices)


def _pivot_row(sweep: Sweep, k: Expr, a: Element) -> Element:
    """The first row from `k` on with the greatest magnitude in column `k`, or with a NaN."""
    n = sweep.height

    def find(*b: Expr) -> Expr:
        def magnitude(i: Expr) -> Expr:
            return select(i < k, -1, abs(a(*b, i, k)))

        peak = reduce_over(Reduction.MAX, [n], magnitude)

        def candidate(i: Expr) -> Expr:
            is_peak = magnitude(i).eq(peak) | magnitude(i).ne(magnitude(i))
            return select(is_peak, cast(i, DType.INT32), cast(as_expr(n - 1), DType.INT32))

        return reduce_over(Reduction.MIN, [n], candidate)

    row = sweep.hold([], find)
    return lambda *b: cast(row(*b), INDEX)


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
    sweep: Sweep, triangle: Element, side: Element, width: Size, upper: bool, unit: bool = False
) -> Element:
    """The `x` for which `triangle @ x` is `side`. A `unit` triangle has ones on its diagonal."""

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

    return in_order(sweep.run(step, (in_order(side), width))[0])
