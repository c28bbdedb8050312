"""The tensors of a `.pt2` file, as the attributes of a module and its submodules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lampwork.formats import classes
from lampwork.formats.classes import ArchiveModule
from lampwork.formats.lamp.graphs import Json, typed
from lampwork.formats.nesting import DEEPEST_NESTING
from lampwork.formats.pt2.schema import constant
from lampwork.formats.tensors import Placement, Storage, Tensors
from lampwork.formats.zips import Zip
from lampwork.ir.dtypes import DType, Layout
from lampwork.ops.builtins.objects import is_special

MODULE = "exported"


class Weights:
    def __init__(self, zip: Zip, tensors: Tensors) -> None:
        self._zip, self._tensors, self._byte_order = zip, tensors, zip.byte_order
        self._storages: dict[str, tuple[DType, Storage]] = {}
        self._views: dict[object, object] = {}  # A weight that has two names is one tensor.
        self.root = _module("ExportedProgram")

    def add(self, name: str, folder: str, payload: Json, lists: tuple[str, ...]) -> None:
        """`lists` are those of its module's class that name it, such as `__buffers__`."""
        *path, last = parts = name.split(".")
        if len(path) > DEEPEST_NESTING:
            raise ValueError(f"its modules nest more than {DEEPEST_NESTING} deep")
        if any(map(is_special, parts)):
            raise ValueError("an attribute has a name that is reserved")
        owner: Any = self.root
        for part in path:
            owner = vars(owner).get(part) if part in vars(owner) else _add_child(owner, part)
            if not isinstance(owner, ArchiveModule):
                raise ValueError(f"`{part}` is both a tensor and a module")
        if payload["use_pickle"]:
            raise ValueError(f"`{name}` is a pickled Python object, such as a subclass of Tensor")
        vars(owner)[last] = self._tensor(name, folder, payload, "__parameters__" in lists)
        for names in lists:
            getattr(owner, names).append(last)

    def _tensor(self, name: str, folder: str, payload: Json, is_parameter: bool) -> object:
        meta, member = payload["tensor_meta"], f"{folder}/{typed(payload['path_name'], str)}"
        if constant("as_layout", meta["layout"]) is not Layout.STRIDED:
            raise ValueError(f"`{name}` is a sparse tensor")
        sizes, strides = (tuple(n["as_int"] for n in meta[key]) for key in ("sizes", "strides"))
        place = Placement(meta["storage_offset"]["as_int"], sizes, strides)
        storage = self._storage(member, meta)
        if not len(storage.array) and 0 not in sizes:
            raise ValueError(f"`{name}` has no data: it was a fake or meta tensor")
        if (key := (member, place, is_parameter)) not in self._views:
            requires_grad = is_parameter and meta["requires_grad"] is True
            self._views[key] = self._tensors.view(storage, place, requires_grad)
            if is_parameter:
                self._tensors.mark_as_parameter(self._views[key])
        return self._views[key]

    def _storage(self, member: str, meta: Mapping[str, Json]) -> Storage:
        dtype = constant("as_scalar_type", meta["dtype"])
        if member not in self._storages:
            data = self._tensors.copy_of(self._zip.read(member), dtype, self._byte_order)
            device = str(constant("as_device", meta["device"]))
            self._storages[member] = dtype, self._tensors.storage(data, dtype, device)
        first_dtype, storage = self._storages[member]
        if not len(storage.array):  # Empty tensors of any dtypes may share a member.
            del self._storages[member]
        elif first_dtype is not dtype:
            raise ValueError(f"the storage {member} is used with two element types")
        return storage


def _module(name: str) -> ArchiveModule:
    lists: dict[str, list[str]] = {
        key: [] for key in ("__parameters__", "__buffers__", "__transient_buffers__")
    }
    module = classes.object_class(name, MODULE, (), True, lists)()
    assert isinstance(module, ArchiveModule)
    vars(module)["training"] = False
    return module


def _add_child(owner: ArchiveModule, name: str) -> ArchiveModule:
    child = vars(owner)[name] = _module("Module")
    return child
