"""Comparisons, and tests of what kind of number an element is."""

from __future__ import annotations

import math
import operator
from typing import Any

from lampwork.ir.expr import FALSE, TRUE, Expr, Op, Reduction, apply
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import compute, read_scalar, reduce_over
from lampwork.ops.symbolic.scalars import Scalar
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import TO_BOOL, as_type, elementwise, map_elements, widened
from lampwork.ops.toolkit.promotion import result_type, shared_type

for _name, _formula, *_aliases in (
    ("eq", Expr.eq),
    ("ne", Expr.ne, "aten::not_equal"),
    ("lt", operator.lt, "aten::less"),
    ("le", operator.le, "aten::less_equal"),
    ("gt", operator.gt, "aten::greater"),
    ("ge", operator.ge, "aten::greater_equal"),
):
    elementwise(f"aten::{_name}(Operand self, Operand other) -> Tensor", TO_BOOL, *_aliases)(
        _formula
    )


@elementwise("aten::isnan(Tensor self) -> Tensor", TO_BOOL)
def isnan(x: Expr) -> Expr:
    return x.ne(x) if x.dtype.is_floating else FALSE


@elementwise("aten::isinf(Tensor self) -> Tensor", TO_BOOL)
def isinf(x: Expr) -> Expr:
    return abs(x).eq(math.inf) if x.dtype.is_floating else FALSE


@elementwise("aten::isposinf(Tensor self) -> Tensor", TO_BOOL)
def isposinf(x: Expr) -> Expr:
    return isinf(x) & (x > 0)


@elementwise("aten::isneginf(Tensor self) -> Tensor", TO_BOOL)
def isneginf(x: Expr) -> Expr:
    return isinf(x) & (x < 0)


@elementwise("aten::isfinite(Tensor self) -> Tensor", TO_BOOL)
def isfinite(x: Expr) -> Expr:
    return abs(x) < math.inf if x.dtype.is_floating else TRUE


@elementwise("aten::isreal(Tensor self) -> Tensor", TO_BOOL)
def isreal(x: Expr) -> Expr:
    return TRUE


@elementwise("aten::signbit(Tensor self) -> Tensor", TO_BOOL)
def signbit(x: Expr) -> Expr:
    return (apply(Op.COPYSIGN, 1, x) if x.dtype.is_floating else x) < 0


_CLOSENESS = "(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, bool equal_nan=False)"


@op(f"aten::isclose{_CLOSENESS} -> Tensor")
def isclose(a: Tensor, b: Tensor, rtol: Scalar, atol: Scalar, equal_nan: bool) -> Any:
    dtype = shared_type(a, b)
    check((rtol >= 0) & (atol >= 0), RuntimeError, "tolerances cannot be negative")
    close = a.eq(b) | (a.isnan() & b.isnan()) if equal_nan else a.eq(b)
    if not dtype.is_floating:
        a, b = a * 1.0, b * 1.0
    error = (a - b).abs()
    return close | (error.isfinite() & (error <= (b * rtol).abs() + atol))


def _throughout(mask: Tensor) -> Any:
    return read_scalar(reduce_over(Reduction.MIN, mask.shape, mask.at))


@op(f"aten::allclose{_CLOSENESS} -> bool")
def allclose(a: Tensor, b: Tensor, rtol: Scalar, atol: Scalar, equal_nan: bool) -> Any:
    return _throughout(isclose(a, b, rtol, atol, equal_nan))


@op("aten::equal(Tensor self, Tensor other) -> bool")
def equal(a: Tensor, b: Tensor) -> Any:
    return a.shape == b.shape and _throughout(map_elements(Expr.eq, TO_BOOL, a, b))


@op(
    "aten::isin(Tensor elements, Tensor test_elements, *, bool assume_unique=False,"
    " bool invert=False) -> Tensor"
)
def isin(x: Tensor, candidates: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    # Past this eager sorts, which beats comparing every pair.
    require(candidates.count <= 1024, "it searches a long list")
    require(not assume_unique, "eager's answer for repeated elements depends on its algorithm")
    require(all(t.dtype.is_floating or t.dtype.is_integer for t in (x, candidates)), "it has bools")
    require(x.dtype is candidates.dtype or x.rank * candidates.rank, "it promotes a 0-dim tensor")
    dtype = result_type(x, candidates)
    x, candidates = widened(as_type(x, dtype)), widened(as_type(candidates, dtype))

    def element(*i: Expr) -> Expr:
        found = reduce_over(
            Reduction.MAX, candidates.shape, lambda *k: x.at(*i).eq(candidates.at(*k))
        )
        return ~found if invert else found

    return compute(x.shape, element)
