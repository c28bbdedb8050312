"""Operators that count or list things, so that the size of their result depends on data."""

from __future__ import annotations

import math
import operator
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    TRUE,
    Expr,
    Op,
    Reduction,
    as_expr,
    cast,
    maximum,
    minimum,
    select,
)
from lampwork.ops import derivatives
from lampwork.ops.families.factories import factory, filled
from lampwork.ops.families.gathering import index_select, nonzero
from lampwork.ops.families.joining import cat, meshgrid, stack
from lampwork.ops.families.reshaping import copied_as
from lampwork.ops.families.scattering import index_add_, index_copy_
from lampwork.ops.families.sorting import sort
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import (
    accumulate,
    compute,
    cumulative,
    read_scalar,
    reduce_over,
    store,
)
from lampwork.ops.symbolic.scalars import MAX_SIZE, Scalar, Size, choose, greatest, least
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import checked_shape, equal_shapes
from lampwork.ops.toolkit.positions import INDEX_TYPES, position_at, true_positions
from lampwork.ops.toolkit.promotion import working_type

Triple = tuple[Tensor, Tensor, Tensor]
_EXTRAS = "bool return_inverse=False, bool return_counts=False"
_EXTREMES = Reduction.MIN, Reduction.MAX
_MOST_COMBINED = 8  # The grid of all candidates has this many dims.


def _runs(x: Tensor, inverse: bool) -> Triple:
    """Of the runs of equal neighbours along the first dim: their values, the run of each element
    if `inverse` is asked for, and their lengths."""

    def differs(i: Expr, *rest: Expr) -> Expr:
        own, before = (x.at(at, *rest) for at in (i, maximum(i - 1, 0)))
        return cast(own, working_type(x.dtype)).ne(cast(before, working_type(x.dtype)))

    def starts_run(i: Expr) -> Expr:
        return i.eq(0) | reduce_over(Reduction.MAX, x.shape[1:], partial(differs, i))

    firsts = compute(x.shape[:1], starts_run)
    starts = true_positions(firsts)
    lengths = cat([starts, filled((1,), x.shape[0], DType.INT64)], 0).diff()
    runs = firsts.cumsum(0) - 1 if inverse else firsts
    return index_select(x, 0, starts), runs, lengths


def _if_asked(x: Tensor, asked: bool) -> Tensor:
    return x if asked else filled((0,), 0, DType.INT64)


def _lexicographic_order(rows: Tensor) -> Tensor:
    """By a stable sort on each column in turn, from the last."""
    count, width = rows.shape
    order = compute([count], lambda i: i)

    def sort_by_column(step: Size, total: Size) -> Size:
        keys = compute([count], lambda i: rows.at(position_at(order, i), width - 1 - step))
        store(order, index_select(order, 0, sort(keys, 0, False)[1]))
        return total

    accumulate(width, sort_by_column)
    return order


def _unique_slices(x: Tensor, dim: Size, sorts: bool) -> Triple:
    """Eager gives all three results, whichever are asked for."""
    require(x.rank > 0 and x.count > 0, "it has no slices, or they are empty")
    slices = x.movedim(dim, 0)
    rows = copied_as(slices, (slices.shape[0], math.prod(slices.shape[1:])))
    if sorts:
        order = _lexicographic_order(rows)
        values, runs, lengths = _runs(index_select(rows, 0, order), True)
        runs = index_copy_(filled(runs.shape, 0, DType.INT64), 0, order, runs)
    else:
        values, runs, lengths = _runs(rows, True)
    return values.view([values.shape[0], *slices.shape[1:]]).movedim(0, dim), runs, lengths


@op(
    f"aten::unique_dim(Tensor self, int dim, bool sorted=True, {_EXTRAS})"
    " -> (Tensor, Tensor, Tensor)"
)
def unique_dim(x: Tensor, dim: Size, *_: bool) -> Triple:
    return _unique_slices(x, dim, True)


@op(f"aten::unique_consecutive(Tensor self, {_EXTRAS}, int? dim=None) -> (Tensor, Tensor, Tensor)")
def unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: Size | None) -> Triple:
    if dim is not None:
        return _unique_slices(x, dim, False)
    values, runs, lengths = _runs(copied_as(x, (x.count,)), inverse)
    return values, _if_asked(copied_as(runs, x.shape), inverse), _if_asked(lengths, counts)


@op(f"aten::_unique2(Tensor self, bool sorted=True, {_EXTRAS}) -> (Tensor, Tensor, Tensor)")
def unique(x: Tensor, in_order: bool, inverse: bool, counts: bool) -> Triple:
    ascending, order = sort(copied_as(x, (x.count,)), 0, False)
    values, runs, lengths = _runs(ascending, inverse)
    if inverse:
        runs = index_copy_(filled(runs.shape, 0, DType.INT64), 0, order, runs)
    return values, _if_asked(copied_as(runs, x.shape), inverse), _if_asked(lengths, counts)


