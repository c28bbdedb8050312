"""torch's quantized tensors and packed layers as plain data, and back."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

from lampwork.hosts.torch.constants import from_torch
from lampwork.ir.containers import map_parts
from lampwork.ir.dtypes import DType
from lampwork.ops.quantized_packing import FROM_STATE
from lampwork.ops.quantized_values import Layer, Packed, Quantized, nibbles

_QUANTIZED = {torch.int8: torch.qint8, torch.uint8: torch.quint8, torch.int32: torch.qint32}

# Each `Packed` keeps torch's object alive, and with it the address that is its hash.
_engines: WeakKeyDictionary[Packed, Any] = WeakKeyDictionary()
_by_hash: WeakValueDictionary[int, Packed] = WeakValueDictionary()


def _on_storage_of(empty: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return empty.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def parts_of(tensor: torch.Tensor) -> Quantized:
    """The integers share its memory, unless they are of 4 bits."""
    dtype: DType = from_torch(tensor.dtype)
    if dtype is DType.QUINT4X2:
        integers = torch.from_numpy(nibbles(tensor.int_repr().numpy(), tensor.shape))
    else:
        empty = torch.empty(0, dtype=getattr(torch, dtype.stored.name.lower()), device="cpu")
        integers = _on_storage_of(empty, tensor)
    if tensor.qscheme() == torch.per_tensor_affine:
        return Quantized(integers, tensor.q_scale(), tensor.q_zero_point())
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return Quantized(integers, scales, zero_points, tensor.q_per_channel_axis())


def has_parts(value: object) -> bool:
    """Whether it is a quantized tensor whose elements native code can read where they lie."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and isinstance(value, torch.Tensor)
    return is_plain and value.dtype in _QUANTIZED.values() and value.is_cpu  # type: ignore[attr-defined]


def tensor_of(parts: Quantized) -> torch.Tensor:
    integers, scale, zero_point, axis = parts
    if axis is not None:
        return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)
    settings = {"scale": float(scale), "zero_point": int(zero_point), "device": "cpu"}
    empty = torch._empty_affine_quantized([0], dtype=_QUANTIZED[integers.dtype], **settings)
    return _on_storage_of(empty, integers)


def is_packed(value: Any) -> bool:
    return type(value) is torch.ScriptObject and value._type().qualified_name() in FROM_STATE


def unpacked(live: Any) -> Packed:
    """It shares the bias, which the engine reads at each call."""
    if (known := _by_hash.get(hash(live))) is None:
        with torch._C.DisableTorchFunction():
            state, name = live.__getstate__()
            known = _by_hash[hash(live)] = FROM_STATE[name](*map_parts(state, _as_data))
        _engines[known] = live
    return known


def _as_data(value: Any) -> object:
    if isinstance(value, torch.Tensor) and value.is_quantized:
        return parts_of(value)
    return unpacked(value) if is_packed(value) else value


def for_engine(packed: Packed) -> Any:
    """torch's own object, for an operator that falls back."""
    if packed not in _engines:
        _engines[packed] = live = _pack(packed)
        _by_hash[hash(live)] = packed
    return _engines[packed]


def _tensor(array: Any) -> Any:
    return torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array


def _weight(layer: Layer) -> torch.Tensor:
    weight, scales, zero_points = map(_tensor, layer[:3])
    if scales is None:
        return weight.float()
    zero_points = torch.zeros_like(scales) if zero_points is None else zero_points
    if len(scales) == 1:
        return tensor_of(Quantized(weight, scales, zero_points))
    axis = int(layer.output_padding is not None)
    return tensor_of(Quantized(weight, scales.double(), zero_points.long(), axis))


def _linear(layer: Layer) -> Any:
    pack = (
        torch.ops.quantized.linear_prepack_fp16
        if layer.scales is None
        else torch.ops.quantized.linear_prepack
    )
    return pack(_weight(layer), _tensor(layer.bias))


def _pack(packed: Packed) -> Any:
    operators, layer = torch.ops.quantized, packed.layers[0]
    if packed.kind == "linear":
        return _linear(layer)
    if packed.kind == "cell":
        linears = [*map(_linear, packed.layers)]
        if layer.scales is None:
            return operators.make_quantized_cell_params_fp16(*linears)
        biases = [
            torch.zeros(len(x.weight)) if x.bias is None else _tensor(x.bias) for x in packed.layers
        ]
        return operators.make_quantized_cell_params_dynamic(*linears, *biases, packed.reduce_range)
    if packed.kind == "convolution":
        rank, (stride, padding, dilation, extra, groups) = len(layer.stride), layer[4:]
        start = _weight(layer), _tensor(layer.bias), stride, padding
        if extra is None:
            return getattr(operators, f"conv{rank}d_prepack")(*start, dilation, groups)
        return getattr(operators, f"conv_transpose{rank}d_prepack")(*start, extra, dilation, groups)
    integers, scales, zero_points = map(_tensor, layer[:3])
    scales = scales.expand(len(integers)).contiguous()
    zero_points = torch.zeros_like(scales) + (0 if zero_points is None else zero_points)
    values = (integers - zero_points[:, None]) * scales[:, None]
    dtype = torch.quint4x2 if packed.kind == "embedding_4bit" else torch.quint8
    table = torch.quantize_per_channel(values, scales, zero_points, 0, dtype)
    return operators.embedding_bag_prepack(table)
