"""Links the support library to torch's binary interface, and checks that it behaves as expected."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lampwork.codegen.abi import Descriptor, Storage
from lampwork.codegen.support.interface import ElementType, Library, Parameter
from lampwork.codegen.support.records import BLOCK_WORDS, Block
from lampwork.hosts.torch import modes
from lampwork.hosts.torch.binding import loans, public
from lampwork.hosts.torch.binding.interface import LINKS, OLDER_NAMES, SYMBOLS, Link, Symbol
from lampwork.hosts.torch.binding.libraries import address_of, libraries
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Role
from lampwork.system.cpython import word

_WORD = ctypes.sizeof(ctypes.c_uint64)
# Up to torch 2.9 a flag comes between the object's header and its at::Tensor.
_HANDLE_OFFSETS = (object.__basicsize__, object.__basicsize__ + _WORD)


class Misfit(Exception):
    """This torch is not as the fast binding expects."""


def connect(library: Library) -> tuple[Callable[[], object], Callable[[], bool]]:
    """The tests for any active mode and for grad mode. Raises if the binding does not fit."""
    any_mode = library.builtin("any_mode_is_active", (modes.active_mode,))
    grad_mode = library.builtin("grad_is_enabled")
    with ordinary_modes():
        _link(library)
        _check_tensors(library)
        _check_modes(any_mode, grad_mode)
        _require(loans.sees_every_user(), "it counts the users of a storage in another way")
    library.at_full_collections(loans.release_loans)
    return any_mode, grad_mode


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Misfit(reason)


@contextmanager
def ordinary_modes() -> Iterator[None]:
    """The user's modes must neither see the samples nor change them."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        yield


def _link(library: Library) -> None:
    for index, symbol in enumerate(Symbol):
        address = address_of(symbol.value) or address_of(OLDER_NAMES.get(symbol, symbol.value))
        _require(address or symbol is Symbol.AS_STRIDED, f"it does not export {symbol.value}")
        library.store(SYMBOLS, index, address)
    sample = public.empty((0,), (1,), torch.float32)
    offsets = [at for at in _HANDLE_OFFSETS if word(id(sample) + at).value == sample._cdata]
    _require(offsets, "its tensor objects are laid out in another way")
    links = {
        Link.EMPTY: loans.empty_large,
        Link.READ: 0,
        Link.DATA_POINTER: 0,
        Link.TENSOR: torch.Tensor,
        Link.PARAMETER: torch.nn.Parameter,
        Link.HANDLE_OFFSET: next(iter(offsets)),
        Link.PLAIN_VTABLE: word(sample._cdata).value,
        Link.AUTOCAST_KEYS: _key_set(*(f"Autocast{device}" for device in modes.AUTOCAST_DEVICES)),
        Link.TRACER_KEYS: _key_set("Tracer"),
        Link.TRANSFORM_KEYS: _key_set("FuncTorchDynamicLayerFrontMode"),
        Link.AS_STRIDED: torch._C.TensorBase.as_strided,
    }
    for link, value in links.items():
        library.store(LINKS, link, value)
    library.describe_dtypes(
        ElementType.TORCH_CODE,
        lambda dtype: libraries()[f"aoti_torch_dtype_{dtype.name.lower()}"](),
    )


def _key_set(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= int(torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name)).raw_repr())
    return bits


def _call(library: Library, name: str, result: type, *operands: object) -> Any:
    """Call a function of the support library with numbers, arrays of words, and objects."""
    words = [
        x if isinstance(x, int) else x.ctypes.data if isinstance(x, np.ndarray) else id(x)
        for x in operands
    ]
    return ctypes.PYFUNCTYPE(result, *[ctypes.c_int64] * len(words))(library.address(name))(*words)


def _read(library: Library, tensor: torch.Tensor, requires_grad: int) -> tuple[int, ...]:
    """What `public.read` gives for a matrix of doubles, but by the fast binding."""
    parameter, descriptor = np.zeros(len(Parameter), np.int64), _descriptor(0, 0, 0, 0, 0)
    parameter[Parameter.RANK], parameter[Parameter.DTYPE] = 2, DType.FLOAT64
    parameter[Parameter.REQUIRES_GRAD] = requires_grad
    # Only the lowest bit of the answer is defined.
    if _call(library, "read_tensor", ctypes.c_uint8, tensor, parameter, descriptor) & 1:
        return int(descriptor[Descriptor.DATA]), *descriptor[Descriptor.SIZES :].tolist()
    return ()


def _descriptor(data: int, *layout: int) -> np.ndarray:
    return np.array([0, data, Role.VIEW, *layout], np.int64)


def _check_tensors(library: Library) -> None:
    """Make, view and read a few tensors natively, and compare with what Python says of them."""
    layout, data = np.array([3, 4, 1, 3], np.int64), np.zeros(1, np.int64)
    kind = DType.FLOAT64, 2
    made = _call(library, "new_tensor", ctypes.py_object, *kind, layout, 12 * _WORD, data)
    start = int(data[0])
    found = public.read(made, torch.float64, 2, 0)
    _require(found == (start, 3, 4, 1, 3), "it makes other tensors")

    storage = np.zeros(BLOCK_WORDS, np.int64)
    storage[Storage.DATA], storage[Block.OWNER] = start, id(made)
    wanted = (start + 4 * _WORD, 3, 2, 3, 1)
    view = _call(library, "view_tensor", ctypes.py_object, storage, *kind, _descriptor(*wanted))
    _require(public.read(view, torch.float64, 2, 0) == wanted, "it makes other views")

    parameter = torch.nn.Parameter(view)
    for sample in (view, view._neg_view(), view[0], view.view(torch.int64), parameter):
        for requires_grad in (-1, 0, 1):
            found = _read(library, sample, requires_grad)
            expected = public.read(sample, torch.float64, 2, requires_grad)
            _require(found == expected, "its tensors read otherwise")


def _check_modes(any_mode: Callable[[], object], grad_mode: Callable[[], bool]) -> None:
    for is_on in (False, True):
        with torch.set_grad_enabled(is_on):
            _require(grad_mode() is is_on, "its grad mode reads otherwise")
    was_on = torch.is_autocast_enabled("cpu")
    try:
        torch.set_autocast_enabled("cpu", True)
        _require(any_mode(), "its modes read otherwise")
    finally:
        torch.set_autocast_enabled("cpu", was_on)
