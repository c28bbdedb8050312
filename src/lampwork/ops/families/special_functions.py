"""The special functions of statistics: the gamma family and the normal distribution.

Each is a series where that converges quickly, and an asymptotic expansion beyond.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial, reduce

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, Reduction, apply, cast, const, maximum, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.transcendental import erf, erfc, exp, log, log1p, sin
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import read_size, reduce_over
from lampwork.ops.symbolic.scalars import Scalar, Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import FLOATING, TO_FLOAT, elementwise, map_elements

DOUBLE = DType.FLOAT64
Formula = Callable[[Expr], Expr]

# From here on, eight terms of an expansion in Bernoulli numbers are exact in float64.
_FAR, _BERNOULLI_TERMS = 10, 8
_ROOT_HALF = math.sqrt(0.5)


def special_function(*names: str) -> Callable[[Formula], Formula]:
    first, *aliases = (f"aten::{name}" for name in names)
    return elementwise(f"{first}(Tensor self) -> Tensor", TO_FLOAT, *aliases)


def declare_slope(names: str) -> Callable[[Callable[[Expr, Expr], Expr]], None]:
    """Declare a function's derivative, as a formula of its argument and its value."""

    def define(slope: Callable[[Expr, Expr], Expr]) -> None:
        def pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor) -> Tensor:
            return map_elements(lambda g, x, y: g * slope(x, y), FLOATING, g[0], x, y[0])

        derivatives.pullback(names)(pullback)
        derivatives.declare(names, once=True, in_place=False)

    return define


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Lowest power first."""
    terms = [const(c, x.dtype) for c in reversed(coefficients)]
    return reduce(lambda total, c: apply(Op.FMA, total, x, c), terms)


@cache
def _bernoulli(n: int) -> Fraction:
    if n == 0:
        return Fraction(1)
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction()) / (n + 1)


def _is_whole(x: Expr) -> Expr:
    return apply(Op.FLOOR, x).eq(x)


def _angle(x: Expr) -> Expr:
    """`pi * x`, less whole half turns, which are taken off exactly."""
    return (x - apply(Op.ROUND, x)) * math.pi


@special_function("digamma", "special_digamma", "special_psi")
def digamma(given: Expr) -> Expr:
    x = cast(given, DOUBLE)
    z = select(x < 0, 1 - x, x)
    # The reciprocals that move z up are summed as one fraction, to divide once.
    near = minimum(z, _FAR)
    top, bottom = const(1, DOUBLE), near
    for step in range(1, _FAR):
        top, bottom = top * (near + step) + bottom, bottom * (near + step)
    far = select(z < _FAR, z + _FAR, z)
    terms = [float(_bernoulli(2 * k) / (2 * k)) for k in range(1, _BERNOULLI_TERMS)]
    inverse = 1 / far
    tail = horner(inverse * inverse, [0, *terms])
    value = log(far) - 0.5 * inverse - tail - select(z < _FAR, top / bottom, 0)
    reflected = select(_is_whole(x), math.nan, value - math.pi / apply(Op.TAN, _angle(x)))
    return cast(select(x < 0, reflected, value), given.dtype)


def _zeta_tail(s: Expr, q: Expr, power: Expr) -> Expr:
    """The sum of `(q + k) ** -s` by Euler and Maclaurin's formula, given its first term."""
    total, term = q / (s - 1) + 0.5, s / q
    for k in range(1, _BERNOULLI_TERMS + 1):
        total = total + term * float(_bernoulli(2 * k) / math.factorial(2 * k))
        term = term * ((s + (2 * k - 1)) / q) * ((s + 2 * k) / q)
    return select(power.eq(0), 0, power * total)


def trigamma(given: Expr) -> Expr:
    x = cast(given, DOUBLE)
    z = select(x < 0.5, 1 - x, x)
    value = _zeta_tail(const(2, DOUBLE), z + _FAR, 1 / ((z + _FAR) * (z + _FAR)))
    for step in reversed(range(_FAR)):
        value = value + 1 / ((z + step) * (z + step))
    # As in eager, the angle is rounded first, so a negative pole is only very large.
    sine = cast(sin(given * math.pi), DOUBLE)
    return cast(select(x < 0.5, math.pi**2 / (sine * sine) - value, value), given.dtype)


def _terms_needed(q: Tensor | Scalar) -> Size:
    """How many terms take every element that is no pole far enough for the expansion."""
    if not isinstance(q, Tensor):
        require(isinstance(q, int | float) and q > 0, "its offset is a number that may be negative")
        return _FAR

    def needed(*point: Expr) -> Expr:
        x = cast(q.at(*point), DOUBLE)
        return cast(select((x < 0) & ~_is_whole(x), -x, 0), DType.INT64)

    return read_size(maximum(reduce_over(Reduction.MAX, q.shape, needed), 0) + _FAR + 1)


