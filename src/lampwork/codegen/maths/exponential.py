"""Exponentials, and the functions made of them.

Each writes its argument as n ln 2 + r, approximates on the short range of r, and scales by 2**n.
Arguments are clamped to where a scale factor is exactly zero or the result has saturated, so
infinities and huge numbers need no case of their own and meet no subnormal on the way.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from lampwork.codegen.maths.coefficients import EXP, EXP2, EXPM1
from lampwork.codegen.maths.floats import (
    LN2,
    by_width,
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
from lampwork.ir.expr import Expr, maximum, minimum, select

# Past this, a term of 1 or less is lost in a sum.
_HUGE = 2.0**60


@dataclass(frozen=True, slots=True)
class Octave:
    """A whole number n, as a float, and as the low bits of `field` with a bias added."""

    n: Expr
    field: Expr

    @staticmethod
    def nearest(x: Expr, bias: int, per_unit: float = 1 / math.log(2)) -> Octave:
        shifter = format_of(x).shifter + bias
        shifted = x + shifter if per_unit == 1 else fma(x, per_unit, shifter)
        return Octave(shifted - shifter, to_bits(shifted))

    def remainder_parts(self, x: Expr) -> tuple[Expr, float]:
        """x - n ln 2 is the first part, which is exact, plus n times the second."""
        high = pieces(LN2, int(by_width(x, 15, 41)))[0]
        return fma(self.n, -high, x), float(Fraction(high) - LN2)

    def remainder(self, x: Expr) -> Expr:
        exact, low = self.remainder_parts(x)
        return fma(self.n, low, exact)

    def power(self) -> Expr:
        """The float whose exponent field is n plus the bias."""
        return from_bits(self.field << format_of(self.n).fraction_bits)

    def scale(self, x: Expr) -> Expr:
        """x 2**n in two steps, which reach subnormals and infinity. The bias must be doubled."""
        width = format_of(x).fraction_bits
        first = (self.field << width - 1) & -(1 << width)
        return x * from_bits(first) * from_bits((self.field << width) - first)


def _clamp(x: Expr, least_octave: float, greatest_octave: float) -> Expr:
    return minimum(maximum(x, least_octave * math.log(2)), greatest_octave * math.log(2))


def _exp_near_zero(r: Expr) -> Expr:
    return fma(polynomial(r, EXP), r, 1)


def expm1_near_zero(r: Expr) -> Expr:
    return fma(polynomial(r, EXPM1), r * r, r)


def exp(x: Expr) -> Expr:
    bias = format_of(x).bias
    x = _clamp(x, -2 * bias, bias + 2)
    octave = Octave.nearest(x, 2 * bias)
    return octave.scale(_exp_near_zero(octave.remainder(x)))


def exp2(x: Expr) -> Expr:
    bias = format_of(x).bias
    x = minimum(maximum(x, -2 * bias), bias + 2)
    octave = Octave.nearest(x, 2 * bias, per_unit=1)
    r = x - octave.n
    return octave.scale(fma(polynomial(r, EXP2), r, 1))


def exp_of_sum(x: Expr, tail: Expr) -> Expr:
    """exp(x + tail) for a tiny tail, so close that a result which is a float comes out exactly."""
    bias = format_of(x).bias
    clamped = _clamp(x, -2 * bias, bias + 2)
    octave = Octave.nearest(clamped, 2 * bias)
    exact, low = octave.remainder_parts(clamped)
    r, r_tail = exact_sum(exact, fma(octave.n, low, select(clamped.eq(x), tail, 0)))
    linear, lost = exact_sum(1, r)
    return octave.scale(linear + fma(polynomial(r, EXPM1), r * r, fma(r_tail, linear, lost)))


def expm1(x: Expr) -> Expr:
    format = format_of(x)
    clamped = _clamp(x, -format.fraction_bits - 4, format.bias + 2)
    # The result is built at a quarter of its size, because 2**n may overflow before it does.
    octave = Octave.nearest(clamped, format.bias - 2)
    quarter = octave.power()
    result = fma(expm1_near_zero(octave.remainder(clamped)), quarter, quarter - 0.25) * 4
    return select(abs(x) < 2.0 ** -(format.fraction_bits + 2), x, result)


def sigmoid(x: Expr) -> Expr:
    format = format_of(x)
    # Both sides of 1 / (1 + exp(-x)) are scaled down, so subnormal results come before overflow.
    room = format.fraction_bits + 4
    x = -_clamp(x, -(format.bias + room + 1), room)
    octave = Octave.nearest(x, format.bias - room)
    return 2.0**-room / fma(_exp_near_zero(octave.remainder(x)), octave.power(), 2.0**-room)


def tanh(x: Expr) -> Expr:
    format = format_of(x)
    doubled = minimum(abs(x) * 2, (format.fraction_bits + 4) * math.log(2))
    octave = Octave.nearest(doubled, format.bias)
    # One piece of ln 2 will do: tanh flattens faster than the error grows with n.
    r = fma(octave.n, -math.log(2), doubled)
    grown = fma(expm1_near_zero(r), octave.power(), octave.power() - 1)
    return flip_sign(grown / (grown + 2), sign_bit(x))


def saturation(x: Expr) -> float:
    """From here on tanh rounds to one."""
    return (format_of(x).fraction_bits + 3) * math.log(2) / 2


def tanhp1(x: Expr) -> Expr:
    doubled = -2 * minimum(maximum(x, -2 * saturation(x)), 2 * saturation(x))
    octave = Octave.nearest(doubled, format_of(x).bias)
    growth = _exp_near_zero(fma(octave.n, -math.log(2), doubled))
    return select(x < -saturation(x), 0, 2 / fma(growth, octave.power(), 1))


def _half_exp(x: Expr) -> tuple[Expr, Expr]:
    """exp(|x|) / 2 and expm1(|x|) / 2."""
    bias = format_of(x).bias
    size = minimum(abs(x), (bias + 3) * math.log(2))
    octave = Octave.nearest(size, bias - 3)
    excess, eighth = expm1_near_zero(octave.remainder(size)), octave.power()
    return fma(excess, eighth, eighth) * 4, fma(excess, eighth, eighth - 0.125) * 4


def sinh(x: Expr) -> Expr:
    half, excess = _half_exp(x)
    result = excess + 0.5 * minimum(excess, _HUGE) / minimum(half, _HUGE)
    return select(abs(x) < 2.0**-30, x, flip_sign(result, sign_bit(x)))


def cosh(x: Expr) -> Expr:
    half, _ = _half_exp(x)
    return half + 0.25 / minimum(half, _HUGE)
