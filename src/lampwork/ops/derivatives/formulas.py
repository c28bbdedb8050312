"""Derivatives of scalar expressions.

A scalar's derivative is its own transpose, so a cotangent can be pushed forwards through a formula.
That way a `select` discards the side that it does not take, and no 0 * inf arises there.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import add

from lampwork.ir.expr import Expr, Op, Reduce, apply, cast, post_order, select
from lampwork.ir.expr.buffers import Load
from lampwork.ops.symbolic.emission import require
from lampwork.ops.toolkit.promotion import working_type

# Given a change in one operand, the result and the operands, the change in the result.
Slope = Callable[..., Expr]
_SOURCES = (Load, Reduce)


def _sqrt(x: Expr) -> Expr:
    return apply(Op.SQRT, x)


def _bell(x: Expr) -> Expr:
    return apply(Op.EXP, -(x * x)) * (2 / math.sqrt(math.pi))


def _share(g: Expr, loses: Expr, tied: Expr) -> Expr:
    return select(loses, 0, select(tied, g * 0.5, g))


def _over_squares(x: Expr, a: Expr, b: Expr) -> Expr:
    squares = a * a + b * b
    return x * select(squares.eq(0), 0, 1 / squares)


_SLOPES: dict[Op, tuple[Slope | None, ...]] = {
    Op.ADD: (lambda g, *_: g, lambda g, *_: g),
    Op.SUB: (lambda g, *_: g, lambda g, *_: -g),
    Op.MUL: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    Op.DIV: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    Op.FMA: (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, *_: g),
    Op.MAX: (
        lambda g, y, a, b: _share(g, a < b, a.eq(b)),
        lambda g, y, a, b: _share(g, b < a, a.eq(b)),
    ),
    Op.MIN: (
        lambda g, y, a, b: _share(g, b < a, a.eq(b)),
        lambda g, y, a, b: _share(g, a < b, a.eq(b)),
    ),
    Op.POW: (
        lambda g, y, a, b: select(b.eq(0), 0, g * (b * apply(Op.POW, a, b - 1))),
        lambda g, y, a, b: g * select(a.eq(0) & (b >= 0), 0, y * apply(Op.LOG, a)),
    ),
    Op.FMOD: (lambda g, *_: g, lambda g, y, a, b: -g * apply(Op.TRUNC, a / b)),
    Op.COPYSIGN: (lambda g, y, a, b: g * select(a.eq(0), 0, y / a), None),
    Op.ATAN2: (
        lambda g, y, a, b: _over_squares(g * b, a, b),
        lambda g, y, a, b: _over_squares(g * -a, a, b),
    ),
    Op.HYPOT: (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    Op.NEG: (lambda g, y, x: -g,),
    Op.ABS: (lambda g, y, x: g * (cast(x > 0, x.dtype) - cast(x < 0, x.dtype)),),
    Op.SQRT: (lambda g, y, x: g / (2 * y),),
    Op.EXP: (lambda g, y, x: g * y,),
    Op.EXP2: (lambda g, y, x: g * y * math.log(2),),
    Op.EXPM1: (lambda g, y, x: g * apply(Op.EXP, x),),
    Op.LOG: (lambda g, y, x: g / x,),
    Op.LOG2: (lambda g, y, x: g / (x * math.log(2)),),
    Op.LOG10: (lambda g, y, x: g / (x * math.log(10)),),
    Op.LOG1P: (lambda g, y, x: g / (x + 1),),
    Op.SIGMOID: (lambda g, y, x: g * (1 - y) * y,),
    Op.SIN: (lambda g, y, x: g * apply(Op.COS, x),),
    Op.COS: (lambda g, y, x: g * -apply(Op.SIN, x),),
    Op.TAN: (lambda g, y, x: g * (1 + y * y),),
    Op.ASIN: (lambda g, y, x: g / _sqrt(1 - x * x),),
    Op.ACOS: (lambda g, y, x: -g / _sqrt(1 - x * x),),
    Op.ATAN: (lambda g, y, x: g / (x * x + 1),),
    Op.SINH: (lambda g, y, x: g * apply(Op.COSH, x),),
    Op.COSH: (lambda g, y, x: g * apply(Op.SINH, x),),
    Op.TANH: (lambda g, y, x: g * (1 - y * y),),
    Op.ASINH: (lambda g, y, x: g / _sqrt(x * x + 1),),
    Op.ACOSH: (lambda g, y, x: g / _sqrt(x * x - 1),),
    Op.ATANH: (lambda g, y, x: g / (1 - x * x),),
    Op.ERF: (lambda g, y, x: g * _bell(x),),
    Op.ERFC: (lambda g, y, x: -g * _bell(x),),
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND), (None,)),
}


def _float_operands(x: Expr) -> list[Expr]:
    return [] if isinstance(x, _SOURCES) else [arg for arg in x.args if arg.dtype.is_floating]


def sources(x: Expr) -> list[Load | Reduce]:
    """The loads and outermost reductions that `x` varies smoothly with."""
    parts = post_order([x] if x.dtype.is_floating else [], _float_operands)
    return [part for part in parts if isinstance(part, _SOURCES)]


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
    if x.op is Op.CAST:
        return None if changes[0] is None else cast(changes[0], working_type(x.dtype))
    if x.op is Op.SELECT:
        return select(x.args[0], *(0 if change is None else change for change in changes[1:]))
    require(x.op in _SLOPES, f"the derivative of {x.op} has no native form")
    pairs = zip(_SLOPES[x.op], changes, strict=True)
    terms = [slope(g, x, *x.args) for slope, g in pairs if slope is not None and g is not None]
    return reduce(add, terms) if terms else None
