"""Logical and bitwise operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, cast, select
from lampwork.ops.symbolic.table import call, op
from lampwork.ops.toolkit.elementwise import BITWISE, TO_BOOL, Rule, elementwise

INTEGER = Rule(takes=lambda dtype: dtype.is_integer)


def _on_truths(combine: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    return combine(cast(a, BOOL), cast(b, BOOL))


def _is_short_shift(count: Expr) -> Expr:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def _shift_left(x: Expr, count: Expr) -> Expr:
    return select(_is_short_shift(count), x << count, 0)


def _shift_right(x: Expr, count: Expr) -> Expr:
    sign = 0 if x.dtype is DType.UINT8 else x >> (8 * x.dtype.itemsize - 1)
    return select(_is_short_shift(count), x >> count, sign)


for _name, _symbol, _rule, _formula in (
    ("and", "and", BITWISE, operator.and_),
    ("or", "or", BITWISE, operator.or_),
    ("xor", "xor", BITWISE, operator.xor),
    ("left_shift", "lshift", INTEGER, _shift_left),
    ("right_shift", "rshift", INTEGER, _shift_right),
):
    _kind = f"aten::bitwise_{_name}"
    _signature = f"{_kind}(Operand self, Operand other) -> Tensor"
    elementwise(_signature, _rule, f"aten::__{_symbol}__")(_formula)
    # `number &= tensor` rebinds the name and writes nothing.
    op(f"aten::__i{_symbol}__.number(Scalar self, Tensor other) -> Tensor")(partial(call, _kind))
    if _rule is BITWISE:
        _signature = f"aten::logical_{_name}(Tensor self, Tensor other) -> Tensor"
        elementwise(_signature, TO_BOOL)(partial(_on_truths, _formula))


@elementwise("aten::bitwise_not(Tensor self) -> Tensor", BITWISE)
def bitwise_not(x: Expr) -> Expr:
    return ~x


@elementwise("aten::logical_not(Tensor self) -> Tensor", TO_BOOL)
def logical_not(x: Expr) -> Expr:
    return ~cast(x, BOOL)
