"""Loads the support library, and hands it the parts of Python, NumPy and torch that it calls."""

from __future__ import annotations

import ctypes
import marshal
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lampwork.codegen.support.interface import (
    ALLOCATOR_FUNCTIONS,
    ANY_MODE,
    BUILTIN,
    GRAD_ENABLED,
    INTERRUPTED_RESULTS,
    TORCH_TABLE,
    ElementType,
    Import,
)
from lampwork.codegen.target import host_target
from lampwork.ir.dtypes import DType
from lampwork.runtime.native.jit import ObjectCode, compile_text, link, toolchain
from lampwork.system import disk_cache, source_stamp

ELEMENT_DTYPES = [dtype for dtype in DType if dtype.is_native and dtype is not DType.INDEX]

_METH_FASTCALL = 0x80
# Places in NumPy's table of C functions, which never change.
_NUMPY_FUNCTIONS = {Import.NUMPY_NEW: 94, Import.NUMPY_SAME_DTYPE: 182, Import.NUMPY_SET_BASE: 282}
_ALLOCATOR_CAPSULE = b"mem_handler"


def _python_function(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_OBJECT, _ADDRESS, _TEXT = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
_keep_for_ever = _python_function("Py_IncRef", None, _OBJECT)
_new_builtin = _python_function("PyCFunction_NewEx", _OBJECT, _ADDRESS, _OBJECT, _ADDRESS)
_new_capsule = _python_function("PyCapsule_New", _OBJECT, _ADDRESS, _TEXT, _ADDRESS)
_open_capsule = _python_function("PyCapsule_GetPointer", _ADDRESS, _OBJECT, _TEXT)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", _TEXT), ("function", _ADDRESS), ("flags", ctypes.c_int), ("doc", _TEXT))


class _NumpyAllocator(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("state", _ADDRESS),
        ("functions", _ADDRESS * len(ALLOCATOR_FUNCTIONS)),
    )


def _capsule_word(capsule: object, name: bytes | None, index: int) -> int:
    """One word of the table that a capsule points at."""
    return _word(_open_capsule(capsule, name), index).value


def _word(address: int, index: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address + index * ctypes.sizeof(ctypes.c_uint64))


def _compiled_library() -> ObjectCode:
    """It is also kept under its source's stamp, which saves writing its text."""
    key = disk_cache.digest(("support", source_stamp.STAMP, toolchain(), sys.version))
    if (entry := disk_cache.fetch(key)) is not None:
        return ObjectCode(*marshal.loads(entry))
    from lampwork.codegen.support.library import library_text

    # Optimising it would add 80 ms to the first result, and save 0.04 us a call.
    code = compile_text(library_text(host_target()), quick=True)
    if source_stamp.is_unchanged():
        disk_cache.store(key, marshal.dumps(tuple(code)))
    return code


class SupportLibrary:
    def __init__(self) -> None:
        # Workers and arrays may still use the library while the interpreter shuts down.
        _keep_for_ever(self)
        self._code = link(_compiled_library())
        address = self._code.address
        self._methods = {
            name: _MethodDefinition(name.encode(), address(name), _METH_FASTCALL)
            for name in (BUILTIN, ANY_MODE, GRAD_ENABLED)
        }
        functions = tuple(map(address, ALLOCATOR_FUNCTIONS))
        self._allocator = _NumpyAllocator(b"lampwork", 1, None, functions)
        self._capsule_name = ctypes.create_string_buffer(_ALLOCATOR_CAPSULE)
        allocator = _new_capsule(ctypes.addressof(self._allocator), self._capsule_name, None)
        table = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
        self.provide(
            {
                Import.NONE: None,
                Import.RUNTIME_ERROR: RuntimeError,
                Import.TYPE_ERROR: TypeError,
                Import.INTERRUPTED_RESULTS: INTERRUPTED_RESULTS,
                Import.NDARRAY: np.ndarray,
                Import.NUMPY_ALLOCATOR: allocator,
                **{name: _capsule_word(table, None, at) for name, at in _NUMPY_FUNCTIONS.items()},
            }
        )
        self.describe_dtypes(ElementType.SIZE, lambda dtype: dtype.itemsize)
        self.describe_dtypes(ElementType.NUMPY, lambda dtype: dtype.numpy)
        os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(address("forget_workers")))

    def provide(self, imports: Mapping[Import, object]) -> None:
        for index, value in imports.items():
            self._store("imports", index, value)

    def describe_dtypes(self, field: ElementType, describe: Callable[[DType], object]) -> None:
        for dtype in ELEMENT_DTYPES:
            self._store("element_types", dtype * len(ElementType) + field, describe(dtype))

    def link_torch(self, addresses: Sequence[int]) -> None:
        for index, address in enumerate(addresses):
            self._store(TORCH_TABLE, index, address)

    def builtin(self, name: str, held: tuple[object, ...] = ()) -> Callable[..., Any]:
        method = ctypes.addressof(self._methods[name])
        builtin: Callable[..., Any] = _new_builtin(method, held, None)
        return builtin

    def _store(self, table: str, index: int, value: object) -> None:
        """An int is stored as itself, and any other object as its address."""
        _keep_for_ever(ctypes.py_object(value))
        word = value if isinstance(value, int) else id(value)
        _word(self._code.address(table), index).value = word


_libraries: list[SupportLibrary] = []


def support_library() -> SupportLibrary:
    # Threads that race here may each load one, but all of them use the first.
    if not _libraries:
        _libraries.append(SupportLibrary())
    return _libraries[0]
