"""Variances, covariances and integrals of samples."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Reduction
from lampwork.ops import derivatives
from lampwork.ops.families.reductions import Dims, chosen_dims, count_over, fold
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.scalars import Scalar, Size, choose
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dim
from lampwork.ops.toolkit.elementwise import as_type, converted, widened
from lampwork.ops.toolkit.promotion import floating_type


def _spread(
    root: bool, x: Tensor, dims: Dims, correction: Scalar | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    """The variance or its root, and the mean."""
    check(x.dtype.is_floating, RuntimeError, "a variance needs floats, not {}", x.dtype)
    # A variance can be in range when the sum of the squares is not.
    wide = as_type(x, DType.FLOAT64)
    over = chosen_dims(x, dims)
    count = count_over(x, over)
    freedom = count - (1 if correction is None else correction)
    freedom = choose((freedom > 0) & (count > 0), freedom, 0)
    mean = fold(Reduction.SUM, wide, over, True) / count
    deviations = wide - mean
    if over and decided(count > 0):
        last = wide
        for dim in over:
            last = last.narrow(dim, x.shape[dim] - 1, 1)
        if x.dtype is DType.FLOAT64:
            # Measured from a sample, equal ones have no variance however their mean rounds.
            deviations = wide - last - fold(Reduction.SUM, wide - last, over, True) / count
        # Eager's running mean turns to NaN at the sample after an infinity.
        infinities = x.isinf().sum(over, True) - as_type(last.isinf(), DType.INT64)
        mean = mean.masked_fill(infinities > 0, math.nan)
    variance = fold(Reduction.SUM, deviations.square(), over, keepdim) / freedom
    spread = converted(variance.sqrt() if root else variance, x.dtype)
    return spread, converted(mean if keepdim else mean.squeeze(over), x.dtype)


def _define_spread(name: str, results: str, pick: Callable[[tuple[Tensor, Tensor]], Any]) -> None:
    def corrected(x: Tensor, dims: Dims, correction: Scalar | None, keepdim: bool) -> Any:
        return pick(_spread(name.startswith("std"), x, dims, correction, keepdim))

    op(
        f"aten::{name}(Tensor self, int[1]? dim=None, bool unbiased=True, bool keepdim=False)"
        f" -> {results}"
    )(corrected)
    op(f"aten::{name}.all(Tensor self, bool unbiased) -> {results}")(
        lambda x, unbiased: corrected(x, None, unbiased, False)
    )
    op(
        f"aten::{name}.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None,"
        f" bool keepdim=False) -> {results}"
    )(corrected)


for _name in ("var", "std"):
    _define_spread(_name, "Tensor", lambda pair: pair[0])
    _define_spread(f"{_name}_mean", "(Tensor, Tensor)", lambda pair: pair)


def _observation_weights(given: Tensor, count: Size) -> Any:
    check(given.rank <= 1, RuntimeError, "weights have at most one dim")
    check(given.count == count, RuntimeError, "each of {} observations needs one weight", count)
    require(count > 0, "it has no observations")
    check((given.min() >= 0).item(), RuntimeError, "weights cannot be negative")
    return given


def _weighted_cov(rows: Tensor, correction: Size, frequencies: Any, importances: Any) -> Tensor:
    is_whole = frequencies is None or frequencies.dtype.is_integer
    check(is_whole, RuntimeError, "fweights must be integers")
    require(importances is None or importances.dtype is rows.dtype, "its dtypes are mixed")
    given = (x for x in (frequencies, importances) if x is not None)
    weights = reduce(operator.mul, (_observation_weights(x, rows.shape[1]) for x in given))
    total = weights.sum()
    check(total.ne(0).item(), RuntimeError, "the weights sum to zero")
    centred = rows - (rows * weights).sum([1], True) / total
    if importances is None or correction == 0:
        freedom = total - correction
    else:
        freedom = total - correction * (weights * importances).sum() / total
    result: Tensor = (centred @ (centred * weights).t() / freedom.clamp_min(0)).squeeze()
    return result


@op(
    "aten::cov(Tensor self, *, int correction=1, Tensor? fweights=None, Tensor? aweights=None)"
    " -> Tensor"
)
def cov(x: Tensor, correction: Size, frequencies: Tensor | None, weights: Tensor | None) -> Tensor:
    check(x.rank <= 2, RuntimeError, "expected at most two dims, not shape {}", list(x.shape))
    dtype, rows = floating_type(x), widened(x if x.rank == 2 else x.reshape([1, x.count]))
    if frequencies is not None or weights is not None:
        require(not dtype.is_half, f"it has no native form for weighted {dtype}")
        return _weighted_cov(rows, correction, frequencies, weights)
    centred = rows - rows.mean([1], True)
    freedom = rows.shape[1] - correction
    return converted((centred @ centred.t() / choose(freedom > 0, freedom, 0)).squeeze(), dtype)


@op("aten::corrcoef(Tensor self) -> Tensor")
def corrcoef(x: Tensor) -> Any:
    covariance = cov(x, 1, None, None)
    if covariance.rank == 0:
        return covariance / covariance
    deviation = covariance.diagonal().sqrt()
    return (covariance / deviation.unsqueeze(1) / deviation).clamp(-1, 1)


def _trapezoids(y: Tensor, spacing: Tensor | Scalar, dim: Size) -> tuple[Tensor, int]:
    """The area between each sample and the next."""
    dim = wrap_dim(dim, y.rank)
    require(y.rank > 0 and y.shape[dim] > 0, "it has no samples")
    require(y.dtype.is_floating, "its samples are not floats")

    def ends(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.narrow(dim, 0, x.shape[dim] - 1), x.narrow(dim, 1, x.shape[dim] - 1)

    if isinstance(spacing, Tensor):
        require(1 <= spacing.rank <= y.rank, "its sample points have another rank")
        if spacing.rank == 1:
            require(spacing.count == y.shape[dim], "it lacks a point for each sample")
            shape = [spacing.count if d == dim else 1 for d in range(y.rank)]
        else:
            shape = [*[1] * (y.rank - spacing.rank), *spacing.shape]
        start, stop = ends(spacing.view(shape))
        spacing = stop - start
    left, right = ends(y)
    return (left + right) * spacing / 2, dim


def _integral(y: Tensor, spacing: Tensor | Scalar, dim: Size) -> Any:
    areas, along = _trapezoids(y, spacing, dim)
    if isinstance(spacing, Tensor):
        return fold(Reduction.SUM, areas, [along])
    # As in eager, where an infinity at either end gives NaN.
    return (
        fold(Reduction.SUM, y, [along]) - (y.select(along, 0) + y.select(along, -1)) * 0.5
    ) * spacing


def _running_integral(y: Tensor, spacing: Tensor | Scalar, dim: Size) -> Any:
    areas, along = _trapezoids(y, spacing, dim)
    return areas.cumsum(along)


for _spacing in ("Tensor x, *", "*, Scalar dx=1"):
    _parameters = f"(Tensor y, {_spacing}, int dim=-1) -> Tensor"
    op(f"aten::trapezoid{_parameters}", "aten::trapz")(_integral)
    op(f"aten::cumulative_trapezoid{_parameters}")(_running_integral)


derivatives.declare("corrcoef cov cumulative_trapezoid trapezoid trapz var var_mean")
derivatives.declare("std_mean", is_norm=True)
derivatives.declare("std", saves_result=True, is_norm=True)
