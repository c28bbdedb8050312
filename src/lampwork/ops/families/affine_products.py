"""Linear layers whose weights were quantized elsewhere. They give that library's answers, so the
input is rounded only if it says so, and in its way.

`runtime/weights/affine.py` says what the parts of a weight mean.
"""

from __future__ import annotations

from functools import partial

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, Reduction, apply, cast, maximum, minimum, select
from lampwork.ops.families.grouped_products import dequantised_linear
from lampwork.ops.families.integer_products import integer_matmul
from lampwork.ops.symbolic.encoded import BY_ROW, ROUNDINGS, Parts, Rounding, nibble
from lampwork.ops.symbolic.primitives import compute, kept, reduce_over
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import as_type, map_unpromoted
from lampwork.ops.toolkit.products import matrix_sums

FLOAT32, INT32 = DType.FLOAT32, DType.INT32


def _is_narrow(parts: Parts) -> bool:
    return parts["values"].dtype is DType.UINT8


def _group_size(parts: Parts) -> Size:
    return parts["values"].shape[1] * (1 + _is_narrow(parts)) // parts["scales"].shape[1]


def _weight(parts: Parts, row: Expr, group: Expr, column: Expr) -> Expr:
    values = parts["values"]
    code = nibble(values, row, column) if _is_narrow(parts) else values.at(row, column)
    value = cast(code, FLOAT32) * parts["scales"].at(row, group)
    return value + parts["offsets"].at(row, group) if "offsets" in parts else value


def affine_element(parts: Parts, row: Expr, column: Expr) -> Expr:
    value = _weight(parts, row, column // _group_size(parts), column)
    return value * parts["input_scales"].at(column) if "input_scales" in parts else value


def affine_linear(x: Tensor, parts: Parts) -> Tensor:
    rows = as_type(x if x.rank > 1 else x.unsqueeze(0), FLOAT32)
    if "input_scales" in parts:
        rows = rows * parts["input_scales"]
    name = next((name for name in ROUNDINGS if name in parts), None)
    sums = _rounded_linear(rows, parts, name) if name else _float_linear(rows, parts)
    return sums if x.rank > 1 else sums.squeeze(0)


def _has_plain_rows(parts: Parts) -> bool:
    return parts["scales"].shape[1] == 1 and "offsets" not in parts


def _float_linear(x: Tensor, parts: Parts) -> Tensor:
    values, scales, size = parts["values"], parts["scales"], _group_size(parts)
    if _is_narrow(parts):
        return dequantised_linear(x, partial(nibble, values), scales, parts["offsets"])
    if _has_plain_rows(parts):
        result: Tensor = matrix_sums(x, values.t(), FLOAT32) * scales.view([-1])
        return result

    def element(*i: Expr) -> Expr:
        def term(group: Expr, k: Expr) -> Expr:
            return x.at(*i[:-1], group * size + k) * _weight(parts, i[-1], group, group * size + k)

        return reduce_over(Reduction.DOT, [scales.shape[1], size], term)

    return compute((*x.shape[:-1], scales.shape[0]), element)


def _rounded_linear(x: Tensor, parts: Parts, name: str) -> Tensor:
    rule = Rounding(*(parts[name].at(n) for n in range(len(Rounding._fields))))
    dims = [-1] if name == BY_ROW else list(range(x.rank))

    def step_for(low: Expr, high: Expr) -> Expr:
        low, high, span = minimum(low, 0.0), maximum(high, 0.0), rule.high - rule.low
        own = select(rule.is_symmetric > 0, maximum(-low, high) / (span / 2), (high - low) / span)
        return select(rule.step > 0, rule.step, maximum(own, rule.least_step))

    def clamped(x: Expr) -> Expr:
        return minimum(maximum(x, rule.low), rule.high)

    def zero_for(low: Expr, step: Expr) -> Expr:
        own = clamped(rule.low - apply(Op.ROUND, minimum(low, 0.0) / step))
        return select((rule.is_symmetric > 0) | (rule.step > 0), rule.zero, own)

    def code_for(value: Expr, inverse: Expr, zero: Expr) -> Expr:
        return clamped(apply(Op.ROUND, value * inverse) + zero)

    low = x.amin(dims, True)
    step = map_unpromoted(step_for, low, x.amax(dims, True))
    zero = map_unpromoted(zero_for, low, step)
    codes = map_unpromoted(code_for, x, step.reciprocal(), zero)
    if not _has_plain_rows(parts):
        return _float_linear(kept((codes - zero) * step), parts)
    integers = as_type(as_type(codes, INT32), DType.INT8)
    sums = as_type(integer_matmul(integers, parts["values"].t(), zero), FLOAT32)
    result: Tensor = sums * step * parts["scales"].view([-1])
    return result
