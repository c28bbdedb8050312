"""Loads the support library, and hands it the parts of Python, NumPy and torch that it calls."""

from __future__ import annotations

import ctypes
import gc
import marshal
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from lampwork.codegen.support.interface import (
    ELEMENT_DTYPES,
    INTERRUPTED_RESULTS,
    ElementType,
    Import,
)
from lampwork.codegen.target import host_target
from lampwork.hosts.numpy.connection import connect_numpy
from lampwork.ir.dtypes import DType
from lampwork.runtime.native.jit import ObjectCode, compile_text, link, toolchain
from lampwork.system import cpython, disk_cache, process, source_stamp, weak_cache
from lampwork.system.background import beside

if TYPE_CHECKING:
    from lampwork.hosts.torch.binding.connection import Connection


def compiled_library(meanwhile: Callable[[], object] = lambda: None) -> ObjectCode:
    """It is also kept under its source's stamp, which saves writing its text. If it has to be
    compiled, another thread does that while this one calls `meanwhile`."""
    key = disk_cache.digest(("support", source_stamp.STAMP, toolchain(), sys.version))
    if (entry := disk_cache.fetch(key)) is not None:
        return ObjectCode(*marshal.loads(entry))
    from lampwork.runtime.native.library import library_text

    # Optimising it would add 80 ms to the first result, and save 0.04 us a call.
    compiled = cache(partial(compile_text, library_text(host_target()), quick=True))
    with beside(compiled):
        meanwhile()
    code = compiled()
    if source_stamp.is_unchanged():
        disk_cache.store(key, marshal.dumps(tuple(code)))
    return code


class SupportLibrary:
    def __init__(self, code: ObjectCode) -> None:
        # Workers and arrays may still use the library while the interpreter shuts down.
        cpython.keep_for_ever(self)
        self._code = link(code)
        self._methods: dict[str, cpython.MethodDefinition] = {}
        self._torch: Connection | None = None
        self._connecting = threading.Lock()
        self.provide(
            {
                Import.NONE: None,
                Import.EXCEPTION: Exception,
                Import.RUNTIME_ERROR: RuntimeError,
                Import.TYPE_ERROR: TypeError,
                Import.INTERRUPTED_RESULTS: INTERRUPTED_RESULTS,
            }
        )
        self.describe_dtypes(ElementType.SIZE, lambda dtype: dtype.itemsize)
        connect_numpy(self)
        procedure = ctypes.PYFUNCTYPE(None)
        process.at_fork(after_in_child=procedure(self.address("forget_workers")))
        start = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self.address("start_generator"))
        start(own := self.address("own_generator"))
        process.at_fork(after_in_child=partial(start, own))
        process.at_fork(after_in_child=procedure(self.address("note_fork")))
        self.at_full_collections(procedure(self.address("release_blocks")))
        self.at_full_collections(weak_cache.release_recent)

    def torch(self) -> Connection:
        """Make the library ready for torch's tensors."""
        if self._torch is None:
            from lampwork.hosts.torch.binding.connection import connect_torch

            with self._connecting:
                self._torch = self._torch or connect_torch(self)
        return self._torch

    def draws_like_torch(self, formula: str) -> bool:
        """Whether native code can draw what torch would. If so, it uses torch's generator."""
        if self.torch().misfit is not None:
            return False
        from lampwork.hosts.torch.binding.generators import connect_generator

        return connect_generator(self, formula)

    def float_mode(self) -> int:
        """How this thread rounds, and whether it flushes denormal numbers to zero."""
        return int(ctypes.PYFUNCTYPE(ctypes.c_int64)(self.address("float_mode"))())

    def address(self, name: str) -> int:
        return self._code.address(name)

    def provide(self, imports: Mapping[Import, object]) -> None:
        for index, value in imports.items():
            self.store("imports", index, value)

    def describe_dtypes(self, field: ElementType, describe: Callable[[DType], object]) -> None:
        for dtype in ELEMENT_DTYPES:
            self.store("element_types", dtype * len(ElementType) + field, describe(dtype))

    def store(self, table: str, index: int, value: object) -> None:
        cpython.keep_for_ever(ctypes.py_object(value))
        word = value if isinstance(value, int) else id(value)
        cpython.word(self.address(table), index).value = word

    def builtin(self, name: str, held: tuple[object, ...] = ()) -> Callable[..., Any]:
        method = cpython.MethodDefinition(name.encode(), self.address(name), cpython.METH_FASTCALL)
        method = self._methods.setdefault(name, method)
        builtin: Callable[..., Any] = cpython.new_builtin(ctypes.addressof(method), held, None)
        return builtin

    def at_full_collections(self, release: Callable[[], object]) -> None:
        gc.callbacks.append(self.builtin("at_full_collection", ("generation", release)))


_libraries: list[SupportLibrary] = []


def support_library(code: Callable[[], ObjectCode] = compiled_library) -> SupportLibrary:
    """`code` is called if it has not been loaded yet."""
    # Threads that race here may each load one, but all of them use the first.
    if not _libraries:
        _libraries.append(SupportLibrary(code()))
    return _libraries[0]
