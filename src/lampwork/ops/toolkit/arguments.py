"""Sizes, positions and fill values that a program supplies, made safe to build addresses from.

A run-time int may be anywhere in 64 bits, so it is checked or clamped before anything is added.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lampwork.ir.dtypes import Device, DType, Layout
from lampwork.ir.expr import BOOL, INDEX, Expr, as_expr, cast, pair
from lampwork.ir.hints import is_guardable
from lampwork.ops.symbolic.emission import check, decided, proven, require
from lampwork.ops.symbolic.layout import Sizes
from lampwork.ops.symbolic.scalars import (
    MAX_SIZE,
    Scalar,
    Size,
    Sym,
    all_of,
    choose,
    greatest,
    least,
    negate,
    scalar_dtype,
    unwrap,
)


def pick(condition: Any, if_true: Scalar, if_false: Scalar) -> Any:
    """Like `choose`, but settled by a guard where one can do it."""
    known = decided(condition)
    return choose(condition if known is None else known, if_true, if_false)


def _at_most(a: Size, b: Size) -> bool | None:
    # Facts are matched by form, and programs test for emptiness with `n > 0` and `n != 0`.
    positive = isinstance(a, int) and a > 0
    if positive and (proven(b > a - 1) or (a == 1 and proven(b >= 0) and proven(b != 0))):
        return True
    return decided(a <= b)


def smaller(a: Size, b: Size) -> Size:
    """Like `least`, but settled by a guard where one can do it."""
    known = _at_most(a, b)
    return least(a, b) if known is None else a if known else b


def larger(a: Size, b: Size) -> Size:
    known = _at_most(b, a)
    return greatest(a, b) if known is None else a if known else b


def known_size(size: Size) -> Size:
    """A number that was checked not to be negative, with a range that shows it."""
    return size if is_guardable(as_expr(size)) else greatest(size, 0)


def checked_shape(shape: Sizes) -> tuple[Size, ...]:
    """Sizes that are not negative, and any of which can be multiplied without overflow."""
    shape = list(shape)
    for size in shape:
        check(size >= 0, RuntimeError, "the shape {} has a negative size", shape)
    check_count(shape)
    return tuple(map(known_size, shape))


def check_count(shape: Sizes) -> None:
    if math.prod(max(unwrap(size).high, 1) for size in shape) > MAX_SIZE:
        count = math.prod(1.0 * greatest(size, 1) for size in shape)
        check(count <= MAX_SIZE, RuntimeError, "a tensor of shape {} is too large", list(shape))


def equal_shapes(a: Sizes, b: Sizes) -> Any:
    """Whether two shapes are equal, without deciding it."""
    return len(a) == len(b) and all_of(m == n for m, n in zip(a, b, strict=True))


def is_empty(shape: Sizes) -> Any:
    """Whether there are no elements. Unlike a product, it cannot be fooled by overflow."""
    return negate(all_of(size != 0 for size in shape))


def checked_position(index: Size, size: Size, dim: int) -> Size:
    """An index along a dim, counted from the front."""
    message = "index {} is out of range for dim {} of size {}"
    check((-size <= index) & (index < size), IndexError, message, index, dim, size)
    position: Size = index if proven(index >= 0) else choose(index < 0, index + size, index)
    return position


def clamped_bound(bound: Size, size: Size) -> Size:
    """One end of a slice, between 0 and `size`."""
    if isinstance(bound, int) and abs(bound) >= MAX_SIZE:
        return size if bound > 0 else 0
    negative = decided(bound < 0)
    if negative is not None:
        return larger(bound + size, 0) if negative else smaller(bound, size)
    from_end, from_start = greatest(least(bound, 0) + size, 0), least(greatest(bound, 0), size)
    position: Size = choose(bound < 0, from_end, from_start)
    return position


def element_of(value: Scalar, dtype: DType) -> Expr:
    """A number as an element. As in eager, one that the type cannot hold is an error."""
    if dtype.is_complex:
        parts = (value, 0) if isinstance(value, Sym) else (value.real, value.imag)
        return pair(*(element_of(part, dtype.part) for part in parts))
    number = unwrap(value)
    require(not number.dtype.is_complex, "it converts a complex number to a real type")
    if dtype is not BOOL and number.dtype is not BOOL:
        holds = _holds(value, dtype)
        if dtype.is_half:
            require(holds, f"a number is too large for {dtype}")  # Some operators give infinity.
        check(holds, RuntimeError, "{} cannot be converted to {} without overflow", value, dtype)
    return cast(number, dtype)


def _holds(value: Scalar, dtype: DType) -> Any:
    from_integer = scalar_dtype(value) is INDEX
    if dtype.is_integer:
        low, high = dtype.limits
        return ((-high if from_integer and low == 0 else low) <= value) & (value <= high)
    if dtype is DType.FLOAT64 or (from_integer and dtype is not DType.FLOAT16):
        return True
    largest = _BFLOAT16_MAX if dtype is DType.BFLOAT16 else float(np.finfo(str(dtype.numpy)).max)
    magnitude = abs(value * 1.0)
    return (magnitude <= largest) | (magnitude == math.inf) | (magnitude != magnitude)


_BFLOAT16_MAX = (2 - 2.0**-7) * 2.0**127


def require_cpu(device: Device | None, layout: Layout | None = None, pinned: object = None) -> None:
    require(device is None or device.type == "cpu", f"it makes a tensor on {device}")
    require(layout in (None, Layout.STRIDED), "it makes a sparse tensor")
    require(not pinned, "it makes a tensor in pinned memory")


def without(items: Sequence[object], *positions: int) -> tuple[Any, ...]:
    return tuple(item for position, item in enumerate(items) if position not in positions)
