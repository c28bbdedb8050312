"""Runs Python's operations on containers, in which a dtype or a device has two spellings.

A container that can change may be the user's, or become so, and is never copied. So it holds
torch's objects, and they become ours as they are taken out. A tuple may hold either.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lampwork.hosts.torch import constants
from lampwork.hosts.torch.values import from_torch, to_torch
from lampwork.ir.containers import children, with_children
from lampwork.ir.dtypes import DType
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.table import Builtin

_DTYPES = {int(dtype): dtype for dtype in DType if dtype is not DType.INDEX}
_KEYED = frozenset(
    f"aten::{name}"
    for name in ("__getitem__", "get", "__contains__", "_set_item", "Delete", "pop", "setdefault")
)
_COMPARING = frozenset(f"aten::{name}" for name in ("__contains__", "index", "count", "eq", "ne"))
_FILLING = frozenset(
    {
        Kind.DICT_CONSTRUCT, "aten::list", "aten::dict", "aten::sorted", "aten::hash",
        Kind.REVERSED, Kind.UNPACK_STARRED,
    }
)  # fmt: skip


def as_held(value: Any) -> Any:
    return value if isinstance(value, list | dict) else to_torch(value)


def as_taken(value: Any) -> Any:
    """Ours for torch's, in all but lists and dicts."""
    if not isinstance(value, tuple):
        return constants.from_torch(value)
    return with_children(value, [*map(as_taken, children(value))])


def call_builtin(
    kind: str, builtin: Builtin, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    first = args[0] if args else None
    if kind in _COMPARING and isinstance(first, list | tuple):
        args = from_torch(args)  # In an archive's list a dtype is a number, which ours equals.
    elif kind in _KEYED and isinstance(first, dict | frozenset):
        args = [first, _key_in(first, args[1], kind), *map(as_held, args[2:])]
    elif kind in _FILLING or (
        (builtin.mutates or kind in _KEYED or kind in _COMPARING)
        and not isinstance(first, tuple | str)
        and isinstance(first, Collection)
    ):
        args, kwargs = [*map(as_held, args)], {name: as_held(x) for name, x in kwargs.items()}
    return constants.from_torch(builtin.function(*args, **kwargs))


def _key_in(keys: Collection[Any], key: Any, kind: str) -> Any:
    """A file's keys are ours or numbers, and an archive's code looks a dtype up by its number."""
    held = as_held(key)
    if type(key) is int and kind == "aten::__getitem__" and type(keys) is dict and key not in keys:
        held = as_held(_DTYPES.get(key, key))
        return held if held in keys else key
    return key if held is not key and held not in keys and key in keys else held
