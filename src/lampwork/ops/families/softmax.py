"""Softmax and its logarithm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Reduction
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, held
from lampwork.ops.families.reductions import chosen_dims, fold
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import current, require
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import FLOATING, as_type, converted, map_elements, widened
from lampwork.ops.toolkit.promotion import floating_type

Formula = Callable[[Tensor, list[int]], Tensor]


def _peak(x: Tensor, dims: list[int]) -> Tensor:
    """The result does not vary with it, so a derivative need not look for where it is."""
    peak = fold(Reduction.MAX, x, dims, True)
    return peak if current().substitutes is None else map_elements(held, FLOATING, peak)


def _softmax(x: Tensor, dims: list[int]) -> Tensor:
    powers: Tensor = (x - _peak(x, dims)).exp()
    return powers * (1 / fold(Reduction.SUM, powers, dims, True))


def _log_softmax(x: Tensor, dims: list[int]) -> Tensor:
    shifted = x - _peak(x, dims)
    total: Tensor = fold(Reduction.SUM, shifted.exp(), dims, True).log()
    return shifted - total


def safe_softmax(x: Tensor, dims: list[int]) -> Tensor:
    """A row that is masked throughout gives zeros rather than NaN."""
    peak = _peak(x, dims)
    masked = peak.eq(-math.inf)
    powers: Tensor = (x - where(masked, 0, peak)).exp()
    # Choosing after the division would leave 0 * inf in the derivative.
    return powers * (1 / where(masked, 1, fold(Reduction.SUM, powers, dims, True)))


def _along(formula: Formula, x: Tensor, dim: Size, dtype: DType | None) -> Tensor:
    x = x if dtype is None else as_type(x, dtype)
    dtype = floating_type(x)
    return converted(formula(widened(x), chosen_dims(x, [dim])), dtype)


def _in_same_type(formula: Formula, x: Tensor, dim: Size, half_to_float: bool) -> Tensor:
    require(not half_to_float, "eager widens the result only on a GPU")
    return _along(formula, x, dim, None)


_PARAMETERS = "(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"
op(f"aten::_safe_softmax{_PARAMETERS}")(partial(_along, safe_softmax))
for _name, _formula in (("softmax", _softmax), ("log_softmax", _log_softmax)):
    op(f"aten::{_name}{_PARAMETERS}", f"aten::special_{_name}")(partial(_along, _formula))
    _signature = f"aten::_{_name}(Tensor self, int dim, bool half_to_float) -> Tensor"
    op(_signature)(partial(_in_same_type, _formula))


@op(
    "aten::_softmax_backward_data(Tensor grad_output, Tensor output, int dim,"
    " ScalarType input_dtype) -> Tensor"
)
def softmax_backward(gradient: Tensor, output: Tensor, dim: Size, dtype: DType) -> Tensor:
    require(floating_type(gradient, output) is dtype, "it changes the dtype")
    require(gradient.shape == output.shape, "its shapes differ")
    gradient, output = widened(gradient), widened(output)
    overlap = fold(Reduction.SUM, gradient * output, chosen_dims(output, [dim]), True)
    return converted((gradient - overlap) * output, dtype)


@derivatives.pullback("softmax _softmax special_softmax _safe_softmax")
def _softmax_pullback(
    g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: object
) -> Tensor:
    cotangent, result = widened(g[0]), widened(y[0])
    return (
        cotangent - fold(Reduction.SUM, cotangent * result, chosen_dims(x, [dim]), True)
    ) * result


@derivatives.pullback("log_softmax _log_softmax special_log_softmax")
def _log_softmax_pullback(
    g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: object
) -> Any:
    cotangent = widened(g[0])
    return cotangent - widened(y[0]).exp() * fold(
        Reduction.SUM, cotangent, chosen_dims(x, [dim]), True
    )


derivatives.declare("_safe_softmax _softmax_backward_data special_log_softmax special_softmax")
derivatives.declare("_log_softmax _softmax log_softmax softmax", saves_result=True)
