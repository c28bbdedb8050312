"""The error functions, and two functions of pairs."""

from __future__ import annotations

import math

from lampwork.codegen.maths.coefficients import ERF, ERF_TAIL, ERFC
from lampwork.codegen.maths.exponential import Octave, expm1_near_zero
from lampwork.codegen.maths.floats import (
    Partial,
    by_width,
    exact_product,
    flip_sign,
    fma,
    format_of,
    from_bits,
    polynomial,
    sign_bit,
    to_bits,
)
from lampwork.ir.expr import Expr, Op, apply, minimum, select


def _erf_near_zero(x: Expr) -> Expr:
    return fma(polynomial(x * x, ERF), x, x)


def erf(x: Expr) -> Expr:
    size = minimum(abs(x), by_width(x, 4, 6))
    # The fourth root of erfc is smooth enough for a polynomial, which saves an exponential.
    root = polynomial(size - 1, ERF_TAIL)
    tail = fma(root * root, -(root * root), 1)
    return flip_sign(select(size < 1, _erf_near_zero(size), tail), sign_bit(x))


def erfc(x: Expr) -> Expr:
    size = minimum(abs(x), by_width(x, 10.25, 27.5))
    square, lost = exact_product(size, size)
    octave = Octave.nearest(-square, 2 * format_of(x).bias)
    exact, low = octave.remainder_parts(-square)
    # Both factors are near 1, so they are multiplied as their excesses over it.
    gaussian = expm1_near_zero(exact + fma(octave.n, low, -lost))
    correction = polynomial((size - 4) / (size + 4), ERFC)
    excess = fma(gaussian, correction, correction) + gaussian
    tail = octave.scale((1 + excess) / fma(size, 2, 1))
    return select(size < 0.5, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


def hypot(x: Expr, y: Expr) -> Partial:
    format = format_of(x)
    square = fma(x, x, y * y)
    safe = (square > 2.0 ** (format.fraction_bits - format.bias)) & (square < math.inf)
    return Partial(apply(Op.SQRT, square), ~(safe | (x.eq(0) & y.eq(0))))


def nextafter(x: Expr, y: Expr) -> Expr:
    bits = to_bits(x)
    moved = select(x.eq(0), sign_bit(y) | 1, select((x < y) ^ (x < 0), bits + 1, bits - 1))
    return select((x < y) | (x > y), from_bits(moved), select(x.eq(y), y, x + y))
