"""Reads a TorchScript archive into a module's objects."""

from __future__ import annotations

import os
from functools import cache
from typing import IO, Any

from lampwork.errors import MALFORMED, CompileError, cause_of
from lampwork.formats.classes import ArchiveModule
from lampwork.formats.tensors import Bytes, Tensors
from lampwork.formats.torchscript.code import Code
from lampwork.formats.torchscript.container import Container
from lampwork.formats.torchscript.unpickle import Unpickler
from lampwork.ir.dtypes import DType
from lampwork.runtime.weights.paging import Pages, Spill


def read_archive(
    file: IO[bytes], name: str, device: str | None, extra_files: dict[str, Any]
) -> tuple[ArchiveModule, Pages | None]:
    start = file.tell()
    size = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    container = Container(file, name)
    with Spill(size, len(container.names())) as spill:
        root = _read_module(container, _SpilledTensors(device, spill))
    for key in extra_files:
        if f"extra/{key}" in container:
            extra_files[key] = container.read(f"extra/{key}")
    return root, spill.pages


class _SpilledTensors(Tensors):
    def __init__(self, device: str | None, spill: Spill) -> None:
        super().__init__(device)
        self._spill = spill

    def copy_of(self, content: bytes, dtype: DType, byte_order: str) -> Bytes:
        data = super().copy_of(content, dtype, byte_order)
        return data if (spilled := self._spill.copy_of(data)) is None else spilled


def _read_module(container: Container, tensors: Tensors) -> ArchiveModule:
    code = Code(container)

    @cache
    def interpreter() -> Any:
        from lampwork.runtime.fallback.bounded import Bounded

        return Bounded()

    def restore(instance: Any, state: Any) -> None:
        interpreter().call_method(instance, "__setstate__", [state], {})

    def read(name: str) -> Any:
        try:
            return Unpickler(container, code, tensors, name, restore).load()
        except CompileError:
            raise
        except MALFORMED as error:
            raise container.refusal(f"in {name}.pkl, {cause_of(error)}") from None

    code.constants = read("constants")
    root = read("data")
    if not isinstance(root, ArchiveModule) or not isinstance(code.constants, tuple):
        raise container.refusal("it does not hold a module")
    return root
