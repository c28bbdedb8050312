"""Maxima and averages over windows, fixed or adaptive, in one to three dims."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Reduction,
    cast,
    const,
    maximum,
    minimum,
    select,
)
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.reductions import fold
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, proven, require
from lampwork.ops.symbolic.layout import Order, Sizes, dense_strides, row_major
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import Scalar, Size, choose, greatest
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, check_has_dim
from lampwork.ops.toolkit.arguments import checked_shape
from lampwork.ops.toolkit.elementwise import converted, widened
from lampwork.ops.toolkit.promotion import broadcast_to, check_shape, floating_type, working_type
from lampwork.ops.toolkit.windows import Window, image_order, patches, windows_of

# Turns the last dims of a tensor into positions and taps, with a filler where a tap misses.
Cut = Callable[[Tensor, Scalar], Tensor]


def _result_order(x: Tensor, rank: int) -> Order:
    """Also checks that `x` is channels of this rank, with or without a batch."""
    message = "pooling in {} dims cannot take an input of shape {}"
    check(x.rank - rank in (1, 2), RuntimeError, message, rank, list(x.shape))
    require(math.prod(x.shape[-rank - 1 :]) != 0, "it has an empty dim")
    return image_order(x) if x.rank == rank + 2 and rank < 3 else row_major(x.rank)


def _over_taps(kind: Reduction, x: Tensor, rank: int, order: Order | None = None) -> Tensor:
    return fold(kind, x, range(x.rank - rank, x.rank), order=order)


def _maxima(x: Tensor, rank: int, cut: Cut, order: Order) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and where it is: the first of a tie, but the last of several NaNs."""
    require(x.dtype is not BOOL, "it has no native form for bools")
    values = cut(x, -math.inf if x.dtype.is_floating else x.dtype.limits[0])
    best = _over_taps(Reduction.MAX, values, rank, order)
    sizes = x.shape[-rank:]
    steps = dense_strides(sizes)
    numbered = compute(sizes, lambda *i: sum(map(Expr.__mul__, i, steps), ZERO))
    places = broadcast_to(cut(numbered, -1), values.shape)
    ties = values.eq(best.view([*best.shape, *[1] * rank])) & (places >= 0)
    first = _over_taps(Reduction.MIN, where(ties, places, math.prod(sizes)), rank)
    last_nan = _over_taps(Reduction.MAX, where(values.isnan(), places, -1), rank)
    return best, converted(where(best.isnan(), last_nan, first), DType.INT64, order)


