"""Roundings and half-precision conversions, for processors that lack the instructions."""

from __future__ import annotations

from lampwork.codegen.maths.floats import SINGLE, copysign, format_of, from_bits, to_bits
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, bitcast, cast, minimum, select

_REBIAS = (SINGLE.bias - 15) << 23  # From float16's exponent to float32's.
_LEAST_NORMAL_HALF = 2.0**-14


def round_to_even(x: Expr) -> Expr:
    whole = 2.0 ** format_of(x).fraction_bits
    return select(abs(x) < whole, copysign(abs(x) + whole - whole, x), x)


def floor(x: Expr) -> Expr:
    nearest = round_to_even(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def trunc(x: Expr) -> Expr:
    return copysign(floor(abs(x)), x)


def _widen(x: Expr) -> Expr:
    return cast(bitcast(x, DType.INT16), DType.INT32)


def _drop_bits(bits: Expr, count: int) -> Expr:
    """Shift right, rounding to the nearest, with ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def from_bfloat16(x: Expr) -> Expr:
    return from_bits(_widen(x) << 16)


def to_bfloat16(x: Expr) -> Expr:
    bits = select(x.eq(x), _drop_bits(to_bits(x), 16), 0x7FC0)
    return bitcast(cast(bits, DType.INT16), DType.BFLOAT16)


def from_float16(x: Expr) -> Expr:
    bits = _widen(x)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    normal = select(size < 0x7C00, normal, normal + _REBIAS)
    subnormal = cast(size, DType.FLOAT32) * 2.0**-24
    return copysign(select(size < 0x400, subnormal, from_bits(normal)), from_bits(bits))


def to_float16(x: Expr) -> Expr:
    size = abs(x)
    normal = minimum(_drop_bits(to_bits(size) - _REBIAS, 13), 0x7C00)
    # The last bit of 0.5 is worth what the last bit of a subnormal float16 is.
    subnormal = to_bits(size + 0.5) - SINGLE.bits_of(0.5)
    bits = select(x.eq(x), select(size < _LEAST_NORMAL_HALF, subnormal, normal), 0x7E00)
    return bitcast(cast(bits | ((to_bits(x) >> 16) & 0x8000), DType.INT16), DType.FLOAT16)


ROUNDINGS = {Op.ROUND: round_to_even, Op.FLOOR: floor, Op.CEIL: ceil, Op.TRUNC: trunc}
CASTS = {
    (DType.BFLOAT16, DType.FLOAT32): from_bfloat16,
    (DType.FLOAT32, DType.BFLOAT16): to_bfloat16,
    (DType.FLOAT16, DType.FLOAT32): from_float16,
    (DType.FLOAT32, DType.FLOAT16): to_float16,
}
