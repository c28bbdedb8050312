"""The contents of a list or dict as one immutable value, and the edits between two such values.

A container that the caller can see, or that run-time control flow changes, is treated as an object
with one attribute, CONTENTS. Each path then has its own value for it, and paths are joined as they
are for any attribute.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.values import Abstract

# No Python identifier is spelled like these.
CONTENTS = "[contents]"
APPENDED = "[appended]"  # To a list of the caller's whose other items have not been looked at.

Container = list[Abstract] | dict[Any, Abstract]
Packed = tuple[Abstract, ...]
# A method of the container and its arguments.
Change = tuple[str, tuple[Abstract, ...]]


@dataclass(frozen=True, eq=False)
class Keys:
    """A dict's keys. Equal ones are one object, so paths join only if they have the same keys."""

    keys: tuple[Hashable, ...]


_interned: WeakValueDictionary[Hashable, Keys] = WeakValueDictionary()


def packed(container: Container) -> Packed:
    """A list's items, or a dict's `Keys` and then its values."""
    if isinstance(container, list):
        return tuple(container)
    keys = tuple(container)
    return _interned.setdefault((keys, repr(keys)), Keys(keys)), *container.values()


def unpacked(contents: Packed) -> Container:
    if contents and isinstance(contents[0], Keys):
        return dict(zip(contents[0].keys, contents[1:], strict=True))
    return list(contents)


def changes(old: Container, new: Container) -> list[Change]:
    """What turns `old` into `new`. Items that stay are left alone, and so keep their identity."""
    if isinstance(old, dict) and isinstance(new, dict):
        return list(_dict_changes(old, new))
    return list(_list_changes(list(old), list(new)))


def _dict_changes(old: dict[Any, Abstract], new: dict[Any, Abstract]) -> Iterator[Change]:
    # An entry can stay only if it is already in order with those that stay before it.
    wanted, staying = list(new), set[Hashable]()
    for key in old:
        if len(staying) < len(wanted) and _is_same(key, wanted[len(staying)]):
            staying.add(key)
        else:
            yield "__delitem__", (key,)
    for key, value in new.items():
        if key not in staying or not _is_same(old[key], value):
            yield "__setitem__", (key, value)


def _list_changes(old: Sequence[Abstract], new: Sequence[Abstract]) -> Iterator[Change]:
    # A queue loses items from its front.
    dropped = next((n for n in range(len(old)) if _is_prefix(old[n:], new)), 0)
    if dropped:
        yield "__delitem__", (slice(dropped),)
        old = old[dropped:]
    if len(new) < len(old):
        yield "__delitem__", (slice(len(new), None),)
    for position, (before, after) in enumerate(zip(old, new, strict=False)):
        if not _is_same(before, after):
            yield "__setitem__", (position, after)
    if len(new) > len(old):
        yield "extend", (tuple(new[len(old) :]),)


def _is_prefix(first: Sequence[Abstract], whole: Sequence[Abstract]) -> bool:
    return len(first) <= len(whole) and all(map(_is_same, first, whole))


def _is_same(a: Abstract, b: Abstract) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and _is_prefix(a, b)
    if isinstance(a, Sym):
        return a.expr is b.expr
    return isinstance(a, (int, float, str)) and repr(a) == repr(b)
