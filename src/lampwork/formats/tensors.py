"""Storages, and the tensors that view them, each checked to lie inside its storage."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from lampwork.ir.dtypes import DType

STORAGE_TYPES = {
    "Byte": DType.UINT8, "Char": DType.INT8, "Short": DType.INT16, "Int": DType.INT32,
    "Long": DType.INT64, "Half": DType.FLOAT16, "Float": DType.FLOAT32, "Double": DType.FLOAT64,
    "ComplexFloat": DType.COMPLEX64, "ComplexDouble": DType.COMPLEX128, "Bool": DType.BOOL,
    "BFloat16": DType.BFLOAT16, "QInt8": DType.INT8, "QUInt8": DType.UINT8, "QInt32": DType.INT32,
}  # fmt: skip
_ALIGNMENT = 64
_GREATEST_RANK = 64

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


@dataclass(frozen=True, slots=True)
class Storage:
    array: np.ndarray[Any, Any]
    tensor: Any  # The same elements for torch, if it is loaded.


class Tensors:
    """They are torch's if torch has been imported, and NumPy's otherwise."""

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._torch: Any = sys.modules.get("torch")
        self._placed: dict[int, tuple[Bytes, Any]] = {}

    def copy_of(self, content: bytes, dtype: DType, byte_order: str) -> Bytes:
        """Aligned, writable and in this machine's order."""
        data = np.frombuffer(content, np.uint8)
        if self._torch:
            room = self._torch.empty(len(data), dtype=self._torch.uint8, device="cpu").numpy()
        else:
            room = np.empty(len(data) + _ALIGNMENT, np.uint8)
            room = room[-room.ctypes.data % _ALIGNMENT :][: len(data)]
        room[:] = data != 0 if dtype is DType.BOOL else data
        if byte_order != sys.byteorder:
            _elements(room, dtype).byteswap(inplace=True)
        return room  # type: ignore[no-any-return]

    def storage(self, data: Bytes, dtype: DType, location: str = "cpu") -> Storage:
        """It shares the memory of `data`, as do all other storages made of it."""
        array = _elements(data, dtype)
        device, torch = self._device or location, self._torch
        is_cpu = device.partition(":")[0] == "cpu"
        if not is_cpu and not (torch and (device == self._device or torch.cuda.is_available())):
            raise ValueError(
                f"its tensors are on {device}, which is not here; pass map_location='cpu'"
            )
        if not torch:
            return Storage(array, None)
        if id(data) not in self._placed:
            whole = torch.from_numpy(data) if len(data) else torch.empty(0, dtype=torch.uint8)
            self._placed[id(data)] = data, whole.to(device)
        return Storage(array, self._placed[id(data)][1].view(getattr(torch, dtype.name.lower())))

    def view(
        self,
        storage: Any,
        offset: Any,
        sizes: Any,
        strides: Any,
        requires_grad: Any = False,
        *_: Any,
    ) -> Any:
        array = _checked_view(storage, offset, sizes, strides)
        if not self._torch:
            return array
        tensor = storage.tensor.as_strided(sizes, strides, offset).detach()
        return tensor.requires_grad_(requires_grad is True)

    def quantized(
        self, storage: Any, offset: Any, sizes: Any, strides: Any, scheme: Any, *_: Any
    ) -> tuple[Any, Any]:
        """A weight as (its integers less the zero point, in float32; the scale of each row)."""
        integers = _checked_view(storage, offset, sizes, strides)
        if (
            integers.size > storage.array.size
            or integers.ndim != 2
            or tuple(scheme[3:]) not in ((), (0,))
        ):
            raise ValueError("only a linear layer's quantized weight can be read")
        scale, zero = (np.asarray(part).astype(np.float32).reshape(-1) for part in scheme[1:3])
        parts = integers.astype(np.float32) - zero[:, None], scale
        first, second = map(self._torch.from_numpy, parts) if self._torch else parts
        return first, second

    def mark_as_parameter(self, tensor: Any) -> None:
        """In place, because other attributes may hold the same tensor."""
        if self._torch and type(tensor) is self._torch.Tensor:
            tensor.__class__ = self._torch.nn.Parameter


def _elements(data: Bytes, dtype: DType) -> np.ndarray[Any, Any]:
    if len(data) % dtype.itemsize:
        raise ValueError("a storage does not hold a whole number of elements")
    return data.view(dtype.numpy)


def _checked_view(storage: Any, offset: Any, sizes: Any, strides: Any) -> np.ndarray[Any, Any]:
    if not isinstance(storage, Storage) or not len(sizes) == len(strides) <= _GREATEST_RANK:
        raise ValueError("a tensor's description is malformed")
    if not all(type(n) is int and 0 <= n < 2**60 for n in (offset, *sizes, *strides)):
        raise ValueError("a tensor has a size, stride or offset that is negative or too large")
    array = storage.array
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if math.prod(sizes) and last >= len(array):
        raise ValueError(f"a tensor reaches element {last} of a storage that has {len(array)}")
    start = offset * array.itemsize if math.prod(sizes) else 0
    return np.ndarray(
        sizes, array.dtype, array.view(np.uint8).data, start, [s * array.itemsize for s in strides]
    )
