"""Operators on values other than tensors, each a plain Python function.

The interpreter calls them on real values, and the specialiser on containers of abstract tensors
and on symbolic scalars. Kinds under `aten::` and `prim::` are TorchScript's. Those under `py::`
have no counterpart there, and a TorchScript archive cannot name them.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache, partial
from typing import Any

from lampwork.ir.containers import parts
from lampwork.ir.dtypes import is_numpy_number
from lampwork.ir.graph import Node
from lampwork.ir.kinds import PYTHON, Kind
from lampwork.ops.builtins import (
    containers,
    iteration,
    objects,
    scalars,
    torchscript_numbers,
    torchscript_text,
)
from lampwork.ops.quantized_values import Quantized

_NONE, _FIRST, _SECOND, _ALL = slice(0), slice(1), slice(1, 2), slice(None)
_TRANSPARENT_PACKAGES = ("builtins", "collections", "lampwork", "numpy")
_PLAIN = frozenset({type(None), bool, int, float, str, list, tuple, dict, slice, range})

OPERATORS = frozenset({*scalars.ARITHMETIC, *scalars.AUGMENTED, *scalars.COMPARISONS})

IsTensor = Callable[[Any], bool]


@dataclass(frozen=True, slots=True)
class Builtin:
    function: Callable[..., Any]
    mutates: bool = False  # It changes its first argument.
    effect: bool = False  # It does or reads something that only the interpreter may.


@dataclass(frozen=True, slots=True)
class _Entry:
    builtin: Builtin
    operands: slice  # A tensor among these makes the node a tensor operator.
    inspected: slice  # The result depends on the values held in these, however deep.
    opaque_safe: bool  # It runs no method of the objects that it is given.


def _entries(
    functions: dict[str, Callable[..., Any]],
    operands: slice = _FIRST,
    inspected: slice = _NONE,
    opaque_safe: bool = False,
    **facts: bool,
) -> dict[str, _Entry]:
    return {
        kind: _Entry(Builtin(function, **facts), operands, inspected, opaque_safe)
        for kind, function in functions.items()
    }


_TABLE = {
    **_entries(scalars.ARITHMETIC, _ALL),
    **_entries(scalars.AUGMENTED, _ALL, mutates=True),
    **_entries(scalars.COMPARISONS, _ALL, _ALL),
    **_entries(scalars.EXTREMES | scalars.LIBRARY, _NONE, _ALL),
    **_entries(torchscript_numbers.NUMBERS | torchscript_text.STRINGS, _NONE, _ALL),
    **_entries(torchscript_text.TEXT, _NONE, _ALL),
    **_entries(containers.READERS),
    **_entries(containers.LOOKUPS, _FIRST, _SECOND),
    **_entries(containers.SEARCHES, _FIRST, _ALL),
    **_entries(containers.WRITERS, mutates=True),
    **_entries(containers.KEYED_WRITERS, _FIRST, _SECOND, mutates=True),
    **_entries(containers.SEARCHING_WRITERS, _FIRST, _ALL, mutates=True),
    **_entries(containers.TEXT, _NONE, _ALL),
    **_entries(objects.STRUCTURE, _NONE, opaque_safe=True),
    **_entries({Kind.HAS_ITEM: iteration.has_item}, _NONE, opaque_safe=True),
    **_entries(objects.ATTRIBUTES),
    **_entries(objects.EFFECTS, _NONE, effect=True),
}


def _refuse_function(*_: object) -> None:
    raise TypeError("a function or a method has no length and no items: call it first")


def builtin_named(kind: str) -> Builtin | None:
    """The builtin of this name. Many names, such as `aten::add`, are tensor operators too."""
    entry = _TABLE.get(kind)
    return entry.builtin if entry else None


def find_builtin(kind: str, args: Sequence[object], is_tensor: IsTensor) -> Builtin | None:
    """What a node does with these positional arguments; None if it is a tensor operator."""
    entry = _TABLE.get(kind)
    if Quantized in map(type, args):  # It is a tuple only to those who carry it.
        args = _as_tensors(args)
    if args and kind in objects.SPELLED_AS_ATTRIBUTE and _is_record(args[0]):
        return _method_call(kind, effect=False)
    if args and isinstance(args[0], objects.Bound) and kind in ("aten::len", "aten::__getitem__"):
        return Builtin(_refuse_function)
    if entry is None:
        # The front end took an unannotated receiver for a tensor, and it is not one.
        receiver = args[0] if args else None
        if is_tensor(receiver):
            return None
        has_members = _is_record(receiver) or is_numpy_number(receiver)
        defined = has_members and hasattr(type(receiver), kind.partition("::")[2])
        if kind.startswith(("aten::", "prim::")) and (defined or _is_opaque(receiver)):
            return _method_call(kind, effect=True)
        return None
    if any(map(is_tensor, args[entry.operands])):
        return None
    if entry.opaque_safe or (kind == "aten::Bool" and _is_always_true(args[0])):
        return entry.builtin
    if args and _is_opaque(args[0]) and kind in scalars.SPELLED_AS_METHOD:
        return _method_call(kind, effect=True)
    operated_on = args if entry.operands is _ALL else args[:1]
    inspected = args[entry.inspected]
    if kind == "aten::__contains__" and isinstance(args[0], dict):
        inspected = args[1:]
    if any(map(_is_opaque, operated_on)) or _needs_real_values(inspected, is_tensor):
        return replace(entry.builtin, effect=True)
    if kind in scalars.AUGMENTED and not isinstance(args[0], (list, dict)):
        return _without_mutation(entry.builtin)
    return entry.builtin


def _as_tensors(values: Sequence[object]) -> list[object]:
    return [value.integers if type(value) is Quantized else value for value in values]


def is_misread(node: Node, operands: Sequence[object], is_tensor: IsTensor) -> bool:
    """Whether a call of torch's function, or of a method, has operands that would make its node one
    of Python's operators: `torch.pow(2, 3)` is not `2 ** 3`, nor `a.add(b)` always `a + b`."""
    if node.written_as in ("", PYTHON) or not operands:
        return False
    if is_tensor((operands := _as_tensors(operands))[0]):
        return False
    if node.written_as == "method":
        return node.kind in OPERATORS
    return node.kind in scalars.TENSOR_FIRST or not any(map(is_tensor, operands))


