"""What torch's ordinary operators do to a quantized tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import DType
from lampwork.ops.quantized.forms import (
    FORMS,
    MAKERS,
    Run,
    clamped,
    form,
    overwritten,
    per_tensor,
    quantized,
    quantized_like,
    real,
)
from lampwork.ops.quantized_values import Quantized

_QUANTIZED = {dtype.stored: dtype for dtype in (DType.QINT8, DType.QUINT8, DType.QINT32)}


def _each(names: str, general: Callable[..., Any], namespace: str = "aten") -> None:
    """`general` takes the operator's kind first."""
    for kind in (f"{namespace}::{name}" for name in names.split()):
        FORMS[kind] = partial(general, kind)


def _of_integers(kind: str, run: Run, x: Quantized, /, *args: Any, **named: Any) -> Any:
    return run(kind, x.integers, *args, **named)


_each("size sym_size stride dim numel len element_size is_contiguous", _of_integers)
_each("is_floating_point is_complex get_device", _of_integers)
_each("shape device layout is_cpu is_cuda is_meta is_nested is_sparse", _of_integers, "prim")
form("is_quantized", "prim")(lambda run, x: True)
form("requires_grad", "prim")(lambda run, x: False)
form("dtype", "prim")(lambda run, x: _QUANTIZED[x.integers.dtype])
form("q_scale")(lambda run, x: run("aten::Float", per_tensor(x).scale))
form("q_zero_point")(lambda run, x: run("aten::Int", per_tensor(x).zero_point))
form("int_repr")(lambda run, x: run("aten::clone", x.integers))
form("dequantize")(lambda run, x: real(run, x))

MAKERS.update(("aten::quantize_per_tensor", "aten::_make_per_tensor_quantized_tensor"))


@form("quantize_per_tensor")
def quantize_per_tensor(run: Run, input: Any, scale: Any, zero_point: Any, dtype: Any) -> Quantized:
    if dtype not in _QUANTIZED.values() or isinstance(input, list | tuple):
        raise NotNative("it has no native form for these arguments")
    return quantized(run, run("aten::detach", input), scale, zero_point, DType(dtype).stored)


@form("_make_per_tensor_quantized_tensor")
def from_integers(run: Run, input: Any, scale: Any, zero_point: Any) -> Quantized:
    if input.dtype not in _QUANTIZED:
        raise NotNative(f"it has no native form for {input.dtype}")
    return Quantized(run("aten::clone", input), scale, zero_point)


def _moved(kind: str, run: Run, x: Quantized, /, *args: Any, **named: Any) -> Any:
    """For an operator that only picks and arranges elements."""
    if any(isinstance(arg, DType) for arg in (*args, *named.values())):
        raise NotNative("it would give a quantized tensor another dtype")
    result = run(kind, per_tensor(x).integers, *args, **named)
    return map_leaves(result, lambda part: x if part is x.integers else x._replace(integers=part))


_each(
    """
    __getitem__ alias channel_shuffle chunk clone contiguous cpu detach expand flatten flip
    index_select max_pool2d max_pool3d movedim narrow permute pixel_shuffle reflection_pad1d
    reflection_pad2d reshape select slice split split_with_sizes squeeze t transpose unbind
    unflatten unfold unsqueeze view
    """,
    _moved,
)
for _name in ("max_pool2d", "max_pool3d"):
    FORMS[f"aten::quantized_{_name}"] = FORMS[f"aten::{_name}"]
FORMS["quantized::max_pool2d"] = FORMS["aten::max_pool2d"]


@form("dropout dropout_ feature_dropout feature_dropout_")
def dropout(run: Run, input: Quantized, p: Any, train: Any) -> Quantized:
    if train:
        raise NotNative("it drops elements of a quantized tensor")
    return input


def _averaged(kind: str, run: Run, x: Quantized, /, *args: Any, **named: Any) -> Quantized:
    """For an operator that commutes with scaling. Sums of whole steps are exact."""
    steps = per_tensor(x)._replace(scale=1.0)
    result = quantized_like(run, run(kind, real(run, steps), *args, **named), steps)
    return x._replace(integers=result.integers)


_each(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d mean upsample_bilinear2d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """,
    _averaged,
)
FORMS["aten::quantized_max_pool1d"] = FORMS["quantized::max_pool1d"] = FORMS["aten::max_pool1d"]


def _in_own_scale(kind: str, run: Run, x: Quantized, /, *args: Any, **named: Any) -> Quantized:
    return quantized_like(run, run(kind, real(run, per_tensor(x)), *args, **named), x)


_each("constant_pad_nd gelu leaky_relu pad threshold", _in_own_scale)
FORMS["quantized::threshold"] = FORMS["aten::threshold"]


def _bounded(kind: str, run: Run, x: Quantized) -> Quantized:
    """For a function whose range is known, which the result's integers just cover."""
    dtype = per_tensor(x).integers.dtype
    if dtype.itemsize > 1:
        raise NotNative("it has no native form for qint32")
    least = dtype.limits[0]
    scale, zero_point = (1 / 128, least + 128) if kind == "aten::tanh" else (1 / 256, least)
    return quantized(run, run(kind, real(run, x)), scale, zero_point, dtype)


_each("hardsigmoid sigmoid tanh", _bounded)


def _compared(kind: str, run: Run, x: Any, other: Any) -> Any:
    return run(kind, real(run, x), real(run, other))


_each("eq ge gt le lt ne", _compared)


@form("clamp")
@form("clamp", "quantized")
def clamp(run: Run, input: Quantized, min: Any = None, max: Any = None) -> Quantized:
    return clamped(run, per_tensor(input), min, max)


@form("hardtanh")
def hardtanh(run: Run, input: Quantized, min_val: Any = -1, max_val: Any = 1) -> Quantized:
    return clamp(run, input, min_val, max_val)


form("relu")(lambda run, input: clamp(run, input, 0.0))
form("relu6")(lambda run, input: clamp(run, input, 0.0, 6.0))


def _in_place(kind: str, run: Run, x: Quantized, /, *args: Any, **named: Any) -> Quantized:
    return overwritten(run, x, FORMS[kind.removesuffix("_")](run, x, *args, **named))


_each("gelu_ hardtanh_ leaky_relu_ relu6_ relu_", _in_place)


@form("relu6", "quantized")
def relu6(run: Run, qx: Quantized, inplace: bool = False) -> Any:
    return FORMS["aten::relu6_" if inplace else "aten::relu6"](run, qx)


def joined(
    kind: str, run: Run, parts: Any, dim: Any, scale: Any = None, zero_point: Any = None
) -> Quantized:
    """The parts in one scale, which by default is that of the first."""
    first = per_tensor(parts[0])
    scale = first.scale if scale is None else scale
    zero_point = first.zero_point if zero_point is None else zero_point
    dtype = first.integers.dtype

    def rescaled(x: Quantized) -> Any:
        if x.scale is scale and x.zero_point is zero_point and x.integers.dtype is dtype:
            return x.integers
        return quantized(run, real(run, x), scale, zero_point, dtype).integers

    return Quantized(run(kind, [rescaled(per_tensor(x)) for x in parts], dim), scale, zero_point)


form("cat concat concatenate")(lambda run, tensors, dim=0: joined("aten::cat", run, tensors, dim))
form("stack")(lambda run, tensors, dim=0: joined("aten::stack", run, tensors, dim))
