"""Reads, makes and views tensors with nothing but torch's public Python API."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lampwork.hosts.torch.tensors import PLAIN_CLASSES
from lampwork.ir.expr.buffers import Role

_CPU = torch.device("cpu")


def read(
    tensor: torch.Tensor, dtype: torch.dtype, rank: int, requires_grad: int
) -> tuple[int, ...]:
    """Its address, sizes and strides, or nothing if it does not fit the parameter.

    An error, such as that of a tensor with no storage, also counts as not fitting.
    """
    fits = (
        type(tensor) in PLAIN_CLASSES
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())
        and tensor.ndim == rank
        and requires_grad in (-1, tensor.requires_grad)
    )
    if not fits:
        return ()
    data, sizes = tensor.data_ptr(), tensor.shape
    # A view of a storage with no memory gives its offset as its address.
    if data == tensor.storage_offset() * dtype.itemsize and 0 not in sizes:
        return ()
    return data, *sizes, *tensor.stride()


def empty(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=_CPU)


def view(
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    owner: torch.Tensor,
    offset: int,
    role: int,
) -> torch.Tensor:
    """`offset` is in bytes from the owner's first element."""
    start, rest = divmod(owner.storage_offset() * owner.itemsize + offset, dtype.itemsize)
    if rest:
        raise RuntimeError(f"a view of {dtype} cannot start in the middle of such an element")
    if dtype is not owner.dtype:
        count = owner.untyped_storage().nbytes() // max(owner.itemsize, dtype.itemsize)
        count *= max(dtype.itemsize // owner.itemsize, 1)
        owner = owner.as_strided((count,), (1,), 0).view(dtype)
    result = owner.as_strided(sizes, strides, start)
    return result.detach() if role == Role.DETACHED else result
