"""Layers whose weights are encoded in bfloat16, int8 or int4. Each gives float32, with no bias.

`runtime/weights/encodings.py` says what the parts of a weight mean.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, apply, as_expr, bitcast, cast, maximum, minimum
from lampwork.ops.families.affine_products import affine_element, affine_linear
from lampwork.ops.families.grouped_products import LEAST_STEP, ROUNDER, byte_linear, nibble_linear
from lampwork.ops.families.integer_products import integer_convolution, integer_matmul
from lampwork.ops.symbolic.emission import current
from lampwork.ops.symbolic.encoded import GROUP, INT4_ZERO, EncodedRows, Parts, encoded, nibble
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import Size, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import as_type
from lampwork.ops.toolkit.products import convolution_sums, in_bfloat16, matrix_sums
from lampwork.ops.toolkit.promotion import broadcast_to
from lampwork.ops.toolkit.windows import Window

FLOAT32, INT32 = DType.FLOAT32, DType.INT32

# One step fewer than a byte has, since rounding the zero moves the range by up to half a step.
_STEPS = 254


class Forms(NamedTuple):
    # `x @ weight.T`
    linear: Callable[[Tensor, Parts], Tensor]
    # The element of the weight at a row and a column.
    element: Callable[[Parts, Expr, Expr], Expr]
    convolution: Callable[[Tensor, Parts, Sequence[Window], Size], Tensor] | None = None


def reduced_product(a: Tensor, b: Tensor) -> Tensor | None:
    """`a @ b`, if either is a matrix at lower precision."""
    if b.rank == 2 and (weight := encoded(b.t())):
        return _linear(a, weight)
    if a.rank == 2 and (weight := encoded(a)):
        sums = _linear(b.transpose(-1, -min(b.rank, 2)), weight)
        transposed: Tensor = sums.transpose(-1, -min(b.rank, 2))
        return transposed
    return None


def _linear(x: Tensor, weight: EncodedRows) -> Tensor:
    """A model that was quantized elsewhere keeps the rest of its answers exactly."""
    sums = (form := FORMS[weight.precision].linear)(x, weight.parts)
    return sums if form is affine_linear else _lowered(sums)


def _lowered(x: Tensor) -> Tensor:
    """Attention with such queries, and Winograd's method on such data, may round to bfloat16."""
    x.buffer.is_lowered = current().has_lowered_layers = True
    return x


def reduced_convolution(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: Size
) -> Tensor | None:
    found = encoded(weight)
    form = found and FORMS[found.precision].convolution
    return form(x, found.parts, windows, groups) if found and form else None


def reduced_table(table: Tensor) -> Callable[[Expr, Expr], Expr]:
    """Reads the elements of a matrix, from its parts if it has any."""
    if (found := encoded(table)) is None:
        return table.at
    element = FORMS[found.precision].element
    return lambda row, column: cast(element(found.parts, row, column), table.dtype)


def _bfloat16_linear(x: Tensor, parts: Parts) -> Tensor:
    return matrix_sums(in_bfloat16(x), parts["values"].t(), FLOAT32)


def _bfloat16_element(parts: Parts, row: Expr, column: Expr) -> Expr:
    return cast(parts["values"].at(row, column), FLOAT32)


def _bfloat16_convolution(
    x: Tensor, parts: Parts, windows: Sequence[Window], groups: Size
) -> Tensor:
    return convolution_sums(_lowered(in_bfloat16(x)), parts["values"], windows, groups, FLOAT32)


class Bytes(NamedTuple):
    """Stands for `(values - zero) * step`."""

    values: Tensor
    zero: Tensor
    step: Tensor


def _nearest_byte(x: Expr) -> Expr:
    return cast(bitcast(x, INT32), DType.UINT8)


def in_own_range(x: Tensor, dims: Sequence[int]) -> Bytes:
    """With a range of its own for each slice along `dims`. A NaN in one reaches its step."""
    low, high = x.amin(list(dims), True), x.amax(list(dims), True)

    def step_at(*i: Expr) -> Expr:
        extent = maximum(high.at(*i), 0.0) - minimum(low.at(*i), 0.0)
        return maximum(extent * (1 / _STEPS), LEAST_STEP)

    step = compute(low.shape, step_at)
    offset = compute(low.shape, lambda *i: ROUNDER - minimum(low.at(*i), 0.0) / step.at(*i))
    factors, offsets = (broadcast_to(part, x.shape) for part in (step.reciprocal(), offset))

    def byte(*i: Expr) -> Expr:
        return _nearest_byte(apply(Op.FMA, x.at(*i), factors.at(*i), offsets.at(*i)))

    zero = compute(low.shape, lambda *i: cast(_nearest_byte(offset.at(*i)), INT32))
    return Bytes(compute(x.shape, byte), zero, step)


def _in_fixed_range(x: Tensor, zero: Tensor) -> Tensor:
    def byte(*i: Expr) -> Expr:
        shifted = x.at(*i) + (cast(zero.at(), FLOAT32) + ROUNDER)
        return _nearest_byte(minimum(maximum(shifted, ROUNDER), as_expr(ROUNDER + 255, FLOAT32)))

    return compute(x.shape, byte)


def _int8_linear(x: Tensor, parts: Parts) -> Tensor:
    if "input_scales" not in parts and parts["values"].shape[1] % GROUP == 0:
        return byte_linear(x, parts["values"]) * parts["scales"]
    rows = as_type(x if x.rank > 1 else x.unsqueeze(0), FLOAT32)
    if "input_scales" in parts:
        rows = rows * parts["input_scales"]
    values, zero, step = in_own_range(rows, [-1])
    sums = as_type(integer_matmul(values, parts["values"].t(), zero), FLOAT32)
    result: Tensor = sums * step * parts["scales"]
    return result if x.rank > 1 else result.squeeze(0)


def _int8_element(parts: Parts, row: Expr, column: Expr) -> Expr:
    value = cast(parts["values"].at(row, column), FLOAT32) * parts["scales"].at(row)
    return value * parts["input_scales"].at(column) if "input_scales" in parts else value


def _int8_convolution(x: Tensor, parts: Parts, windows: Sequence[Window], groups: Size) -> Tensor:
    by_channel = [-1, *[1] * len(windows)]
    x, scales = as_type(x, FLOAT32), parts["scales"].view(by_channel)
    if "input_scales" in parts:
        factors = parts["input_scales"]
        x = x * (factors if same(groups, 1) else factors.repeat([groups])).view(by_channel)
    if "input_zero" in parts:
        zero = parts["input_zero"]
        values = _in_fixed_range(x, zero)
    else:
        values, zero, step = in_own_range(x, range(1, x.rank))
        scales = scales * step
    sums = integer_convolution(values, parts["values"], windows, groups, zero)
    result: Tensor = as_type(sums, FLOAT32) * scales
    return result


def _int4_linear(x: Tensor, parts: Parts) -> Tensor:
    return nibble_linear(x, partial(nibble, parts["values"]), parts["scales"])


def _int4_element(parts: Parts, row: Expr, column: Expr) -> Expr:
    scale = cast(parts["scales"].at(row, column // GROUP), FLOAT32)
    return cast(nibble(parts["values"], row, column) - INT4_ZERO, FLOAT32) * scale


FORMS = {
    "bfloat16": Forms(_bfloat16_linear, _bfloat16_element, _bfloat16_convolution),
    "int8": Forms(_int8_linear, _int8_element, _int8_convolution),
    "int4": Forms(_int4_linear, _int4_element),
    **dict.fromkeys(("affine_int8", "affine_int4"), Forms(affine_linear, affine_element)),
}
