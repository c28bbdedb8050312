"""Resizing by nearest, linear and cubic interpolation, and sampling at given points."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    INDEX,
    Expr,
    Op,
    Reduction,
    apply,
    as_expr,
    cast,
    const,
    maximum,
    minimum,
    select,
)
from lampwork.ops import derivatives
from lampwork.ops.symbolic.emission import check, current, decided, require
from lampwork.ops.symbolic.layout import Sizes, suggested_order
from lampwork.ops.symbolic.primitives import compute, reduce_over
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, greatest, least, wrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced
from lampwork.ops.toolkit.arguments import checked_shape
from lampwork.ops.toolkit.elementwise import converted, widened
from lampwork.ops.toolkit.positions import position_at
from lampwork.ops.toolkit.promotion import check_shape, floating_type

_CUBIC, _SMOOTH_CUBIC = -0.75, -0.5  # The slopes that the cubic kernels have at one.

Taps = list[tuple[Expr, Expr]]  # Indices, which may be out of range, with their weights.


@dataclass(frozen=True, slots=True)
class Stretch:
    """How one dim is resized. `factor` is the caller's own, which sizes only approximate."""

    old: Size
    new: Size
    factor: Scalar | None
    align_corners: bool

    def step(self, dtype: DType) -> Expr:
        """The distance between outputs, rounded as eager rounds it."""
        if self.align_corners:
            return as_expr(self.old - 1, dtype) / as_expr(greatest(self.new - 1, 1), dtype)
        by_sizes = as_expr(self.old, dtype) / as_expr(self.new, dtype)
        if self.factor is None:
            return by_sizes
        factor = as_expr(self.factor, FLOAT)
        return select(factor > 0, cast(1 / factor, dtype), by_sizes)

    def source(self, index: Expr, dtype: DType) -> Expr:
        position = cast(index, dtype)
        if self.align_corners:
            return self.step(dtype) * position
        return self.step(dtype) * (position + 0.5) - 0.5


def _within(index: Expr, size: Size) -> Expr:
    return minimum(maximum(index, 0), size - 1)


def _split(position: Expr) -> tuple[Expr, Expr]:
    whole = apply(Op.FLOOR, position)
    return cast(whole, INDEX), position - whole


def _linear_taps(position: Expr) -> Taps:
    index, part = _split(position)
    return [(index, 1 - part), (index + 1, part)]


def _near(t: Expr, slope: float = _CUBIC) -> Expr:
    return ((slope + 2) * t - (slope + 3)) * t * t + 1


def _far(t: Expr, slope: float = _CUBIC) -> Expr:
    return ((slope * t - 5 * slope) * t + 8 * slope) * t - 4 * slope


def _cubic_taps(position: Expr) -> Taps:
    index, part = _split(position)
    weights = (_far(part + 1), _near(part), _near(1 - part), _far(1 - part + 1))
    return [(index + offset, weight) for offset, weight in enumerate(weights, -1)]


def _nearest(centred: bool, x: Tensor, dim: int, stretch: Stretch) -> Tensor:
    old, new, factor = stretch.old, stretch.new, stretch.factor
    whole = next((times for times in (1, 2) if decided(new == old * times)), None)
    agreed = x.dtype is not FLOAT if whole is None else factor is None or factor == whole
    require(agreed, "eager's kernels round the positions differently from each other")

    def source(index: Expr) -> Expr:
        if whole is not None:
            return index // whole
        step = stretch.step(DType.FLOAT32)
        position = cast(index, DType.FLOAT32)
        return _within(_split((position + 0.5 if centred else position) * step)[0], old)

    return compute(replaced(x.shape, dim, new), lambda *i: x.at(*replaced(i, dim, source(i[dim]))))


def _blend(cubic: bool, x: Tensor, dim: int, stretch: Stretch) -> Tensor:
    floating_type(x)
    x = widened(x)
    if not cubic and stretch.factor is not None and decided(stretch.old == stretch.new):
        require(stretch.factor == 1, "eager's kernels disagree on the scale")

    def element(*i: Expr) -> Expr:
        position = stretch.source(i[dim], x.dtype)
        taps = _cubic_taps(position) if cubic else _linear_taps(maximum(position, 0))
        values = (x.at(*replaced(i, dim, _within(k, stretch.old))) * weight for k, weight in taps)
        return reduce(Expr.__add__, values)

    return compute(replaced(x.shape, dim, stretch.new), element)


