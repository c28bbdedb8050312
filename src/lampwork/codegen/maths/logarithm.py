"""Logarithms, and the functions made of them.

Each writes its argument as 2**k (1 + f), with 1 + f between the roots of a half and of two. Zero,
negative numbers, infinity and NaN are given a k that is already the answer.
"""

from __future__ import annotations

import math
from fractions import Fraction

from lampwork.codegen.maths.coefficients import ATANH, ATANH_TAIL, LOG1P
from lampwork.codegen.maths.exponential import exp2, exp_of_sum
from lampwork.codegen.maths.floats import (
    DOUBLE,
    LN2,
    SINGLE,
    by_width,
    copysign,
    exact_product,
    exact_sum,
    flip_sign,
    fma,
    format_of,
    from_bits,
    pieces,
    polynomial,
    sign_bit,
    to_bits,
)
from lampwork.ir.expr import Expr, Op, apply, cast, const, select

_LOG10_2 = Fraction("0.301029995663981195213738894724493026768")


def _exponent(bits: Expr) -> tuple[Expr, Expr]:
    """k as a float, and k in the place of an exponent field, for the float with these bits."""
    format = format_of(bits)
    width = format.fraction_bits
    offset = bits - format.bits_of(math.sqrt(0.5))
    if format is SINGLE:
        k = cast(offset >> width, format.dtype)
    else:
        # Before AVX-512, x86 can neither convert nor sign-shift a vector of 64-bit integers.
        field = (offset >> width) & 0xFFF
        k = from_bits(field ^ format.bits_of(format.shifter + 0x800)) - (format.shifter + 0x800)
    return k, offset & -(1 << width)


def _with_edges(k: Expr, x: Expr) -> Expr:
    """`k` where log(x) is finite, and log(x) elsewhere."""
    format = format_of(x)
    # All ones is a NaN that a comparison yields for free.
    minus_infinity = const(format.bits_of(-math.inf), format.integer)
    below = from_bits(select(x.eq(0), minus_infinity, -1))
    return select(x > 0, select(x < math.inf, k, x), below)


def _decompose(x: Expr) -> tuple[Expr, Expr]:
    """k and f."""
    format = format_of(x)
    width = format.fraction_bits
    normalised = to_bits(x * 2.0**width) - (width << width)
    bits = select(x < 2.0 ** (1 - format.bias), normalised, to_bits(x))
    k, field = _exponent(bits)
    return _with_edges(k, x), from_bits(bits - field) - 1


def _log1p_near_zero(f: Expr) -> Expr:
    if format_of(f) is SINGLE:
        return fma(polynomial(f, LOG1P), f * f, f)
    # This is 2 atanh(s), with the leading 2 s written as f - s f to keep its rounding out.
    s = f / (2 + f)
    return fma(s, fma(polynomial(s * s, ATANH), s * (s + s), -f), f)


def log(x: Expr) -> Expr:
    k, f = _decompose(x)
    return fma(k, math.log(2), _log1p_near_zero(f))


def _log2(k: Expr, f: Expr) -> Expr:
    return fma(_log1p_near_zero(f), 1 / math.log(2), k)


def log2(x: Expr) -> Expr:
    return _log2(*_decompose(x))


def log10(x: Expr) -> Expr:
    k, f = _decompose(x)
    # With log10(2) in two pieces, powers of ten give whole numbers.
    high, low = pieces(_LOG10_2, int(by_width(x, 15, 41)), 53)
    return fma(k, high, fma(_log1p_near_zero(f), math.log10(math.e), k * low))


def _log1p(x: Expr) -> Expr:
    """Right but for the sign of a zero."""
    format = format_of(x)
    k, field = _exponent(to_bits(x + 1))
    # f is x 2**-k + (2**-k - 1), without the rounding of x + 1. 2**-k itself may be subnormal.
    f = from_bits(to_bits(x) - field) + fma(from_bits(format.bits_of(4) - field), 0.25, -1)
    return fma(_with_edges(k, x + 1), math.log(2), _log1p_near_zero(f))


def log1p(x: Expr) -> Expr:
    return from_bits(to_bits(_log1p(x)) | sign_bit(x))


def _area(x: Expr, excess: Expr) -> Expr:
    """asinh or acosh: log1p(excess), or log(2 x) where `excess` may have overflowed."""
    large = x > 2.0 ** (format_of(x).fraction_bits + 2)
    result = _log1p(select(large, x, excess))
    return select(large, result + math.log(2), result)


def asinh(x: Expr) -> Expr:
    size = abs(x)
    excess = size + x * x / (1 + apply(Op.SQRT, fma(x, x, 1)))
    return flip_sign(_area(size, excess), sign_bit(x))


def acosh(x: Expr) -> Expr:
    t = select(x < 1, math.nan, x - 1)
    return _area(x, t + apply(Op.SQRT, fma(t, t, t + t)))


def atanh(x: Expr) -> Expr:
    size = abs(x)
    return flip_sign(0.5 * _log1p((size + size) / (1 - size)), sign_bit(x))


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """log(x) to about 64 bits, as a sum. Where it is not finite, the first part is right."""
    k, f = _decompose(x)
    divisor, divisor_tail = exact_sum(2, f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    back, back_tail = exact_product(s, divisor)
    s_tail = (f - back - back_tail - s * divisor_tail) * reciprocal
    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    third, third_tail = pieces(Fraction(1, 3), 53, 53)
    term, term_tail = exact_product(cube, const(third, x.dtype))
    term_tail += fma(fma(square_tail, s, cube_tail), third, cube * third_tail)
    atanh, lost = exact_sum(s, term)
    small = fma(s_tail, fma(square, square + 1, 1), lost + term_tail)
    atanh, atanh_tail = exact_sum(atanh, fma(cube * square, polynomial(square, ATANH_TAIL), small))
    high, low = pieces(LN2, 41, 53)
    total, lost = exact_sum(k * high, atanh + atanh)
    refined, tail = exact_sum(total, fma(k, low, fma(atanh_tail, 2, lost)))
    return select(abs(k) < math.inf, refined, k), tail


def pow(x: Expr, y: Expr) -> Expr:
    if format_of(x) is SINGLE:
        k, f, exponent = (cast(part, DOUBLE.dtype) for part in (*_decompose(abs(x)), y))
        size = cast(exp2(exponent * _log2(k, f)), x.dtype)
    else:
        logarithm, tail = _long_log(abs(x))
        product, lost = exact_product(logarithm, y)
        size = exp_of_sum(product, fma(tail, y, lost))
    return signed_power(x, y, size)


def signed_power(x: Expr, y: Expr, size: Expr) -> Expr:
    """x**y, given exp(y log(|x|))."""
    size = select(y.eq(0) | x.eq(1) | (x.eq(-1) & y.eq(y)), 1, size)
    whole = apply(Op.ROUND, y).eq(y)
    odd = whole & apply(Op.ROUND, y * 0.5).ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, copysign(size, x), size))
