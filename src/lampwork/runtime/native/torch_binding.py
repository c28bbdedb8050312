"""What the support library needs from torch: how to read, make, view and convert its tensors."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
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
from lampwork.hosts.torch.values import sharing_tensor, to_numpy
from lampwork.ir.loops.buffers import Role
from lampwork.runtime.native.support import support_library

_MOST_LOANS, _MOST_LOANED_BYTES = 32, 512 << 20
_AUTOCAST_DEVICES = ("CPU", "CUDA", "XPU", "IPU", "HPU", "XLA", "MTIA", "PrivateUse1")

# The quickest way to an ordinary tensor: it skips the dispatcher and the argument parser.
_empty = torch._C._dynamo.guards._empty_strided_cpu
_use_count = torch._C._storage_Use_Count


class ModeTests(NamedTuple):
    any_is_active: Callable[[], bool]  # Autocast, tracing, or a function or dispatch mode.
    grad_is_enabled: Callable[[], bool]


@cache
def connect_torch() -> ModeTests:
    library = support_library()
    library.link_torch([*map(_address_of, Symbol)])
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


@cache
def _libraries() -> ctypes.CDLL:
    """A search goes on through the libraries that the extension depends on."""
    return ctypes.CDLL(torch._C.__file__)


def _exported(name: str) -> Any:
    try:
        return getattr(_libraries(), name)
    except AttributeError:
        raise _unknown_torch(f"its libraries do not export {name}") from None


def _address_of(symbol: Symbol) -> int:
    if symbol is Symbol.AS_STRIDED and not hasattr(_libraries(), symbol.value):
        return 0
    return _word_at(ctypes.addressof(_exported(symbol.value)))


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
    return sharing_tensor(owner) if isinstance(owner, np.ndarray) else to_numpy(owner)


class _Loan:
    """The storage of a large result, as it was when the caller got it."""

    def __init__(self, form: object, twin: Any) -> None:
        self.last = form, twin  # How the latest result was asked for, and a tensor just like it.
        self._storage = twin.untyped_storage()
        self.size, self._address = self._storage.nbytes(), self._storage.data_ptr()
        self._handle, self._references = self._storage._cdata, sys.getrefcount(self._storage)

    def renewed(self, twin: Any) -> Any:
        """A new tensor like `twin`, if nobody else can reach the storage and it is unchanged."""
        if _use_count(self._handle) != 2:  # The twin, and the storage's Python object.
            return None
        # Made before the test, so that of two threads that get this far at most one passes it.
        tensor = twin.data
        is_over = (
            _use_count(self._handle) == 3
            and sys.getrefcount(self._storage) == self._references
            and self._storage.nbytes() == self.size
            and self._storage.data_ptr() == self._address
            and self._storage.resizable()
        )
        return tensor if is_over else None


_loans: list[_Loan] = []  # Oldest first.


def _empty_large(sizes: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    """A tensor in the storage of a result that has been dropped, if there is one of this size.

    torch's allocator gives large blocks back to the system, so their pages would fault again.
    """
    form = sizes, strides, dtype, torch.is_inference_mode_enabled()
    for loan in _loans[::-1]:
        last_form, twin = loan.last
        if last_form == form and (tensor := loan.renewed(twin)) is not None:
            return tensor
    size = math.prod(sizes) * dtype.itemsize
    for loan in _loans[::-1]:
        if loan.size == size and (tensor := loan.renewed(loan.last[1])) is not None:
            twin = _empty((0,), (1,), dtype).set_(tensor.untyped_storage(), 0, sizes, strides)
            loan.last = form, twin
            return twin.data  # `set_` counts as a write, and this starts the version from zero.
    twin = _empty(sizes, strides, dtype)
    if not 0 < size <= _MOST_LOANED_BYTES:
        return twin
    loan, tensor = _Loan(form, twin), twin.data
    _loans.append(loan)
    while len(_loans) > _MOST_LOANS or sum(loan.size for loan in _loans) > _MOST_LOANED_BYTES:
        del _loans[:1]
    return tensor
