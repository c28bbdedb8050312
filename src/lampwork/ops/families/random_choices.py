"""Permutations and weighted choices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, Expr, Op, Reduction, cast, select
from lampwork.ops.families.random_fills import Target, exponential, random_factory
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.layout import preserved_order
from lampwork.ops.symbolic.primitives import check_each, compute, cumulative, reduce_over, update
from lampwork.ops.symbolic.scalars import FLOAT, Size, greatest
from lampwork.ops.symbolic.table import call, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import checked_shape
from lampwork.ops.toolkit.draws import (
    GENERATOR,
    Generator,
    Stream,
    arranged,
    count_until_invalid,
    remainder,
)
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.promotion import working_type

_MOST_SHUFFLED = (2**32 - 1) // 20  # From here on eager shuffles in another way.
_MOST_CATEGORIES = 1 << 24
_INVALID = "weights must be finite, not negative, and not all zero"


@random_factory("randperm(int n")
def randperm(count: Size, generator: Generator, dtype: DType | None) -> Tensor:
    """The Fisher-Yates shuffle: each place in turn takes an item from those that are left."""
    require(dtype in (None, DType.INT64, DType.INT32), f"it has no native form for {dtype}")
    (count,) = checked_shape([count])
    require(count < _MOST_SHUFFLED, "it may shuffle very many items")
    swaps = greatest(count - 1, 0)
    words = Stream("randperm", generator).words(swaps)

    distances = compute((swaps,), lambda i: remainder(words.at(i), -i + count))
    # Row 0 has the items that are left, and row 1 those that have been placed.
    rows = compute((2, count), lambda _, i: i)

    def step(i: Expr, phase: Expr) -> tuple[Sequence[Expr], Expr]:
        other, is_placing = cast(distances.at(i), INDEX) + i, phase.eq(0)
        target = 1 - phase, select(is_placing, i, other)
        return target, rows.at(0, select(is_placing, other, i))

    update(rows, (swaps, 2), step, ordered=[0, 1])
    placed = compute((count,), lambda i: select(i < swaps, rows.at(1, i), rows.at(0, i)))
    return converted(placed, DType.INT64 if dtype is None else dtype)


@op(
    "aten::multinomial(Tensor self, int num_samples, bool replacement=False,"
    f" *, {GENERATOR}) -> Tensor"
)
def multinomial(weights: Tensor, count: Size, replacement: bool, generator: Generator) -> Tensor:
    message = "the weights must have one dim or two, but have {}"
    check(weights.rank in (1, 2), RuntimeError, message, weights.rank)
    require(weights.dtype.is_floating, f"it has no native form for {weights.dtype}")
    categories = weights.shape[-1]
    check(count > 0, RuntimeError, "{} samples cannot be drawn", count)
    message = "{} samples cannot be drawn from {} categories without replacement"
    check((count <= categories) | replacement, RuntimeError, message, count, categories)
    check(categories <= _MOST_CATEGORIES, RuntimeError, "{} categories are too many", categories)
    require(decided(weights.count == 0) is not True, "it has no weights")
    stream = Stream("multinomial", generator)
    if replacement and count != 1:
        return _with_replacement(weights, count, stream)
    check_each(weights.shape[:-1], partial(_is_valid, weights), RuntimeError, _INVALID)
    # The exponential race: the first to arrive win.
    order = preserved_order(weights.shape, weights.strides)
    speeds = weights / exponential(Target(weights.shape, weights.dtype, order), 1.0, generator)
    winners = speeds.argmax(-1, True) if decided(count == 1) else speeds.topk(count)[1]
    return converted(winners, DType.INT64)


def _is_valid(weights: Tensor, *row: Expr) -> Expr:
    def weight(k: Expr) -> Expr:
        return cast(weights.at(*row, k), working_type(weights.dtype))

    categories = weights.shape[-1:]
    least, most = (reduce_over(r, categories, weight) for r in (Reduction.MIN, Reduction.MAX))
    return (least >= 0) & (most > 0) & (most < math.inf)


def _with_replacement(weights: Tensor, count: Size, stream: Stream) -> Tensor:
    require(not weights.dtype.is_half, f"it has no native form for {weights.dtype}")
    *rows, categories = weights.shape
    totals = cumulative(Op.ADD, weights.shape, len(rows), weights.at, weights.dtype)

    def share(*indices: Expr) -> Expr:
        fraction = totals.at(*indices) / totals.at(*indices[:-1], categories - 1)
        return cast(fraction, FLOAT)

    shape = checked_shape([*rows, count])
    valid = count_until_invalid(rows, None, partial(_is_valid, weights))
    uniforms = arranged(stream.uniforms(valid * count, FLOAT, math.prod(shape)), shape, None)
    check(valid == math.prod(rows), RuntimeError, _INVALID)
    found = call("aten::searchsorted", compute(weights.shape, share), uniforms)
    chosen: Tensor = found.clamp_max(categories - 1)  # A sum that overflows makes shares NaN.
    return chosen
