"""The circular functions and their inverses."""

from __future__ import annotations

import math
from fractions import Fraction

from lampwork.codegen.maths.coefficients import ASIN, ATAN, SIN, TAN
from lampwork.codegen.maths.floats import (
    DOUBLE,
    HAS_FMA,
    PI,
    SINGLE,
    Partial,
    by_width,
    flip_sign,
    fma,
    format_of,
    odd_polynomial,
    pieces,
    polynomial,
    sign_bit,
    to_bits,
)
from lampwork.ir.expr import Expr, Op, apply, cast, const, maximum, minimum, select


def _too_large(x: Expr) -> Expr:
    """Where `_remainder` would need more bits of pi, or leave the polynomials' intervals."""
    return abs(x) > by_width(x, 2.0**18, 2.0**22)


def _subtract(x: Expr, n: Expr, parts: list[float]) -> Expr:
    for part in parts:
        x = fma(n, -part, x)
    return x


def _remainder(x: Expr, n: Expr, period: Fraction) -> Expr:
    """x - n period, accurate however much cancels."""
    format = format_of(x)
    fused = _subtract(x, n, pieces(period, *[format.fraction_bits + 1] * 3))
    # Without fused operations the products must be exact, so the pieces must be short.
    if format is SINGLE:
        wide = _subtract(cast(x, DOUBLE.dtype), cast(n, DOUBLE.dtype), pieces(period, 31, 53))
        return select(HAS_FMA, fused, cast(wide, x.dtype))
    return select(HAS_FMA, fused, _subtract(x, n, pieces(period, 31, 31, 31, 53)))


def _parity(shifted: Expr) -> Expr:
    """The last bit of a whole number that has the shifter added, as a sign bit."""
    return to_bits(shifted) << 8 * shifted.dtype.itemsize - 1


def _sine(x: Expr, n: Expr, shifted: Expr) -> Partial:
    r = _remainder(x, n, PI)
    # Adding zero to the cube makes the sum below keep the sign of -0.
    sine = fma(fma(r * r, r, 0), polynomial(r * r, SIN), r)
    # Rounding may pass a peak by one ulp, which would make sqrt(1 - sin(x)**2) a NaN.
    sine = minimum(maximum(sine, -1), 1)
    return Partial(flip_sign(sine, _parity(shifted)), _too_large(x))


def sin(x: Expr) -> Partial:
    shifter = format_of(x).shifter
    shifted = fma(x, 1 / math.pi, shifter)
    return _sine(x, shifted - shifter, shifted)


def cos(x: Expr) -> Partial:
    shifter, size = format_of(x).shifter, abs(x)
    shifted = fma(size, 1 / math.pi, 0.5) + shifter
    return _sine(size, shifted - shifter - 0.5, shifted)


def tan(x: Expr) -> Partial:
    shifter = format_of(x).shifter
    shifted = fma(x, 2 / math.pi, shifter)
    tangent = odd_polynomial(_remainder(x, shifted - shifter, PI / 2), TAN)
    return Partial(select(_parity(shifted) < 0, -1 / tangent, tangent), _too_large(x))


def _first_quadrant(y: Expr, x: Expr) -> Expr:
    """The angle of a point with no negative coordinate."""
    steep = y > x
    angle = odd_polynomial(select(steep, x, y) / select(steep, y, x), ATAN)
    return select(steep, math.pi / 2 - angle, angle)


def atan(x: Expr) -> Expr:
    return flip_sign(_first_quadrant(abs(x), const(1, x.dtype)), sign_bit(x))


def atan2(y: Expr, x: Expr) -> Expr:
    # Two zeros and two infinities have no quotient.
    diagonal = select(y.eq(0), 0, const(math.pi / 4, x.dtype))
    angle = select(abs(y).eq(abs(x)), diagonal, _first_quadrant(abs(y), abs(x)))
    return flip_sign(select(to_bits(x) < 0, math.pi - angle, angle), sign_bit(y))


def _arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| is under a half; then asin(|x|), and otherwise acos(|x|) / 2."""
    size = abs(x)
    small = size < 0.5
    square = select(small, x * x, fma(size, -0.5, 0.5))
    root = select(small, size, apply(Op.SQRT, square))
    return small, fma(root * square, polynomial(square, ASIN), root)


def asin(x: Expr) -> Expr:
    small, angle = _arcsine(x)
    return flip_sign(select(small, angle, fma(angle, -2, math.pi / 2)), sign_bit(x))


def acos(x: Expr) -> Expr:
    small, angle = _arcsine(x)
    signed = flip_sign(angle, sign_bit(x))
    outer = select(x < 0, fma(signed, 2, math.pi), signed * 2)
    return select(small, math.pi / 2 - signed, outer)
