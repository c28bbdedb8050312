"""Derivatives of scalar expressions.

A scalar's derivative is its own transpose, so a cotangent can be pushed forwards through a formula.
That way a `select` discards the side that it does not take, and no 0 * inf arises there.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import add

from lampwork.ir.expr import Expr, apply, cast, post_order, select
from lampwork.ops.symbolic.emission import require
from lampwork.ops.toolkit.promotion import working_type

# Given a change in one operand, the result and the operands, the change in the result.
Slope = Callable[..., Expr]
_SOURCES = ("load", "reduce")


def _sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def _bell(x: Expr) -> Expr:
    return apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


def _share(g: Expr, loses: Expr, tied: Expr) -> Expr:
    return select(loses, 0, select(tied, g * 0.5, g))


def _over_squares(x: Expr, a: Expr, b: Expr) -> Expr:
    squares = a * a + b * b
    return x * select(squares.eq(0), 0, 1 / squares)


_SLOPES: dict[str, tuple[Slope | None, ...]] = {
    "add": (lambda g, *_: g, lambda g, *_: g),
    "sub": (lambda g, *_: g, lambda g, *_: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, *_: g),
    "max": (
        lambda g, y, a, b: _share(g, a < b, a.eq(b)),
        lambda g, y, a, b: _share(g, b < a, a.eq(b)),
    ),
    "min": (
        lambda g, y, a, b: _share(g, b < a, a.eq(b)),
        lambda g, y, a, b: _share(g, a < b, a.eq(b)),
    ),
    "pow": (
        lambda g, y, a, b: select(b.eq(0), 0, g * (b * apply("pow", a, b - 1))),
        lambda g, y, a, b: g * select(a.eq(0) & (b >= 0), 0, y * apply("log", a)),
    ),
    "fmod": (lambda g, *_: g, lambda g, y, a, b: -g * apply("trunc", a / b)),
    "copysign": (lambda g, y, a, b: g * select(a.eq(0), 0, y / a), None),
    "atan2": (
        lambda g, y, a, b: _over_squares(g * b, a, b),
        lambda g, y, a, b: _over_squares(g * -a, a, b),
    ),
    "hypot": (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * (cast(x > 0, x.dtype) - cast(x < 0, x.dtype)),),
    "sqrt": (lambda g, y, x: g / (2 * y),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "expm1": (lambda g, y, x: g * apply("exp", x),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sigmoid": (lambda g, y, x: g * (1 - y) * y,),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: g * -apply("sin", x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "asin": (lambda g, y, x: g / _sqrt(1 - x * x),),
    "acos": (lambda g, y, x: -g / _sqrt(1 - x * x),),
    "atan": (lambda g, y, x: g / (x * x + 1),),
    "sinh": (lambda g, y, x: g * apply("cosh", x),),
    "cosh": (lambda g, y, x: g * apply("sinh", x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "asinh": (lambda g, y, x: g / _sqrt(x * x + 1),),
    "acosh": (lambda g, y, x: g / _sqrt(x * x - 1),),
    "atanh": (lambda g, y, x: g / (1 - x * x),),
    "erf": (lambda g, y, x: g * _bell(x),),
    "erfc": (lambda g, y, x: -g * _bell(x),),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), (None,)),
}


def _float_operands(x: Expr) -> list[Expr]:
    return [] if x.op in _SOURCES else [arg for arg in x.args if arg.dtype.is_floating]


def sources(x: Expr) -> list[Expr]:
    """The loads and outermost reductions that `x` varies smoothly with."""
    parts = post_order([x] if x.dtype.is_floating else [], _float_operands)
    return [part for part in parts if part.op in _SOURCES]


def pulled_back(x: Expr, source: Expr, cotangent: Expr) -> Expr | None:
    """`cotangent` times the slope of `x` in one of its `sources`; None where that is flat."""
    changes = {source: cast(cotangent, working_type(source.dtype))}
    for part in post_order([x], _float_operands):
        is_affected = any(arg in changes for arg in _float_operands(part))
        change = _change(part, list(map(changes.get, part.args))) if is_affected else None
        if change is not None:
            changes[part] = change
    return cast(changes[x], working_type(source.dtype)) if x in changes else None


def _change(x: Expr, changes: list[Expr | None]) -> Expr | None:
    if x.op == "cast":
        return None if changes[0] is None else cast(changes[0], working_type(x.dtype))
    if x.op == "select":
        return select(x.args[0], *(0 if change is None else change for change in changes[1:]))
    require(x.op in _SLOPES, f"the derivative of {x.op} has no native form")
    pairs = zip(_SLOPES[x.op], changes, strict=True)
    terms = [slope(g, x, *x.args) for slope, g in pairs if slope is not None and g is not None]
    return reduce(add, terms) if terms else None
