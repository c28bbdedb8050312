"""A cache for what is made from short-lived objects, such as closures, which it must let die.

A weak key is not enough, since the value refers to the key. So the value is held weakly instead: it
lasts while anything else uses it, or else while it is among the last few made, until Python next
collects all of its garbage.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_recent: deque[object] = deque(maxlen=64)
release_recent = _recent.clear


class WeakCache(Generic[T]):
    def __init__(self) -> None:
        self._values: WeakValueDictionary[Hashable, T] = WeakValueDictionary()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """`key` may name an object by its id if the value keeps that object alive."""
        if (value := self._values.get(key)) is None:
            value = self._values.setdefault(key, make())
            _recent.append(value)
        return value

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)
