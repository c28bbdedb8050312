"""The containers that an exported program takes and gives. Its graph sees only their leaves."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind

Path = tuple[Hashable, ...]


class Form(Enum):
    LEAF = auto()
    TUPLE = auto()
    LIST = auto()
    SIZE = auto()
    DICT = auto()
    RECORD = auto()  # A named tuple.
    OBJECT = auto()  # A dataclass, which may be a dict too.
    CUSTOM = auto()  # Only Python can open and make it.


@dataclass(frozen=True)
class Tree:
    form: Form
    children: Sequence[Tree] = ()
    keys: Sequence[Hashable] = ()  # What each child is called, if not by its position.
    cls: type | None = None  # That of a record, of an object, or of a dict that is not plain.
    absent: Sequence[str] = ()  # Fields that are None.
    # For a custom one: from the container to a sequence of its children, and back.
    flatten: Callable[..., object] | None = None
    unflatten: Callable[..., object] | None = None

    def items(self) -> Iterator[tuple[Hashable, Tree]]:
        return zip(self.keys or range(len(self.children)), self.children, strict=True)


def spelled(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def require(builder: Builder, condition: Value, message: Callable[[], Value], error: type) -> None:
    def fail() -> Value:
        builder.node(Kind.RAISE, message(), builder.error_class(error))
        return builder.constant(None)

    builder.choose(condition, partial(builder.constant, None), fail)


def leaves_of(
    builder: Builder, tree: Tree, value: Value, path: Path
) -> Iterator[tuple[Path, Value]]:
    """Takes an argument apart. One of another structure raises `TypeError`."""
    if tree.form is Form.LEAF:
        yield path, value
        return
    parts = _children(builder, tree, value, spelled(path))
    for (key, child), part in zip(tree.items(), parts, strict=True):
        yield from leaves_of(builder, child, part, (*path, key))


def _children(builder: Builder, tree: Tree, value: Value, name: str) -> Sequence[Value]:
    count, keys = len(tree.children), [*map(builder.constant, tree.keys)]
    wanted = f"the keys {[*tree.keys]}" if tree.keys else f"{count} items"
    message = partial(builder.constant, f"the program takes `{name}` with {wanted}")
    expect = partial(require, builder, message=message, error=TypeError)

    def is_a(*classes: type) -> Value:
        return builder.operator(Kind.ISINSTANCE, value, builder.constant(classes))

    def expect_length(container: Value) -> None:
        length = builder.operator("aten::len", container)
        expect(builder.operator("aten::eq", length, builder.constant(count)))

    def by_key() -> Value:
        expect_length(value)
        for key in keys:
            expect(builder.operator("aten::__contains__", value, key))
        return builder.tuple([builder.emit("aten::__getitem__", value, key) for key in keys])

    def field(name: Hashable) -> Value:
        owner = builder.emit(Kind.ARCHIVE_OWNER, value, builder.constant(name))
        return builder.get_attribute(owner, str(name))

    def by_field() -> Value:
        for name in (*tree.keys, *tree.absent):
            expect(builder.emit(Kind.DECLARES, value, builder.constant(name)))
        for name in tree.absent:
            expect(builder.operator("aten::__is__", field(name), builder.constant(None)))
        return builder.tuple([*map(field, tree.keys)])

    match tree.form:
        case Form.DICT:
            expect(is_a(dict))
            children = by_key()
        case Form.OBJECT:
            children = builder.choose(is_a(dict), by_key, by_field)
        case Form.CUSTOM:
            children = builder.emit(Kind.PYTHON_OP, value, function=tree.flatten)
        case _:
            expect(is_a(tuple, list))
            expect_length(children := value)
    return builder.unpack(children, count) if count else ()


def assembled(builder: Builder, tree: Tree, leaves: Iterator[Value]) -> Value:
    if tree.form is Form.LEAF:
        return next(leaves)
    parts = [assembled(builder, child, leaves) for child in tree.children]
    cls, none = tree.cls, builder.constant(None)

    def table(keys: Sequence[Hashable], values: Sequence[Value]) -> Value:
        return builder.dict([*map(builder.constant, keys)], values)

    match tree.form:
        case Form.LIST:
            return builder.list(parts)
        case Form.SIZE:
            return builder.emit(Kind.SIZE, builder.list(parts))
        case Form.CUSTOM:
            return builder.emit(Kind.PYTHON_OP, builder.list(parts), function=tree.unflatten)
        case Form.DICT if cls is not OrderedDict:
            return table(tree.keys, parts)
        case Form.DICT:
            items = table(tree.keys, parts)
            return builder.emit(Kind.OBJECT, builder.constant(cls), table((), ()), items)
        case Form.RECORD | Form.OBJECT if cls and issubclass(cls, tuple):
            fields = [*parts, *[none] * len(tree.absent)]
            return builder.emit(Kind.NAMED_TUPLE, builder.constant(cls), *fields)
        case Form.OBJECT if cls:
            given = dict(zip(tree.keys, parts, strict=True))
            names = [field.name for field in dataclasses.fields(cls)]
            attributes = table(names, [given.get(name, none) for name in names])
            items = table(tree.keys, parts) if issubclass(cls, dict) else none
            return builder.emit(Kind.OBJECT, builder.constant(cls), attributes, items)
    return builder.tuple(parts)


def is_plain_dataclass(cls: type, keys: Sequence[Hashable]) -> bool:
    """Whether an instance can be made of these fields without running any code of its class."""
    if not dataclasses.is_dataclass(cls):
        return False
    has_keys = {*keys} <= {field.name for field in dataclasses.fields(cls)}
    # That of a dict, such as a transformers model's output, only enters its fields as items.
    return has_keys and (issubclass(cls, dict) or not hasattr(cls, "__post_init__"))


def fields_in(context: Any, count: int) -> tuple[Sequence[str], Sequence[str]] | None:
    """The names of a registered class's children and of its fields that are None, if what torch
    keeps beside the children is one of the usual lists of those."""
    match context:
        case [[*keys], [*absent]]:
            pass
        case [*keys]:
            absent = []
        case _:
            return None
    are_names = len(keys) == count and all(type(name) is str for name in (*keys, *absent))
    return (keys, absent) if are_names else None
