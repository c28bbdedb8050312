"""What the formulas share: the layout of a float, and a few exact steps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, Op, Operand, Var, apply, bitcast, const, select

# Becomes a constant once the target is known, so selecting on it costs nothing.
HAS_FMA = Var("has_fma", BOOL)

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974945")

# A longer polynomial is split into two chains, which costs one product and halves the latency.
_LONGEST_CHAIN = 8


@dataclass(frozen=True, slots=True)
class Partial:
    """A value that is right except where `rare` holds, and libm's function of that name is used."""

    value: Expr
    rare: Expr


@dataclass(frozen=True, slots=True)
class Format:
    dtype: DType
    integer: DType
    fraction_bits: int
    bias: int

    @property
    def shifter(self) -> float:
        """Adding this rounds a number to an integer, and leaves that in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    def bits_of(self, number: float) -> int:
        return int(np.array(number, self.dtype.numpy).view(self.integer.numpy))


SINGLE = Format(DType.FLOAT32, DType.INT32, 23, 127)
DOUBLE = Format(DType.FLOAT64, DType.INT64, 52, 1023)


def format_of(x: Expr) -> Format:
    return SINGLE if x.dtype.itemsize == 4 else DOUBLE


def to_bits(x: Expr) -> Expr:
    return bitcast(x, format_of(x).integer)


def from_bits(bits: Expr) -> Expr:
    return bitcast(bits, format_of(bits).dtype)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply(Op.FMA, a, b, c)


def copysign(size: Operand, sign: Expr) -> Expr:
    return apply(Op.COPYSIGN, size, sign)


def sign_bit(x: Expr) -> Expr:
    return to_bits(x) & format_of(x).integer.limits[0]


def flip_sign(x: Expr, sign: Expr) -> Expr:
    """Negate `x` where `sign`, an integer with only its top bit in use, is set."""
    return from_bits(to_bits(x) ^ sign)


def by_width(x: Expr, single: float, double: float) -> float:
    return single if format_of(x) is SINGLE else double


def polynomial(x: Expr, table: Mapping[DType, Sequence[float]]) -> Expr:
    coefficients = [const(c, x.dtype) for c in table[x.dtype]]
    if len(coefficients) > _LONGEST_CHAIN:
        # The lowest terms stay in one chain, as their rounding decides the accuracy.
        rest = coefficients[2:]
        even, odd = horner(x * x, rest[::2]), horner(x * x, rest[1::2])
        coefficients = [*coefficients[:2], fma(odd, x, even)]
    return horner(x, coefficients)


def horner(x: Expr, coefficients: Sequence[Expr]) -> Expr:
    return reduce(lambda total, c: fma(total, x, c), reversed(coefficients))


def odd_polynomial(x: Expr, table: Mapping[DType, Sequence[float]]) -> Expr:
    """x + x**3 P(x**2)."""
    return fma(x * x * x, polynomial(x * x, table), x)


def pieces(number: Fraction, *widths: int) -> list[float]:
    """A positive constant as a sum of positive floats with so many significant bits each."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(float(number // unit * unit))
        number %= unit
    return found


def upper_half(x: Expr) -> Expr:
    """The leading bits of `x`: so few that the product of two such numbers is exact."""
    return from_bits(to_bits(x) & -(1 << format_of(x).fraction_bits // 2 + 1))


def exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The rounded product, and what the rounding lost."""
    product, a_high, b_high = a * b, upper_half(a), upper_half(b)
    a_low, b_low = a - a_high, b - b_high
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return product, select(HAS_FMA, fma(a, b, -product), lost)


def exact_sum(larger: Operand, smaller: Expr) -> tuple[Expr, Expr]:
    """The rounded sum, and what the rounding lost."""
    total = larger + smaller
    return total, larger - total + smaller
