"""Layer, RMS, group, instance and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Op, Reduction, apply, as_expr
from lampwork.ir.hints import is_guardable
from lampwork.ops import derivatives
from lampwork.ops.families.reductions import count_over, fold
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.layout import Sizes, is_dense, suggested_order
from lampwork.ops.symbolic.primitives import blank
from lampwork.ops.symbolic.scalars import Scalar, Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import converted, map_unpromoted, widened
from lampwork.ops.toolkit.mutation import write_result
from lampwork.ops.toolkit.promotion import check_shape, floating_type, working_type

Parameter = Tensor | None
Triple = tuple[Tensor, Tensor, Tensor]


def _average(x: Tensor, dims: Sequence[int]) -> Tensor:
    return fold(Reduction.SUM, x, dims, True) / count_over(x, dims)


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with the dims kept. The second pass avoids cancellation."""
    mean = _average(x, dims)
    return mean, _average((x - mean).square(), dims)


def _parameter_type(x: Tensor, *parameters: Parameter) -> DType:
    """The dtype of the parameters and statistics. With a half input they may be float32."""
    given = [parameter for parameter in parameters if parameter is not None]
    if x.dtype.is_half and given and given[0].dtype is DType.FLOAT32:
        return floating_type(*given)
    return floating_type(x, *given)


def _affine(x: Tensor, weight: Parameter, bias: Parameter) -> Tensor:
    x = x if weight is None else x * widened(weight)
    return x if bias is None else x + widened(bias)


def _rescaled(x: Tensor, mean: Tensor, factor: Tensor, bias: Parameter) -> Tensor:
    """`(x - mean) * factor + bias`. Eager multiplies out, which shows if the factor is infinite."""
    offset = where(factor.isinf(), -mean * factor, 0)
    offset = offset if bias is None else offset + widened(bias)
    return (x - where(factor.isinf(), 0, mean)) * factor + offset


def _saved_mean(mean: Tensor, variance: Tensor) -> Tensor:
    """Eager's running mean does not survive an infinity."""
    return where(variance.isnan(), variance, mean)


def _trailing_dims(x: Tensor, shape: Sizes, *parameters: Parameter) -> range:
    check(len(shape) > 0, RuntimeError, "normalized_shape cannot be empty")
    check_shape("the input's last dims", x.shape[-len(shape) :], shape)
    for parameter in parameters:
        if parameter is not None:
            check_shape("the weight and the bias", parameter.shape, shape)
    return range(x.rank - len(shape), x.rank)


def _per_channel(x: Tensor, *parameters: Parameter) -> list[Any]:
    """Each parameter as a view that broadcasts along dim 1 of `x`."""
    check(x.rank >= 2, RuntimeError, "a tensor of shape {} has no channels", list(x.shape))
    for parameter in parameters:
        if parameter is not None:
            require(parameter.rank == 1, "a parameter is not a vector")
            check_shape("a value for each channel", parameter.shape, x.shape[1:2])
    shape = [x.shape[1], *[1] * (x.rank - 2)]
    return [None if parameter is None else parameter.view(shape) for parameter in parameters]


@op(
    "aten::native_layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias,"
    " float eps) -> (Tensor, Tensor, Tensor)"
)
def native_layer_norm(
    x: Tensor, shape: Sizes, weight: Parameter, bias: Parameter, eps: Scalar
) -> Triple:
    dtype, wide = _parameter_type(x, weight, bias), widened(x)
    require(prod(shape) != 0, "it normalises over no elements")
    mean, variance = moments(wide, _trailing_dims(x, shape, weight, bias))
    scale = (variance + eps).rsqrt()
    result = _affine((wide - mean) * scale, weight, bias)
    mean = _saved_mean(mean, variance)
    return converted(result, x.dtype), converted(mean, dtype), converted(scale, dtype)


@op(
    "aten::layer_norm(Tensor input, int[1] normalized_shape, Tensor? weight=None,"
    " Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True) -> Tensor"
)
def layer_norm(
    x: Tensor, shape: Sizes, weight: Parameter, bias: Parameter, eps: Scalar, cudnn: bool
) -> Tensor:
    return native_layer_norm(x, shape, weight, bias, eps)[0]


