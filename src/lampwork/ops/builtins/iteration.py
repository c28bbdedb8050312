"""How a loop learns whether to go on, when what it goes through may change or be lazy."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from lampwork.ir.graph import Node, Value
from lampwork.ir.kinds import Kind

DICT_RESIZED = "dictionary changed size during iteration"
PLAIN_DICTS = (dict, OrderedDict)
_END: Any = object()


class Pulled:
    """Any iterable as a sequence that is read once and in order, and no sooner than it must be."""

    def __init__(self, iterable: Any) -> None:
        self._iterator: Iterator[Any] = iter(iterable)
        self._iterable, self._item = iterable, _END

    def pull(self) -> bool:
        self._item = next(self._iterator, _END)
        return self._item is not _END

    def __getitem__(self, position: int) -> Any:
        return self._item

    def __iter__(self) -> Iterator[Any]:
        return self._iterator

    def __reversed__(self) -> Any:
        return reversed(self._iterable)


def has_item(*columns: object, position: int, strict: bool) -> bool:
    """Each column is a pair: a sequence and what it was made from, a length and None, or a length
    and the list that is being read backwards from there."""
    if len(columns) == 2:
        return _reaches(*columns, position)
    answers = (_reaches(*column, position) for column in paired(columns))
    if not strict:
        return all(answers)
    if len(found := set(answers)) > 1:
        raise ValueError("zip() arguments have different lengths")
    return found.pop()


def _reaches(items: Any, origin: Any, position: int) -> bool:
    if isinstance(items, Pulled):
        return items.pull()
    if isinstance(items, int):
        return position < items and (origin is None or items - position <= len(origin))
    if type(origin) in PLAIN_DICTS and len(origin) != len(items):
        raise RuntimeError(DICT_RESIZED)
    return position < len(items)


def paired(columns: Any) -> list[tuple[Any, Any]]:
    return list(zip(columns[::2], columns[1::2], strict=True))


def walked_by(loop: Node, env: Mapping[Value, Any]) -> list[tuple[Any, Any]] | None:
    """The columns that a loop goes through, if it has any and they are known."""
    start = loop.inputs[1].node
    if start.kind != Kind.HAS_ITEM or not all(value in env for value in start.inputs):
        return None
    return paired([env[value] for value in start.inputs[:-2]])