@op("aten::bincount(Tensor self, Tensor? weights=None, int minlength=0) -> Tensor")
def bincount(x: Tensor, weights: Tensor | None, fewest: Size) -> Tensor:
    require(x.dtype.is_integer, f"it has no native form for {x.dtype}")
    check(x.rank == 1, RuntimeError, "bincount takes 1 dim, not {}", x.rank)
    check(fewest >= 0, RuntimeError, "the number of bins cannot be {}", fewest)
    bins = x.to(DType.INT64)
    lowest = read_scalar(reduce_over(Reduction.MIN, x.shape, bins.at))
    check(lowest >= 0, RuntimeError, "{} has no bin, since it is negative", lowest)
    highest = read_scalar(minimum(reduce_over(Reduction.MAX, x.shape, bins.at), MAX_SIZE))
    if weights is None:
        weights = filled(x.shape, 1, DType.INT64)
    else:
        require(x.count > 0, "its tensor is empty")
        check(equal_shapes(weights.shape, x.shape), RuntimeError, "each element needs one weight")
        weights = weights if weights.dtype is DType.FLOAT32 else weights.to(DType.FLOAT64)
    totals = filled(checked_shape([greatest(highest + 1, fewest)]), 0, weights.dtype)
    return index_add_(totals, 0, bins, weights, 1)


@op("aten::histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor")
def histc(x: Tensor, bins: Size, first: Scalar, last: Scalar) -> Any:
    dtype = x.dtype
    require(dtype in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {dtype}")
    check(bins > 0, RuntimeError, "there must be more than {} bins", bins)
    if first == last and x.count > 0:
        first, last = (read_scalar(reduce_over(kind, x.shape, x.at)) for kind in _EXTREMES)
    margin = choose(first == last, 1, 0)
    first, last = first - margin, last + margin
    is_range = (first < last) & (abs(first) < math.inf) & (abs(last) < math.inf)
    check(is_range, RuntimeError, "[{}, {}] is not a finite range", first, last)
    low, high, flat = as_expr(first, dtype), as_expr(last, dtype), copied_as(x, (x.count,))

    def bin_of(i: Expr) -> Expr:
        """One more bin takes what lies outside."""
        value = flat.at(i)
        is_inside = (value >= low) & (value <= high)
        place = select(is_inside, (value - low) * bins / (high - low), 0)
        return select(is_inside, minimum(maximum(cast(place, INDEX), 0), bins - 1), bins)

    totals = filled(checked_shape([bins + 1]), 0, DType.INT64)
    index_add_(totals, 0, compute(flat.shape, bin_of), filled(flat.shape, 1, DType.INT64), 1)
    return totals.narrow(0, 0, bins).to(dtype)


@op("aten::mode(Tensor self, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)")
def mode(x: Tensor, dim: Size, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, and the last place that holds it."""
    dim = wrap_dim(dim, x.rank)
    if x.rank == 0:
        return compute((), x.at), filled((), 0, DType.INT64)
    check(x.shape[dim] > 0, IndexError, "dim {} is empty, and has no element to pick", dim)
    values, order = sort(x, dim, False)

    def start_of_run(*point: Expr) -> Expr:
        before = replaced(point, dim, maximum(point[dim] - 1, 0))
        own, other = (cast(values.at(*at), working_type(x.dtype)) for at in (point, before))
        return cast(select(own.eq(other), 0, point[dim]), DType.INT64)

    starts = cumulative(Op.MAX, x.shape, dim, start_of_run, DType.INT64)
    lengths = compute(x.shape, lambda *point: point[dim] - position_at(starts, *point))
    end = lengths.argmax(dim, True)
    value, index = (y.gather(dim, end) for y in (values, order))
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


@op("aten::nonzero_static(Tensor self, *, int size, int fill_value=-1) -> Tensor")
def nonzero_static(x: Tensor, size: Size, fill: Scalar) -> Tensor:
    found, result = nonzero(x), filled(checked_shape((size, x.rank)), fill, DType.INT64)
    kept = least(found.shape[0], result.shape[0])
    result.narrow(0, 0, kept).copy_(found.narrow(0, 0, kept))
    return result


def _define_triangle_indices(name: str) -> None:
    @factory(f"{name}_indices(int row, int col, int offset=0")
    def indices(rows: Size, columns: Size, offset: Size, dtype: DType | None) -> Tensor:
        require(dtype in (None, *INDEX_TYPES), f"it has no native form for {dtype}")
        inside = getattr(filled(checked_shape((rows, columns)), True, BOOL), name)(offset)
        pairs: Tensor = nonzero(inside).t().to(dtype)
        return pairs


_define_triangle_indices("tril")
_define_triangle_indices("triu")


@op("aten::combinations(Tensor self, int r=2, bool with_replacement=False) -> Tensor")
def combinations(x: Tensor, length: Size, repeats: bool) -> Tensor:
    check(x.rank == 1, RuntimeError, "combinations takes 1 dim, not {}", x.rank)
    check(length >= 0, RuntimeError, "a combination cannot have {} elements", length)
    require(length <= _MOST_COMBINED, f"it combines more than {_MOST_COMBINED} elements")
    if length == 0:
        return filled((0,), 0, x.dtype)
    grids = meshgrid([x] * length, "ij")

    def ascends(*point: Expr) -> Expr:
        steps = (a <= b if repeats else a < b for a, b in pairwise(point))
        return reduce(operator.and_, steps, TRUE)

    chosen = nonzero(compute(grids[0].shape, ascends))
    return stack([index_select(x, 0, column) for column in chosen.unbind(1)], 1)


derivatives.declare("combinations")