def _hurwitz(count: Size, s: Expr, q: Expr) -> Expr:
    s, q = cast(s, DOUBLE), cast(q, DOUBLE)
    head = reduce_over(Reduction.SUM, [count], lambda k: apply(Op.POW, q + cast(k, DOUBLE), -s))
    value = head + _zeta_tail(s, q + count, apply(Op.POW, q + count, -s))
    value = select(
        q <= 0, select(_is_whole(q), math.inf, select(_is_whole(s), value, math.nan)), value
    )
    return select(s.eq(1), math.inf, select((s < 1) | q.eq(math.inf), math.nan, value))


@op("aten::special_zeta(Operand self, Operand other) -> Tensor")
def zeta(s: Tensor | Scalar, q: Tensor | Scalar) -> Tensor:
    require(isinstance(s, Tensor) or isinstance(q, Tensor), "neither operand is a tensor")
    return map_elements(partial(_hurwitz, _terms_needed(q)), TO_FLOAT, s, q)


@op("aten::polygamma(int n, Tensor self) -> Tensor", "aten::special_polygamma")
def polygamma(order: Size, x: Tensor) -> Tensor:
    check(order >= 0, RuntimeError, "polygamma has no order {}", order)
    if order <= 1:
        return map_elements(trigamma if order else digamma, TO_FLOAT, x)
    require(order <= 32, "its order is too high for the expansion")
    count, n = _terms_needed(x), int(order)
    factor = float((-1) ** (n + 1) * math.factorial(n))
    return map_elements(lambda q: _hurwitz(count, const(n + 1, DOUBLE), q) * factor, TO_FLOAT, x)


@derivatives.pullback("polygamma special_polygamma")
def _polygamma_pullback(
    g: Cotangents, _: Sequence[Tensor], order: Size, x: Tensor
) -> dict[str, Tensor]:
    return {"self": g[0] * polygamma(order + 1, x)}


derivatives.declare("polygamma special_polygamma", once=True)
declare_slope("lgamma special_gammaln")(lambda x, _: digamma(x))
declare_slope("digamma special_digamma special_psi")(lambda x, _: trigamma(x))


def _quantile(tail: Expr, centre: Expr) -> Expr:
    """The positive `x` with this mass of the normal distribution above it, and `centre` within.
    Both are given, since each loses its digits where the other is small."""
    t = apply(Op.SQRT, log(tail) * -2)
    # Hastings's estimate is right to 4.5e-4, and each of Halley's steps triples the digits.
    estimate = t - horner(t, [2.515517, 0.802853, 0.010328]) / horner(
        t, [1, 1.432788, 0.189269, 0.001308]
    )
    x = select(centre < 0.01, centre * math.sqrt(math.pi / 2), estimate)
    for _ in range(2 if tail.dtype is DOUBLE else 1):
        z = x * _ROOT_HALF
        excess = select(centre < 0.5, (centre - erf(z)) * 0.5, erfc(z) * 0.5 - tail)
        root = exp(x * x * 0.25)  # Its square may overflow.
        step = excess * root * root * math.sqrt(2 * math.pi)
        x = x + step / (1 - 0.5 * x * step)
    return select(tail.eq(0), math.inf, x)


@special_function("erfinv", "special_erfinv")
def erfinv(y: Expr) -> Expr:
    return apply(Op.COPYSIGN, _quantile((1 - abs(y)) * 0.5, abs(y)) * _ROOT_HALF, y)


@special_function("special_ndtri")
def ndtri(p: Expr) -> Expr:
    return apply(Op.COPYSIGN, _quantile(minimum(p, 1 - p), abs(2 * p - 1)), p - 0.5)


@special_function("special_erfcx")
def erfcx(given: Expr) -> Expr:
    x = maximum(cast(given, DOUBLE), -27)  # It has overflowed by then.
    # The square of a float32 is exact, so the exponent's rounding is not magnified.
    high = cast(cast(x, DType.FLOAT32), DOUBLE)
    near = exp(high * high) * erfc(x)
    if given.dtype is DOUBLE:
        near = near * exp((x - high) * (x + high))
    odd_products = [float(math.prod(range(1, 2 * k, 2))) for k in range(8)]
    far = horner(-0.5 / (x * x), odd_products) / x / math.sqrt(math.pi)
    return cast(select(x > 25, far, near), given.dtype)


@special_function("special_log_ndtr")
def log_ndtr(x: Expr) -> Expr:
    z = x * _ROOT_HALF
    return select(x < -1, log(erfcx(-z) * 0.5) - z * z, log1p(erfc(z) * -0.5))


declare_slope("erfinv special_erfinv")(lambda _, y: exp(y * y) * (math.sqrt(math.pi) / 2))
declare_slope("special_ndtri")(lambda _, y: exp(y * y * 0.5) * math.sqrt(2 * math.pi))
declare_slope("special_erfcx")(lambda x, y: 2 * x * y - 2 / math.sqrt(math.pi))
declare_slope("special_log_ndtr")(lambda x, y: exp(-(y + x * x * 0.5)) / math.sqrt(2 * math.pi))
