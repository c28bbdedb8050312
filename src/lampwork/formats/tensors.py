"""Storages, and the tensors that view them, each checked to lie inside its storage."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from lampwork.hosts.torch.loaded import HostTensor, is_torch_loaded
from lampwork.ir.dtypes import DType, Layout
from lampwork.ops.quantized_packing import checked
from lampwork.ops.quantized_values import Quantized, nibbles
from lampwork.runtime.weights.paging import Spill

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 64
_GREATEST_RANK = 64

Bytes = npt.NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Storage:
    array: np.ndarray
    tensor: torch.Tensor | None  # The same elements for torch, if it is loaded.
    dtype: DType
    # NumPy has no lazy conjugate or negation, so such views lie in a copy, by the two flags.
    changed: dict[tuple[bool, bool], np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a tensor lies in its storage, as a file claims. It counts elements."""

    offset: int
    sizes: Sequence[int]
    strides: Sequence[int]

    def within(self, array: np.ndarray) -> np.ndarray:
        offset, sizes, strides = self.offset, self.sizes, self.strides
        if not len(sizes) == len(strides) <= _GREATEST_RANK:
            raise ValueError("a tensor's description is malformed")
        if not all(type(n) is int and 0 <= n < 2**60 for n in (offset, *sizes, *strides)):
            raise ValueError("a tensor has a size, stride or offset that is negative or too large")
        last = offset + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
        if math.prod(sizes) and last >= len(array):
            raise ValueError(f"a tensor reaches element {last} of a storage that has {len(array)}")
        start = offset * array.itemsize if math.prod(sizes) else 0
        steps = [stride * array.itemsize for stride in strides]
        return np.ndarray(sizes, array.dtype, array.view(np.uint8).data, start, steps)


class Tensors:
    """They are torch's if torch has been imported, and NumPy's otherwise."""

    def __init__(
        self, device: str | None, spill: Spill | None = None, as_arrays: bool = False
    ) -> None:
        """Large storages are put in `spill`. With `as_arrays` they are NumPy's in any case."""
        self._device, self._spill = device, spill
        self._placed: dict[int, tuple[Bytes, torch.Tensor]] = {}
        self._torch = None
        if is_torch_loaded() and not as_arrays:
            from lampwork.hosts.torch import storages

            self._torch = storages

    def copy_of(self, content: bytes | memoryview, dtype: DType, byte_order: str) -> Bytes:
        """Aligned, writable and in this machine's order."""
        data = np.frombuffer(content, np.uint8)
        if self._torch:
            room = self._torch.new_bytes(len(data))
        else:
            room = np.empty(len(data) + _ALIGNMENT, np.uint8)
            room = room[-room.ctypes.data % _ALIGNMENT :][: len(data)]
        room[:] = data != 0 if dtype is DType.BOOL else data
        if byte_order != sys.byteorder:
            _elements(room, dtype).byteswap(inplace=True)
        spilled = self._spill.copy_of(room) if self._spill else None
        return room if spilled is None else spilled

    def storage(self, data: Bytes, dtype: DType, location: str = "cpu") -> Storage:
        """It shares the memory of `data`, as do all other storages made of it."""
        array, device, host = _elements(data, dtype), self._device or location, self._torch
        is_cpu = device.partition(":")[0] == "cpu"
        if not is_cpu and not (host and (device == self._device or host.has_accelerator())):
            raise ValueError(
                f"its tensors are on {device}, which is not here; pass map_location='cpu'"
            )
        if not host:
            return Storage(array, None, dtype)
        if id(data) not in self._placed:
            self._placed[id(data)] = data, host.placed(data, device)
        whole = self._placed[id(data)][1]
        return Storage(array, host.elements(whole, dtype.stored), dtype)

    def view(
        self, storage: Storage, place: Placement, requires_grad: bool, flags: Collection[str] = ()
    ) -> HostTensor:
        """Among the `flags`, "conj" and "neg" say that the elements are read with that change."""
        array, changes = place.within(storage.array), ("conj" in flags, "neg" in flags)
        if self._torch and storage.tensor is not None:
            tensor = storage.tensor.as_strided(place.sizes, place.strides, place.offset)
            tensor = self._torch.lazily_changed(tensor, *changes).detach()
            return tensor.requires_grad_(requires_grad)
        if not any(changes):
            return array
        if changes not in storage.changed:
            whole = np.conj(storage.array) if changes[0] else storage.array
            storage.changed[changes] = -whole if changes[1] else whole
        return place.within(storage.changed[changes])

    def quantized(
        self, storage: Storage, place: Placement, scale: Any, zero: Any, axis: int | None = None
    ) -> Quantized:
        if storage.dtype is DType.QUINT4X2:
            halves = nibbles(storage.array, [2 * len(storage.array)])
            storage = self.storage(halves, DType.UINT8)
        if place.within(storage.array).size > storage.array.size:
            raise ValueError("a quantized tensor has more elements than its storage")
        return checked(Quantized(self.view(storage, place, False), scale, zero, axis))

    def sparse(
        self, layout: Layout, sizes: Sequence[int], parts: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        if not self._torch:
            raise ValueError("it holds a sparse tensor; import torch before loading it")
        return self._torch.sparse(layout, sizes, parts)

    def mark_as_parameter(self, tensor: object) -> None:
        if self._torch:
            self._torch.mark_as_parameter(tensor)


def _elements(data: Bytes, dtype: DType) -> np.ndarray:
    if len(data) % dtype.itemsize:
        raise ValueError("a storage does not hold a whole number of elements")
    return data.view(dtype.stored.numpy)
