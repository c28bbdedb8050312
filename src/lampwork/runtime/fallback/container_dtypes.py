"""Runs Python's operations on containers, in which a dtype or a device has two spellings.

A container that can change may be the user's, or become so, and is never copied. So it holds
torch's objects, and they become ours as they are taken out. A tuple may hold either.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from lampwork.hosts.torch import constants
from lampwork.hosts.torch.values import from_torch, is_plain, to_torch
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Node
from lampwork.ir.kinds import PYTHON, Kind
from lampwork.ir.types import TensorType
from lampwork.ops.builtins.equality import COMPARING, KEYED, Apart, is_mistaken_key, told_apart
from lampwork.ops.builtins.table import Builtin

_DTYPES = {int(dtype): dtype for dtype in DType if dtype is not DType.INDEX}
_FILLING = frozenset(
    {
        Kind.DICT_CONSTRUCT, "aten::list", "aten::dict", "aten::sorted", "aten::hash",
        Kind.REVERSED, Kind.UNPACK_STARRED,
    }
)  # fmt: skip
_BY_POSITION = ("aten::__getitem__", Kind.TUPLE_INDEX)
# They give a bool or an int, and never look at an item.
_VERDICTS = frozenset({"aten::len", "aten::Bool", "aten::__not__", Kind.HAS_TYPE})


def as_held(value: object) -> Any:
    return value if isinstance(value, list | dict) else to_torch(value)


as_taken = constants.constant_form


def call_builtin(
    node: Node, builtin: Builtin, args: Sequence[object], kwargs: Mapping[str, object]
) -> Any:
    kind, first, is_pythons = node.kind, args[0] if args else None, node.written_as == PYTHON
    if is_pythons and kind in KEYED and isinstance(first, dict | frozenset):
        args = [first, _pythons_key_in(first, args[1]), *map(as_held, args[2:])]
    elif is_pythons and kind in COMPARING and isinstance(first, list | tuple | int | float):
        args = told_apart(from_torch(args))
    elif kind in COMPARING and isinstance(first, list | tuple):
        args = from_torch(args)  # In an archive's list a dtype is a number, which ours equals.
    elif kind in KEYED and isinstance(first, dict | frozenset):
        args = [first, _key_in(first, args[1], kind), *map(as_held, args[2:])]
    elif kind in _FILLING or (
        (builtin.mutates or kind in KEYED or kind in COMPARING)
        and not isinstance(first, tuple | str)
        and isinstance(first, Collection)
    ):
        args, kwargs = [*map(as_held, args)], {name: as_held(x) for name, x in kwargs.items()}
    return constants.from_torch(builtin.function(*args, **kwargs))


def builtin_for_types(
    node: Node, builtin: Builtin, args: Sequence[object], are_others_fixed: bool
) -> Callable[..., Any]:
    """What `call_builtin` comes to for all arguments of these types. If `are_others_fixed`, only
    the first is ever another value. An item that it gives still needs `as_taken`."""
    kind, function = node.kind, builtin.function
    if kind == Kind.ISINSTANCE and are_others_fixed and _is_ordinary_class(args[1]):
        verdict = function(*args)
        return lambda *_: verdict
    if kind in _VERDICTS or all(map(is_plain, args)):
        return function
    is_by_plain_key = (
        kind in KEYED and len(args) == 2 and type(args[1]) is str and not builtin.mutates
    )
    is_by_position = kind in _BY_POSITION and isinstance(args[0], list | tuple)
    if is_by_position or (is_by_plain_key and isinstance(args[0], dict | frozenset)):
        return function
    return lambda *args: call_builtin(node, builtin, args, {})


def _is_ordinary_class(classes: object) -> bool:
    """Whether a value's type says if it is an instance."""
    if isinstance(classes, tuple):
        return all(map(_is_ordinary_class, classes))
    return type(classes) in (type, TensorType) or getattr(classes, "__name__", "") == "Tensor"


def _pythons_key_in(keys: Collection[object], key: object) -> object:
    held = as_held(key)
    found = key if held is not key and held not in keys and key in keys else held
    if not is_mistaken_key(keys, found):
        return found
    return Apart(repr(key)) if held is key else held


def _key_in(keys: Collection[Any], key: object, kind: str) -> Any:
    """A file's keys are ours or numbers, and an archive's code looks a dtype up by its number."""
    held = as_held(key)
    if type(key) is int and kind == "aten::__getitem__" and type(keys) is dict and key not in keys:
        held = as_held(_DTYPES.get(key, key))
        return held if held in keys else key
    return key if held is not key and held not in keys and key in keys else held
