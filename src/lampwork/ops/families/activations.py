"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, apply, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, held
from lampwork.ops.families.selection import clamp, clamp_min, where
from lampwork.ops.families.transcendental import exp, expm1, log1p, ndtr, sigmoid, tanh
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import row_major
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, scalar_dtype
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dim
from lampwork.ops.toolkit.elementwise import FLOATING, NUMERIC, elementwise, map_elements
from lampwork.ops.toolkit.promotion import LARGEST, check_fits, floating_type

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _require_representable(x: Expr, *numbers: Scalar) -> None:
    if not x.dtype.is_floating:
        low, high = x.dtype.limits
        for number in numbers:
            exact = scalar_dtype(number) is not FLOAT and low <= number <= high
            require(exact, f"an argument is not a value of {x.dtype}")


@elementwise("aten::relu(Tensor self) -> Tensor", NUMERIC)
def relu(x: Expr) -> Expr:
    return clamp_min(x, 0)


@derivatives.formula("relu")
def _relu_substitute(x: Expr) -> Expr:
    return select(x <= 0, 0, x)


@derivatives.pullback("relu")
def _relu_pullback(g: Cotangents, y: Sequence[Tensor], _: Tensor) -> Tensor:
    return where(y[0] <= 0, 0, g[0])


@elementwise("aten::relu6(Tensor self) -> Tensor", NUMERIC)
def relu6(x: Expr) -> Expr:
    return clamp(x, 0, 6)


@derivatives.formula("relu6")
def _relu6_substitute(x: Expr) -> Expr:
    return _hardtanh_substitute(x, 0, 6)


@elementwise("aten::hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor", NUMERIC)
def hardtanh(x: Expr, low: Scalar, high: Scalar) -> Expr:
    _require_representable(x, low, high)
    check_fits(x.dtype, low, high)
    return clamp(x, low, high)


@derivatives.formula("hardtanh")
def _hardtanh_substitute(x: Expr, low: Scalar, high: Scalar) -> Expr:
    return select(x <= low, low, select(x >= high, high, x))


@elementwise("aten::threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor", NUMERIC)
def threshold(x: Expr, limit: Scalar, value: Scalar) -> Expr:
    _require_representable(x, limit, value)
    return select(x <= limit, value, x)


@elementwise("aten::leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor", FLOATING)
def leaky_relu(x: Expr, slope: Expr | Scalar) -> Expr:
    return select(x > 0, x, x * slope)


@op("aten::prelu(Tensor self, Tensor weight) -> Tensor")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    floating_type(x, weight)
    channels = x.shape[1] if x.rank > 1 else 1
    fits = weight.rank <= 1 and (weight.count == 1) | (weight.count == channels)
    check(
        fits, RuntimeError, "{} channels cannot take slopes of shape {}", channels, [*weight.shape]
    )
    slopes = weight.reshape([weight.count if dim == 1 else 1 for dim in range(x.rank)])
    return map_elements(leaky_relu, FLOATING, x, slopes)


@elementwise(
    "aten::elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
    FLOATING,
)
def elu(x: Expr, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Expr:
    return select(x <= 0, expm1(x * input_scale) * (alpha * scale), x * scale)


@elementwise("aten::selu(Tensor self) -> Tensor", FLOATING)
def selu(x: Expr) -> Expr:
    return elu(x, _SELU_ALPHA, _SELU_SCALE, 1)


@elementwise("aten::celu(Tensor self, Scalar alpha=1.0) -> Tensor", FLOATING)
def celu(x: Expr, alpha: Scalar) -> Expr:
    check(alpha != 0, RuntimeError, "alpha cannot be zero")
    return elu(x, alpha, 1, 1 / alpha)


@elementwise('aten::gelu(Tensor self, *, str approximate="none") -> Tensor', FLOATING)
def gelu(x: Expr, approximate: str) -> Expr:
    check(approximate in ("none", "tanh"), RuntimeError, "approximate must be 'none' or 'tanh'")
    if approximate == "none":
        return x * ndtr(x)
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


@elementwise("aten::silu(Tensor self) -> Tensor", FLOATING)
def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


@elementwise("aten::mish(Tensor self) -> Tensor", FLOATING)
def mish(x: Expr) -> Expr:
    return x * tanh(log1p(exp(x)))


@derivatives.formula("mish")
def _mish_substitute(x: Expr) -> Expr:
    return x * apply(Op.TANH, -_log_sigmoid(-x))


@elementwise("aten::softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor", FLOATING)
def softplus(x: Expr, beta: Scalar, limit: Scalar) -> Expr:
    return select(x * beta > limit, x, log1p(exp(x * beta)) / beta)


@derivatives.formula("softplus")
def _softplus_substitute(x: Expr, beta: Scalar, limit: Scalar) -> Expr:
    return select(x * beta > limit, x, -_log_sigmoid(x * -beta) / beta)


@op("aten::log_sigmoid(Tensor self) -> Tensor")
def log_sigmoid_of_tensor(x: Tensor) -> Tensor:
    return map_elements(log_sigmoid, FLOATING, x, order=row_major(x.rank))


def _log_sigmoid(x: Expr) -> Expr:
    """Each side is smooth through zero, and neither overflows."""
    return select(x < 0, x - log1p(exp(x)), -log1p(exp(-x)))


derivatives.formula("log_sigmoid")(_log_sigmoid)


def log_sigmoid(x: Expr) -> Expr:
    return minimum(x, 0) - log1p(exp(-abs(x)))


@elementwise("aten::hardsigmoid(Tensor self) -> Tensor", FLOATING)
def hardsigmoid(x: Expr) -> Expr:
    return relu6(x + 3) / 6


@derivatives.formula("hardsigmoid")
def _hardsigmoid_substitute(x: Expr) -> Expr:
    return select(abs(x) < 3, (x + 3) / 6, held(hardsigmoid(x)))


@elementwise("aten::hardswish(Tensor self) -> Tensor", FLOATING)
def hardswish(x: Expr) -> Expr:
    return x * relu6(x + 3) / 6


@derivatives.formula("hardswish")
def _hardswish_substitute(x: Expr) -> Expr:
    return select(x <= -3, 0, select(x >= 3, x, x * (x + 3) / 6))


@op("aten::hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor")
def hardshrink(x: Tensor, limit: Scalar) -> Tensor:
    floating_type(x)
    return where(x.abs() <= limit, 0, x)


@elementwise("aten::softshrink(Tensor self, Scalar lambd=0.5) -> Tensor", FLOATING)
def softshrink(x: Expr, limit: Scalar) -> Expr:
    check(limit >= 0, RuntimeError, "lambd cannot be negative, but is {}", limit)
    require(limit <= LARGEST[DType.FLOAT16], "lambd may overflow")
    return select(abs(x) <= limit, x * 0, x - apply(Op.COPYSIGN, limit, x))


@op("aten::glu(Tensor self, int dim=-1) -> Tensor")
def glu(x: Tensor, dim: Size) -> Tensor:
    check(x.rank > 0, RuntimeError, "a 0-dim tensor cannot be halved")
    size = x.shape[wrap_dim(dim, x.rank)]
    check(size % 2 == 0, RuntimeError, "a dim of odd size {} cannot be halved", size)
    halves = (x.narrow(dim, start, size // 2) for start in (0, size // 2))
    return map_elements(lambda value, gate: value * sigmoid(gate), FLOATING, *halves)


derivatives.declare("""
celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish
relu6 selu silu softplus softshrink threshold
""")
derivatives.declare("prelu", once=True)
derivatives.declare("relu", saves_result=True)
