"""Builtins that stay symbolic on run-time numbers, where Python's own would ask for values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, INDEX, Expr, Op, Var, apply, cast, fits
from lampwork.ir.graph import Node
from lampwork.ir.hints import hint, is_guardable
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Assign
from lampwork.ops.builtins.objects import Bound
from lampwork.ops.builtins.scalars import WRAPPING
from lampwork.ops.symbolic.emission import check, emit, require
from lampwork.ops.symbolic.scalars import (
    FLOAT,
    INT_LIMIT,
    Scalar,
    Sym,
    check_no_overflow,
    check_width,
    choose,
    greatest,
    negate,
    scalar_dtype,
    unwrap,
    wrap,
)
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.values import leaves
from lampwork.specialise.recorder import Recorder

# Past this, a running total of ints gets a variable, so that each step does not rewrite it all.
_MOST_OPERANDS = 8


def kept_short(number: Sym) -> Sym:
    x = number.expr
    if len(x.args) <= _MOST_OPERANDS or is_guardable(x):
        return number
    least, most = INDEX.limits
    total = Var("total", hint=hint(x), bounds=(max(x.low, least), min(x.high, most)))
    emit(Assign([total], [x]))
    return Sym(total)


def with_wrapping(recorder: Recorder, node: Node, args: Sequence[Any]) -> Any:
    """An archive's arithmetic on ints from data, which wraps at 64 bits; None for any other.

    What depends only on the arguments' sizes and numbers is guarded against overflow instead.
    """
    users = {user.kind for output in node.outputs for user, _ in output.uses}
    kind = node.kind.replace("aten::", "prim::wrapping_") if users == {Kind.WRAP_INT} else node.kind
    if kind not in WRAPPING or [*map(kind_of, args)] != ["int", "int"] or not leaves(args):
        return None
    operands = [unwrap(x) for x in args]
    if kind != node.kind and (fits(exact := WRAPPING[kind](*operands)) or is_guardable(exact)):
        return None
    result = wrap(cast(WRAPPING[kind](*(cast(x, DType.INT64) for x in operands)), INDEX))
    recorder.add_result(recorder.add(kind, args), result)
    return result


def are_int_sequences(a: Any, b: Any) -> bool:
    """Whether they compare as shapes do."""
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (list, tuple))
    are_alike = are_alike and not (isinstance(a, Bound) or isinstance(b, Bound))
    return are_alike and all(kind_of(item) == "int" for item in (*a, *b))


def _float(x: Scalar) -> Expr:
    return cast(unwrap(x), FLOAT)


def _is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def _to_int(rounding: Op, x: Scalar) -> Any:
    if scalar_dtype(x) is not FLOAT:
        return wrap(cast(unwrap(x), INDEX))
    value = unwrap(x)
    check(value.eq(value), ValueError, "cannot convert float NaN to integer")
    check(_is_finite(value), OverflowError, "cannot convert float infinity to integer")
    check_width(abs(value) < INT_LIMIT)
    return wrap(cast(apply(rounding, value), INDEX))


def _extreme(better: Callable[[Any, Any], Any], *args: Scalar) -> Any:
    def pick(a: Any, b: Any) -> Any:
        if scalar_dtype(a) is scalar_dtype(b):
            return choose(better(b, a), b, a)
        return b if better(b, a) else a

    return reduce(pick, args)


def _ints_or(exact: Op, general: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Scalar) -> Any:
        require(len(args) > 1, "it needs a sequence")
        if all(scalar_dtype(arg) is INDEX for arg in args):
            return wrap(reduce(partial(apply, exact), map(unwrap, args)))
        return general(*args)

    return function


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    require(FLOAT not in map(scalar_dtype, (start, stop, step)), "a range needs ints")
    check(step != 0, ValueError, "the step of a range must not be zero")
    check_no_overflow(unwrap(stop - start))
    return greatest(-((start - stop) // step), 0)


def _maths(name: str, domain: Callable[[Expr], Expr] | None = None, grows: bool = False) -> Any:
    def function(x: Scalar, *others: Scalar) -> Any:
        require(not others, "it has no native form with several arguments")
        value = _float(x)
        if domain is not None:
            check(domain(value) | value.ne(value), ValueError, "math domain error")
        result = apply(Op(name), value)
        if grows:
            check(_is_finite(result) | ~_is_finite(value), OverflowError, "math range error")
        return wrap(result)

    return function


def _round(x: Scalar, *digits: Scalar) -> Any:
    require(not digits, "it rounds a run-time number to some digits")
    return _to_int(Op.ROUND, x)


SYMBOLIC: dict[str, Callable[..., Any]] = {
    "aten::Int": partial(_to_int, Op.TRUNC),
    "aten::trunc": partial(_to_int, Op.TRUNC),
    "aten::floor": partial(_to_int, Op.FLOOR),
    "aten::ceil": partial(_to_int, Op.CEIL),
    Kind.ROUND: _round,
    "aten::round": lambda x: wrap(apply(Op.ROUND, _float(x))),
    "aten::Float": lambda x: wrap(_float(x)),
    "aten::FloatImplicit": lambda x: wrap(_float(x)),
    "aten::Bool": lambda x: wrap(cast(unwrap(x), BOOL)),
    "aten::__not__": negate,
    Kind.MIN: _ints_or(Op.MIN, partial(_extreme, lambda a, b: a < b)),
    Kind.MAX: _ints_or(Op.MAX, partial(_extreme, lambda a, b: a > b)),
    "aten::divmod": lambda a, b: (a // b, a % b),
    "aten::__range_length": _range_length,
    "aten::isnan": lambda x: wrap(_float(x).ne(_float(x))),
    "aten::isinf": lambda x: wrap(abs(_float(x)).eq(math.inf)),
    "aten::isfinite": lambda x: wrap(_is_finite(_float(x))),
    "aten::fabs": _maths("abs"),
    "aten::sqrt": _maths("sqrt", lambda x: x >= 0),
    "aten::log1p": _maths("log1p", lambda x: x > -1),
    **{f"aten::{name}": _maths(name, lambda x: x > 0) for name in ("log", "log2", "log10")},
    **{f"aten::{name}": _maths(name, _is_finite) for name in ("sin", "cos", "tan")},
    **{f"aten::{name}": _maths(name, grows=True) for name in ("exp", "expm1", "sinh", "cosh")},
    **{f"aten::{name}": _maths(name) for name in ("tanh", "atan", "erf")},
}