def _smooth(cubic: bool, x: Tensor, dim: int, stretch: Stretch) -> Tensor:
    """With antialiasing: the kernel is as much wider as the dim shrinks."""
    dtype, old, new = floating_type(x), stretch.old, stretch.new
    require(not dtype.is_half, f"it has no native form for {dtype}")
    require(not stretch.align_corners, "it smooths with its corners aligned")
    require(dim < x.rank - 1 or new > 1, "eager treats a single column in a way of its own")
    require(old != new or stretch.factor in (None, 1), "eager's kernels disagree on the scale")
    if old == new:
        return x
    step = stretch.step(dtype)
    width = maximum(step, 1)
    reach = width * (1 + cubic)
    taps = least(greatest(wrap(cast(apply(Op.CEIL, 2 * reach), INDEX)) + 1, 1), old)

    def bound(index: Expr, offset: Expr) -> Expr:
        edge = cast(step * (cast(index, dtype) + 0.5) + offset, FLOAT) + 0.5
        return minimum(maximum(cast(edge, INDEX), 0), old)

    first = compute([new], lambda index: bound(index, -reach))

    def source(index: Expr, tap: Expr) -> Expr:
        return position_at(first, index) + tap

    def weight(index: Expr, tap: Expr) -> Expr:
        t = abs(cast(source(index, tap), dtype) - step * (cast(index, dtype) + 0.5) + 0.5) / width
        curve = select(t < 1, _near(t, _SMOOTH_CUBIC), _far(t, _SMOOTH_CUBIC)) if cubic else 1 - t
        return select((source(index, tap) < bound(index, reach)) & (t < 1 + cubic), curve, 0)

    weights = compute([new, taps], weight)
    totals = weights.sum(1, True)
    weights = weights / totals.masked_fill(totals.eq(0), 1)
    ends = compute([new], lambda index: bound(index, reach))

    def element(*i: Expr) -> Expr:
        def term(tap: Expr) -> Expr:
            k = source(i[dim], tap)
            value = x.at(*replaced(i, dim, _within(k, old)))
            weight: Expr = weights.at(i[dim], tap)
            return select(k < position_at(ends, i[dim]), value, 0) * weight

        return reduce_over(Reduction.SUM, [taps], term)

    return compute(replaced(x.shape, dim, new), element)


Resize = Callable[[Tensor, int, Stretch], Tensor]
_SMOOTHINGS = {"bilinear": partial(_smooth, False), "bicubic": partial(_smooth, True)}


def _resize(
    along: Resize, rank: int, x: Tensor, sizes: Sizes | None, aligned: bool, factors: Any
) -> Tensor:
    message = "resizing in {} dims cannot take an input of shape {}"
    check(x.rank == rank + 2, RuntimeError, message, rank, list(x.shape))
    require(x.dtype.is_floating or x.dtype is DType.UINT8, f"it has no native form for {x.dtype}")
    if sizes is None:
        pairs = zip(x.shape[2:], factors, strict=True)
        sizes = [wrap(cast(as_expr(size * factor * 1.0, FLOAT), INDEX)) for size, factor in pairs]
    check(len(sizes) == rank, RuntimeError, "expected {} sizes, not {}", rank, sizes)
    for size in (*x.shape[1:], *sizes):
        message = "a tensor of shape {} cannot be resized to {}"
        check(size > 0, RuntimeError, message, list(x.shape), sizes)
    checked_shape([*x.shape[:2], *sizes])
    result = x
    dims = range(2, x.rank)
    # Smoothing mostly shrinks, and is cheap down the columns, where it reads whole vectors.
    for dim in dims if along in _SMOOTHINGS.values() else reversed(dims):
        stretch = Stretch(x.shape[dim], greatest(sizes[dim - 2], 1), factors[dim - 2], aligned)
        result = along(result, dim, stretch)
    return converted(result, x.dtype, suggested_order(x.shape, x.strides))


def _define(name: str, rank: int, along: Resize, has_corners: bool, suffix: str = "") -> None:
    def by_lists(x: Tensor, sizes: Sizes | None, *rest: Any) -> Tensor:
        *aligned, factors = rest
        check((sizes is None) != (factors is None), RuntimeError, "give either sizes or factors")
        check(factors is None or len(factors) == rank, RuntimeError, "expected {} factors", rank)
        return _resize(along, rank, x, sizes, any(aligned), factors or [None] * rank)

    def by_numbers(x: Tensor, sizes: Sizes, *rest: Any) -> Tensor:
        return _resize(along, rank, x, sizes, has_corners and rest[0], rest[has_corners:])

    corners = "bool align_corners, " if has_corners else ""
    names = ["scales"] if rank == 1 else [f"scales_{letter}" for letter in "dhw"[-rank:]]
    scales = ", ".join(f"float? {scale}=None" for scale in names)
    start = f"aten::{name}{rank}d{suffix}(Tensor self, int[{rank}]"
    op(f"{start}? output_size, {corners}float[]? scale_factors) -> Tensor")(by_lists)
    op(f"{start} output_size, {corners}{scales}) -> Tensor")(by_numbers)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _define("upsample_nearest", _rank, partial(_nearest, False), has_corners=False)
    _define("_upsample_nearest_exact", _rank, partial(_nearest, True), has_corners=False)
    _define(f"upsample_{_linear}", _rank, partial(_blend, False), has_corners=True)
