"""Reads a TorchScript archive, in either of its encodings, into a module's objects."""

from __future__ import annotations

import os
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import IO

from lampwork.errors import MALFORMED, CompileError, cause_of
from lampwork.formats.classes import ArchiveModule
from lampwork.formats.tensors import Tensors
from lampwork.formats.torchscript.code import Code
from lampwork.formats.torchscript.container import Container
from lampwork.formats.torchscript.flatbuffer import Flatbuffer, is_flatbuffer
from lampwork.formats.torchscript.objects import Objects
from lampwork.formats.torchscript.unpickle import Unpickler
from lampwork.runtime.weights.paging import Pages, Spill

ExtraFiles = MutableMapping[str, str | bytes]


def read_archive(
    file: IO[bytes], name: str, device: str | None, extra_files: ExtraFiles
) -> tuple[ArchiveModule, Pages | None]:
    start = file.tell()
    head = file.read(8)
    size = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    if is_flatbuffer(head):
        return _read_flatbuffer(file.read(), name, device, extra_files)
    container = Container(file, name)
    with Spill(size, len(container.names())) as spill:
        code = Code(name, container.version, container.code())
        root = read_module(container, code, Tensors(device, spill))
    for key in extra_files:
        if f"extra/{key}" in container:
            extra_files[key] = container.read(f"extra/{key}")
    return root, spill.pages


def read_module(container: Container, code: Code, tensors: Tensors) -> ArchiveModule:
    objects = Objects(code, tensors)

    def read(member: str) -> object:
        with _refusing(container.name, f"in {member}.pkl, "):
            return Unpickler(container, objects, member).load()

    if not isinstance(constants := read("constants"), tuple):
        raise container.refusal("it does not hold a module")
    code.constants = constants
    return _as_module(read("data"), container.name)


def _read_flatbuffer(
    data: bytes, name: str, device: str | None, extra_files: ExtraFiles
) -> tuple[ArchiveModule, Pages | None]:
    with _refusing(name):
        file = Flatbuffer(data)
        with Spill(len(data), len(file.storages)) as spill:
            root = file.root(Objects(Code(name, file.version, file.code), Tensors(device, spill)))
    extra_files.update({key: text for key, text in file.extra_files.items() if key in extra_files})
    return _as_module(root, name), spill.pages


@contextmanager
def _refusing(name: str, where: str = "") -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except MALFORMED as error:
        raise CompileError(f"cannot load {name}: {where}{cause_of(error)}") from None


def _as_module(root: object, name: str) -> ArchiveModule:
    if not isinstance(root, ArchiveModule):
        raise CompileError(f"cannot load {name}: it does not hold a module")
    return root
