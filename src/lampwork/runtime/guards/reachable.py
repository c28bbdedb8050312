"""Notices a change to anything that a user's definition of an operator can reach by name.

A definition is Python that runs while compiling, so no graph records the helpers that it calls or
the globals that it reads. They are found in its bytecode instead.
"""

from __future__ import annotations

import dis
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from operator import call, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Protocol, cast

_LIBRARIES = sys.stdlib_module_names | {"lampwork", "numpy", "torch"}
# The attributes by which the standard library's wrappers hold a function and its arguments.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}


class _Array(Protocol):
    def tolist(self) -> object: ...


class Reachable:
    """All that `roots` can reach, as it is now."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []  # What each reader gave.
        self._tests: list[Callable[[], bool]] = []  # Of the contents of containers.
        self._seen: dict[int, object] = {}
        # Which object an attribute is read from is not known, so each name is tried on every one.
        self._attributes = {"__call__", "__getitem__", "__init__", "__wrapped__"}
        self._namespaces: list[tuple[Mapping[str, object], set[str]]] = []
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for namespace, watched in self._namespaces:
                for name in (self._attributes - watched).intersection(namespace):
                    watched.add(name)
                    self._watch(partial(namespace.get, name))

    def is_unchanged(self) -> bool:
        is_bound_alike = all(map(is_, map(call, self._readers), self._values))
        return is_bound_alike and all(map(call, self._tests))

    def _watch(self, read: Callable[[], object]) -> None:
        value = read()
        self._readers.append(read)
        self._values.append(value)
        self._pending.append(value)

    def _visit(self, value: object) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._watch_attributes(value)
        elif isinstance(value, type):
            for cls in value.__mro__:
                if not _is_library(cls.__module__):
                    self._watch_attributes(cls)
        else:
            self._visit_object(value)

    def _visit_object(self, value: object) -> None:
        self._pending.append(type(value))
        self._pending += [getattr(value, name) for name in _WRAPPERS.get(type(value), ())]
        if isinstance(value, (tuple, frozenset)):
            self._pending += value
        elif isinstance(value, (list, set)):
            self._watch_items(value)
        elif isinstance(value, dict):
            self._watch_items(value.keys())
            self._watch_items(value.values())
        elif hasattr(type(value), "tolist"):
            array = cast(_Array, value)
            saved = pickle.dumps(array.tolist())
            self._tests.append(lambda: pickle.dumps(array.tolist()) == saved)
        if hasattr(value, "__dict__"):
            self._watch_attributes(value)
        if not _is_library(type(value).__module__):
            for name in getattr(value, "__slots__", ()):
                self._watch(partial(getattr, value, name, None))

    def _watch_attributes(self, owner: object) -> None:
        namespace = vars(owner)
        count = len(namespace)
        self._tests.append(lambda: len(namespace) == count)  # A new one may hide a class's.
        self._namespaces.append((namespace, set()))

    def _watch_items(self, items: Collection[object]) -> None:
        saved = list(items)
        self._tests.append(lambda: len(items) == len(saved) and all(map(is_, items, saved)))
        self._pending += saved

    def _visit_function(self, function: FunctionType) -> None:
        self._pending.append(vars(function).get("__wrapped__"))
        if _is_library(function.__globals__.get("__name__", "")):
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch(partial(getattr, function, name))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                self._watch(partial(getattr, cell, "cell_contents"))
        self._namespaces.append((vars(function), set()))
        for action, name in set(_names_in(function.__code__)):
            if action == "LOAD_GLOBAL":
                self._watch(partial(function.__globals__.get, name))
            elif action == "IMPORT_NAME":
                package = function.__globals__.get("__package__")
                for module in (name, f"{package}.{name}".rstrip(".")):
                    self._watch(partial(sys.modules.get, module))
            else:
                self._attributes.add(name)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each instruction that names something, with the name. A string may be meant for `getattr`."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _names_in(instruction.argval)
        elif isinstance(instruction.argval, str) and "FAST" not in instruction.opname:
            yield instruction.opname, instruction.argval
