"""Describes a program of the kind that a file holds, and gathers its storages."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from inspect import Parameter
from typing import Any

import numpy as np

from lampwork.errors import CompileError, Source
from lampwork.formats.classes import ArchiveModule, enum_kind
from lampwork.formats.lamp import vocabulary
from lampwork.formats.tensors import Bytes
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import Function, captured_at
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.loaded import HostTensor, is_parameter
from lampwork.hosts.torch.values import as_data
from lampwork.ir.dtypes import Device, DType, is_numpy_number
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import ARCHIVE_CHECKS, PYTHON
from lampwork.ir.literals import is_array, print_type
from lampwork.ops.builtins.objects import ArchiveObject, Bound, is_special
from lampwork.ops.quantized_values import Packed, Quantized
from lampwork.runtime.weights.encodings import Encoded
from lampwork.runtime.weights.ownership import Encodings, PrivateWeights

Entry = dict[str, Any]

_NAMES = {id(value): name for name, value in vocabulary.NAMED.items()}
_ENUMS, _SEQUENCES, _MAPPINGS = (
    {cls: kind for kind, cls in table.items()}
    for table in (vocabulary.ENUMS, vocabulary.SEQUENCES, vocabulary.MAPPINGS)
)


def describe(root: object, weights: PrivateWeights | None = None) -> tuple[Entry, list[Bytes]]:
    writer = _Writer(weights.valid_encodings() if weights else [])
    program = {"root": writer.reference(root)}
    while writer.pending:
        position, value = writer.pending.popleft()
        writer.values[position] = writer.entry(value)
    program |= {"values": writer.values, "graphs": writer.graphs}
    return program | {"types": [*writer.types], "lines": [*writer.lines]}, writer.storages


class _Writer:
    def __init__(self, encodings: Encodings) -> None:
        self._encodings = {id(weight): encoded for weight, encoded in encodings}
        self.values: list[Entry] = []
        self.graphs: list[Entry] = []
        self.storages: list[Bytes] = []
        self.types: dict[str, int] = {}
        self.lines: dict[tuple[str | int, ...], int] = {}
        self.pending: deque[tuple[int, object]] = deque()
        # Each holds its value alive, so that no `id` is reused.
        self._positions: dict[int, tuple[int, object]] = {}
        self._storage_positions: dict[object, int] = {}

    def reference(self, value: object) -> object:
        if type(value) in (type(None), bool, int, str) or (
            type(value) is float and math.isfinite(value)
        ):
            return value
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.values), value
            self.pending.append((len(self.values), value))
            self.values.append({})
        return [self._positions[id(value)][0]]

    def _references(self, values: Iterable[object]) -> list[object]:
        return [self.reference(value) for value in values]

    def _table(self, values: Mapping[str, object]) -> Entry:
        return {name: self.reference(value) for name, value in values.items()}

    def entry(self, value: object) -> Entry:
        cls = type(value := as_data(from_torch(value)))
        if id(value) in _NAMES:
            return {"kind": "named", "name": _NAMES[id(value)]}
        if cls in _ENUMS:
            return {"kind": _ENUMS[cls], "name": value.name.lower()}
        if cls in _SEQUENCES or cls is list:
            return {"kind": _SEQUENCES.get(cls, "list"), "items": self._references(value)}
        if cls in _MAPPINGS:
            keys, items = self._references(value), self._references(value.values())
            return {"kind": _MAPPINGS[cls], "keys": keys, "items": items}
        if cls in (slice, range):
            items = self._references((value.start, value.stop, value.step))
            return {"kind": cls.__name__, "items": items}
        if cls in (float, complex, bytes, Device):
            text = value.hex() if cls is bytes else str(value)
            return {"kind": cls.__name__.lower(), "text": text}
        if is_numpy_number(value):
            number = self.reference(value.item())
            return {"kind": "numpy_scalar", "dtype": value.dtype.name, "value": number}
        if is_array(value):
            return self._tensor(value)
        if cls is Quantized:
            return {"kind": "quantized", "items": self._references(value)}
        if cls is Packed:
            layers = [self._references(layer) for layer in value.layers]
            facts = {"layer": value.kind, "reduce_range": value.reduce_range}
            return {"kind": "packed", **facts, "layers": layers}
        if isinstance(value, vocabulary.Operator):
            return {"kind": "operator", "name": value.name, "view": value.view}
        if isinstance(value, Function):
            return self._function(value.settled(is_method=True))
        if isinstance(value, type):
            return self._class(value)
        if not isinstance(value, ArchiveObject | Bound):
            raise CompileError(f"a {cls.__name__} cannot be saved")
        instance = {"class": self.reference(cls)}
        if isinstance(value, Enum):
            return {"kind": "member", **instance, "name": value.name}
        if isinstance(value, tuple):
            return {"kind": "record", **instance, "items": self._references(value)}
        return {"kind": "object", **instance, "attributes": self._table(vars(value))}

    def _class(self, cls: Any) -> Entry:
        if issubclass(cls, Bound) and cls.how in ("closure", "partial"):
            return {"kind": f"{cls.how}_class", "function": self.reference(cls.detail)}
        if issubclass(cls, Exception):
            return {"kind": "error_class", "name": cls.__name__, "base": cls.__base__.__name__}
        if not issubclass(cls, ArchiveObject):
            raise CompileError(f"the class {cls.__name__} cannot be saved")
        entry: Entry = {"name": cls.__name__}
        for table in ("methods", "getters", "setters"):
            entry[table] = self._table(getattr(cls, f"__{table}__", {}))
        if issubclass(cls, Enum):
            members = self._table({name: member.value for name, member in cls.__members__.items()})
            return {"kind": "enum_class", **entry, "base": enum_kind(cls), "members": members}
        if issubclass(cls, tuple):
            return {"kind": "record_class", **entry, "fields": cls.__mro__[1]._fields}
        entry["bases"] = self._references(b for b in cls.__bases__ if "__types__" in vars(b))
        constants = cls.__constants__.items()
        entry["constants"] = self._table({k: v for k, v in constants if not is_special(k)})
        if not issubclass(cls, ArchiveModule):
            return {"kind": "object_class", **entry}
        lists = {name: getattr(cls, held) for name, held in vocabulary.NAME_LISTS.items()}
        return {"kind": "module_class", **entry, **lists}

    def _function(self, function: Function) -> Entry:
        parameters = map(self._parameter, function.signature.parameters.values())
        entry = {"kind": "function", "name": function.name, "captured": function.captured}
        if function.entry:
            entry["entry"] = self.reference(function.entry)
        return entry | {"parameters": [*parameters], "graph": self._graph(function.graph)}

    def _parameter(self, parameter: Parameter) -> Entry:
        entry = {"name": parameter.name, "kind": parameter.kind.name.lower()}
        if parameter.default is parameter.empty:
            return entry
        if getattr(emit := parameter.default.emit, "func", None) is captured_at:
            return entry | {"captured": emit.args[0]}
        builder = Builder(Graph(parameter.name))
        builder.graph.set_outputs([emit(builder, ())])
        return entry | {"default": self._graph(builder.graph)}

    def _graph(self, graph: Graph) -> int:
        """Those that it calls come before it."""
        if id(graph) not in self._positions:
            entry = {"name": graph.name, **self._block(graph, {})}
            if graph.believes_inputs:
                entry["checks_inputs"] = True
            self._positions[id(graph)] = len(self.graphs), graph
            self.graphs.append(entry)
        return self._positions[id(graph)][0]

    def _block(self, block: Block, numbers: dict[Value, int]) -> Entry:
        inputs = self._define(block.inputs, numbers)
        nodes = [self._node(node, numbers) for node in block.nodes() if not _is_check(node)]
        return {"inputs": inputs, "nodes": nodes, "outputs": _uses(block.outputs, numbers)}

    def _define(self, values: Iterable[Value], numbers: dict[Value, int]) -> list[list[int | str]]:
        definitions: list[list[int | str]] = []
        for value in values:
            numbers[value] = len(numbers)
            type = self.types.setdefault(print_type(value.type), len(self.types))
            definitions.append([type, value.name])
        return definitions

    def _node(self, node: Node, numbers: dict[Value, int]) -> Entry:
        entry: Entry = {"op": node.kind, "inputs": _uses(node.inputs, numbers)}
        if node.keywords:
            entry["keywords"] = node.keywords
        if node.written_as == PYTHON:
            entry["compares_as_python"] = True
        elif node.written_as:
            entry["written_as"] = node.written_as
        if node.source:
            entry["line"] = self._line(node.source)
        if node.blocks:
            entry["blocks"] = [self._block(block, numbers) for block in node.blocks]
        for name, write in (("name", str), ("value", self.reference), ("graph", self._graph)):
            if name in node.attributes:
                entry[name] = write(node.attributes[name])
        return entry | {"outputs": self._define(node.outputs, numbers)}

    def _line(self, at: Source) -> int:
        line = (os.path.basename(at.file), at.line, at.function, at.text, at.column, at.end_column)
        return self.lines.setdefault(line, len(self.lines))

    def _tensor(self, tensor: HostTensor) -> Entry:
        entry: Entry = {"kind": "tensor", "sizes": list(tensor.shape)}
        if isinstance(tensor, np.ndarray):
            storage, identity, dtype, offset, strides = _view_of_array(tensor)
        else:
            from lampwork.hosts.torch import storages

            if not storages.is_plain(tensor):
                raise CompileError(f"a {tensor.layout} tensor of {tensor.dtype} cannot be saved")
            entry["parameter"] = is_parameter(tensor)
            entry["requires_grad"] = tensor.requires_grad and tensor.is_leaf
            storage, identity, dtype, offset, strides = storages.view_of(tensor)
        if id(tensor) in self._encodings:
            entry |= {"strides": strides, "dtype": dtype.name.lower()}
            return entry | self._encoded(self._encodings[id(tensor)])
        if identity not in self._storage_positions:
            self._storage_positions[identity] = len(self.storages)
            self.storages.append(storage)
        entry |= {"offset": offset, "strides": strides, "dtype": dtype.name.lower()}
        return entry | {"storage": str(self._storage_positions[identity])}

    def _encoded(self, weight: Encoded) -> Entry:
        parts = {}
        for name, part in weight.parts.items():
            dtype = part.dtype.names[0] if part.dtype.names else part.dtype.name
            parts[name] = {"storage": str(len(self.storages)), "dtype": dtype, "sizes": part.shape}
            self.storages.append(part.ravel().view(np.uint8))
        entry = {"kind": "encoded_tensor", "precision": weight.precision, "dim": weight.dim}
        return entry | {"parts": parts, "layer": weight.layer, "error": weight.error}


def _view_of_array(array: np.ndarray) -> tuple[Bytes, tuple[int, int], DType, int, Sequence[int]]:
    """It lies in a copy if a file cannot describe where it is."""
    if (dtype := DType.from_numpy(array.dtype)) is None:
        raise CompileError(f"a tensor of {array.dtype} cannot be saved")
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    steps = (array.ctypes.data - whole.ctypes.data, whole.nbytes, *array.strides)
    is_regular = all(step >= 0 and step % array.itemsize == 0 for step in steps)
    if not (is_regular and array.dtype.isnative and whole.flags.forc):
        array = whole = array.astype(array.dtype.newbyteorder("="), order="C")
    offset = max(array.ctypes.data - whole.ctypes.data, 0) // array.itemsize
    strides = [stride // array.itemsize for stride in array.strides]
    storage = whole.ravel("K").view(np.uint8)
    return storage, (whole.ctypes.data, whole.nbytes), dtype, offset, strides


def _is_check(node: Node) -> bool:
    """A reader trusts no file to check its own use of objects, and puts these in itself."""
    return node.kind in ARCHIVE_CHECKS


def _uses(values: Iterable[Value], numbers: Mapping[Value, int]) -> list[int]:
    def unchecked(value: Value) -> Value:
        return unchecked(value.node.inputs[0]) if _is_check(value.node) else value

    return [numbers[unchecked(value)] for value in values]
