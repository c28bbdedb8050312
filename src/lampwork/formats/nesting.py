"""Limits on the shape of a file's data, so that whatever walks it ends soon."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

DEEPEST_NESTING = 100
# A value counts each time that it is reached, so sharing cannot make a small file a huge tree.
_VALUES_PER_BYTE, _FREE_VALUES = 16, 1_000_000


class Allowance:
    def __init__(self, size: int, parts_of: Callable[[object], Collection[object]]) -> None:
        """`size` is that of the data's description, in bytes."""
        self._values_left = _FREE_VALUES + _VALUES_PER_BYTE * size
        self._parts_of = parts_of

    def check(self, level: Sequence[object]) -> None:
        """Refuse what is cyclic, too deep, or too large as a tree."""
        for _ in range(DEEPEST_NESTING):
            below: list[object] = []
            for value in level:
                parts = self._parts_of(value)
                self._values_left -= len(parts)
                if self._values_left < 0:
                    raise ValueError("its data is too large once shared parts are counted")
                below += parts
            if not (level := below):
                return
        raise ValueError(f"its data nests more than {DEEPEST_NESTING} deep")


def items_of(value: object) -> Collection[Any]:
    if isinstance(value, list | tuple | frozenset):
        return value
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return [*value, *value.values()] if isinstance(value, dict) else ()
