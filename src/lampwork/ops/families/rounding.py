"""Rounding to whole numbers and to decimal places."""

from __future__ import annotations

import operator
from functools import partial

from lampwork.ir.expr import Expr, Op, apply
from lampwork.ops import derivatives
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.toolkit.elementwise import FLOATING, NUMERIC, elementwise


def _to_whole(direction: Op, x: Expr) -> Expr:
    return apply(direction, x) if x.dtype.is_floating else x


for _name, *_aliases in (("floor",), ("ceil",), ("round",), ("trunc", "aten::fix")):
    _signature = f"aten::{_name}(Tensor self) -> Tensor"
    elementwise(_signature, NUMERIC, *_aliases)(partial(_to_whole, Op(_name)))


@elementwise("aten::round.decimals(Tensor self, *, int decimals) -> Tensor", FLOATING)
def round_to_decimals(x: Expr, decimals: Size) -> Expr:
    places = operator.index(decimals)
    require(abs(places) <= 308, "the power of ten overflows")
    scale = 10.0 ** abs(places)
    return apply(Op.ROUND, x * scale) / scale if places >= 0 else apply(Op.ROUND, x / scale) * scale


@elementwise("aten::frac(Tensor self) -> Tensor", FLOATING)
def frac(x: Expr) -> Expr:
    return x - apply(Op.TRUNC, x)


derivatives.declare("ceil fix floor frac round trunc")