@op(
    "aten::rms_norm(Tensor input, int[1] normalized_shape, Tensor? weight=None, float? eps=None)"
    " -> Tensor"
)
def rms_norm(x: Tensor, shape: Sizes, weight: Parameter, eps: Scalar | None) -> Tensor:
    require(weight is None or weight.dtype is x.dtype, "the weight has another dtype")
    if weight is not None:
        check_shape("the weight", weight.shape, shape)
    check(x.rank >= len(shape), ValueError, "the input has fewer dims than {}", shape)
    dtype, wide = floating_type(x), widened(x)
    if eps is None:
        eps = float(np.finfo(working_type(dtype).name.lower()).eps)
    scale = (_average(wide * wide, _trailing_dims(x, shape)) + eps).rsqrt()
    result = _affine(wide * scale, weight, None)
    return converted(result, dtype, suggested_order(x.shape, x.strides))


def _group_norm(x: Tensor, groups: Size, weight: Parameter, bias: Parameter, eps: Scalar) -> Triple:
    dtype = _parameter_type(x, weight, bias)
    weight, bias = _per_channel(x, weight, bias)
    batch, channels, *rest = x.shape
    message = "{} channels cannot be split into {} groups"
    check(groups > 0 and channels % groups == 0, RuntimeError, message, channels, groups)
    require(prod(x.shape[1:]) != 0, "it normalises no elements")
    grouped = widened(x).view([batch, groups, channels // groups, *rest])
    mean, variance = moments(grouped, range(2, grouped.rank))
    scale = (variance + eps).rsqrt()
    weight, bias = (t if t is None else t.unflatten(0, grouped.shape[1:3]) for t in (weight, bias))
    result = _rescaled(grouped, mean, _affine(scale, weight, None), bias).reshape(x.shape)
    mean = _saved_mean(mean, variance)
    mean, scale = (converted(t.view([batch, groups]), dtype) for t in (mean, scale))
    return converted(result, x.dtype, suggested_order(x.shape, x.strides)), mean, scale


@op(
    "aten::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None,"
    " float eps=1e-05, bool cudnn_enabled=True) -> Tensor"
)
def group_norm(
    x: Tensor, groups: Size, weight: Parameter, bias: Parameter, eps: Scalar, cudnn: bool
) -> Tensor:
    return _group_norm(x, groups, weight, bias, eps)[0]


@op(
    "aten::native_group_norm(Tensor input, Tensor? weight, Tensor? bias, int N, int C, int HxW,"
    " int group, float eps) -> (Tensor, Tensor, Tensor)"
)
def native_group_norm(x: Tensor, weight: Parameter, bias: Parameter, *rest: Any) -> Triple:
    *sizes, groups, eps = rest
    require(is_dense(x.shape, x.strides, suggested_order(x.shape, x.strides)), "it is strided")
    require(sizes == [*x.shape[:2], prod(x.shape[2:])], "its sizes are not the input's")
    return _group_norm(x, groups, weight, bias, eps)


def _move_towards(running: Parameter, value: Tensor, momentum: Scalar) -> None:
    if running is not None:
        require(is_dense(running.shape, running.strides), "a running statistic is strided")
        moved = value.reshape(running.shape) * momentum + widened(running) * (1 - momentum)
        write_result(running, moved)


_BATCH = (
    "Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var"
)


@op(
    f"aten::native_batch_norm({_BATCH}, bool training, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    "aten::_native_batch_norm_legit",
)
def native_batch_norm(
    x: Tensor,
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Triple:
    require(x.rank > 0, "it has no dims")
    is_empty = x.count == 0 if training else decided(x.count == 0)
    require(not is_empty, "it normalises no elements")
    parameters = weight, bias, running_mean, running_var
    channels = [*x.shape[1:2], *(t.count for t in parameters if t is not None)]
    require(all(is_guardable(as_expr(n)) for n in channels), "data decide how many channels it has")
    dtype, wide = _parameter_type(x, *parameters), widened(x)
    weight, bias, mean, variance = _per_channel(x, *parameters)
    require((mean is None) == (variance is None), "it has only one running statistic")
    if training:
        dims = [0, *range(2, x.rank)]
        mean, variance = moments(wide, dims)
    require(mean is not None, "it has no statistics")
    inverse = (widened(variance) + eps).rsqrt()
    factor, order = _affine(inverse, weight, None), suggested_order(x.shape, x.strides)
    if not is_dense(x.shape, x.strides, order):  # Eager has a kernel of its own for these.
        result = _affine((wide - mean) * factor, None, bias)
    elif training:
        result = _rescaled(wide, mean, factor, bias)
    else:
        offset = _affine(-widened(mean) * factor, None, bias)
        result = map_unpromoted(partial(apply, Op.FMA), wide, factor, offset)
    result = converted(result, x.dtype, order)
    if not training:
        return result, blank([0], dtype), blank([0], dtype)
    count = count_over(x, dims)
    _move_towards(running_mean, mean, momentum)
    _move_towards(running_var, variance * count / (count - 1), momentum)
    return result, converted(mean.flatten(), dtype), converted(inverse.flatten(), dtype)


@op(
    f"aten::batch_norm({_BATCH}, bool training, float momentum, float eps, bool cudnn_enabled)"
    " -> Tensor"
)
def batch_norm(x: Tensor, weight: Parameter, bias: Parameter, *rest: Any) -> Tensor:
    if decided(x.count == 0) and x.dtype.is_floating:
        given = (t for t in (weight, bias) if t is not None)
        require(all(t.count != 0 for t in given), "its parameters are empty")
        return converted(x, x.dtype)
    return native_batch_norm(x, weight, bias, *rest[:-1])[0]


@derivatives.substitute("batch_norm")
def _batch_norm_substitute(x: Tensor, *_: object) -> Any:
    require(x.count != 0, "it normalises no elements")
    return NotImplemented


@op(
    "aten::_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias,"
    " bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)"
)
def batch_norm_without_statistics(
    x: Tensor, weight: Parameter, bias: Parameter, *rest: Any
) -> Triple:
    return native_batch_norm(x, weight, bias, None, None, *rest)


@op(
    "aten::_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias,"
    " Tensor running_mean, Tensor running_var, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor)"
)
def batch_norm_in_eval(*arguments: Any) -> Triple:
    x, weight, bias, mean, variance, momentum, eps = arguments
    return native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@op(
    f"aten::_batch_norm_with_update({_BATCH}, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def batch_norm_in_training(*arguments: Any) -> tuple[Tensor, ...]:
    x, weight, bias, mean, variance, momentum, eps = arguments
    results = native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    return *results, blank([0], DType.UINT8)


@op(
    "aten::_native_batch_norm_legit_functional(Tensor input, Tensor? weight, Tensor? bias,"
    " Tensor running_mean, Tensor running_var, bool training, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def batch_norm_without_writes(*arguments: Any) -> tuple[Tensor, ...]:
    """It gives the new running statistics last."""
    x, weight, bias, mean, variance, *options = arguments
    mean, variance = mean.clone(), variance.clone()
    return *native_batch_norm(x, weight, bias, mean, variance, *options), mean, variance


@op(
    f"aten::instance_norm({_BATCH}, bool use_input_stats, float momentum, float eps,"
    " bool cudnn_enabled) -> Tensor"
)
def instance_norm(
    x: Tensor,
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    use_input_stats: bool,
    momentum: Scalar,
    eps: Scalar,
    cudnn: bool,
) -> Tensor:
    parameters = (weight, bias, running_mean, running_var)
    require(x.count != 0, "it normalises no elements")
    if not use_input_stats:
        return converted(native_batch_norm(x, *parameters, False, momentum, eps)[0], x.dtype)
    require(len({t.dtype for t in parameters if t is not None}) < 2, "its parameters' types differ")
    _parameter_type(x, *parameters)
    weight, bias, *_ = _per_channel(x, *parameters)
    wide, dims = widened(x), range(2, x.rank)
    mean, variance = moments(wide, dims)
    factor = _affine((variance + eps).rsqrt(), weight, None)
    result = converted(_rescaled(wide, mean, factor, bias), x.dtype)
    count = count_over(x, dims)
    _move_towards(running_mean, _average(mean, [0]), momentum)
    _move_towards(running_var, _average(variance * count / (count - 1), [0]), momentum)
    return result


derivatives.declare("group_norm layer_norm rms_norm")
derivatives.declare("native_group_norm native_layer_norm", gives_statistics=True)
derivatives.declare(
    """
_batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit_no_training batch_norm
_native_batch_norm_legit_functional instance_norm native_batch_norm
""",
    not_by="running_mean running_var",
    gives_statistics=True,
)
