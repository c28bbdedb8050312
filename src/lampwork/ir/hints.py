"""The typical value of a scalar expression: exact for the call being compiled, if it depends only
on that call's arguments."""

from __future__ import annotations

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO, Const, Expr, Number, Op, Var, const, post_order, rebuild


def is_guardable(x: Expr) -> bool:
    """Whether `x` depends only on the sizes and numbers that the call is given."""
    return all(variable.entry for variable in x.free)


def exact_hint(x: Expr) -> Number:
    """The value of `x` when each variable has its hint."""
    values: dict[Expr, Const] = {}
    for part in post_order((x,)):
        args = tuple(values[arg] for arg in part.args)
        if isinstance(part, Var):
            value = const(part.hint, part.dtype)
        elif part.op in (Op.FLOORDIV, Op.MOD) and args[1].integer == 0:
            value = args[1]  # A check raises before this is used.
        elif part.op is Op.CAST and part.dtype is DType.INDEX and abs(args[0].value) < 2**63:
            value = const(args[0].value)
        else:
            value = rebuild(part, args)
        is_clamped = part.op is Op.MAX and part.dtype is DType.INDEX and value is ZERO
        if is_clamped and not is_guardable(part):
            # The hints of two ends that data decide cancel, but such a range is seldom empty.
            value = const(TYPICAL_SIZE)
        if not isinstance(value, Const):
            raise NotNative("it depends on a number that is only known at run time")
        values[part] = value
    return values[x].value


def hint(x: Expr) -> int:
    """A size, stride or count to base a heuristic on."""
    if x.is_const:
        return x.integer
    try:
        return int(exact_hint(x))
    except NotNative:
        return TYPICAL_SIZE


TYPICAL_SIZE = 128  # What a size that depends on data is assumed to be.
