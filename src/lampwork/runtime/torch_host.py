"""What the support library needs from torch: how to read, make, view and convert its tensors."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch

from lampwork.codegen.support.interface import (
    ANY_MODE,
    GRAD_ENABLED,
    HANDLE_OFFSET,
    ElementType,
    Import,
    Symbol,
)
from lampwork.ir.dtypes import DType
from lampwork.ir.program import Role
from lampwork.runtime.support import support_library

_MOST_LOANS, _MOST_LOANED_BYTES = 32, 512 << 20
_AUTOCAST_DEVICES = ("CPU", "CUDA", "XPU", "IPU", "HPU", "XLA", "MTIA", "PrivateUse1")

# The quickest way to an ordinary tensor: it skips the dispatcher and the argument parser.
_empty = torch._C._dynamo.guards._empty_strided_cpu


class ModeTests(NamedTuple):
    any_is_active: Callable[[], bool]  # Autocast, tracing, or a function or dispatch mode.
    grad_is_enabled: Callable[[], bool]


@cache
def connect_torch() -> ModeTests:
    library = support_library()
    functions = (_exported(symbol.value) for symbol in Symbol)
    library.link_torch([_word_at(ctypes.addressof(function)) for function in functions])
    library.provide(
        {
            Import.TORCH_TENSOR: torch.Tensor,
            Import.TORCH_PARAMETER: torch.nn.Parameter,
            Import.TORCH_PLAIN_VTABLE: _plain_vtable(),
            Import.TORCH_AUTOCAST_KEYS: _key_set(*(f"Autocast{d}" for d in _AUTOCAST_DEVICES)),
            Import.TORCH_TRACER_KEYS: _key_set("Tracer"),
            Import.TORCH_EMPTY_LARGE: _empty_large,
            Import.TORCH_AS_STRIDED: torch._C.TensorBase.as_strided,
            Import.TORCH_VIEW: _view,
            Import.TORCH_CONVERT: _convert,
        }
    )
    library.describe_dtypes(ElementType.TORCH, lambda dtype: getattr(torch, dtype.name.lower()))
    library.describe_dtypes(
        ElementType.TORCH_CODE, lambda dtype: _exported(f"aoti_torch_dtype_{dtype.name.lower()}")()
    )
    return ModeTests(*map(library.builtin, (ANY_MODE, GRAD_ENABLED)))


def _unknown_torch(reason: str) -> ImportError:
    remedy = "Install the version that `lampwork[torch]` asks for"
    return ImportError(f"lampwork cannot work with torch {torch.__version__}: {reason}. {remedy}.")


def _exported(name: str) -> Any:
    try:
        # The search goes on through the libraries that the extension depends on.
        return ctypes.CDLL(torch._C.__file__)[name]
    except AttributeError:
        raise _unknown_torch(f"its libraries do not export {name}") from None


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _plain_vtable() -> int:
    """Also checks the one thing that native code assumes of how torch lays out its objects."""
    sample = _empty((0,), (1,), torch.float32)
    with torch._C.DisableTorchFunction():
        implementation = sample._cdata
    if _word_at(id(sample) + HANDLE_OFFSET) != implementation:
        raise _unknown_torch("its tensor objects are laid out in another way")
    return _word_at(implementation)


def _key_set(*names: str) -> int:
    keys = map(torch._C._parse_dispatch_key, names)
    return reduce(or_, (int(torch._C.DispatchKeySet(key).raw_repr()) for key in keys))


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
    if 0 < size <= _MOST_LOANED_BYTES:
        _loans.append(_Loan(storage, size, storage.data_ptr()))
        while len(_loans) > _MOST_LOANS or sum(loan.size for loan in _loans) > _MOST_LOANED_BYTES:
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
