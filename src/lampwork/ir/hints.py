"""The typical value of a scalar expression: exact for the call being compiled, if it depends only
on that call's arguments."""

from __future__ import annotations

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Number, Var, const, post_order, rebuild


def exact_hint(x: Expr) -> Number:
    """The value of `x` when each variable has its hint."""
    values: dict[Expr, Expr] = {}
    for part in post_order((x,)):
        args = tuple(values[arg] for arg in part.args)
        if isinstance(part, Var):
            value = const(part.hint, part.dtype)
        elif part.op in ("floordiv", "mod") and args[1].data == 0:
            value = args[1]  # A check raises before this is used.
        elif part.op == "cast" and part.dtype is DType.INDEX and abs(args[0].data) < 2**63:
            value = const(args[0].data)
        else:
            value = rebuild(part, args)
        if not value.is_const:
            raise NotNative("it depends on a number that is only known at run time")
        values[part] = value
    number: Number = values[x].data
    return number


def hint(x: Expr) -> int:
    """A size, stride or count to base a heuristic on."""
    if x.is_const:
        return int(x.data)
    try:
        return int(exact_hint(x))
    except NotNative:
        return TYPICAL_SIZE


TYPICAL_SIZE = 128  # What a size that depends on data is assumed to be.
