"""Takes the arrays of other libraries, such as JAX's, as NumPy arrays on the same memory."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.containers import parts
from lampwork.ir.dtypes import DType

# From dlpack.h: where each kind of capsule has the code of its type, and some of those codes.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_UNSIGNED = 1
_NARROW_FLOATS = {
    4: DType.BFLOAT16,
    10: DType.FLOAT8_E4M3FN,
    11: DType.FLOAT8_E4M3FNUZ,
    12: DType.FLOAT8_E5M2,
    13: DType.FLOAT8_E5M2FNUZ,
}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_foreign(value: object) -> bool:
    """Whether it offers DLPack, and is neither NumPy's nor torch's."""
    return hasattr(type(value), "__dlpack__") and not is_tensor(value)


class _AsBits:
    """Offers an array of a float that NumPy lacks as unsigned ints of the same size."""

    def __init__(self, foreign: Any) -> None:
        self._foreign = foreign
        self.dtype: DType | None = None

    def __dlpack__(self, **options: object) -> Any:
        capsule = self._foreign.__dlpack__(**options)
        name = _capsule_name(capsule)
        place = _capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name]
        code = ctypes.c_uint8.from_address(place)
        if dtype := _NARROW_FLOATS.get(code.value):
            self.dtype, code.value = dtype, _UNSIGNED
        return capsule


def as_array(foreign: Any) -> np.ndarray:
    try:
        with suppress(BufferError, RuntimeError):
            return np.from_dlpack(foreign)
        array = np.from_dlpack(bits := _AsBits(foreign))
        return array.view(bits.dtype.numpy) if bits.dtype else array
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"this {type(foreign).__name__} cannot be used as a tensor ({error}). Pass a torch "
            "tensor, or an array that is on the CPU and has one of torch's dtypes."
        ) from error


def call_on_arrays(function: Callable[[Sequence[Any]], Any], args: Sequence[object]) -> Any:
    """`function(args)`, with an array for each foreign one. A list or dict that holds one is lent
    as a copy, and what is done to that is then done to the caller's."""
    if not any(map(is_foreign, parts(args))):
        return function(args)
    copies: dict[int, Any] = {}  # By the id of the original.
    originals: dict[int, Any] = {}  # By the id of the copy.

    def adopt(value: Any) -> Any:
        if id(value) in copies or not any(map(is_foreign, parts(value))):
            return copies.get(id(value), value)
        made: Any
        if isinstance(value, list | dict):
            made = copies[id(value)] = copy.copy(value)
            _fill(made, value, adopt)
        elif isinstance(value, tuple):
            made = copies[id(value)] = tuple.__new__(type(value), map(adopt, value))
        else:
            made = copies[id(value)] = as_array(value)
        originals[id(made)] = value
        return made

    try:
        return function([*map(adopt, args)])
    finally:
        for made in copies.values():
            if isinstance(made, list | dict):
                _fill(originals[id(made)], made, lambda x: originals.get(id(x), x))


def _fill(target: Any, source: Any, convert: Callable[[object], object]) -> None:
    if isinstance(source, list):
        target[:] = map(convert, source)
        return
    for key in target.keys() - source.keys():
        del target[key]
    target.update({key: convert(item) for key, item in source.items()})


def refuse_mask(array: object) -> None:
    """Any other subclass of ndarray is taken as its data, as by `torch.from_numpy`."""
    # Importing `numpy.ma` takes time, which a plain array need not pay.
    is_subclass = isinstance(array, np.ndarray) and type(array) is not np.ndarray
    if is_subclass and isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask. Pass its `filled()` or its `data`.")