_define("upsample_bicubic", 2, partial(_blend, True), has_corners=True)
for _name, _along in _SMOOTHINGS.items():
    _define(f"_upsample_{_name}", 2, _along, has_corners=True, suffix="_aa")

_LINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _folded_in(position: Expr, size: Size, padding: Size, aligned: bool, rank: int) -> Expr:
    """A position moved inside the image, as the padding mode says."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        start, span = 0 if aligned else -0.5, as_expr(greatest(size - aligned, 1), position.dtype)
        rest = apply(Op.FMOD, abs(position - start), span * 2)
        position = minimum(rest, span * 2 - rest) + start
    # Eager sends NaN to the first pixel of an image, but to the last voxel of a volume.
    for_nan = as_expr(0 if rank == 2 else size - 1, position.dtype)
    inside = minimum(maximum(position, 0), size - 1)
    if current().substitutes is not None:  # Eager gives a position on the border no slope.
        inside = select((position > 0) & (position < size - 1), position, derivatives.held(inside))
    return select(position.eq(position), inside, for_nan)


@op(
    "aten::grid_sampler(Tensor input, Tensor grid, int interpolation_mode, int padding_mode,"
    " bool align_corners) -> Tensor"
)
def grid_sampler(x: Tensor, grid: Tensor, mode: Size, padding: Size, aligned: bool) -> Tensor:
    dtype, sizes = floating_type(x, grid), x.shape[2:]
    require(not dtype.is_half, "eager computes its positions in half precision")
    require(x.rank == grid.rank and x.rank in (4, 5) and prod(sizes) != 0, "it has no image")
    require(0 <= mode <= (_BICUBIC if x.rank == 4 else _NEAREST), "its mode is unknown")
    require(0 <= padding <= _REFLECTION, "its padding is unknown")
    check_shape("the grid", grid.shape, [x.shape[0], *grid.shape[1:-1], len(sizes)])

    def taps(coordinate: Expr, size: Size) -> Taps:
        position = (coordinate + 1) * ((size - aligned) / 2) - (0 if aligned else 0.5)
        if mode == _BICUBIC:
            return [
                (
                    _split(_folded_in(cast(index, dtype), size, padding, aligned, len(sizes)))[0],
                    weight,
                )
                for index, weight in _cubic_taps(position)
            ]
        position = _folded_in(position, size, padding, aligned, len(sizes))
        if mode == _NEAREST:
            return [(cast(apply(Op.ROUND, position), INDEX), const(1, dtype))]
        return _linear_taps(position)

    def element(n: Expr, channel: Expr, *point: Expr) -> Expr:
        coordinates = [grid.at(n, *point, k) for k in reversed(range(len(sizes)))]
        total = const(0, dtype)
        for corner in itertools.product(*map(taps, coordinates, sizes)):
            indices, weights = zip(*corner, strict=True)
            nearest = list(map(_within, indices, sizes))
            inside = reduce(Expr.__and__, map(Expr.eq, indices, nearest))
            weight = reduce(Expr.__mul__, weights)
            weight = weight if len(sizes) == 2 else select(inside, weight, 0)
            total += select(inside, x.at(n, channel, *nearest), 0) * weight
        return total

    return compute([*x.shape[:2], *grid.shape[1:-1]], element)


def _grid_sampler_of_rank(rank: int, x: Tensor, *rest: Any) -> Tensor:
    require(x.rank == rank + 2, "it has no image")
    return grid_sampler(x, *rest)


for _rank in (2, 3):
    op(
        f"aten::grid_sampler_{_rank}d(Tensor input, Tensor grid, int interpolation_mode,"
        " int padding_mode, bool align_corners) -> Tensor"
    )(partial(_grid_sampler_of_rank, _rank))


derivatives.declare("grid_sampler grid_sampler_2d grid_sampler_3d", once=True)
derivatives.declare("""
_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
_upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d
upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""")
derivatives.declare("grid_sampler grid_sampler_2d grid_sampler_3d", once=True)
