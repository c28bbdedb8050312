"""Writes finished variants to files, and reads them back.

A variant is a generated Python function in front of native code, and both are pickled. The
model's objects are not: each is named by its place in the model's file. Folded and packed weights
go in a file of their own, which is mapped, so that all the processes of a server share them.
"""

from __future__ import annotations

import ctypes
import io
import marshal
import mmap
import pickle
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import FunctionType
from typing import IO, Any, NamedTuple

import numpy as np

from lampwork.codegen.abi import ALIGNMENT
from lampwork.ops.custom import USER_DEFINED
from lampwork.runtime.arrays import describe
from lampwork.runtime.cache.keys import Catalogue, Unkeyable
from lampwork.runtime.native import support
from lampwork.runtime.native.binding import Recipe, bind, recipe_of
from lampwork.runtime.native.jit import ObjectCode, link
from lampwork.runtime.python_code import FILE_NAME
from lampwork.runtime.variants import Variant

Form = tuple[str, int, tuple[str, ...]]  # A method, its positional arguments and its keywords.


class Group(NamedTuple):
    """The variants for one way of calling a method."""

    variants: list[Variant]
    changes_arguments: bool
    exposes_arguments: bool  # It may return or keep one, or a view of one.
    conditional: Sequence[Variant] = ()  # Those with guards on their symbols.


class Prepared(NamedTuple):
    groups: dict[Form, Group]
    # What the variants take not to be constant: attributes, and tensors and containers.
    assigned: list[tuple[object, str]]
    shared: list[object]
    only_calls_forward: bool  # Calling the module does no more than its `forward` does.


class Model(NamedTuple):
    """A model's file, as both the process that prepares and the one that serves have read it."""

    values: Sequence[object]
    content: np.ndarray

    def objects(self) -> list[object]:
        """Those whose identity may matter, in an order that is the same in both."""
        fields = (getattr(value, "__dict__", None) for value in self.values)
        return [USER_DEFINED, *self.values, *(x for x in fields if type(x) is dict)]


class _Constant(NamedTuple):
    array: np.ndarray


def write(prepared: Prepared, model: Model, code: Path, weights: Path) -> None:
    with code.open("wb") as code_file, weights.open("wb") as weights_file:
        weights_file.write(bytes(ALIGNMENT))  # An empty file cannot be mapped.
        pickle.dump(support.compiled_library(), code_file)
        _Writer(code_file, weights_file, model, prepared).dump(prepared)


def read(code: bytes, model: Model, weights: Path) -> Prepared:
    """This runs whatever `code` holds."""
    library = pickle.load(stream := io.BytesIO(code))
    support.support_library(lambda: library)
    with weights.open("rb") as file:
        packed = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    prepared: Prepared = _Reader(stream, packed, model).load()
    return prepared


class _Writer(pickle.Pickler):
    def __init__(self, file: IO[bytes], weights: IO[bytes], model: Model, all: Prepared) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._weights, self._content = weights, _span(model.content)
        self._objects = model.objects()
        self._numbers = {id(x): n for n, x in enumerate(self._objects) if type(x) is not tuple}
        self._offsets: dict[range, int] = {}
        variants = (variant for group in all.groups.values() for variant in group.variants)
        self._code = {id(v.native.call): v.routine.code for v in variants if v.native and v.routine}

    def persistent_id(self, value: Any) -> Hashable:
        if id(value) in self._numbers:
            return "object", self._numbers[id(value)]
        if type(value) is _Constant:
            return self._place(_span(value.array))
        if isinstance(value, type):
            try:
                reference: Any = Catalogue().reference(value)
            except Unkeyable:
                return None
            # Classes that are made on demand, such as those of operators' results.
            return None if reference[0] == "named" else ("class", reference)
        return None

    def _place(self, span: range) -> Hashable:
        if span.start in self._content:
            return "model", span.start - self._content.start, len(span)
        if span not in self._offsets:
            self._weights.write(bytes(-self._weights.tell() % ALIGNMENT))
            self._offsets[span] = self._weights.tell()
            self._weights.write((ctypes.c_char * len(span)).from_address(span.start))
        return "weights", self._offsets[span], len(span)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Variant:
            facts = {"updates_state": value.updates_state, "guards": value.guards}
            return Variant, (value.entry,), facts
        if type(value) is FunctionType and value.__code__.co_filename == FILE_NAME:
            own = "__builtins__", value.__name__
            names = {name: x for name, x in value.__globals__.items() if name not in own}
            return _function, (marshal.dumps(value.__code__), names)
        if type(value) is np.ndarray and value.size and value.ctypes.data in self._content:
            return np.ndarray, (value.shape, value.dtype, _Constant(value), 0, value.strides)
        if id(value) in self._code:
            recipe = recipe_of(value)
            constants: Any = [*map(_Constant, recipe.constants)]
            return _native, (self._code[id(value)], recipe._replace(constants=constants))
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], packed: np.ndarray, model: Model) -> None:
        super().__init__(file)
        self._objects, self._memory = model.objects(), {"model": model.content, "weights": packed}

    def persistent_load(self, name: Any) -> object:
        match name:
            case "object", number:
                return self._objects[number]
            case "class", reference:
                return Catalogue().find(reference)
        file, offset, size = name
        return self._memory[file][offset : offset + size]


def _span(array: np.ndarray) -> range:
    described = describe(array)
    assert described is not None
    return described.span


def _function(code: bytes, names: dict[str, object]) -> FunctionType:
    return FunctionType(marshal.loads(code), names)


def _native(code: ObjectCode, recipe: Recipe) -> object:
    return bind(link(code), *recipe)
