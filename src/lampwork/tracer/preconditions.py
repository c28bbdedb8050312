"""Facts about the process that a trace relies on, and that have no place in its graph.

One may be that a global still names the same function, or that a set has the same members. They are
all tested by one guard at the start of a call. A run that breaks one of its own preconditions has
had an effect that its graph lacks.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import BuiltinMethodType, MethodType

from lampwork.errors import Source
from lampwork.frontend.constants import is_identified, is_immutable
from lampwork.runtime.python_code import PythonCode

MISSING = object()


@dataclass(frozen=True, eq=False, slots=True)
class Precondition:
    """`read(*args)` gives `expected`."""

    what: str
    source: Source | None
    read: Callable[..., object]
    args: tuple[object, ...]
    expected: object
    restore: Callable[[], object] | None = None  # Makes it hold again.
    is_librarys: bool = False
    is_about_code: bool = False
    is_in_graph: bool = False  # A guard tests it, so only the run itself must be held to it.

    def now(self) -> object:
        try:
            return self.read(*self.args)
        except Exception as error:
            return error

    def holds(self) -> bool:
        return is_same(self.now(), self.expected)


def key_of(read: Callable[..., object], args: Iterable[object]) -> Hashable:
    return read, *(arg if type(arg) is str else id(arg) for arg in args)


def is_setting(value: object) -> bool:
    """Whether it is made of flags, numbers and strings, rather than of code and objects."""
    if type(value) is tuple:
        return all(map(is_setting, value))
    return is_immutable(value)


def is_same(first: object, second: object) -> bool:
    """Whether no program could tell them apart, but by their addresses."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple and type(second) is tuple:
        if len(first) != len(second):
            return False
        return all(map(operator.is_, first, second)) or all(map(is_same, first, second))
    if isinstance(first, float):
        return repr(first) == repr(second)
    is_value = isinstance(first, MethodType | BuiltinMethodType) or is_immutable(first)
    return is_value and first == second


class Preconditions:
    """Those of some traces, as one quick test that a guard can read as an attribute."""

    def __init__(self, preconditions: Iterable[Precondition]) -> None:
        self.members = list({key_of(a.read, a.args): a for a in preconditions}.values())
        code = PythonCode()
        tests = [f"  if not ({_spelled(code, each)}): return False" for each in self.members]
        lines = ["def test():", " try:", *tests, "  return True", " except Exception:"]
        self._test: Callable[[], bool] = code.define([*lines, "  return False"], "test")

    @property
    def hold(self) -> bool:
        return self._test()

    def __repr__(self) -> str:
        return f"<{len(self.members)} preconditions>"


def _spelled(code: PythonCode, precondition: Precondition) -> str:
    read, args, expected = (
        precondition.read,
        precondition.args,
        code.constant(precondition.expected),
    )
    names = [code.constant(arg) for arg in args]
    if (
        len(args) == 1
        and type(args[0]) in (dict, list, set)
        and type(precondition.expected) is tuple
    ):
        if not precondition.expected:
            return f"not {names[0]}"
        table = _table_from(precondition.expected) if type(args[0]) is dict else {}
        if table and all(map(is_identified, table.values())):  # A registry, which may be long.
            return f"{names[0]} == {code.constant(table)}"
    if read is dict.get and precondition.expected is MISSING:
        return f"{names[1]} not in {names[0]}"
    if read is dict.get:
        found = f"{names[0]}[{names[1]}]"
    elif read is getattr and precondition.expected is not MISSING:
        found = code.attribute(names[0], str(args[1]))
    else:
        found = code.call(read, *names)
    return f"(found := {found}) is {expected} or {code.call(is_same, 'found', expected)}"


def _table_from(contents: tuple[object, ...]) -> dict[object, object]:
    """The dict whose keys, and then values, these are."""
    count = len(contents) // 2
    return dict(zip(contents[:count], contents[count:], strict=True))
