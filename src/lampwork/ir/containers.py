"""Walks and rebuilds nested lists, tuples, dicts and slices, whatever their leaves are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

_SEQUENCE_METHODS = ("__len__", "__iter__", "__getitem__", "__contains__")

Children = Callable[[Any], Sequence[Any]]


def children(value: object) -> Sequence[Any]:
    """What a container holds directly, with a dict's keys before its values. A leaf holds none."""
    if isinstance(value, (list, tuple)):
        return () if is_disguised_tuple(value) else value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return [*value] if isinstance(value, frozenset) else ()


def is_disguised_tuple(value: object) -> bool:
    """Whether it is of a subclass of `tuple` that has its own idea of its length or its items.
    Such a one is an object, which only its own methods may look into."""
    return isinstance(value, tuple) and is_disguised_tuple_class(type(value))


def is_disguised_tuple_class(cls: type) -> bool:
    if cls is tuple or cls.__module__.startswith("lampwork."):
        return False
    return any(isinstance(getattr(cls, name), FunctionType) for name in _SEQUENCE_METHODS)


def rebuilt(container: Any, items: Sequence[Any]) -> Any:
    """A new container of the same kind, with `items` for its children."""
    if isinstance(container, dict):
        return dict(zip(items[: len(container)], items[len(container) :], strict=True))
    if isinstance(container, slice):
        return slice(*items)
    if isinstance(container, list):
        return list(items)
    # A constructor written in Python may take anything. One written in C cannot be passed over.
    kind = type(container)
    is_in_c = isinstance(kind.__new__, BuiltinFunctionType)
    return kind.__new__(kind, items) if is_in_c else tuple.__new__(kind, items)


def with_children(container: object, items: Sequence[object]) -> Any:
    """Like `rebuilt`, but gives the container itself if it already holds these."""
    is_same = all(map(operator.is_, items, children(container)))
    return container if is_same else rebuilt(container, items)


def parts(value: object, children: Children = children) -> Iterator[Any]:
    """`value` and all that it holds, in order. What is held twice comes twice, but a container is
    not entered again from inside itself."""
    open_containers = {0: iter((value,))}  # By id, outermost first.
    while open_containers:
        for part in next(reversed(open_containers.values())):
            yield part
            if (inner := children(part)) and id(part) not in open_containers:
                open_containers[id(part)] = iter(inner)
                break
        else:
            open_containers.popitem()


def map_leaves(value: object, convert: Callable[[Any], Any]) -> Any:
    """A copy of the lists, tuples and dicts in `value`, with all but keys converted, in order."""
    if isinstance(value, dict):
        return {key: map_leaves(item, convert) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and not is_disguised_tuple(value):
        return rebuilt(value, [map_leaves(item, convert) for item in value])
    return convert(value)


def map_parts(value: object, convert: Callable[[Any], Any]) -> Any:
    """Convert every part, innermost first. A container in which nothing changes is not copied."""
    if inner := children(value):
        value = with_children(value, [map_parts(item, convert) for item in inner])
    return convert(value)


def copied(value: object, copies: dict[int, Any]) -> Any:
    """`value` with lists and dicts of its own, shared within it as they were."""
    is_container = isinstance(value, (list, tuple, dict)) and not is_disguised_tuple(value)
    if is_container and id(value) not in copies:
        copies[id(value)] = rebuilt(value, [copied(item, copies) for item in children(value)])
    return copies.get(id(value), value)
