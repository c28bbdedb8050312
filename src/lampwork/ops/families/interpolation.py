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
    apply,
    as_expr,
    cast,
    const,
    maximum,
    minimum,
    select,
)
from lampwork.ops.arguments import checked_shape
from lampwork.ops.elementwise import converted, widened
from lampwork.ops.layout import Sizes, suggested_order
from lampwork.ops.primitives import compute
from lampwork.ops.promotion import check_shape, floating_type
from lampwork.ops.scalars import FLOAT, Scalar, Size, greatest, wrap
from lampwork.ops.table import op
from lampwork.ops.tensor import Tensor, replaced
from lampwork.ops.trace import check, require

_CUBIC = -0.75  # The slope that the cubic kernel has at one.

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
        if self.factor is not None and self.factor > 0:
            return as_expr(1 / self.factor, dtype)
        return as_expr(self.old, dtype) / as_expr(self.new, dtype)

    def source(self, index: Expr, dtype: DType) -> Expr:
        position = cast(index, dtype)
        if self.align_corners:
            return self.step(dtype) * position
        return self.step(dtype) * (position + 0.5) - 0.5


def _within(index: Expr, size: Size) -> Expr:
    return minimum(maximum(index, 0), size - 1)


def _split(position: Expr) -> tuple[Expr, Expr]:
    whole = apply("floor", position)
    return cast(whole, INDEX), position - whole


def _linear_taps(position: Expr) -> Taps:
    index, part = _split(position)
    return [(index, 1 - part), (index + 1, part)]


def _cubic_taps(position: Expr) -> Taps:
    def near(t: Expr) -> Expr:
        return ((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1

    def far(t: Expr) -> Expr:
        return ((_CUBIC * t - 5 * _CUBIC) * t + 8 * _CUBIC) * t - 4 * _CUBIC

    index, part = _split(position)
    weights = (far(part + 1), near(part), near(1 - part), far(1 - part + 1))
    return [(index + offset, weight) for offset, weight in enumerate(weights, -1)]


def _nearest(centred: bool, x: Tensor, dim: int, stretch: Stretch) -> Tensor:
    old, new, factor = stretch.old, stretch.new, stretch.factor
    whole = next((times for times in (1, 2) if new == old * times), None)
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
    unchanged = not cubic and stretch.old == stretch.new
    require(not unchanged or stretch.factor in (None, 1), "eager's kernels disagree on the scale")

    def element(*i: Expr) -> Expr:
        position = stretch.source(i[dim], x.dtype)
        taps = _cubic_taps(position) if cubic else _linear_taps(maximum(position, 0))
        values = (x.at(*replaced(i, dim, _within(k, stretch.old))) * weight for k, weight in taps)
        return reduce(Expr.__add__, values)

    return compute(replaced(x.shape, dim, stretch.new), element)


Resize = Callable[[Tensor, int, Stretch], Tensor]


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
    for dim in reversed(range(2, x.rank)):
        stretch = Stretch(x.shape[dim], greatest(sizes[dim - 2], 1), factors[dim - 2], aligned)
        result = along(result, dim, stretch)
    return converted(result, x.dtype, suggested_order(x.shape, x.strides))


def _define(name: str, rank: int, along: Resize, has_corners: bool) -> None:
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
    start = f"aten::{name}{rank}d(Tensor self, int[{rank}]"
    op(f"{start}? output_size, {corners}float[]? scale_factors) -> Tensor")(by_lists)
    op(f"{start} output_size, {corners}{scales}) -> Tensor")(by_numbers)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _define("upsample_nearest", _rank, partial(_nearest, False), has_corners=False)
    _define("_upsample_nearest_exact", _rank, partial(_nearest, True), has_corners=False)
    _define(f"upsample_{_linear}", _rank, partial(_blend, False), has_corners=True)
_define("upsample_bicubic", 2, partial(_blend, True), has_corners=True)

_LINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _folded_in(position: Expr, size: Size, padding: Size, aligned: bool, rank: int) -> Expr:
    """A position moved inside the image, as the padding mode says."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        start, span = 0 if aligned else -0.5, as_expr(greatest(size - aligned, 1), position.dtype)
        rest = apply("fmod", abs(position - start), span * 2)
        position = minimum(rest, span * 2 - rest) + start
    # Eager sends NaN to the first pixel of an image, but to the last voxel of a volume.
    for_nan = as_expr(0 if rank == 2 else size - 1, position.dtype)
    return select(position.eq(position), minimum(maximum(position, 0), size - 1), for_nan)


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
            return [(cast(apply("round", position), INDEX), const(1, dtype))]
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
