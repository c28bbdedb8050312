"""The table that makes expressions of one structure one object, for as long as they are in use.

A `WeakValueDictionary` does the same, but its Python methods took a third of the time that making
an expression takes.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar
from weakref import _remove_dead_weakref, ref  # type: ignore[attr-defined]

_Value = TypeVar("_Value")


class _Entry(ref[Any]):
    __slots__ = ("key",)
    key: Hashable


_entries: dict[Hashable, _Entry] = {}
find_entry = _entries.get  # Calling an entry gives its value, or None if that has just died.


def _forget(entry: _Entry, entries: object = _entries, remove: Any = _remove_dead_weakref) -> None:
    """It may run while the interpreter shuts down, and so uses no global."""
    remove(entries, entry.key)


def enter(key: Hashable, value: _Value) -> _Value:
    """`value`, unless another thread has just entered its own under this key."""
    entry = _Entry(value, _forget)
    entry.key = key
    while (found := _entries.setdefault(key, entry)()) is None:
        _remove_dead_weakref(_entries, key)
    return found  # type: ignore[no-any-return]
