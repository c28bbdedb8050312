"""The primitives that `ops/quantized/` is written in. They round as FBGEMM does.

A scale or a zero point is a number, or a tensor of one element.
"""

from __future__ import annotations

from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, Reduction, apply, bitcast, cast, maximum, minimum, select
from lampwork.ops.families.convolution import convolve_transposed, windows_for
from lampwork.ops.families.gathering import check_index_type
from lampwork.ops.families.grouped_products import ROUNDER
from lampwork.ops.families.integer_products import integer_convolution, integer_matmul
from lampwork.ops.families.matmul import linear
from lampwork.ops.families.packed_sequences import run_packed
from lampwork.ops.families.recurrent import STEPS, Projection, run_padded
from lampwork.ops.families.reductions import fold
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import Order, Sizes, channels_last, suggested_order
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import Scalar, Size, unwrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import as_type, map_unpromoted
from lampwork.ops.toolkit.positions import checked_positions
from lampwork.ops.toolkit.promotion import check_shape
from lampwork.ops.toolkit.windows import per_dim

FLOAT32, FLOAT64, INT32 = DType.FLOAT32, DType.FLOAT64, DType.INT32
Factor = Tensor | Scalar

# torch's least scale for values that are quantized at each call, and its scale for all zeros.
_LEAST_SCALE, _SCALE_OF_ZEROS = 6.1e-5, 0.1
_INPUT = "Tensor x, Operand scale, Operand zero_point"
_WEIGHTS = "Tensor weight, Tensor? scales, Tensor? zero_points, Tensor? bias"


def _held(factor: Factor, dtype: DType = FLOAT32) -> Tensor:
    """As a tensor with no dims."""
    if not isinstance(factor, Tensor):
        return compute((), lambda: cast(unwrap(factor), dtype))
    check(factor.count == 1, RuntimeError, "a scale or a zero point must be one number")
    return compute((), lambda: cast(factor.at(*[0] * factor.rank), dtype))


def _along(vector: Tensor, dim: int, rank: int) -> Tensor:
    view: Tensor = vector.reshape([-1, *[1] * (rank - dim - 1)])
    return view


def _nearest(steps: Expr, zero_point: Expr, dtype: DType) -> Expr:
    """The integer that is `steps` from the zero point, or the nearest one that the dtype has."""
    working = FLOAT32 if dtype.itemsize == 1 else FLOAT64
    low, high = (limit - cast(zero_point, working) for limit in dtype.limits)
    # In this order a NaN gives the greatest integer, as it does in torch.
    steps = select((steps := cast(steps, working)) < high, steps, high)
    steps = select(steps > low, steps, low)
    if working is FLOAT32:
        return cast(bitcast(steps + ROUNDER, INT32) + cast(zero_point, INT32), dtype)
    return cast(apply(Op.ROUND, steps) + cast(zero_point, working), dtype)


@op(f"lampwork::quantize({_INPUT}, ScalarType dtype) -> Tensor")
def quantize(x: Tensor, scale: Factor, zero_point: Factor, dtype: DType) -> Tensor:
    check(x.dtype is FLOAT32, RuntimeError, "only float32 can be quantized, and not {}", x.dtype)
    if not isinstance(zero_point, Tensor):
        fits = (zero_point >= dtype.limits[0]) & (zero_point <= dtype.limits[1])
        check(fits, RuntimeError, "the zero point {} is outside the range of {}", zero_point, dtype)

    def element(value: Expr, inverse: Expr, zero: Expr) -> Expr:
        return _nearest(value * inverse, zero, dtype)

    operands = x, _held(scale).reciprocal(), _held(zero_point, INT32)
    return map_unpromoted(element, *operands, order=suggested_order(x.shape, x.strides))


@op(f"lampwork::dequantize({_INPUT}, int? axis) -> Tensor")
def dequantize(x: Tensor, scale: Factor, zero_point: Factor, axis: int | None) -> Tensor:
    if axis is None:
        factors = _held(scale), _held(zero_point)
    else:
        assert isinstance(scale, Tensor) and isinstance(zero_point, Tensor)
        factors = (as_type(_along(part, axis, x.rank), FLOAT32) for part in (scale, zero_point))  # type: ignore[assignment]
    return map_unpromoted(_value_of, x, *factors, order=suggested_order(x.shape, x.strides))


