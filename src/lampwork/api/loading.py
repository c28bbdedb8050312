"""`load`: a TorchScript archive, a `.pt2` file, or what `save` wrote, with or without torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from lampwork.api.callables import LoadedFunction
from lampwork.api.modules import ArrayModule, LoadedModule
from lampwork.errors import MALFORMED, CompileError, cause_of
from lampwork.formats.classes import ArchiveModule
from lampwork.formats.lamp import container as lamp
from lampwork.formats.tensors import Tensors
from lampwork.frontend.lowering.function import Function
from lampwork.hosts.torch.loaded import is_torch_loaded
from lampwork.hosts.torch.values import from_torch
from lampwork.runtime.weights.ownership import PrivateWeights
from lampwork.runtime.weights.paging import Pages
from lampwork.system.gc_tuning import rare_collections

if TYPE_CHECKING:
    from lampwork.formats.lamp.reader import Reader
    from lampwork.prepared.storage import Model


def load(
    path_or_file: str | os.PathLike[str] | IO[bytes],
    map_location: object = None,
    _extra_files: dict[str, str | bytes] | None = None,
) -> Any:
    """Read a model. Its tensors are torch's if torch has been imported, and NumPy's otherwise.

    `map_location` is a device for all of them. Each key of `_extra_files` is given the bytes that
    were saved under that name.
    """
    if callable(map_location) or isinstance(map_location, dict):
        raise TypeError("map_location must be None, a device or a device's name")
    device = None if map_location is None else str(map_location)
    if isinstance(path_or_file, str | os.PathLike):
        if os.path.isfile(os.path.join(path_or_file, "prepared.json")):
            raise CompileError(
                f"{os.fspath(path_or_file)} is a prepared model: it holds code and not only data",
                remedy="If you trust it, open it with `lw.load_prepared`, or pass `--prepared`.",
            )
        with open(path_or_file, "rb") as file:
            return _load(file, os.fspath(path_or_file), device, _extra_files or {})
    name = str(getattr(path_or_file, "name", "the file"))
    return _load(path_or_file, name, device, _extra_files or {})


@rare_collections()
def _load(
    file: IO[bytes], name: str, device: str | None, extra_files: dict[str, str | bytes]
) -> LoadedModule | LoadedFunction:
    start = file.tell()
    head = file.read(16)
    file.seek(start)
    if lamp.is_safetensors(head):
        return _load_lamp(file, name, device, extra_files)[0]
    from lampwork.formats.torchscript.flatbuffer import is_flatbuffer
    from lampwork.formats.torchscript.reader import read_archive, read_flatbuffer
    from lampwork.formats.zips import Zip

    if is_flatbuffer(head):
        return _as_module(*read_flatbuffer(file.read(), name, device, extra_files))
    zip = Zip(file, name)
    zip.fill(extra_files)
    if "archive_format" in zip:
        from lampwork.formats.pt2.reader import read_pt2

        return _as_module(*read_pt2(zip, device))
    return _as_module(*read_archive(zip, device))


def _as_module(root: ArchiveModule, pages: Pages | None, as_arrays: bool = False) -> LoadedModule:
    if as_arrays or not is_torch_loaded():
        return ArrayModule(root, PrivateWeights(root, pages))
    from lampwork.api.torch_modules import TensorModule

    return TensorModule(root, PrivateWeights(root, pages))


def load_in_place(path: Path, on_edit: Callable[[], None] = lambda: None) -> tuple[Any, Model]:
    """A .lamp file that is known to be sound, with NumPy arrays that lie in the file itself."""
    from lampwork.prepared.storage import Model

    with path.open("rb") as file:
        model, reader, pages = _load_lamp(file, str(path), None, {}, on_edit)
    assert pages is not None
    return model, Model(reader.values(), pages.bytes)


def _load_lamp(
    file: IO[bytes],
    name: str,
    device: str | None,
    extra_files: dict[str, str | bytes],
    on_edit: Callable[[], None] | None = None,
) -> tuple[LoadedModule | LoadedFunction, Reader, Pages | None]:
    """With `on_edit`, it is loaded in place."""
    from lampwork.formats.lamp.reader import Reader

    weights: PrivateWeights | None = None
    in_place = on_edit is not None

    @cache
    def compiled(function: Function) -> LoadedFunction:
        return LoadedFunction(function, weights)

    def run(function: Function, *args: object) -> object:
        return from_torch(compiled(function)(*args))

    try:
        contents = lamp.Contents(file, in_place)
        reader = Reader(contents.storages, Tensors(device, as_arrays=in_place), contents.size)
        root = reader.read(contents.program, run, on_edit)
        extra_files |= {
            key: data for key, data in contents.extra_files().items() if key in extra_files
        }
    except MALFORMED as error:
        raise CompileError(f"cannot load {name}: {cause_of(error)}") from None
    if isinstance(root, Function):
        return LoadedFunction(root), reader, contents.pages
    module = _as_module(root, contents.pages, in_place)
    weights = module._lampwork_weights
    assert weights is not None
    weights.take_encodings(reader.encodings)
    return module, reader, contents.pages
