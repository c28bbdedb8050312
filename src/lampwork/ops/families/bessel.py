"""Bessel's functions of orders 0 and 1: a power series near zero, and an expansion beyond."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, apply, cast, const, select
from lampwork.ops.families.special_functions import DOUBLE, declare_slope, horner, special_function
from lampwork.ops.families.transcendental import exp, log, sin
from lampwork.ops.symbolic.emission import prefer_torch
from lampwork.ops.toolkit.elementwise import TO_FLOAT, Rule, elementwise

# Where the power series gives way to the expansion, and the terms that each needs there.
_BESSEL_TERMS = {DType.FLOAT32: (10, 19, 9), DOUBLE: (20, 36, 24)}


def bessel_i(order: int, is_scaled: bool, x: Expr) -> Expr:
    """The modified Bessel function of order 0 or 1, which if scaled is divided by `exp(|x|)`."""
    limit, near_terms, far_terms = _BESSEL_TERMS[x.dtype]
    size, unit = abs(x), limit / 2
    # In units of the limit, so that no coefficient underflows.
    series = [
        unit ** (2 * k) / (math.factorial(k) * math.factorial(k + order)) for k in range(near_terms)
    ]
    near = horner((size / limit) * (size / limit), series) * (size * 0.5 if order else 1)
    expansion = [1.0]
    for k in range(1, far_terms):
        expansion.append(expansion[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = horner(1 / size, expansion) / (apply(Op.SQRT, size) * math.sqrt(2 * math.pi))
    if is_scaled:
        value = select(size < limit, near * exp(-size), far)
    else:
        value = select(size < limit, near, far * exp(size))
    return select(x < 0, -value, value) if order else value  # Of -0, eager gives +0.


i0 = special_function("i0", "special_i0", "special_modified_bessel_i0")(partial(bessel_i, 0, False))
i1 = special_function("special_i1", "special_modified_bessel_i1")(partial(bessel_i, 1, False))
i0e = special_function("special_i0e")(partial(bessel_i, 0, True))
i1e = special_function("special_i1e")(partial(bessel_i, 1, True))


def _sign(x: Expr) -> Expr:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


declare_slope("i0 special_i0")(lambda x, _: i1(x))
declare_slope("special_i0e")(lambda x, y: i1e(x) - _sign(x) * y)
declare_slope("special_i1")(lambda x, y: select(x.eq(0), 0.5, i0(x) - y / x))
declare_slope("special_i1e")(lambda x, y: select(x.eq(0), 0.5, i0e(x) - y * _sign(x) - y / x))


@special_function("special_spherical_bessel_j0")
def spherical_bessel_j0(x: Expr) -> Expr:
    return select(x.eq(0), 1, select(abs(x).eq(math.inf), 0, sin(x) / x))


# J and Y oscillate, and K decays. Each has a limit up to which its power series loses few digits.
_WAVE_LIMIT, _DECAY_LIMIT = 4, 2
# The terms that the power series and the envelope need there.
_TERMS = {DType.FLOAT32: (11, 8), DOUBLE: (17, 22)}
_NO_HALVES = Rule(takes=lambda dtype: not dtype.is_half, converts=TO_FLOAT.converts)


def _near_zero(order: int, sign: int, given: Expr) -> tuple[Expr, Expr]:
    """The first kind, and the second without its factor: J and Y if `sign` is -1, else I and K."""
    x, powers = cast(given, DOUBLE), range(_TERMS[given.dtype][0])
    plain = [sign**k / (math.factorial(k) * math.factorial(k + order)) for k in powers]
    harmonic = [sum(1 / n for n in range(1, k + 1)) for k in range(len(powers) + 1)]
    weighted = [plain[k] * (harmonic[k] + harmonic[k + order]) / 2 for k in powers]
    first, other = (horner(x * x * 0.25, c) * (x * 0.5 if order else 1) for c in (plain, weighted))
    second = (log(x) + (np.euler_gamma - math.log(2))) * first - other
    if order:
        second = select(x.eq(0), sign * math.inf, second + sign / x)
    return cast(first, given.dtype), cast(second, given.dtype)


@cache
def _envelope_fit(order: int, unit: complex, count: int) -> list[complex]:
    """Hankel's integral for the factor by which a function differs from its form at infinity, as a
    polynomial in `2 * limit / x - 1`. `unit` is `1 / limit` for K, and `1j / limit` for J and Y."""
    squares = np.square(np.arange(-56, 57) / 8)  # The trapezoid rule is exact to rounding here.
    weights = np.exp(-squares) * squares**order

    def integral(u: Any) -> Any:
        values = (1 + np.outer((u + 1) * unit / 4, squares)) ** (order - 0.5)
        return np.average(values - 1, axis=1, weights=weights)

    series = np.polynomial.chebyshev
    constant, *rest = map(complex, series.cheb2poly(series.chebinterpolate(integral, count - 1)))
    return [constant + 1, *rest]  # Fitting only the excess over 1 loses fewer digits.


def _envelope(order: int, direction: complex, limit: int, x: Expr) -> tuple[Expr, Expr]:
    """Its real and imaginary parts."""
    fit, u = _envelope_fit(order, direction / limit, _TERMS[x.dtype][1]), 2 * limit / x - 1
    return horner(u, [c.real for c in fit]), horner(u, [c.imag for c in fit])


def _waves(order: int, x: Expr) -> tuple[Expr, Expr]:
    """J and Y, where `x` is not negative."""
    prefer_torch(
        unless=x.dtype is not DOUBLE, reason="eager's float64 values are off by up to 1e-6"
    )
    (j, y), (p, q) = _near_zero(order, -1, x), _envelope(order, 1j, _WAVE_LIMIT, x)
    phase, scale = x - (2 * order + 1) * math.pi / 4, math.sqrt(2 / math.pi) / apply(Op.SQRT, x)
    cosine, sine = apply(Op.COS, phase), sin(phase)
    return (
        select(x <= _WAVE_LIMIT, j, (p * cosine - q * sine) * scale),
        select(x <= _WAVE_LIMIT, y * (2 / math.pi), (p * sine + q * cosine) * scale),
    )


def bessel_j(order: int, x: Expr) -> Expr:
    value = _waves(order, abs(x))[0]
    return value * apply(Op.COPYSIGN, const(1, x.dtype), x) if order else value


def bessel_y(order: int, x: Expr) -> Expr:
    return _waves(order, x)[1]


def bessel_k(order: int, is_scaled: bool, x: Expr) -> Expr:
    """If scaled, it is multiplied by `exp(x)`."""
    near = _near_zero(order, 1, x)[1] * (1 if order else -1)
    far = _envelope(order, 1, _DECAY_LIMIT, x)[0] * math.sqrt(math.pi / 2) / apply(Op.SQRT, x)
    if is_scaled:
        return select(x <= _DECAY_LIMIT, near * exp(x), far)
    return select(x <= _DECAY_LIMIT, near, far * exp(-x))


for _order in (0, 1):
    for _name, _parameter, _formula in (
        ("bessel_j", "self", partial(bessel_j, _order)),
        ("bessel_y", "self", partial(bessel_y, _order)),
        ("modified_bessel_k", "self", partial(bessel_k, _order, False)),
        ("scaled_modified_bessel_k", "x", partial(bessel_k, _order, True)),
    ):
        _kind = f"aten::special_{_name}{_order}"
        elementwise(f"{_kind}(Tensor {_parameter}) -> Tensor", _NO_HALVES)(_formula)