def exception_class(value: object) -> type[BaseException]:
    """The class that `prim::RaiseException` raises, given its second input."""
    if isinstance(value, str) and value.startswith("builtins."):
        named = getattr(builtins, value.removeprefix("builtins."), None)
        # Unicode errors and groups cannot be made from a message alone.
        special = (UnicodeError, BaseExceptionGroup)
        if isinstance(named, type) and issubclass(named, Exception):
            return RuntimeError if issubclass(named, special) else named
    if isinstance(value, type) and issubclass(value, BaseException):
        return value
    return RuntimeError


@cache
def _without_mutation(builtin: Builtin) -> Builtin:
    return replace(builtin, mutates=False)


@cache
def _method_call(kind: str, effect: bool) -> Builtin:
    return Builtin(partial(objects.use_member, kind), effect=effect)


def _is_record(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _is_always_true(value: object) -> bool:
    return not hasattr(type(value), "__bool__") and not hasattr(type(value), "__len__")


def _is_opaque(value: object) -> bool:
    """Whether operating on `value` would run the user's Python, which nothing guards."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, (tuple, Enum, type)):
        return False
    return kind.__module__.partition(".")[0] not in _TRANSPARENT_PACKAGES


def _needs_real_values(values: Sequence[object], is_tensor: IsTensor) -> bool:
    leaves = (part for part in parts(values) if not isinstance(part, (list, tuple, dict)))
    return any(is_tensor(leaf) or _is_opaque(leaf) for leaf in leaves)
