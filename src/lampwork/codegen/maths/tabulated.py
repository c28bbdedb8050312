"""The commonest functions for AVX-512, where a table in two registers shortens the polynomials."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from lampwork.codegen.maths import logarithm, special
from lampwork.codegen.maths.coefficients import SHORT_EXP, SHORT_LOG1P
from lampwork.codegen.maths.exponential import saturation
from lampwork.codegen.maths.floats import (
    LN2,
    SINGLE,
    exact_sum,
    flip_sign,
    fma,
    format_of,
    from_bits,
    horner,
    pieces,
    polynomial,
    sign_bit,
    to_bits,
)
from lampwork.codegen.maths.instructions import exponent, look_up, mantissa, scale, table_size
from lampwork.codegen.maths.tables import (
    ERF_PIECES,
    LOGS,
    LOGS_HIGH,
    LOGS_LOW,
    POWERS,
    POWERS_LOW,
    RECIPROCALS,
)
from lampwork.ir.expr import Expr, const, maximum, minimum, select


def _shifter(x: Expr, steps: int = 0) -> float:
    """Adding this rounds a number to a whole count of steps, and leaves that in the low bits."""
    return format_of(x).shifter / (steps or table_size(x.dtype))


@dataclass(frozen=True, slots=True)
class _Step:
    """A number n of octaves, in as many steps to the octave as a table has entries."""

    n: Expr
    place: Expr

    @staticmethod
    def nearest(x: Expr, per_unit: float = 1 / math.log(2)) -> _Step:
        place = fma(x, per_unit, _shifter(x))
        return _Step(place - _shifter(x), place)

    def remainder(self, x: Expr) -> Expr:
        high = pieces(LN2, format_of(x).fraction_bits + 1)[0]
        return fma(self.n, float(Fraction(high) - LN2), fma(self.n, -high, x))

    def grown(self, r: Expr, rate: float = 1, size: float = 1) -> Expr:
        """size 2**n exp(rate r)."""
        power = look_up([size * entry for entry in POWERS[r.dtype]], self.place)
        terms = [const(c * rate**k, r.dtype) for k, c in enumerate(SHORT_EXP[r.dtype], 1)]
        return scale(fma(horner(r, terms), power * r, power), self.n)


def _unless_tiny(x: Expr, per_octave: float, result: Expr) -> Expr:
    """A lane that is masked off does not underflow, which is slow on some processors."""
    format = format_of(x)
    return select(x < -(format.bias + format.fraction_bits + 1) * per_octave, 0, result)


def exp(x: Expr) -> Expr:
    clamped = minimum(x, (format_of(x).bias + 2) * math.log(2))
    step = _Step.nearest(clamped)
    return _unless_tiny(x, math.log(2), step.grown(step.remainder(clamped)))


def exp2(x: Expr) -> Expr:
    clamped = minimum(x, format_of(x).bias + 2)
    step = _Step.nearest(clamped, 1)
    return _unless_tiny(x, 1, step.grown(clamped - step.n, math.log(2)))


def sigmoid(x: Expr) -> Expr:
    format = format_of(x)
    # Both sides of 1 / (1 + exp(-x)) are scaled down, so subnormal results come before overflow.
    room = format.fraction_bits + 4
    x = -minimum(maximum(x, -(format.bias + room + 2) * math.log(2)), room * math.log(2))
    step = _Step.nearest(x)
    return 2.0**-room / (step.grown(step.remainder(x), size=2.0**-room) + 2.0**-room)


def tanhp1(x: Expr) -> Expr:
    clamped = minimum(x, 2 * saturation(x))
    step = _Step.nearest(clamped, -2 / math.log(2))
    falling = step.grown(fma(step.n, math.log(2) / 2, clamped), rate=-2)
    return select(x < -saturation(x), 0, 2 / (falling + 1))


@dataclass(frozen=True, slots=True)
class _Parts:
    """A number as 2**k m, and where the tables have m. At zero and infinity k is the logarithm."""

    k: Expr
    m: Expr
    place: Expr

    @staticmethod
    def of(x: Expr) -> _Parts:
        m = mantissa(x)
        return _Parts(exponent(x) - exponent(m), m, m + _shifter(x))

    @property
    def reciprocal(self) -> Expr:
        return look_up(RECIPROCALS[self.m.dtype], self.place)

    def logarithm(self, per_octave: float = 0) -> Expr:
        """log(m), plus so much for each octave."""
        r = fma(self.m, self.reciprocal, -1)
        known = look_up(LOGS[r.dtype], self.place)
        known = fma(self.k, per_octave, known) if per_octave else known
        return fma(fma(polynomial(r, SHORT_LOG1P), r, 1), r, known)


def log(x: Expr) -> Expr:
    return _Parts.of(x).logarithm(math.log(2))


def log2(x: Expr) -> Expr:
    parts = _Parts.of(x)
    return fma(parts.logarithm(), 1 / math.log(2), parts.k)


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = x - (rounded - 1)
    result = log(rounded) + select(abs(lost) > 0, lost / rounded, 0)
    return from_bits(to_bits(result) | sign_bit(x))


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """log(x) of a float32 to about 32 bits, as a sum. If it is not finite, the first is right."""
    parts = _Parts.of(x)
    product = parts.m * parts.reciprocal
    r, r_tail = product - 1, fma(parts.m, parts.reciprocal, -product)
    high, low = pieces(LN2, 16, 53)
    total, lost = exact_sum(fma(parts.k, high, look_up(LOGS_HIGH, parts.place)), r)
    small = fma(parts.k, low, look_up(LOGS_LOW, parts.place)) + lost + fma(-r, r_tail, r_tail)
    series = horner(r, [const((-1) ** (n + 1) / n, x.dtype) for n in range(2, 6)])
    refined, tail = exact_sum(total, fma(r * r, series, small))
    return select(abs(parts.k) < math.inf, refined, parts.k), tail


def pow(x: Expr, y: Expr) -> Expr:
    if format_of(x) is not SINGLE:
        return logarithm.pow(x, y)
    first, second = _long_log(abs(x))
    product = first * y
    clamped = minimum(product, (SINGLE.bias + 2) * math.log(2))
    tail = select(clamped.eq(product), fma(second, y, fma(first, y, -product)), 0)
    step = _Step.nearest(clamped)
    r, power = step.remainder(clamped) + tail, look_up(POWERS[x.dtype], step.place)
    # The last addition is the only rounding that counts, so a result which is a float is exact.
    excess = fma(fma(fma(r, 1 / 6, 0.5), r, 1), power * r, look_up(POWERS_LOW, step.place))
    size = _unless_tiny(product, math.log(2), scale(power + excess, step.n))
    return logarithm.signed_power(x, y, size)


def erf(x: Expr) -> Expr:
    if format_of(x) is not SINGLE:
        return special.erf(x)
    # Each piece is an eighth wide, and centred on a multiple of that. The last is 1.
    size = minimum(abs(x), 31 / 8)
    place = size + _shifter(x, 8)
    r = size - (place - _shifter(x, 8))
    return flip_sign(horner(r, [look_up(column, place) for column in ERF_PIECES]), sign_bit(x))