def _value_of(integer: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return (cast(integer, FLOAT32) - zero_point) * scale


@op(
    "lampwork::quantized_rows(Tensor weight, Tensor scales, Tensor? zero_points,"
    " Tensor indices) -> Tensor"
)
def rows(weight: Tensor, scales: Tensor, zero_points: Tensor | None, indices: Tensor) -> Tensor:
    check_index_type(indices)
    positions = checked_positions(indices, weight.shape[0], RuntimeError).reshape([-1])
    zero_points = scales * 0 if zero_points is None else as_type(zero_points, FLOAT32)
    columns = (part.expand(weight.shape[:1]).unsqueeze(1) for part in (scales, zero_points))
    picked = (part.index_select(0, positions) for part in (weight, *columns))
    result: Tensor = map_unpromoted(_value_of, *picked).view([*indices.shape, weight.shape[1]])
    return result


@op(f"lampwork::shifted_scale({_INPUT}, Operand addend) -> (Tensor, Tensor, Tensor)")
def shifted_scale(x: Tensor, scale: Factor, zero_point: Factor, addend: Factor) -> Any:
    """Adding a number moves the zero point. It gives where to, and then the nearest zero point
    that the integers have, after the scale that keeps every value in their range."""
    (low, high), scale = x.dtype.limits, _held(scale, FLOAT64)
    shifted = _held(zero_point, FLOAT64) - (_held(addend, FLOAT64) / scale).round()
    stretch = (shifted.clamp_min(high) - shifted.clamp_max(low)) / (high - low)
    return shifted, stretch * scale, as_type(shifted.clamp(low, high), DType.INT64)


def _rescaled(
    sums: Tensor,
    step: Tensor,
    bias: Tensor | None,
    scale: Factor | None,
    zero_point: Factor | None,
    dtype: DType,
    order: Order | None = None,
) -> Tensor:
    """Sums that count in `step`, with the bias, as integers in another scale or else as floats."""
    multiplier = step if scale is None else step / _held(scale)
    offset = _held(0) if bias is None else bias / step

    def element(total: Expr, offset: Expr, multiplier: Expr, zero: Expr | None = None) -> Expr:
        value = (cast(total, FLOAT32) + offset) * multiplier
        return value if zero is None else _nearest(value, zero, dtype)

    zero = [] if zero_point is None else [_held(zero_point, INT32)]
    return map_unpromoted(element, sums, offset, multiplier, *zero, order=order)


def _zero(zero_point: Factor) -> Any:
    return _held(zero_point, INT32) if isinstance(zero_point, Tensor) else zero_point


def _check_bytes(x: Tensor, weight: Tensor) -> None:
    require(x.dtype.itemsize == 1 and weight.dtype is DType.INT8, "its operands are not 8 bits")


def _sums(x: Tensor, zero_point: Factor, weight: Tensor, zero_points: Tensor | None) -> Tensor:
    check(x.rank >= 2, RuntimeError, "the input of a quantized linear layer needs two dims")
    matrix = x.flatten(0, -2)
    sums = integer_matmul(
        matrix, weight.t(), _zero(zero_point), 0 if zero_points is None else zero_points
    )
    shaped: Tensor = sums.view([*x.shape[:-1], weight.shape[0]])
    return shaped


@op(
    f"lampwork::quantized_linear({_INPUT}, {_WEIGHTS}, Operand to_scale, Operand to_zero) -> Tensor"
)
def quantized_linear(
    x: Tensor,
    scale: Factor,
    zero_point: Factor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bias: Tensor | None,
    to_scale: Factor,
    to_zero: Factor,
) -> Tensor:
    _check_bytes(x, weight)
    sums = _sums(x, zero_point, weight, zero_points)
    return _rescaled(sums, scales * _held(scale), bias, to_scale, to_zero, x.dtype)


@op(
    f"lampwork::quantized_convolution({_INPUT}, {_WEIGHTS}, Operand? to_scale, Operand? to_zero,"
    " int[] stride, int[] padding, int[] dilation, int[]? output_padding, int groups) -> Tensor"
)
def quantized_convolution(
    x: Tensor,
    scale: Factor,
    zero_point: Factor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bias: Tensor | None,
    to_scale: Factor | None,
    to_zero: Factor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes | None,
    groups: Size,
) -> Tensor:
    _check_bytes(x, weight)
    check(x.rank == weight.rank, RuntimeError, "the input must have {} dims", weight.rank)
    windows = windows_for(weight, stride, padding, dilation)
    if output_padding is None:
        zeros = _zero(zero_point), 0 if zero_points is None else zero_points
        sums = integer_convolution(x, weight, windows, groups, *zeros)
    else:
        # It scatters its products, which no integer instruction helps with.
        steps = dequantize(weight, 1, 0, None)
        if zero_points is not None:
            steps = steps - _along(zero_points, 1, weight.rank)
        extra = per_dim("output_padding", output_padding, len(windows), 0)
        sums = convolve_transposed(
            dequantize(x, 1, zero_point, None), steps, None, windows, groups, extra
        )
    step = _along(scales, 1, x.rank) * _held(scale)
    bias = None if bias is None else _along(bias, 1, x.rank)
    return _rescaled(sums, step, bias, to_scale, to_zero, x.dtype, channels_last(x.rank))


@op("lampwork::dynamic_scale(Tensor x, bool reduce_range) -> (Tensor, Tensor)")
def dynamic_scale(x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point with which uint8, or half of it, spans zero and all of `x`."""
    check(x.dtype is FLOAT32, RuntimeError, "only float32 can be quantized, and not {}", x.dtype)
    levels = 127 if reduce_range else 255
    ends = [fold(kind, x, range(x.rank)) for kind in (Reduction.MIN, Reduction.MAX)]

    def exact_scale(low: Expr, high: Expr) -> Expr:
        scale = (cast(maximum(high, 0), FLOAT64) - cast(minimum(low, 0), FLOAT64)) / levels
        return select(cast(scale, FLOAT32) < 2.0**-128, _SCALE_OF_ZEROS, scale)

    def zero_point(low: Expr, high: Expr) -> Expr:
        steps = cast(-minimum(low, 0), FLOAT64) / exact_scale(low, high)
        return cast(apply(Op.ROUND, select(steps < levels, steps, levels)), INT32)

    def scale(low: Expr, high: Expr) -> Expr:
        return cast(maximum(exact_scale(low, high), _LEAST_SCALE), FLOAT32)

    return map_unpromoted(scale, *ends), map_unpromoted(zero_point, *ends)


@op(f"lampwork::dynamic_linear(Tensor x, {_WEIGHTS}, bool reduce_range) -> Tensor")
def dynamic_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    zero_points: Tensor | None,
    bias: Tensor | None,
    reduce_range: bool,
) -> Tensor:
    if scales is None:
        return linear(x, as_type(weight, FLOAT32), bias)
    scale, zero_point = dynamic_scale(x, reduce_range)

    def integer(value: Expr, inverse: Expr, zero: Expr) -> Expr:
        return _nearest(value * inverse + cast(zero, FLOAT32), zero * 0, DType.UINT8)

    integers = map_unpromoted(integer, x, scale.reciprocal(), zero_point)
    _check_bytes(integers, weight)
    result = as_type(_sums(integers, zero_point, weight, zero_points), FLOAT32) * (scales * scale)
    return result if bias is None else result + bias


@op(
    "lampwork::recurrent_step(str cell, Tensor from_input, Tensor from_state,"
    " Tensor[] state) -> Tensor[]"
)
def recurrent_step(cell: str, from_input: Tensor, from_state: Tensor, state: list[Tensor]) -> Any:
    check_shape("the projected input", from_input.shape, from_state.shape)
    return list(STEPS[cell](from_input, from_state, state))


@op(
    "lampwork::dynamic_recurrence(str cell, Tensor input, Tensor? batch_sizes, Tensor[] state,"
    " Tensor?[] weights, int[] reduce_ranges, int layers, float dropout, bool bidirectional,"
    " bool batch_first) -> Tensor[]"
)
def dynamic_recurrence(
    cell: str,
    xs: Tensor,
    sizes: Tensor | None,
    state: list[Tensor],
    weights: list[Any],
    reduce_ranges: list[int],
    layers: Size,
    dropout: Scalar,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """Each direction of each layer has eight weights: four for its input, four for its state."""
    require(len(reduce_ranges) == layers * (1 + bidirectional), "it has too few or too many cells")

    def projection(n: int) -> Projection:
        return lambda x: dynamic_linear(x, *weights[4 * n : 4 * n + 4], bool(reduce_ranges[n // 2]))  # type: ignore[call-arg]

    projections = [projection(n) for n in range(2 * len(reduce_ranges))]
    options = STEPS[cell], xs, state, projections, layers, dropout, bidirectional
    return list(run_padded(*options, batch_first) if sizes is None else run_packed(*options, sizes))