def _windows(
    sizes: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Window]:
    windows = windows_of(len(sizes), kernel, stride or kernel, padding, dilation)
    for window in windows:
        message = "padding of {} is more than half of a kernel of {}"
        check(window.before <= window.taps // 2, RuntimeError, message, window.before, window.taps)
    return list(map(_rounded_up, windows, sizes)) if ceil_mode else windows


def _rounded_up(window: Window, size: Size) -> Window:
    """Padded further for one last partial window, provided that it starts before the end."""
    last = (size + 2 * window.before - window.span + window.stride - 1) // window.stride
    last = last - choose(last * window.stride >= size + window.before, 1, 0)
    check(last >= 0, RuntimeError, "a window that spans {} does not fit {}", window.span, size)
    reach = last * window.stride + window.span - window.before
    return replace(window, after=greatest(reach - size, 0))


def _max_pool(rank: int, x: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    order = _result_order(x, rank)
    require(rank > 1 or x.dtype.is_floating, f"it has no native form for {x.dtype}")
    if rank == 3:
        order = image_order(x)
        require(x.rank == 5 or order == row_major(4), "its input is an unbatched view")
    windows = _windows(x.shape[-rank:], *geometry)
    for window, size in zip(windows, x.shape[-rank:], strict=True):
        require(window.before == 0 or window.dilation <= size, "a window may hold only padding")
    return _maxima(x, rank, lambda t, fill: patches(t, windows, fill), order)


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: Size | None = None,
) -> Tensor:
    if rank == 2:
        check_has_dim(x, -3)
    dtype, order, sizes = floating_type(x), _result_order(x, rank), x.shape[-rank:]
    windows = _windows(sizes, kernel, stride, padding, [1], ceil_mode)
    if rank == 3:
        fits = all(size >= window.taps for window, size in zip(windows, sizes, strict=True))
        require(fits and not dtype.is_half, "eager refuses these arguments in three dims")
    check(divisor is None or divisor != 0, RuntimeError, "the divisor cannot be zero")
    totals = _over_taps(Reduction.SUM, patches(widened(x), windows, 0), rank)

    def count(*position: Expr) -> Expr:
        result = ONE
        for window, size, index in zip(windows, sizes, position, strict=True):
            start, margin = index * window.stride - window.before, window.before * count_padding
            result *= minimum(start + window.taps, size + margin) - maximum(start, -margin)
        return cast(result, totals.dtype)

    counts = compute(totals.shape[-rank:], count) if divisor is None else divisor
    return converted(totals / counts, dtype, order)


def _adaptive_range(index: Expr, size: Size, count: Size) -> tuple[Expr, Expr]:
    return index * size // count, ((index + 1) * size + count - 1) // count


def _adaptive_patches(x: Tensor, fill: Scalar, counts: Sizes) -> Tensor:
    lead = x.rank - len(counts)
    dims = list(zip(x.shape[lead:], counts, strict=True))
    checked_shape([*x.shape[:lead], *counts])
    if all(proven(size % count == 0) for size, count in dims):
        return patches(x, [Window(n // m, n // m, 1, 0, 0) for n, m in dims], fill)

    def element(*i: Expr) -> Expr:
        inside, indices = TRUE, []
        for (size, count), index, tap in zip(dims, i[lead:], i[x.rank :], strict=False):
            start, stop = _adaptive_range(index, size, count)
            inside &= start + tap < stop
            indices.append(minimum(start + tap, size - 1))
        return select(inside, x.at(*i[:lead], *indices), fill)

    taps = [(size + 2 * count - 2) // count for size, count in dims]
    return compute([*x.shape[:lead], *counts, *taps], element)


def _output_counts(rank: int, counts: Sizes) -> Sequence[Size]:
    check(len(counts) == rank, RuntimeError, "expected {} output sizes, not {}", rank, counts)
    require(all(count > 0 for count in counts), "its output is empty")
    return checked_shape(counts)


def _adaptive_max_pool(rank: int, x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    floating_type(x)
    cut = partial(_adaptive_patches, counts=_output_counts(rank, counts))
    return _maxima(x, rank, cut, _result_order(x, rank))


def _adaptive_average_pool(rank: int, x: Tensor, counts: Sizes) -> Tensor:
    dtype, order = floating_type(x), _result_order(x, rank)
    totals = _over_taps(
        Reduction.SUM, _adaptive_patches(widened(x), 0, _output_counts(rank, counts)), rank
    )

    def count(*position: Expr) -> Expr:
        ranges = map(_adaptive_range, position, x.shape[-rank:], counts)
        return cast(math.prod((stop - start for start, stop in ranges), start=ONE), totals.dtype)

    return converted(totals / compute(counts, count), dtype, order)


def _max_pool_values(rank: int, *arguments: Any) -> Tensor:
    values = _max_pool(rank, *arguments)[0]
    return converted(values, values.dtype) if rank == 1 else values


def _max_unpool(rank: int, x: Tensor, indices: Tensor, sizes: Sizes) -> Tensor:
    dtype, order = floating_type(x), _result_order(x, rank)
    require(indices.dtype is DType.INT64, "its indices are not int64")
    check_shape("the indices", indices.shape, x.shape)
    area = math.prod(_output_counts(rank, sizes))
    canvas = compute(checked_shape([*x.shape[:-rank], area]), lambda *_: const(0, dtype))
    filled = canvas.scatter_(-1, indices.flatten(-rank), x.flatten(-rank))
    return converted(filled.unflatten(-1, sizes), dtype, order)


op("aten::max_unpool2d(Tensor self, Tensor indices, int[2] output_size) -> Tensor")(
    partial(_max_unpool, 2)
)


@op(
    "aten::max_unpool3d(Tensor self, Tensor indices, int[3] output_size, int[3] stride,"
    " int[3] padding) -> Tensor"
)
def max_unpool3d(x: Tensor, indices: Tensor, sizes: Sizes, stride: Sizes, padding: Sizes) -> Tensor:
    require(len(stride) == len(padding) == 3 and min(stride) > 0, "its window is impossible")
    return _max_unpool(3, x, indices, sizes)


for _rank in (1, 2, 3):
    _ints = f"int[{_rank}]"
    _start = f"(Tensor self, {_ints} kernel_size, {_ints}? stride=None, {_ints} padding=0"
    _maximal = f"{_start}, {_ints} dilation=1, bool ceil_mode=False)"
    op(f"aten::max_pool{_rank}d{_maximal} -> Tensor")(partial(_max_pool_values, _rank))
    op(f"aten::max_pool{_rank}d_with_indices{_maximal} -> (Tensor, Tensor)")(
        partial(_max_pool, _rank)
    )
    op(
        f"aten::avg_pool{_rank}d{_start}, bool ceil_mode=False, bool count_include_pad=True"
        f"{', int? divisor_override=None' if _rank > 1 else ''}) -> Tensor"
    )(partial(_average_pool, _rank))
    _adaptive = f"pool{_rank}d(Tensor self, {_ints} output_size)"
    op(f"aten::adaptive_max_{_adaptive} -> (Tensor, Tensor)")(partial(_adaptive_max_pool, _rank))
    op(f"aten::adaptive_avg_{_adaptive} -> Tensor", f"aten::_adaptive_avg_pool{_rank}d")(
        partial(_adaptive_average_pool, _rank)
    )


def _max_pool_pullback(rank: int, g: Cotangents, y: Sequence[Tensor], x: Tensor, *_: object) -> Any:
    """Of a tie, only the element whose index is given gets the gradient."""
    zeros = derivatives.zeros([*x.shape[:-rank], math.prod(x.shape[-rank:])], working_type(x.dtype))
    return zeros.scatter_add(-1, y[1].flatten(-rank), widened(g[0]).flatten(-rank)).view(x.shape)


for _rank in (1, 2, 3):
    derivatives.pullback(f"max_pool{_rank}d_with_indices adaptive_max_pool{_rank}d")(
        partial(_max_pool_pullback, _rank)
    )


@op(
    "aten::max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, int[2] kernel_size,"
    " int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices) -> Tensor"
)
def max_pool2d_backward(cotangent: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *geometry, indices = rest
    maxima = _max_pool(2, x, *geometry)[0]
    require(cotangent.dtype is floating_type(x), "its tensors differ in dtype")
    check_shape("the gradient", cotangent.shape, maxima.shape)
    check_shape("the indices", indices.shape, maxima.shape)
    spread = _max_pool_pullback(2, [cotangent], [maxima, indices], x)
    return converted(spread, x.dtype, _result_order(x, 2))


derivatives.declare("""
_adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d
adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
avg_pool1d avg_pool2d avg_pool3d max_pool1d_with_indices max_pool2d_with_indices
max_pool3d_with_indices max_unpool2d max_unpool3d
""")
