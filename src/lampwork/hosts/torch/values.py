"""Converts values where they pass between compiled code and torch or its user.

Inside, a dtype is a `DType`, a device a `Device`, and so on. Nothing here imports torch: while
it is not loaded, no value of its own can exist.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from lampwork.hosts.torch import constants
from lampwork.hosts.torch.loaded import TorchTensor, is_torch_loaded, is_torch_tensor
from lampwork.ir.containers import map_parts, parts
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ops.quantized_values import Packed, Quantized
from lampwork.ops.torch_size import Size

_ATOMS = frozenset({type(None), bool, int, float, str})
_plain_types: set[type] = set(_ATOMS)  # torch's are added when the first of them is met.


def is_plain(value: object) -> bool:
    """Whether it is a number, a string, None or an ordinary torch tensor, so never converted."""
    kind = type(value)
    if kind in _plain_types:
        return True
    if kind.__name__ in ("Tensor", "Parameter") and (torch := sys.modules.get("torch")):
        _plain_types.update((torch.Tensor, torch.nn.Parameter))
    return kind in _plain_types


def from_torch(value: object) -> Any:
    """Our dtypes, devices, layouts and memory formats for torch's, however deeply they are held."""
    return map_parts(value, constants.from_torch)


def to_torch(value: object) -> Any:
    """The reverse of `from_torch`, with shapes as `torch.Size`. Arrays are left alone."""
    if is_plain(value):
        return value
    return map_parts(value, _leaf_to_torch) if is_torch_loaded() else value


def to_operand(value: object) -> Any:
    """`to_torch`, and each NumPy array as a tensor that shares its memory."""
    return value if is_plain(value) else map_parts(value, _leaf_to_operand)


def to_numpy(value: object) -> Any:
    """Each torch tensor as a NumPy array that shares its memory."""
    return map_parts(value, _leaf_to_numpy) if is_torch_loaded() else value


def results_class(operator: str) -> type | None:
    """The named tuple in which one of torch's operators gives its results."""
    return getattr(sys.modules["torch"].return_types, operator, None)


def size_class() -> type:
    cls: type = sys.modules["torch"].Size
    return cls


def holds_array(value: object) -> bool:
    return any(isinstance(part, np.ndarray) for part in parts(value))


def is_shareable(array: np.ndarray) -> bool:
    """Whether a torch tensor can stand on the array's own memory."""
    is_plain = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    return is_plain and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def is_tensor(value: object) -> bool:
    if type(value) in _ATOMS:
        return False
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def is_quantized_tensor(value: Any) -> bool:
    return is_torch_tensor(value) and value.is_quantized and _quantized().has_parts(value)


def as_data(value: object) -> Any:
    """A `Quantized` or a `Packed` for what torch has. Anything else is left as it is."""
    if is_quantized_tensor(value):
        return _quantized().parts_of(value)
    is_packed = type(value).__name__ == "ScriptObject" and _quantized().is_packed(value)
    return _quantized().unpacked(value) if is_packed else value


def _quantized() -> ModuleType:
    return import_module("lampwork.hosts.torch.quantized")


def _leaf_to_torch(value: Any) -> Any:
    kind, torch = type(value), sys.modules["torch"]
    if kind in (DType, Layout, MemoryFormat):
        return getattr(torch, value.name.lower())
    if kind is Device:
        return torch.device(value.type, value.index)
    if kind is Size and all(type(size) is int for size in value):
        return torch.Size(value)
    if kind is Quantized and is_torch_tensor(value.integers):
        return _quantized().tensor_of(value)
    return value


def _leaf_to_operand(value: object) -> object:
    if type(value) is Packed:
        return _quantized().for_engine(value)
    if not isinstance(value, np.ndarray):
        return _leaf_to_torch(value)
    if not is_shareable(value):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    return sharing_tensor(value)


def sharing_tensor(array: np.ndarray) -> TorchTensor:
    """A torch tensor on the array's own memory."""
    torch = sys.modules["torch"]
    if array.dtype.names and (dtype := DType.from_numpy(array.dtype)):
        return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(_leaf_to_torch(dtype))
    return torch.from_numpy(array)


def _leaf_to_numpy(value: object) -> object:
    if is_quantized_tensor(value):
        return to_numpy(_quantized().parts_of(value))
    return sharing_array(value) if is_torch_tensor(value) else value


def sharing_array(tensor: TorchTensor) -> np.ndarray:
    """A NumPy array on the tensor's own memory, if that is on the CPU."""
    torch = sys.modules["torch"]
    dtype = constants.from_torch(tensor.dtype)
    if isinstance(dtype, DType) and dtype.is_floating and dtype.numpy.names:
        bits = tensor.detach().view(torch.int16 if dtype.itemsize == 2 else torch.int8)
        return sharing_array(bits).view(dtype.numpy)
    array: np.ndarray = tensor.numpy(force=True)
    return array
