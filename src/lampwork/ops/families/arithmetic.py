"""Sums, products, quotients and powers of corresponding elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Const, Expr, Op, apply, as_expr, bitcast, cast, const, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, held
from lampwork.ops.symbolic.emission import check, fail, require
from lampwork.ops.symbolic.layout import row_major
from lampwork.ops.symbolic.primitives import check_each, compute
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Sym, float_divmod, scalar_dtype, unwrap
from lampwork.ops.symbolic.table import call, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import element_of
from lampwork.ops.toolkit.elementwise import (
    ANY_TYPE,
    FLOATING,
    NUMERIC,
    TO_FLOAT,
    Rule,
    elementwise,
    map_elements,
    map_unpromoted,
    widened,
)
from lampwork.ops.toolkit.mutation import op_with_in_place
from lampwork.ops.toolkit.promotion import broadcast_shapes, check_fits, result_type

Operand = Tensor | Scalar

# Repeated multiplication stays within three ulp up to this power.
_MOST_FACTORS = 6


def scaled(x: Expr, factor: Scalar) -> Expr:
    """`x` times an `alpha`, `beta` or `value` argument."""
    is_float = scalar_dtype(factor) is FLOAT
    check(x.dtype.is_inexact or not is_float, RuntimeError, "integers need an integer factor")
    element = element_of(factor, x.dtype)
    if not isinstance(factor, Sym) and factor == 1:
        return x
    return x * (element if x.dtype.is_complex else factor)


def _times_alpha(x: Expr, alpha: Scalar) -> Expr:
    """Eager multiplies a complex number even by 1, which makes a NaN of an infinite part."""
    return x * element_of(alpha, x.dtype) if x.dtype.is_complex else scaled(x, alpha)


def _refuse_bools(dtype: DType, *operands: Operand) -> None:
    if any((x.dtype if isinstance(x, Tensor) else scalar_dtype(x)) is BOOL for x in operands):
        fail(RuntimeError, "bools cannot be subtracted; use ^ or ~ instead")


def _refuse_zero(dtype: DType, dividend: Operand, divisor: Operand) -> None:
    if dtype.is_floating:
        return
    shape = broadcast_shapes(x.shape for x in (dividend, divisor) if isinstance(x, Tensor))
    unused = as_expr(math.prod(shape) == 0, BOOL)
    error = (RuntimeError, "integer division by zero")
    if isinstance(divisor, Tensor):
        check_each(divisor.shape, lambda *i: cast(divisor.at(*i), dtype).ne(0) | unused, *error)
    else:
        check(cast(unwrap(divisor), dtype).ne(0) | unused, *error)


def _refuse_mixed_types(dtype: DType, *operands: Operand) -> None:
    alike = all(x.dtype is dtype for x in operands if isinstance(x, Tensor))
    require(alike, "its tensors differ in dtype")


def _refuse_integer_quotient(dtype: DType, x: Tensor, a: Tensor, b: Tensor) -> None:
    check(
        a.dtype.is_floating or b.dtype.is_floating, RuntimeError, "addcdiv cannot divide integers"
    )


ADDITION = Rule(has_alpha=True)
SUBTRACTION = replace(ADDITION, checks=_refuse_bools)
DIVISION = replace(NUMERIC, checks=_refuse_zero)
PRODUCT = Rule(exact_factor=True)
QUOTIENT = replace(TO_FLOAT, exact_factor=True)
FLOORED_QUOTIENT = replace(DIVISION, exact_factor=True)
BLEND = replace(FLOATING, checks=_refuse_mixed_types, exact_factor=True, wraps_numbers=False)
_BINARY = "(Operand self, Operand other) -> Tensor"
_WITH_ALPHA = "(Operand self, Operand other, *, Scalar alpha=1) -> Tensor"


@elementwise(f"aten::add{_WITH_ALPHA}", ADDITION)
def add(a: Expr, b: Expr, alpha: Scalar) -> Expr:
    require(a.dtype is BOOL or scalar_dtype(alpha) is not BOOL, "alpha is a bool")
    return a + _times_alpha(b, alpha)


@elementwise(f"aten::sub{_WITH_ALPHA}", SUBTRACTION, "aten::subtract")
def sub(a: Expr, b: Expr, alpha: Scalar) -> Expr:
    require(scalar_dtype(alpha) is not BOOL, "alpha is a bool")
    return a - _times_alpha(b, alpha)


@op("aten::rsub(Tensor self, Operand other, *, Scalar alpha=1) -> Tensor")
def rsub(a: Tensor, b: Operand, alpha: Scalar) -> Tensor:
    check_fits(result_type(a, b), alpha)
    return map_elements(partial(sub, alpha=alpha), SUBTRACTION, b, a)


@elementwise(f"aten::mul{_BINARY}", PRODUCT, "aten::multiply")
def mul(a: Expr, b: Expr) -> Expr:
    return a * b


@elementwise(f"aten::div{_BINARY}", QUOTIENT, "aten::divide", "aten::true_divide")
def div(a: Expr, b: Expr) -> Expr:
    return a / b


@elementwise(f"aten::floor_divide{_BINARY}", FLOORED_QUOTIENT, "aten::floordiv")
def floor_divide(a: Expr, b: Expr) -> Expr:
    return select(b.eq(0), a / b, float_divmod(a, b)[0]) if a.dtype.is_floating else a // b


def _truncating_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating:
        return apply(Op.TRUNC, a / b)
    return a // b + cast((a % b).ne(0) & ((a < 0) ^ (b < 0)), a.dtype)


@op_with_in_place(
    "aten::div.mode(Operand self, Operand other, *, str? rounding_mode) -> Tensor", "aten::divide"
)
def div_with_rounding(a: Operand, b: Operand, mode: str | None) -> Tensor:
    if mode is None:
        return map_elements(div, QUOTIENT, a, b)
    require(not result_type(a, b).is_complex, "it rounds complex numbers")
    check(mode in ("floor", "trunc"), RuntimeError, "there is no rounding mode {!r}", mode)
    if mode == "floor":
        return map_elements(floor_divide, FLOORED_QUOTIENT, a, b)
    # Eager rounds the quotient to a half type before it truncates, which can change the integer.
    require(not result_type(a, b).is_half, "it truncates a quotient of half precision")
    return map_elements(_truncating_divide, DIVISION, a, b)


@derivatives.substitute("div divide")
def _divide_substitute(a: Any, b: Any, mode: str | None = None) -> Any:
    if mode != "floor" or not result_type(a, b).is_floating:
        return NotImplemented
    return map_elements(lambda p, q: held(floor_divide(p, q)), FLOATING, a, b)


@elementwise(f"aten::remainder{_BINARY}", DIVISION)
def remainder(a: Expr, b: Expr) -> Expr:
    return float_divmod(a, b)[1] if a.dtype.is_floating else a % b


@elementwise("aten::fmod(Tensor self, Operand other) -> Tensor", DIVISION)
def fmod(a: Expr, b: Expr) -> Expr:
    return apply(Op.FMOD, a, b) if a.dtype.is_floating else a - _truncating_divide(a, b) * b


def _repeated_product(x: Expr, count: int) -> Expr:
    if count <= 1:
        return x if count else const(1, x.dtype)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    result, square = const(1, base.dtype), base
    for bit in range(base.dtype.limits[1].bit_length()):
        result = select(((exponent >> bit) & 1).ne(0), result * square, result)
        square = square * square
    return select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result)


def _power(base: Expr, exponent: Expr) -> Expr:
    return (
        apply(Op.POW, base, exponent) if base.dtype.is_floating else _integer_power(base, exponent)
    )


def power_by_number(base: Expr, exponent: Expr) -> Expr:
    """Eager takes roots for a number of one half, and they differ from `pow` at -0 and -inf."""
    if not base.dtype.is_floating:
        return (
            _repeated_product(base, exponent.integer)
            if exponent.is_const
            else _power(base, exponent)
        )
    root = apply(Op.SQRT, base)
    if not isinstance(exponent, Const):
        roots = select(exponent < 0, 1 / root, root)
        return select(abs(exponent).eq(0.5), roots, _power(base, exponent))
    if abs(exponent.value) == 0.5:
        return root if exponent.value > 0 else 1 / root
    if exponent.value in range(-2, _MOST_FACTORS + 1):
        product = _repeated_product(base, int(abs(exponent.value)))
        return product if exponent.value >= 0 else 1 / product
    return _power(base, exponent)


@op_with_in_place("aten::pow(Operand self, Operand exponent) -> Tensor")
def pow_(base: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, Tensor):
        order = None if isinstance(base, Tensor) else row_major(exponent.rank)
        return map_elements(_power, NUMERIC, base, exponent, order=order)
    dtype = result_type(base, exponent)
    if not dtype.is_floating:
        check(exponent >= 0, RuntimeError, "integers cannot be raised to a negative power")
    check_fits(dtype, exponent)
    return map_elements(power_by_number, replace(NUMERIC, wraps_numbers=False), base, exponent)


@derivatives.pullback("pow")
def _pow_pullback(g: Cotangents, y: Sequence[Tensor], x: Any, p: Any) -> Any:
    if isinstance(p, Tensor):
        return NotImplemented
    return (
        derivatives.zeros(x.shape, x.dtype)
        if p == 0
        else widened(g[0]) * (widened(x).pow(p - 1) * p)
    )


@op("aten::float_power(Operand self, Operand exponent) -> Tensor")
def float_power(base: Operand, exponent: Operand) -> Tensor:
    return pow_(*(x.to(FLOAT) if isinstance(x, Tensor) else x for x in (base, exponent)))


@op("aten::frexp(Tensor self) -> (Tensor mantissa, Tensor exponent)")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    check(x.dtype.is_floating, RuntimeError, "frexp needs floats, not {}", x.dtype)

    def parts(given: Expr) -> tuple[Expr, Expr]:
        """From the fields of a float64, once a subnormal one has been scaled up."""
        value = cast(given, DType.FLOAT64)
        is_tiny, is_split = abs(value) < 2.0**-1000, value.ne(0) & (abs(value) < math.inf)
        bits = bitcast(select(is_tiny, value * 2.0**64, value), DType.INT64)
        mantissa = bitcast(bits & ~(0x7FF << 52) | 1022 << 52, DType.FLOAT64)
        exponent = (bits >> 52 & 0x7FF) - 1022 - cast(is_tiny, DType.INT64) * 64
        return select(is_split, mantissa, value), select(is_split, exponent, 0)

    mantissas = map_unpromoted(lambda value: cast(parts(value)[0], x.dtype), x)
    return mantissas, map_unpromoted(lambda value: cast(parts(value)[1], DType.INT32), x)


@derivatives.pullback("frexp")
def _frexp_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Any:
    return g[0] / y[1].exp2()


derivatives.declare("frexp", gives_statistics=True)


@op_with_in_place("aten::ldexp(Tensor self, Tensor other) -> Tensor")
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    require(exponent.dtype.is_floating, "it scales exactly by an integer exponent")
    # Eager's base is a tensor for these types, and the power then keeps the exponent's layout.
    is_number = x.dtype is DType.FLOAT32 or not x.dtype.is_floating
    return x * pow_(2.0 if is_number else compute((), lambda: const(2, x.dtype)), exponent)


@elementwise("aten::square(Tensor self) -> Tensor", NUMERIC)
def square(x: Expr) -> Expr:
    return x * x


@elementwise("aten::sqrt(Tensor self) -> Tensor", TO_FLOAT)
def sqrt(x: Expr) -> Expr:
    return apply(Op.SQRT, x)


@elementwise("aten::rsqrt(Tensor self) -> Tensor", TO_FLOAT)
def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


@elementwise("aten::reciprocal(Tensor self) -> Tensor", TO_FLOAT)
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@elementwise("aten::neg(Tensor self) -> Tensor", NUMERIC, "aten::negative")
def neg(x: Expr) -> Expr:
    return -x


@op("aten::positive(Tensor(a) self) -> Tensor(a)")
def positive(x: Tensor) -> Tensor:
    check(x.dtype is not BOOL, RuntimeError, "unary + does not take bools")
    return x


@elementwise("aten::abs(Tensor self) -> Tensor", NUMERIC, "aten::absolute")
def absolute(x: Expr) -> Expr:
    return x if x.dtype is DType.UINT8 else abs(x)


@elementwise("aten::sign(Tensor self) -> Tensor", ANY_TYPE, "aten::sgn")
def sign(x: Expr) -> Expr:
    return x if x.dtype is BOOL else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@elementwise("aten::copysign(Tensor self, Operand other) -> Tensor", TO_FLOAT)
def copysign(a: Expr, b: Expr) -> Expr:
    return apply(Op.COPYSIGN, a, b)


@elementwise(
    "aten::addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    NUMERIC,
)
def addcmul(x: Expr, a: Expr, b: Expr, value: Scalar) -> Expr:
    require(x.dtype.is_floating or scalar_dtype(value) is not FLOAT, "it truncates its factor")
    return x + scaled(a, value) * b


@elementwise(
    "aten::addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    replace(FLOATING, checks=_refuse_integer_quotient),
)
def addcdiv(x: Expr, a: Expr, b: Expr, value: Scalar) -> Expr:
    return x + scaled(a, value) / b


@elementwise("aten::lerp(Tensor self, Tensor end, Operand weight) -> Tensor", BLEND)
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    # Starting from the nearer end makes both ends exact.
    near = abs(weight) < 0.5
    return select(near, start, end) + select(near, weight, weight - 1) * (end - start)


# `number += tensor` rebinds the name and writes nothing.
for _name in ("add", "sub", "mul", "div", "floordiv", "floor_divide", "remainder", "pow"):
    op(f"aten::{_name}_.number(Scalar self, Tensor other) -> Tensor")(
        partial(call, f"aten::{_name}")
    )


derivatives.declare("""
abs absolute add addcdiv addcmul copysign div divide float_power fmod ldexp lerp mul multiply neg
negative pow remainder rsub sgn sign square sub subtract true_divide
""")
derivatives.declare("reciprocal rsqrt sqrt", saves_result=True)
