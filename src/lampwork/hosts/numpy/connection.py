"""Hands the support library the parts of NumPy's C API that `native_arrays` calls."""

from __future__ import annotations

import ctypes

import numpy as np

from lampwork.codegen.support.interface import ElementType, Import, Library
from lampwork.system import cpython

# The functions of a PyDataMemAllocator, in its order.
_ALLOCATOR_FUNCTIONS = ("array_malloc", "array_calloc", "array_realloc", "array_free")
_ALLOCATOR_CAPSULE = b"mem_handler"
# Places in NumPy's table of C functions, which never change.
_FUNCTIONS = {Import.NUMPY_NEW: 94, Import.NUMPY_SAME_DTYPE: 182, Import.NUMPY_SET_BASE: 282}


class _Allocator(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("state", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * len(_ALLOCATOR_FUNCTIONS)),
    )


def connect_numpy(library: Library) -> None:
    allocator = _Allocator(b"lampwork", 1, None, tuple(map(library.address, _ALLOCATOR_FUNCTIONS)))
    name = ctypes.create_string_buffer(_ALLOCATOR_CAPSULE)
    cpython.keep_for_ever((allocator, name))
    table = cpython.open_capsule(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    library.provide(
        {
            Import.NDARRAY: np.ndarray,
            Import.NUMPY_ALLOCATOR: cpython.new_capsule(ctypes.addressof(allocator), name, None),
            **{which: cpython.word(table, at).value for which, at in _FUNCTIONS.items()},
        }
    )
    library.describe_dtypes(ElementType.NUMPY, lambda dtype: dtype.numpy)
