"""Functions of one element, and the conversions between numbers, elements and indices."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, Expr, Op, apply, as_expr, cast
from lampwork.ops.symbolic.scalars import Scalar


def _of_floats(op: Op) -> Callable[[Expr], Expr]:
    def function(x: Expr) -> Expr:
        if not isinstance(x, Expr):
            raise TypeError(f"`{op}` takes an element, such as `x.at(i)`, not a {type(x).__name__}")
        if x.dtype not in (DType.FLOAT32, DType.FLOAT64):
            raise TypeError(f"`{op}` takes a float32 or a float64, not {x.dtype}: `cast` it first")
        return apply(op, x)

    return function


ceil, floor, trunc = map(_of_floats, (Op.CEIL, Op.FLOOR, Op.TRUNC))
exp, expm1, log, log1p, sqrt = map(_of_floats, (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT))
cos, erf, sigmoid, sin, tanh = map(_of_floats, (Op.COS, Op.ERF, Op.SIGMOID, Op.SIN, Op.TANH))


def to_element(value: Expr | Scalar, dtype: DType) -> Expr:
    """A number, a size, an index or an element, as an element of this dtype."""
    return cast(as_expr(value, dtype), dtype)


def to_index(value: Expr | Scalar) -> Expr:
    """An element or a size, as an index. A float is truncated."""
    return cast(to_element(value, DType.INT64), INDEX)
