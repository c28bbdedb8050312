"""Makes a large result in the storage of one that has been dropped.

torch's allocator gives large blocks back to the system, so their pages would fault on every call.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import torch

from lampwork.codegen.support.interface import KEPT_RESULT_BYTES
from lampwork.hosts.torch.binding.public import empty

_MOST_LOANS = 32


class _Loan:
    """The storage of a large result, as it was when the caller got it."""

    def __init__(self, form: object, twin: torch.Tensor) -> None:
        self.last = form, twin  # How the latest result was asked for, and a tensor just like it.
        self._storage = twin.untyped_storage()
        self.size, self._address = self._storage.nbytes(), self._storage.data_ptr()
        self._handle, self._references = self._storage._cdata, sys.getrefcount(self._storage)

    def renewed(self, twin: torch.Tensor) -> torch.Tensor | None:
        """A new tensor like `twin`, if nobody else can reach the storage and it is unchanged."""
        # Its users are the twin, and its own Python object.
        if torch._C._storage_Use_Count(self._handle) != 2:
            return None
        # Made before the test, so that of two threads that get this far at most one passes it.
        tensor = twin.data
        is_over = (
            torch._C._storage_Use_Count(self._handle) == 3
            and sys.getrefcount(self._storage) == self._references
            and self._storage.nbytes() == self.size
            and self._storage.data_ptr() == self._address
            and self._storage.resizable()
        )
        return tensor if is_over else None


_loans: list[_Loan] = []  # Oldest first.
release_loans = _loans.clear


def empty_large(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor in the storage of a result that has been dropped, if there is one of this size."""
    form = sizes, strides, dtype, torch.is_inference_mode_enabled()
    for loan in _loans[::-1]:
        last_form, twin = loan.last
        if last_form == form and (tensor := loan.renewed(twin)) is not None:
            return tensor
    size = math.prod(sizes) * dtype.itemsize
    for loan in _loans[::-1]:
        if loan.size == size and (tensor := loan.renewed(loan.last[1])) is not None:
            twin = empty((0,), (1,), dtype).set_(tensor.untyped_storage(), 0, sizes, strides)
            loan.last = form, twin
            return twin.data  # `set_` counts as a write, and this starts the version from zero.
    twin = empty(sizes, strides, dtype)
    if not 0 < size <= KEPT_RESULT_BYTES:
        return twin
    loan, tensor = _Loan(form, twin), twin.data
    _loans.append(loan)
    while len(_loans) > _MOST_LOANS or sum(loan.size for loan in _loans) > KEPT_RESULT_BYTES:
        del _loans[:1]
    return tensor


def sees_every_user() -> bool:
    """Whether this torch counts the users of a storage in the way that a loan relies on."""
    twin = empty((2,), (1,), torch.float32)
    loan = _Loan(None, twin)
    for keep in (torch.Tensor.detach, torch.Tensor.untyped_storage, lambda tensor: tensor[1:]):
        if (tensor := loan.renewed(twin)) is None:
            return False
        kept = keep(tensor)
        del tensor
        if loan.renewed(twin) is not None:
            return False
        del kept
    return True
