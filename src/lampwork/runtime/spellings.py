"""Runs Python's operations on containers, in which a dtype or a device has two spellings.

A list or a dict may be the user's, or become so, and is never copied. So it holds torch's objects,
and they become ours as they are taken out. A tuple may hold either.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lampwork.frontend import constants
from lampwork.ir.dtypes import DType
from lampwork.ops.builtins import Builtin
from lampwork.runtime.torch_values import from_torch, to_torch, with_items

_CONTAINERS = (list, tuple, dict)
_DTYPES = {int(dtype): dtype for dtype in DType if dtype is not DType.INDEX}
_KEYED = frozenset(
    f"aten::{name}"
    for name in ("__getitem__", "get", "__contains__", "_set_item", "Delete", "pop", "setdefault")
)
_COMPARING = frozenset(f"aten::{name}" for name in ("__contains__", "index", "count", "eq", "ne"))
_STORING = frozenset({"prim::DictConstruct", "aten::hash"})


def as_held(value: Any) -> Any:
    return value if isinstance(value, list | dict) else to_torch(value)


def as_taken(value: Any) -> Any:
    """Ours for torch's, in all but lists and dicts."""
    if not isinstance(value, tuple):
        return constants.from_torch(value)
    return with_items(value, [*map(as_taken, value)])


def _key_in(mapping: dict[Any, Any], key: Any) -> Any:
    """An archive spells a dtype as its number, both in a dict and in the code that looks it up."""
    other = as_held(_DTYPES.get(key, key) if type(key) is int else key)
    if other is key or dict.__contains__(mapping, key):
        return key
    return key if type(key) is int and not dict.__contains__(mapping, other) else other


def call_builtin(
    kind: str, builtin: Builtin, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if args and isinstance(args[0], dict) and kind in _KEYED:
        args = [args[0], _key_in(args[0], args[1]), *map(as_held, args[2:])]
    elif kind in _COMPARING and isinstance(args[0], _CONTAINERS):
        args = from_torch(args)
    elif kind in _STORING or (builtin.mutates and isinstance(args[0], list | dict)):
        args = [*map(as_held, args)]
    return constants.from_torch(builtin.function(*args, **kwargs))
