"""Writes the small Python function that stands in front of each native one."""

from __future__ import annotations

import keyword
from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any

from lampwork.ir.assumptions import ABSENT, Binding

FILE_NAME = "<lampwork>"
MISS: Any = object()  # What a region's function gives if a guard fails.


def _is_spellable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


class PythonCode:
    """Every value reaches the code as a name in its globals, so no user's text becomes code."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._locals = 0

    def constant(self, value: object) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"{self._prefix}c{len(self._names)}"
            self.globals[self._names[id(value)]] = value
        return self._names[id(value)]

    def local(self, expression: str) -> str:
        self._locals += 1
        name = f"{self._prefix}v{self._locals}"
        self.lines.append(f"{name} = {expression}")
        return name

    def attribute(self, owner: str, name: str) -> str:
        if _is_spellable(name):
            return f"{owner}.{name}"
        return self.call(getattr, owner, self.constant(name))

    def assign(self, owner: str, name: str, value: str) -> None:
        slow = self.call(setattr, owner, self.constant(name), value)
        self.lines.append(f"{owner}.{name} = {value}" if _is_spellable(name) else slow)

    def keyword(self, name: str, value: str) -> str:
        """A keyword argument."""
        return f"{name}={value}" if _is_spellable(name) else f"**{{{self.constant(name)}: {value}}}"

    def take_lines(self) -> list[str]:
        lines, self.lines = self.lines, []
        return lines

    def call(self, function: Callable[..., object], *args: str) -> str:
        return f"{self.constant(function)}({', '.join(args)})"

    def holds(self, binding: Binding) -> str:
        """The test of a binding. If part of the path has gone: AttributeError or KeyError."""
        holder, path = self.constant(binding.holder), binding.path
        if binding.value is ABSENT:
            return f"not {self.call(hasattr, holder, self.constant(path[0]))}"
        # Python is slow to find an attribute of a module that has `__getattr__`, as torch does.
        variables = vars(binding.holder) if type(binding.holder) is ModuleType else {}
        if "__getattr__" in variables and path[0] in variables:
            holder, path = f"{self.constant(variables)}[{self.constant(path[0])}]", path[1:]
        return f"{reduce(self.attribute, path, holder)} is {self.constant(binding.value)}"

    def define(self, lines: list[str], name: str) -> Any:
        """Run `lines`, and return what they call `name`."""
        namespace = dict(self.globals)
        exec(compile("\n".join(lines), FILE_NAME, "exec"), namespace)
        return namespace[name]
