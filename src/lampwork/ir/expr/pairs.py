"""Arithmetic on complex numbers, each of which is a `pair` of real expressions.

Every operation is carried out on the parts as it is built, so no pair reaches a loop program.
Zeros, infinities and NaNs are treated as in C's `<complex.h>`, which eager calls.
"""

from __future__ import annotations

import math

from lampwork.ir.expr.nodes import (
    PAIR_RULES,
    Expr,
    apply,
    cast,
    const,
    maximum,
    minimum,
    pair,
    select,
)
from lampwork.ir.expr.operations import Op


def conjugate(z: Expr) -> Expr:
    real, imaginary = z.args
    return pair(real, -imaginary)


def modulus(z: Expr) -> Expr:
    return apply(Op.HYPOT, *z.args)


def phase(z: Expr) -> Expr:
    real, imaginary = z.args
    return apply(Op.ATAN2, imaginary, real)


def part_of(z: Expr, which: Expr) -> Expr:
    """The real part where `which` is 0, and the imaginary part where it is 1."""
    return select(which.eq(0), *z.args)


def scale(z: Expr, factor: Expr | float) -> Expr:
    """Each part times a real number."""
    real, imaginary = z.args
    return pair(real * factor, imaginary * factor)


def _multiply(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    return pair(a * c - b * d, a * d + b * c)


def is_infinite(z: Expr) -> Expr:
    real, imaginary = z.args
    return abs(real).eq(math.inf) | abs(imaginary).eq(math.inf)


def product_keeping_infinities(z: Expr, w: Expr) -> Expr:
    """C's product, which is infinite if a factor is, even where the formula gives two NaNs."""

    def direction(x: Expr) -> Expr:
        units = (apply(Op.COPYSIGN, cast(abs(p).eq(math.inf), p.dtype), p) for p in x.args)
        numbers = (select(p.eq(p), p, 0) for p in x.args)
        return select(is_infinite(x), pair(*units), pair(*numbers))

    real, imaginary = (plain := z * w).args
    is_lost = real.ne(real) & imaginary.ne(imaginary) & (is_infinite(z) | is_infinite(w))
    return select(is_lost, scale(direction(z) * direction(w), math.inf), plain)


def _divide(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    """Smith's method, which divides through by the divisor's larger part so as not to overflow."""
    is_wide = abs(c) >= abs(d)
    larger, smaller = select(is_wide, c, d), select(is_wide, d, c)
    ratio = smaller / larger
    is_zero = c.eq(0) & d.eq(0)
    real = select(is_wide, a + b * ratio, a * ratio + b)
    imaginary = select(is_wide, b - a * ratio, b * ratio - a)
    factor = select(is_zero, math.inf, 1 / (larger + smaller * ratio))
    return scale(select(is_zero, pair(a, b), pair(real, imaginary)), factor)


def _is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def _exp(a: Expr, b: Expr) -> Expr:
    # In two factors, because the whole may overflow where its product with a cosine does not.
    root = apply(Op.EXP, a * 0.5)
    real, imaginary = (root * apply(op, b) * root for op in (Op.COS, Op.SIN))
    has_no_angle = ~_is_finite(b) & abs(a).eq(math.inf)
    return pair(
        select(has_no_angle, root, real),
        select(b.eq(0), b, select(has_no_angle & (a < 0), 0, imaginary)),
    )


def _log(a: Expr, b: Expr) -> Expr:
    z, larger, smaller = pair(a, b), maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    # Near the unit circle the logarithm is smaller than the modulus's own rounding.
    near = apply(Op.LOG1P, (larger - 1) * (larger + 1) + smaller * smaller) * 0.5
    # Halving keeps the modulus of the largest numbers finite.
    is_large = larger > 2
    far = apply(Op.LOG, modulus(scale(z, select(is_large, _like(a, 0.5), 1))))
    far = select(is_large, far + math.log(2), far)
    return pair(select((larger > 0.5) & ~is_large, near, far), phase(z))


def _like(x: Expr, value: float) -> Expr:
    return const(value, x.dtype)


def _sqrt(a: Expr, b: Expr) -> Expr:
    # A power of four keeps the sum from overflowing, and from losing the bits of a denormal.
    is_large = maximum(abs(a), abs(b)) > 1
    z = scale(pair(a, b), select(is_large, _like(a, 0.25), 2.0**60))
    root = apply(Op.SQRT, (abs(z.args[0]) + modulus(z)) * 0.5)
    larger = root * select(is_large, _like(a, 2), 2.0**-30)
    smaller = select(larger.eq(0), 0, abs(b) / (larger * 2))
    larger, smaller = (select(abs(b).eq(math.inf), math.inf, x) for x in (larger, smaller))
    real, imaginary = select(a < 0, pair(smaller, larger), pair(larger, smaller)).args
    return pair(real, apply(Op.COPYSIGN, imaginary, b))


PAIR_RULES |= {
    Op.NEG: lambda a, b: pair(-a, -b),
    Op.ADD: lambda a, b, c, d: pair(a + c, b + d),
    Op.SUB: lambda a, b, c, d: pair(a - c, b - d),
    Op.MUL: _multiply,
    Op.DIV: _divide,
    Op.EQ: lambda a, b, c, d: a.eq(c) & b.eq(d),
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.SQRT: _sqrt,
    Op.SIGMOID: lambda a, b: 1 / (1 + _exp(-a, -b)),
}
