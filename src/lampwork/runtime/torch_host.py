"""What the support library needs from torch: how to read, make, view and convert its tensors."""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from lampwork.codegen.support.memory import CACHED_BLOCKS, CACHED_BYTES
from lampwork.codegen.support.records import ElementType, Import
from lampwork.ir.dtypes import DType
from lampwork.ir.program import Role
from lampwork.runtime.support import capsule_word, support_library

# The place of `dltensor_from_py_object_no_sync` in a DLPackExchangeAPI.
_DESCRIBE_WORD = 5
_DLPACK_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}

# The quickest way to an ordinary tensor: it skips the dispatcher and the argument parser.
_empty = torch._C._dynamo.guards._empty_strided_cpu


@cache
def connect_torch() -> None:
    library, exchange = support_library(), torch.Tensor.__dlpack_c_exchange_api__
    library.provide(
        {
            Import.TORCH_DESCRIBE: capsule_word(exchange, b"dlpack_exchange_api", _DESCRIBE_WORD),
            Import.TORCH_EMPTY: _empty,
            Import.TORCH_EMPTY_LARGE: _empty_large,
            Import.TORCH_VIEW: _view,
            Import.TORCH_CONVERT: _convert,
            Import.TORCH_STORAGE_OFFSET: torch.Tensor.storage_offset,
        }
    )
    library.describe_dtypes(ElementType.TORCH, lambda dtype: getattr(torch, dtype.name.lower()))
    library.describe_dtypes(ElementType.DLPACK, _dlpack_dtype)


def _dlpack_dtype(dtype: DType) -> int:
    kind = _DLPACK_KINDS[dtype.name.lower().rstrip("0123456789")]
    return int.from_bytes(struct.pack("BBH", kind, 8 * dtype.itemsize, 1), sys.byteorder)


def _view(
    sizes: Sequence[int], strides: Sequence[int], dtype: Any, owner: Any, offset: int, role: int
) -> Any:
    """`offset` is in bytes from the owner's first element."""
    start = (owner.storage_offset() * owner.itemsize + offset) // dtype.itemsize
    if dtype is not owner.dtype:
        count = owner.untyped_storage().nbytes() // max(owner.itemsize, dtype.itemsize)
        count *= max(dtype.itemsize // owner.itemsize, 1)
        owner = owner.as_strided((count,), (1,), 0).view(dtype)
    view = owner.as_strided(sizes, strides, start)
    return view.detach() if role == Role.DETACHED else view


def _convert(owner: Any) -> Any:
    """The same memory as a tensor of the other host."""
    if isinstance(owner, np.ndarray):
        if owner.dtype == DType.BFLOAT16.numpy:
            return torch.from_numpy(owner.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(owner)
    if owner.dtype is torch.bfloat16:
        return owner.detach().view(torch.int16).numpy().view(DType.BFLOAT16.numpy)
    return owner.detach().numpy()


@dataclass(eq=False, slots=True)
class _Loan:
    """The storage of a large result, as it was when the caller got it."""

    storage: Any
    size: int
    address: int

    def is_over(self) -> bool:
        """Whether nobody else can reach the storage, and it is still what it was."""
        return bool(
            torch._C._storage_Use_Count(self.storage._cdata) == 1
            and sys.getrefcount(self.storage) == 2  # The field, and the argument.
            and (self.storage.nbytes(), self.storage.data_ptr()) == (self.size, self.address)
            and self.storage.resizable()
        )


_loans: list[_Loan] = []  # Oldest first.


def _empty_large(sizes: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    """A tensor in the storage of a result that has been dropped, if there is one of this size.

    torch's allocator gives large blocks back to the system, so their pages would fault again.
    """
    size = math.prod(sizes) * dtype.itemsize
    if (storage := _reclaim(size)) is None:
        tensor = _empty(sizes, strides, dtype)
        storage = tensor.untyped_storage()
    else:
        # `set_` counts as a write, and `data` starts the version from zero again.
        tensor = _empty((0,), (1,), dtype).set_(storage, 0, sizes, strides).data
    if size <= CACHED_BYTES:
        _loans.append(_Loan(storage, size, storage.data_ptr()))
        while len(_loans) > CACHED_BLOCKS or sum(loan.size for loan in _loans) > CACHED_BYTES:
            del _loans[:1]
    return tensor


def _reclaim(size: int) -> Any:
    for loan in _loans[::-1]:
        if loan.size == size and loan.is_over():
            # Of two threads that get this far with one loan, only one can remove it.
            with suppress(ValueError):
                _loans.remove(loan)
                return loan.storage
    return None
