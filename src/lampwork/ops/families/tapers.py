"""The window functions of signal processing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, apply, as_expr, cast, select
from lampwork.ops.families.bessel import i0
from lampwork.ops.families.factories import factory
from lampwork.ops.symbolic.emission import default_dtype, require
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, greatest
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import checked_shape


def _define(name: str, parameters: str, formula: Callable[..., Expr]) -> None:
    """`formula` is given how far through the window a point is, from 0 to 1."""

    @factory(f"{name}_window(int window_length, bool periodic=True{parameters}")
    def taper(length: Size, periodic: bool, *rest: Any) -> Tensor:
        *coefficients, given = rest
        dtype = default_dtype() if given is None else given
        require(dtype in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {dtype}")
        (length,) = checked_shape([length])
        span = as_expr(greatest(length - 1 + periodic, 1), FLOAT)

        def element(i: Expr) -> Expr:
            value = formula(cast(i, FLOAT) / span, *coefficients)
            return cast(select(as_expr(length).eq(1), 1, value), dtype)

        return compute([length], element)


def _raised_cosine(t: Expr, alpha: Scalar = 0.5, beta: Scalar = 0.5) -> Expr:
    return apply(Op.COS, t * (2 * math.pi)) * -beta + alpha


def _kaiser(t: Expr, beta: Scalar) -> Expr:
    peak = as_expr(beta, FLOAT)
    return i0(peak * apply(Op.SQRT, abs(1 - (2 * t - 1) * (2 * t - 1)))) / i0(peak)


_define("hann", "", _raised_cosine)
_define("hamming", ", float alpha=0.54, float beta=0.46", _raised_cosine)
_define("blackman", "", lambda t: _raised_cosine(t, 0.42) - _raised_cosine(2 * t, 0, 0.08))
_define("kaiser", ", float beta=12.0", _kaiser)
_define("bartlett", "", lambda t: 1 - abs(2 * t - 1))
