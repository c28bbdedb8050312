"""Exponentials, logarithms, trigonometry and the special functions built from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lampwork.ir.expr import Expr, Op, apply, as_expr, maximum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.comparison import isinf, isnan
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import row_major
from lampwork.ops.symbolic.scalars import Scalar, Size
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import (
    FLOATING,
    NUMERIC,
    TO_FLOAT,
    Rule,
    elementwise,
    map_elements,
)
from lampwork.ops.toolkit.mutation import op_with_in_place
from lampwork.ops.toolkit.promotion import to_float


def _unary(name: str, *aliases: str) -> Callable[[Expr], Expr]:
    signature = f"aten::{name}(Tensor self) -> Tensor"
    return elementwise(signature, TO_FLOAT, *(f"aten::{a}" for a in aliases))(
        partial(apply, Op(name))
    )


def _binary(name: str, rule: Rule, *aliases: str) -> None:
    signature = f"aten::{name}(Tensor self, Tensor other) -> Tensor"
    elementwise(signature, rule, *aliases)(partial(apply, Op(name)))


exp = _unary("exp")
exp2 = _unary("exp2", "special_exp2")
expm1 = _unary("expm1", "special_expm1")
log = _unary("log")
log1p = _unary("log1p", "special_log1p")
sigmoid = _unary("sigmoid", "special_expit")
sin = _unary("sin")
tanh = _unary("tanh")
erf = _unary("erf", "special_erf")
erfc = _unary("erfc", "special_erfc")
lgamma = _unary("lgamma", "special_gammaln")
for _name in ("log2", "log10", "cos", "tan", "sinh", "cosh"):
    _unary(_name)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _unary(f"a{_name}", f"arc{_name}")
_binary("atan2", TO_FLOAT, "aten::arctan2")
_binary("hypot", FLOATING)
# A step of float32 would be lost in rounding to a half type.
_binary("nextafter", Rule(takes=lambda dtype: dtype.is_floating and not dtype.is_half))


@elementwise("aten::deg2rad(Tensor self) -> Tensor", TO_FLOAT)
def deg2rad(x: Expr) -> Expr:
    return x * (math.pi / 180)


@elementwise("aten::rad2deg(Tensor self) -> Tensor", TO_FLOAT)
def rad2deg(x: Expr) -> Expr:
    return x * (180 / math.pi)


@elementwise("aten::angle(Tensor self) -> Tensor", TO_FLOAT)
def angle(x: Expr) -> Expr:
    return select(x < 0, math.pi, select(isnan(x), x, 0))


@derivatives.pullback("angle")
def _angle_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor) -> Tensor:
    return derivatives.zeros(x.shape, x.dtype)


@elementwise("aten::sinc(Tensor self) -> Tensor", TO_FLOAT, "aten::special_sinc")
def sinc(x: Expr) -> Expr:
    return select(x.eq(0), 1, sin(x * math.pi) / (x * math.pi))


@elementwise("aten::logit(Tensor self, float? eps=None) -> Tensor", TO_FLOAT, "aten::special_logit")
def logit(x: Expr, eps: Scalar | None) -> Expr:
    if eps is not None and eps >= 0:
        low = as_expr(eps, x.dtype)
        x = select(x < low, low, select(x > 1 - low, 1 - low, x))
    return log(x / (1 - x))


@derivatives.pullback("logit special_logit")
def _logit_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, eps: Scalar | None) -> Tensor:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)

    def element(g: Expr, x: Expr) -> Expr:
        return select((x < low) | (x > 1 - as_expr(low, x.dtype)), outside, g / (x * (1 - x)))

    return map_elements(element, FLOATING, g[0], x)


@elementwise("aten::logaddexp(Tensor self, Tensor other) -> Tensor", FLOATING)
def logaddexp(a: Expr, b: Expr) -> Expr:
    return select(isinf(a) & a.eq(b), a, maximum(a, b) + log1p(exp(-abs(a - b))))


@derivatives.substitute("logaddexp")
def _logaddexp_substitute(a: Tensor, b: Tensor) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return select(a < b, b + log1p(exp(a - b)), a + log1p(exp(b - a)))

    return map_elements(element, FLOATING, a, b)


@elementwise("aten::logaddexp2(Tensor self, Tensor other) -> Tensor", FLOATING)
def logaddexp2(a: Expr, b: Expr) -> Expr:
    return select(isinf(a) & a.eq(b), a, maximum(a, b) + log1p(exp2(-abs(a - b))) / math.log(2))


@derivatives.substitute("logaddexp2")
def _logaddexp2_substitute(a: Tensor, b: Tensor) -> Tensor:
    def element(a: Expr, b: Expr) -> Expr:
        return select(a < b, b, a) + log1p(exp2(select(a < b, a - b, b - a))) / math.log(2)

    return map_elements(element, FLOATING, a, b)


@elementwise("aten::xlogy(Operand self, Operand other) -> Tensor", TO_FLOAT, "aten::special_xlogy")
def xlogy(x: Expr, y: Expr) -> Expr:
    return select(x.eq(0) & ~isnan(y), 0, x * log(y))


def _xlog_pullback(shift: int, g: Cotangents, _: object, x: Any, y: Any) -> dict[str, Tensor]:
    def by_factor(g: Expr, x: Expr, y: Expr) -> Expr:
        logarithm, product = (log1p(y), xlog1py) if shift else (log(y), xlogy)
        slope = select(abs(logarithm) < math.inf, g * logarithm, product(g, y))
        return select(x.eq(0) & (y <= -shift), 0, slope)

    slopes = {"self": (x, by_factor), "other": (y, lambda g, x, y: g * x / (y + shift))}
    return {
        name: map_elements(slope, FLOATING, g[0], x, y).sum_to_size(list(own.shape))
        for name, (own, slope) in slopes.items()
        if isinstance(own, Tensor)
    }


derivatives.pullback("xlogy special_xlogy")(partial(_xlog_pullback, 0))


@elementwise("aten::special_xlog1py(Operand self, Operand other) -> Tensor", TO_FLOAT)
def xlog1py(x: Expr, y: Expr) -> Expr:
    return select(x.eq(0) & ~isnan(y), 0, x * log1p(y))


derivatives.pullback("special_xlog1py")(partial(_xlog_pullback, 1))


@elementwise("aten::special_entr(Tensor self) -> Tensor", TO_FLOAT)
def entr(x: Expr) -> Expr:
    return select(x < 0, -math.inf, select(x.eq(0), 0, -x * log(x)))


@derivatives.pullback("special_entr")
def _entr_pullback(g: Cotangents, _: Sequence[Tensor], x: Tensor) -> Tensor:
    return map_elements(lambda g, x: g * -(1 + log(x)), FLOATING, g[0], x)


@elementwise("aten::special_ndtr(Tensor self) -> Tensor", TO_FLOAT)
def ndtr(x: Expr) -> Expr:
    return (1 + erf(x * math.sqrt(0.5))) * 0.5


@op_with_in_place("aten::mvlgamma(Tensor self, int p) -> Tensor", "aten::special_multigammaln")
def mvlgamma(x: Tensor, p: Size) -> Tensor:
    check(p >= 1, RuntimeError, "p must be at least 1, but is {}", p)
    require(p <= 64, "it has too many terms to write out")

    def element(value: Expr) -> Expr:
        total = sum((lgamma(value - term / 2) for term in range(1, p)), lgamma(value))
        return total + p * (p - 1) * math.log(math.pi) / 4

    return map_elements(element, replace(NUMERIC, converts=to_float), x, order=row_major(x.rank))


@derivatives.pullback("exp")
def _exp_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Any:
    return g[0] * y[0]


@derivatives.pullback("tanh")
def _tanh_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Tensor:
    return map_elements(lambda g, y: g * (1 - y * y), FLOATING, g[0], y[0])


@derivatives.pullback("sigmoid special_expit")
def _sigmoid_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Tensor:
    return map_elements(lambda g, y: g * (1 - y) * y, FLOATING, g[0], y[0])


derivatives.declare("""
acos angle arccos arcsin arctan arctan2 asin atan atan2 cos cosh deg2rad erf erfc log log10 log1p
log2 logaddexp logaddexp2 logit rad2deg sin sinc sinh special_entr special_erf special_erfc
special_exp2 special_expit special_expm1 special_log1p special_logit special_ndtr special_sinc
special_xlog1py special_xlogy xlogy
""")
derivatives.declare("acosh arccosh arcsinh arctanh asinh atanh", in_place=False)
derivatives.declare("exp exp2 expm1 hypot sigmoid tan tanh", saves_result=True)
