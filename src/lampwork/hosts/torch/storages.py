"""torch's tensors as a file sees them: storages of bytes, and views of those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.dtypes import DType, Layout

Bytes = npt.NDArray[np.uint8]


def new_bytes(count: int) -> Bytes:
    """From torch's allocator, which aligns them."""
    room: Bytes = torch.empty(count, dtype=torch.uint8, device="cpu").numpy()
    return room


def has_accelerator() -> bool:
    return bool(torch.cuda.is_available())


def placed(data: Bytes, device: str) -> torch.Tensor:
    """On the CPU it shares the memory of `data`."""
    whole = torch.from_numpy(data) if len(data) else torch.empty(0, dtype=torch.uint8)
    return whole.to(device)


def elements(data: torch.Tensor, dtype: DType) -> torch.Tensor:
    return data.view(to_torch(dtype))


def lazily_changed(tensor: torch.Tensor, is_conjugated: bool, is_negated: bool) -> torch.Tensor:
    """A view that torch conjugates or negates as it is read."""
    tensor = tensor.conj() if is_conjugated else tensor
    return torch._neg_view(tensor) if is_negated else tensor


def mark_as_parameter(tensor: object) -> None:
    """In place, because other attributes may hold the same tensor."""
    if type(tensor) is torch.Tensor:
        tensor.__class__ = torch.nn.Parameter


def sparse(layout: Layout, sizes: Sequence[int], parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """`parts` are its positions and then its values. The positions are checked, and are its own."""
    *positions, values = parts
    positions = [part.clone() for part in positions]
    if layout is Layout.SPARSE_COO:
        return torch.sparse_coo_tensor(positions[0], values, sizes, check_invariants=True)
    outer, inner = positions
    return torch.sparse_compressed_tensor(
        outer, inner, values, sizes, layout=to_torch(layout), check_invariants=True
    )


def is_plain(value: object) -> bool:
    """Whether it is a tensor that a storage and a view describe in full."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return is_dense and not value.is_meta and isinstance(from_torch(value.dtype), DType)


class View(NamedTuple):
    """Where a tensor lies in its storage, counted in elements."""

    storage: Bytes
    identity: tuple[int, int]  # Equal for two views of one storage.
    dtype: DType
    offset: int
    strides: Sequence[int]


def view_of(tensor: torch.Tensor) -> View:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    storage = tensor.untyped_storage()
    whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage).numpy(force=True)
    identity = storage.data_ptr(), storage.nbytes()
    offset = int(tensor.storage_offset())
    return View(whole, identity, from_torch(tensor.dtype), offset, tensor.stride())


def storage_bytes(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().nbytes())


def clear_storage(tensor: torch.Tensor, start: int) -> None:
    """Zero its storage from this byte on."""
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[start:].zero_()
