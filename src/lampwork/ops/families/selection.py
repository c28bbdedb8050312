"""Operators whose every element is one of their operands' elements."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, cast, maximum, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import held
from lampwork.ops.families.comparison import isnan, isneginf, isposinf
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import row_major
from lampwork.ops.symbolic.scalars import Scalar
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import (
    ANY_TYPE,
    NUMERIC,
    Rule,
    elementwise,
    map_elements,
    map_unpromoted,
)
from lampwork.ops.toolkit.mutation import op_with_in_place
from lampwork.ops.toolkit.promotion import LARGEST, check_fits, result_type, shared_type

BOUNDED = replace(NUMERIC, checks=check_fits, wraps_numbers=False)
_PAIR = "(Tensor self, Tensor other) -> Tensor"

elementwise(f"aten::maximum{_PAIR}", ANY_TYPE)(maximum)
elementwise(f"aten::minimum{_PAIR}", ANY_TYPE)(minimum)


@op(f"aten::max.other{_PAIR}")
def max_of_pair(a: Tensor, b: Tensor) -> Tensor:
    return map_elements(maximum, ANY_TYPE, a, b)


@op(f"aten::min.other{_PAIR}")
def min_of_pair(a: Tensor, b: Tensor) -> Tensor:
    return map_elements(minimum, ANY_TYPE, a, b)


@elementwise(f"aten::fmax{_PAIR}", ANY_TYPE)
def fmax(a: Expr, b: Expr) -> Expr:
    return select((a >= b) | isnan(b), a, b)


@elementwise(f"aten::fmin{_PAIR}", ANY_TYPE)
def fmin(a: Expr, b: Expr) -> Expr:
    return select((a <= b) | isnan(b), a, b)


@elementwise("aten::clamp_min(Tensor self, Operand min) -> Tensor", BOUNDED)
def clamp_min(x: Expr, low: Expr | Scalar) -> Expr:
    return maximum(low, x)


@elementwise("aten::clamp_max(Tensor self, Operand max) -> Tensor", BOUNDED)
def clamp_max(x: Expr, high: Expr | Scalar) -> Expr:
    return minimum(high, x)


@elementwise(
    "aten::clamp(Tensor self, Operand? min=None, Operand? max=None) -> Tensor",
    BOUNDED,
    "aten::clip",
)
def clamp(x: Expr, low: Expr | Scalar | None, high: Expr | Scalar | None) -> Expr:
    check(low is not None or high is not None, RuntimeError, "clamp needs a min or a max")
    x = x if low is None else clamp_min(x, low)
    return x if high is None else clamp_max(x, high)


def _clamped(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    if low is not None and high is not None and x.dtype.is_floating and not low.is_const:
        low = select(low < high, low, held(low))
    if x.dtype.is_floating:
        x = select(x.eq(x), x, held(x))  # No gradient passes a NaN.
    result = x if low is None else select(x < low, low, x)
    return result if high is None else select(result > high, high, result)


@derivatives.substitute("clamp clip")
def _clamp_substitute(x: Tensor, low: Any, high: Any) -> Tensor:
    def element(x: Expr, *bounds: Expr) -> Expr:
        return _clamped(x, None if low is None else bounds[0], None if high is None else bounds[-1])

    return map_elements(element, ANY_TYPE, x, *(b for b in (low, high) if b is not None))


derivatives.substitute("clamp_min")(lambda x, low: _clamp_substitute(x, low, None))


derivatives.substitute("clamp_max")(lambda x, high: _clamp_substitute(x, None, high))


@op("aten::where(Tensor condition, Operand self, Operand other) -> Tensor")
def where(condition: Tensor, a: Tensor | Scalar, b: Tensor | Scalar) -> Tensor:
    require(condition.dtype in (BOOL, DType.UINT8), "its condition is not a bool tensor")
    dtype = result_type(a, b)
    if not dtype.is_half:
        check_fits(dtype, a, b)
    return map_unpromoted(
        lambda c, p, q: select(cast(c, BOOL), cast(p, dtype), cast(q, dtype)), condition, a, b
    )


@op_with_in_place("aten::masked_fill(Tensor self, Tensor mask, Operand value) -> Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | Scalar) -> Tensor:
    check(mask.dtype is BOOL, RuntimeError, "the mask must hold bools, not {}", mask.dtype)
    if isinstance(value, Tensor):
        check(value.rank == 0, RuntimeError, "the value must be a number or a 0-dim tensor")
        value = value if value.dtype is x.dtype else value.item()
    check_fits(x.dtype, value)

    def element(old: Expr, hidden: Expr, new: Expr) -> Expr:
        return select(hidden, cast(new, x.dtype), old)

    return map_unpromoted(element, x, mask, value, order=row_major(max(x.rank, mask.rank)))


@elementwise(
    "aten::heaviside(Tensor self, Tensor values) -> Tensor",
    Rule(checks=lambda dtype, *tensors: shared_type(*tensors)),
)
def heaviside(x: Expr, at_zero: Expr) -> Expr:
    return select(x.eq(0), at_zero, cast(x > 0, x.dtype))


@op_with_in_place(
    "aten::nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None)"
    " -> Tensor"
)
def nan_to_num(x: Tensor, nan: Scalar | None, high: Scalar | None, low: Scalar | None) -> Tensor:
    def element(value: Expr) -> Expr:
        result = value
        if x.dtype.is_floating:
            largest = LARGEST[x.dtype]
            cases = ((isnan, nan, 0), (isposinf, high, largest), (isneginf, low, -largest))
            for test, given, default in cases:
                result = select(test(value), default if given is None else given, result)
        return result

    return map_elements(element, ANY_TYPE, x)


derivatives.declare(
    "clamp clamp_max clamp_min clip fmax fmin masked_fill maximum minimum nan_to_num where"
)
