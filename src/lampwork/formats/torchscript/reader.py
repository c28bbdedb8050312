"""Reads a TorchScript archive, in either of its encodings, into a module's objects."""

from __future__ import annotations

from lampwork.errors import CompileError
from lampwork.formats.classes import ArchiveModule
from lampwork.formats.tensors import Tensors
from lampwork.formats.torchscript.code import Code
from lampwork.formats.torchscript.container import Container
from lampwork.formats.torchscript.flatbuffer import Flatbuffer
from lampwork.formats.torchscript.objects import Objects
from lampwork.formats.torchscript.unpickle import Unpickler
from lampwork.formats.zips import ExtraFiles, Zip, refusing
from lampwork.runtime.weights.paging import Pages, Spill


def read_archive(zip: Zip, device: str | None) -> tuple[ArchiveModule, Pages | None]:
    container = Container(zip)
    with Spill(zip.size, len(zip.names())) as spill:
        code = Code(zip.name, container.version, container.code())
        root = read_module(container, code, Tensors(device, spill))
    return code.adopt_weights(root), spill.pages


def read_module(container: Container, code: Code, tensors: Tensors) -> ArchiveModule:
    objects = Objects(code, tensors)

    def read(member: str) -> object:
        with refusing(container.name, f"in {member}.pkl, "):
            return Unpickler(container, objects, member).load()

    if not isinstance(constants := read("constants"), tuple):
        raise container.refusal("it does not hold a module")
    code.constants = constants
    return _as_module(read("data"), container.name)


def read_flatbuffer(
    data: bytes, name: str, device: str | None, extra_files: ExtraFiles
) -> tuple[ArchiveModule, Pages | None]:
    with refusing(name):
        file = Flatbuffer(data)
        with Spill(len(data), len(file.storages)) as spill:
            root = file.root(Objects(Code(name, file.version, file.code), Tensors(device, spill)))
    extra_files.update({key: text for key, text in file.extra_files.items() if key in extra_files})
    return _as_module(root, name), spill.pages


def _as_module(root: object, name: str) -> ArchiveModule:
    if not isinstance(root, ArchiveModule):
        raise CompileError(f"cannot load {name}: it does not hold a module")
    return root
