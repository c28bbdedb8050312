"""Sorting, order statistics and searching. Ties keep their order, and NaN is the greatest value."""

from __future__ import annotations

from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    Expr,
    Reduction,
    as_expr,
    bitcast,
    cast,
    const,
    maximum,
    minimum,
    select,
)
from lampwork.ops import derivatives
from lampwork.ops.families.conversion import converted
from lampwork.ops.families.factories import filled
from lampwork.ops.families.reshaping import at_least, copied_as
from lampwork.ops.families.views import movedim, window
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.layout import Order, Sizes, preserved_order, stride_order
from lampwork.ops.symbolic.primitives import (
    Element,
    accumulate,
    blank,
    check_each,
    compute,
    reduce_over,
    sorted_order,
    store,
    update,
)
from lampwork.ops.symbolic.scalars import Scalar, Size, same, unwrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import equal_shapes, known_size
from lampwork.ops.toolkit.positions import position_at
from lampwork.ops.toolkit.promotion import result_type, shared_type, working_type

Pair = tuple[Tensor, Tensor]
_PAIR = "(Tensor values, Tensor indices)"
_QUANTILE_ROUNDINGS = {
    "linear": "floor", "midpoint": "floor", "lower": "floor", "higher": "ceil", "nearest": "round",
}  # fmt: skip
# In rows up to this long, counting the keys ahead of each is quicker than sorting.
_MOST_COUNTED = {DType.INT32: 32, DType.INT64: 8}
# Sifting a row by groups pays once it is this many times longer than what is wanted of it.
_SIFTED = 128


def _key(value: Expr) -> Expr:
    """An int32 or int64 that sorts as the value does."""
    if not value.dtype.is_floating:
        return cast(value, DType.INT64 if value.dtype.itemsize == 8 else DType.INT32)
    value = cast(value, working_type(value.dtype))
    bits = bitcast(value, DType.INT32 if value.dtype is DType.FLOAT32 else DType.INT64)
    largest = bits.dtype.limits[1]
    # Sign and magnitude become two's complement, in which both zeros are the same.
    magnitude = bits & largest
    return select(value.ne(value), largest, select(bits < 0, -magnitude, magnitude))


def _ranking(x: Tensor, dim: int, descending: bool, count: Size | None = None) -> Tensor:
    """The positions that sort `x` along `dim`: at least the first `count` of them."""
    rows = movedim(at_least(x, 1), [dim], [-1])

    def key(*point: Expr) -> Expr:
        return ~_key(rows.at(*point)) if descending else _key(rows.at(*point))

    *leading, length = rows.shape
    if count is not None and same(count, 1):
        order = compute(
            (*leading, 1),
            lambda *at: reduce_over(Reduction.ARGMIN, [length], partial(key, *at[:-1])),
        )
    elif isinstance(count, int) and count > 0 and decided(length >= _SIFTED * count):
        order = _least_by_groups(rows, key, count)
    else:
        order = _order(rows.shape, key, count)
    return movedim(order, [-1], [dim])


def _order(shape: Sizes, key: Element, count: Size | None = None) -> Tensor:
    """The stable ascending order of each row of keys: at least its first `count` positions."""
    keys = compute(shape, key)
    if as_expr(shape[-1]).high > _MOST_COUNTED[keys.dtype]:
        return sorted_order(converted(keys, DType.INT64), count)

    def rank(*point: Expr) -> Expr:
        def is_ahead(k: Expr) -> Expr:
            own, other = keys.at(*point), keys.at(*point[:-1], k)
            return cast((other < own) | (other.eq(own) & (k < point[-1])), keys.dtype)

        return reduce_over(Reduction.SUM, shape[-1:], is_ahead)

    ranks, order = compute(shape, rank), blank(shape, DType.INT64)
    update(order, shape, lambda *at: ((*at[:-1], position_at(ranks, *at)), at[-1]), [-1])
    return order


