"""Takes apart torchao's quantized weights. A kind that is not known here is left to torchao."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lampwork.ops.symbolic.encoded import BY_ROW, BY_TENSOR, Rounding

_INT8 = torch.iinfo(torch.int8)
_NIBBLE_BITS, _NIBBLE_ZERO = 4, 8


class Unpacked(NamedTuple):
    """As `runtime/weights/affine.py` describes."""

    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray
    input_parts: dict[str, np.ndarray]


def is_torchaos(value: object) -> bool:
    return type(value).__module__.startswith("torchao.")


def unpacked(value: object) -> Unpacked | None:
    if not is_torchaos(value) or (reader := _READERS.get(type(value).__name__)) is None:
        return None
    assert isinstance(value, torch.Tensor)
    return reader(value) if value.is_cpu and value.ndim == 2 and value.numel() else None


def _floats(tensor: torch.Tensor) -> np.ndarray:
    return np.asarray(tensor.detach().float())


def _by_blocks(weight: Any, input_parts: dict[str, np.ndarray]) -> Unpacked | None:
    """A weight is `(code - zero_point) * scale`, with one of each for a block."""
    (rows, columns), (height, width) = weight.shape, weight.block_size
    if rows % height or columns % width:
        return None
    scales = _floats(weight.scale).reshape(rows // height, columns // width)
    zeros = 0 if weight.zero_point is None else _floats(weight.zero_point).reshape(scales.shape)
    scales, offsets = (x.repeat(height, 0) for x in (scales, -zeros * scales))
    return Unpacked(weight.qdata.numpy().astype(np.int16), scales, offsets, input_parts)


def _input_scales(weight: Any) -> dict[str, np.ndarray]:
    if (scales := getattr(weight, "act_pre_scale", None)) is None:
        return {}
    return {"input_scales": np.broadcast_to(_floats(scales).ravel(), weight.shape[1:]).copy()}


def _int8(weight: Any) -> Unpacked | None:
    parts, options = _input_scales(weight), weight.act_quant_kwargs
    if options is None:
        return _by_blocks(weight, parts)
    name = {"PerRow": BY_ROW, "PerTensor": BY_TENSOR}.get(type(options.granularity).__name__)
    fixed = [getattr(weight, f"act_quant_{x}", None) for x in ("scale", "zero_point")]
    if name is None or any(x is not None and x.numel() != 1 for x in fixed):
        return None
    if weight.zero_point is not None and weight.zero_point.any():
        return None  # torchao's own product takes no account of it.
    shrink = 2 if getattr(options, "reduce_range", False) else 1
    is_symmetric = options.mapping_type.name == "SYMMETRIC"
    if not is_symmetric and options.mapping_type.name != "ASYMMETRIC":
        return None
    step, zero = (0.0 if x is None else float(x) for x in fixed)
    limits, least = (_INT8.min // shrink, _INT8.max // shrink), torch.finfo(torch.float32).eps
    rounding = Rounding(*limits, is_symmetric, least, step, zero)
    return _by_blocks(weight, parts | {name: np.array(rounding, np.float32)})


def _intx(weight: Any) -> Unpacked | None:
    if weight.activation_quantization is None:
        return _by_blocks(weight, {})
    if weight.activation_quantization != "int8_asym_per_token":
        return None
    rounding = Rounding(_INT8.min, _INT8.max, False, torch.finfo(weight.dtype).eps, 0, 0)
    return _by_blocks(weight, {BY_ROW: np.array(rounding, np.float32)})


def _int4_for_cpu(weight: Any) -> Unpacked | None:
    """A weight is `(code - 8) * scale + zero`."""
    if getattr(weight, "act_mapping_type", None) is not None:
        return None
    scales, zeros = _floats(weight.scale_and_zero).T
    codes = _from_packed(weight.qdata.numpy(), weight.shape)
    return Unpacked(codes, scales, zeros - _NIBBLE_ZERO * scales, _input_scales(weight))


def _from_packed(packed: np.ndarray, shape: torch.Size) -> np.ndarray:
    """torch's order depends on the processor. It is found by packing each digit of the places."""

    def nibbles(data: np.ndarray) -> np.ndarray:
        return np.stack([data & 0x0F, data >> _NIBBLE_BITS], -1).ravel()

    numbers = torch.arange(shape.numel(), dtype=torch.int32).view(shape)
    places = np.zeros(shape.numel(), np.int32)
    for shift in range(0, shape.numel().bit_length(), _NIBBLE_BITS):
        digits = torch.ops.aten._convert_weight_to_int4pack_for_cpu(numbers >> shift & 0x0F, 1)
        places |= nibbles(digits.numpy()).astype(np.int32) << shift
    codes = np.empty(shape.numel(), np.int16)
    codes[places] = nibbles(packed)
    return codes.reshape(shape)


_READERS: dict[str, Callable[[Any], Unpacked | None]] = {
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _intx,
    "Int4OpaqueTensor": _int4_for_cpu,
}
