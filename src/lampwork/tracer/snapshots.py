"""The contents of containers whose reads and writes cannot be watched, and how to put them back."""

from __future__ import annotations

import array
from collections import OrderedDict, deque
from collections.abc import Callable, ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from lampwork.tracer.preconditions import MISSING


class Snapshot(NamedTuple):
    read: Callable[..., tuple[object, ...]]  # Gives all that the container holds.
    restore: Callable[[], object] | None


def snapshot(value: object) -> Snapshot | None:
    """None if it is no container. A subclass's own methods are passed over."""
    if isinstance(value, dict):
        base: type[dict[object, object]] = OrderedDict if isinstance(value, OrderedDict) else dict
        pairs = list(base.items(value))
        read = _ordered_items if base is OrderedDict else _items
        return Snapshot(read, partial(_refill_mapping, base, value, pairs))
    for kind, fill in ((list, list.extend), (deque, deque.extend), (set, set.update)):
        if isinstance(value, kind):
            return Snapshot(tuple, partial(_refill, kind.clear, fill, value, tuple(value)))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return Snapshot(_elements, partial(np.copyto, value, value.copy()))
    if isinstance(value, bytearray | array.array):
        return Snapshot(tuple, partial(value.__setitem__, slice(None), value[:]))
    if isinstance(value, MappingProxyType):
        return Snapshot(_shown_items, None)
    if isinstance(value, KeysView | ValuesView):
        return Snapshot(tuple, None)
    if isinstance(value, ItemsView):
        return Snapshot(_shown_pairs, None)
    if isinstance(value, ContextVar):
        before = value.get(MISSING)
        return Snapshot(_in_context, None if before is MISSING else partial(value.set, before))
    return None


def _items(mapping: dict[object, object]) -> tuple[object, ...]:
    return *dict.keys(mapping), *dict.values(mapping)


def _ordered_items(mapping: OrderedDict[object, object]) -> tuple[object, ...]:
    return *OrderedDict.keys(mapping), *dict.values(mapping)


def _shown_items(mapping: MappingProxyType[object, object]) -> tuple[object, ...]:
    return *mapping, *mapping.values()


def _shown_pairs(pairs: ItemsView[object, object]) -> tuple[object, ...]:
    return tuple(part for pair in pairs for part in pair)


def _elements(values: np.ndarray) -> tuple[object, ...]:
    return values.shape, values.dtype.str, values.tobytes()


def _in_context(variable: ContextVar[object]) -> tuple[object, ...]:
    return (variable.get(MISSING),)


def _refill(
    clear: Callable[..., None], fill: Callable[..., None], container: object, items: object
) -> None:
    clear(container)
    fill(container, items)


def _refill_mapping(
    base: type[dict[object, object]],
    mapping: dict[object, object],
    pairs: list[tuple[object, object]],
) -> None:
    base.clear(mapping)
    for key, item in pairs:
        base.__setitem__(mapping, key, item)
