"""What the operators of linear algebra share: checks, layouts, and sweeps over a batch of matrices.

A factorisation is a series of steps, each of which rewrites some rows. A `Sweep` runs the steps, as
one formula for tiny matrices and as a loop for the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import prod

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, as_expr, cast, const, select
from lampwork.ir.loops.program import TINY
from lampwork.ops import host_library
from lampwork.ops.symbolic.emission import check, current, prefer_torch, require
from lampwork.ops.symbolic.layout import Order, Sizes, typical
from lampwork.ops.symbolic.primitives import (
    Element,
    accumulate,
    check_each,
    compute,
    repeat_until,
    update,
)
from lampwork.ops.symbolic.scalars import Size, greatest, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to

Matrix = tuple[Element, Size]  # `element(*batch, row, column)`, and the width.
# Given the step's number and the matrices as they stand, what each of them becomes. A new element
# may read the old one in its own place, and anything else only through `Sweep.hold`.
Step = Callable[[Expr, Sequence[Element]], Sequence[Element]]

# From this many matrices on, vectors across the batch beat vectors along short rows.
_LEAST_INTERLEAVED, _LONGEST_INTERLEAVED = 8, 12
# LAPACK is faster for a batch that leaves the cache on every step, unless the matrices are small.
_MOST_BATCH_BYTES, _FEW_ROWS = 384 * 1024, 12


class Sweep:
    """Works on matrices of `height` rows."""

    def __init__(self, batch: Sizes, height: Size, may_unroll: bool = True) -> None:
        self.batch, self.height = batch, height
        self.is_unrolled = may_unroll and isinstance(height, int) and height <= TINY

    def hold(self, extents: Sizes, element: Element) -> Element:
        """Values for each matrix, which stay as they are while the matrices change."""
        return cache(element) if self.is_unrolled else self._stored(extents, element).at

    def run(
        self,
        step: Step,
        *matrices: Matrix,
        steps: Size | None = None,
        first_row: Callable[[Size], Size] = lambda k: k,
    ) -> Sequence[Element]:
        """The matrices after some steps, by default one for each row. Step `k` leaves the rows
        before `first_row(k)` alone."""
        count = self.height if steps is None else steps
        if self.is_unrolled:
            elements = [self._by_rows(element) for element, _ in matrices]
            for k in range(count):
                elements = list(map(self._by_rows, step(const(k), elements)))
            return elements
        work = [self._stored((self.height, width), element) for element, width in matrices]
        _loop(step, work, count, first_row)
        return [x.at for x in work]

    def run_until(
        self, is_over: Callable[[Sequence[Element]], Expr], most: int, step: Step, *matrices: Matrix
    ) -> Sequence[Element]:
        """Take a step for each row, again and again. Any step may change any row."""
        work = [self._stored((self.height, width), element) for element, width in matrices]

        def sweep() -> Expr:
            _loop(step, work, self.height, lambda _: 0)
            return is_over([x.at for x in work])

        repeat_until(most, sweep)
        return [x.at for x in work]

    def _stored(self, extents: Sizes, element: Element) -> Tensor:
        return compute((*self.batch, *extents), element, self._order(extents))

    def _order(self, extents: Sizes) -> Order | None:
        """The layout that puts a long dim innermost, for the vectors."""
        rank, count = len(self.batch), len(extents)
        is_many = prod(map(typical, self.batch)) >= _LEAST_INTERLEAVED
        is_interleaved = is_many and typical(self.height) <= _LONGEST_INTERLEAVED
        if is_interleaved:
            return (*range(rank, rank + count), *range(rank))
        is_tall = count == 2 and typical(extents[0]) > 2 * typical(extents[1])
        return (*range(rank), rank + 1, rank) if is_tall else None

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


def _loop(
    step: Step, work: Sequence[Tensor], count: Size, first_row: Callable[[Size], Size]
) -> None:
    def body(k: Size, total: Size) -> Size:
        for x, new in zip(work, step(as_expr(k), [x.at for x in work]), strict=True):
            _rewrite(x, first_row(k), new)
        return total

    accumulate(count, body)


def _rewrite(x: Tensor, first: Size, new: Element) -> None:
    """Overwrite the rows from `first` on. Single columns are quicker done whole, as one vector."""
    *batch, height, width = x.shape
    start = 0 if same(width, 1) else first

    def step(*point: Expr) -> tuple[Sequence[Expr], Expr]:
        place = (*point[:-2], point[-2] + start, point[-1])
        return place, new(*place)

    update(x, (*batch, greatest(height - start, 1), width), step)


def check_matrices(a: Tensor, square: bool = False) -> None:
    require(a.dtype in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {a.dtype}")
    require(current().substitutes is None, "it has no native derivative")
    fits = a.rank >= 2 and (not square or a.shape[-1] == a.shape[-2])
    wanted = "square matrices" if square else "matrices"
    check(fits, RuntimeError, "expected {}, but the shape is {}", wanted, list(a.shape))


def leave_large_to_lapack(a: Tensor, most_row_bytes: int) -> None:
    """Sweeps are not blocked for the cache, so they win only while the matrices are small."""
    n, itemsize = a.shape[-1], a.dtype.itemsize
    is_cached = (n * itemsize <= most_row_bytes) & (a.count * itemsize <= _MOST_BATCH_BYTES)
    is_small = (n <= _FEW_ROWS) & (a.shape[-2] <= _FEW_ROWS)
    prefer_torch(unless=is_small | is_cached, reason="LAPACK is faster at this size")


def over_one_batch(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices and right-hand sides of `a @ x == b`, broadcast against each other."""
    require(a.dtype is b.dtype, "its tensors differ in dtype")
    message = "matrices of shape {} do not fit right-hand sides of shape {}"
    fits = b.rank >= 2 and b.shape[-2] == a.shape[-2]
    check(fits, RuntimeError, message, list(a.shape), list(b.shape))
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    return broadcast_to(a, (*batch, *a.shape[-2:])), broadcast_to(b, (*batch, *b.shape[-2:]))


def sweep_of(a: Tensor) -> Sweep:
    return Sweep(a.shape[:-2], a.shape[-2])


def check_numerically(extents: Sizes, holds: Element, fault: str) -> None:
    check_each(extents, holds, host_library.library.linear_algebra_error(), fault)


def column_major(shape: Sizes, element: Element) -> Tensor:
    """A result in LAPACK's layout."""
    rank = len(shape)
    return compute(shape, element, (*range(rank - 2), rank - 1, rank - 2) if rank > 1 else None)


def transposed(element: Element) -> Element:
    return lambda *point: element(*point[:-2], point[-1], point[-2])


def mirrored(x: Tensor, flag: bool = True) -> Tensor:
    require(x.rank >= 2 or not flag, "it takes a vector for a matrix")
    result: Tensor = x.transpose(-2, -1) if flag else x
    return result


def identity(dtype: DType) -> Element:
    return lambda *point: cast(point[-2].eq(point[-1]), dtype)


def upper_triangle(element: Element) -> Element:
    return lambda *point: select(point[-2] <= point[-1], element(*point), 0)


def nothing(dtype: DType) -> Tensor:
    """What stands for a result that was not asked for."""
    return compute([0], lambda _: const(0, dtype))