def _least_by_groups(rows: Tensor, key: Element, count: int) -> Tensor:
    """The least keys lie in the groups whose own least come first, or past the last whole group.
    So a long row is read once, by an ordinary reduction, and little is left to sort."""
    *leading, length = rows.shape
    # A width that suited one symbolic length would need a guard, and a compilation for others.
    width = 1 << (length // count).bit_length() // 2 if isinstance(length, int) else _SIFTED // 4
    groups = length // width

    def least(*point: Expr) -> Expr:
        return reduce_over(
            Reduction.MIN, [width], lambda k: key(*point[:-1], point[-1] * width + k)
        )

    # It is computed in the order of the memory that it reads.
    minima = compute((*leading, groups), least, stride_order(rows.strides))
    best = _order(minima.shape, minima.at, count)
    by_position = _order((*leading, count), best.at)

    def start(*point: Expr) -> Expr:
        """Of the chosen groups in their order, so that the first of a tie still wins."""
        chosen = position_at(by_position, *point[:-1], minimum(point[-1], count - 1))
        return select(point[-1] < count, position_at(best, *point[:-1], chosen), groups) * width

    starts = compute((*leading, count + 1), start)

    def candidate(*point: Expr) -> Expr:
        position = position_at(starts, *point[:-1]) + point[-1]
        found = cast(key(*point[:-2], minimum(position, length - 1)), DType.INT64)
        return select(position < length, found, DType.INT64.limits[1])

    candidates = compute((*leading, count + 1, width), candidate).flatten(-2)
    picks = _order(candidates.shape, candidates.at, count)

    def position(*point: Expr) -> Expr:
        pick = position_at(picks, *point)
        return position_at(starts, *point[:-1], pick // width) + pick % width

    return compute((*leading, count), position)


def _picked(x: Tensor, dim: int, positions: Tensor, order: Order | None = None) -> Pair:
    """The elements at positions that are known to be in range, and those positions."""
    if x.rank == 0:
        return compute((), x.at), compute((), lambda: const(0))
    values = compute(
        positions.shape, lambda *at: x.at(*replaced(at, dim, position_at(positions, *at))), order
    )
    return values, compute(positions.shape, positions.at, order)


@op(f"aten::sort(Tensor self, int dim=-1, bool descending=False) -> {_PAIR}")
def sort(x: Tensor, dim: Size, descending: bool) -> Pair:
    dim = wrap_dim(dim, x.rank)
    return _picked(x, dim, _ranking(x, dim, descending), preserved_order(x.shape, x.strides))


@op(
    f"aten::sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> {_PAIR}"
)
def stable_sort(x: Tensor, stable: bool | None, dim: Size, descending: bool) -> Pair:
    return sort(x, dim, descending)


@op("aten::argsort(Tensor self, int dim=-1, bool descending=False, bool stable=False) -> Tensor")
def argsort(x: Tensor, dim: Size, descending: bool, stable: bool) -> Tensor:
    return sort(x, dim, descending)[1]


@op(
    "aten::argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor"
)
def stable_argsort(x: Tensor, stable: bool, dim: Size, descending: bool) -> Tensor:
    return sort(x, dim, descending)[1]


@op("aten::msort(Tensor self) -> Tensor")
def msort(x: Tensor) -> Tensor:
    return sort(x, 0, False)[0]


@op(f"aten::topk(Tensor self, int k, int dim=-1, bool largest=True, bool sorted=True) -> {_PAIR}")
def topk(x: Tensor, k: Size, dim: Size, largest: bool, in_order: bool) -> Pair:
    require(x.dtype is not BOOL, "it has no native form for torch.bool")
    require(in_order or same(k, 1), "eager's order for an unsorted result is its own")
    dim = wrap_dim(dim, x.rank)
    size = at_least(x, 1).shape[dim]
    check((k >= 0) & (k <= size), RuntimeError, "a dim of size {} has no top {}", size, k)
    return _picked(x, dim, window(_ranking(x, dim, largest, k), dim, 0, known_size(k)))


def _statistic(x: Tensor, dim: int, ranks: Tensor, keepdim: bool) -> Pair:
    """The element of each row that has the place given in `ranks` when the row is sorted."""
    positions, _ = _picked(_ranking(x, dim, False), dim, ranks)
    values, positions = _picked(x, dim, positions)
    if keepdim or x.rank == 0:
        return values, positions
    return values.squeeze(dim), positions.squeeze(dim)


def _row_length(x: Tensor, dim: int) -> Size:
    require(x.dtype is not BOOL, "it has no native form for torch.bool")
    size = at_least(x, 1).shape[dim]
    check(size > 0, IndexError, "dim {} is empty, and has no element to pick", dim)
    return size


@op(f"aten::kthvalue(Tensor self, int k, int dim=-1, bool keepdim=False) -> {_PAIR}")
def kthvalue(x: Tensor, k: Size, dim: Size, keepdim: bool) -> Pair:
    dim = wrap_dim(dim, x.rank)
    size = _row_length(x, dim)
    check((k >= 1) & (k <= size), RuntimeError, "a dim of size {} has no element {}", size, k)
    return _statistic(
        x, dim, compute(replaced(x.shape, dim, 1), lambda *_: as_expr(k - 1)), keepdim
    )


def _define_median(name: str, skips_nan: bool) -> None:
    @op(f"aten::{name}.dim(Tensor self, int dim, bool keepdim=False) -> {_PAIR}")
    def median(x: Tensor, dim: Size, keepdim: bool) -> Pair:
        along = wrap_dim(dim, x.rank)
        size, rows = _row_length(x, along), converted(at_least(x, 1), working_type(x.dtype))

        def rank(*point: Expr) -> Expr:
            def is_number(k: Expr) -> Expr:
                value = rows.at(*replaced(point, along, k))
                return cast(value.eq(value), DType.INT64)

            numbers = reduce_over(Reduction.SUM, (size,), is_number)
            middle = maximum(numbers - 1, 0) >> 1
            return middle if skips_nan else select(numbers < size, numbers, middle)

        return _statistic(x, along, compute(replaced(rows.shape, along, 1), rank), keepdim)

    @op(f"aten::{name}(Tensor self) -> Tensor")
    def overall(x: Tensor) -> Tensor:
        require(x.count > 0, "its tensor is empty")
        return median(copied_as(x, (x.count,)), 0, False)[0]


_define_median("median", False)
_define_median("nanmedian", True)


def _define_quantile(name: str, skips_nan: bool) -> None:
    @op(
        f"aten::{name}(Tensor self, Operand q, int? dim=None, bool keepdim=False, *,"
        ' str interpolation="linear") -> Tensor'
    )
    def quantile(x: Tensor, q: Any, dim: Size | None, keepdim: bool, how: str) -> Tensor:
        require(x.dtype in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {x.dtype}")
        check(how in _QUANTILE_ROUNDINGS, RuntimeError, "there is no interpolation {!r}", how)
        check(x.count > 0, RuntimeError, "an empty tensor has no quantiles")
        outside = "a quantile must lie between 0 and 1"
        if not isinstance(q, Tensor):
            check((q >= 0) & (q <= 1), RuntimeError, outside)
            q = filled((), q, x.dtype)
        shared_type(x, q)
        check(q.rank <= 1, RuntimeError, "the quantiles must have at most 1 dim")
        check_each(q.shape, lambda *i: (q.at(*i) >= 0) & (q.at(*i) <= 1), RuntimeError, outside)
        dims = range(x.rank) if dim is None else [wrap_dim(dim, x.rank)]
        rows = x.flatten() if dim is None else movedim(at_least(x, 1), [dim], [-1])
        rows, last = sort(rows, -1, False)[0], rows.shape[-1] - 1
        check(last < 1 << 24, RuntimeError, "a row of {} elements is too long to rank", last + 1)
        gaps = rows.isnan().sum(-1, keepdim=True)
        ranks = q * (last - gaps).clamp(min=0) if skips_nan else (gaps > 0).where(last, q * last)
        below = getattr(ranks, _QUANTILE_ROUNDINGS[how])()
        values = rows.gather(-1, below.to(DType.INT64))
        if how in ("linear", "midpoint"):
            above = rows.gather(-1, ranks.ceil().to(DType.INT64))
            values = values.lerp(above, ranks - below if how == "linear" else 0.5)
        shape = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims]
        values = copied_as(values, (*shape, *q.shape))
        return movedim(values, [-1], [0]) if q.rank else values


_define_quantile("quantile", False)
_define_quantile("nanquantile", True)


def _search(rows: Tensor, values: Tensor, right: bool, dtype: DType) -> Tensor:
    """Bisect as eager does, so that even rows that are not sorted give its answer."""
    size = rows.shape[-1]
    low, high = (compute(values.shape, lambda *_, end=end: as_expr(end)) for end in (0, size))

    def halve(_: Size, total: Size) -> Size:
        def bounds(*point: Expr) -> tuple[Expr, Expr]:
            start, end, value = low.at(*point), high.at(*point), values.at(*point)
            middle = (start + end) >> 1
            probe = rows.at(*point[: rows.rank - 1], minimum(cast(middle, INDEX), size - 1))
            onward = (start < end) & ~(probe > value if right else probe >= value)
            return select(onward, middle + 1, start), select(onward, end, middle)

        lows = compute(values.shape, lambda *point: bounds(*point)[0])
        highs = compute(values.shape, lambda *point: bounds(*point)[1])
        store(low, lows)
        store(high, highs)
        return total

    accumulate(sum(size >= 1 << bit for bit in range(as_expr(size).high.bit_length())[:63]), halve)
    return converted(low, dtype)


@op(
    "aten::searchsorted(Tensor sorted_sequence, Operand self, *, bool out_int32=False,"
    " bool right=False, str? side=None, Tensor? sorter=None) -> Tensor"
)
def searchsorted(
    rows: Tensor,
    values: Tensor | Scalar,
    narrow: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    message = "side must be 'left' or 'right', and agree with `right`; it is {!r}"
    check(side in (None, "right") or (side == "left" and not right), RuntimeError, message, side)
    dtype = result_type(rows, values)
    require(dtype is not BOOL, "it has no native form for torch.bool")
    if not isinstance(values, Tensor):
        number = unwrap(values)
        values = compute((), lambda: number)
    fits = rows.rank == 1 or (
        rows.rank == values.rank > 1 and equal_shapes(rows.shape[:-1], values.shape[:-1])
    )
    message = "rows of shape {} cannot be searched for values of shape {}"
    check(fits, RuntimeError, message, list(rows.shape), list(values.shape))
    if sorter is not None:
        suits = sorter.dtype is DType.INT64 and equal_shapes(sorter.shape, rows.shape)
        check(suits, RuntimeError, "a sorter must be int64, with the shape of the rows")
        rows = rows.gather(-1, sorter)
    rows, values = (converted(converted(x, dtype), working_type(dtype)) for x in (rows, values))
    return _search(rows, values, right or side == "right", DType.INT32 if narrow else DType.INT64)


@op(
    "aten::bucketize(Operand self, Tensor boundaries, *, bool out_int32=False, bool right=False)"
    " -> Tensor"
)
def bucketize(values: Tensor | Scalar, boundaries: Tensor, narrow: bool, right: bool) -> Tensor:
    check(boundaries.rank == 1, RuntimeError, "the boundaries must have 1 dim")
    return searchsorted(boundaries, values, narrow, right)


derivatives.declare("kthvalue msort sort topk")
