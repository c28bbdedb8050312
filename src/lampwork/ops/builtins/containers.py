"""Builtins on lists, tuples, dicts and strings, grouped by what they look at and change."""

from __future__ import annotations

import operator
import string
from collections.abc import Callable, Iterable
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.containers import parts
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.scalars import Table
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.torch_size import Size

STRING_METHODS = (
    "capitalize", "center", "endswith", "expandtabs", "find", "isalnum", "isalpha", "isdecimal",
    "isdigit", "isidentifier", "islower", "isnumeric", "isprintable", "isspace", "istitle",
    "isupper", "join", "ljust", "lower", "lstrip", "partition", "replace", "rfind", "rindex",
    "rjust", "rpartition", "rsplit", "rstrip", "split", "splitlines", "startswith", "strip",
    "swapcase", "title", "upper", "zfill",
)  # fmt: skip


def _methods(*names: str) -> Table:
    def calling(name: str) -> Callable[..., Any]:
        def call(receiver: object, /, *args: object, **kwargs: object) -> Any:
            if isinstance(method := getattr(receiver, name), type):
                raise TypeError(f"`{name}` holds a class, which a file may not call")
            return method(*args, **kwargs)

        return call

    return {f"aten::{name}": calling(name) for name in names}


def _slice(sequence: Any, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return sequence[start:end:step]


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def _format(template: str, *args: object) -> str:
    """Only `{}` is a field, so a template cannot reach an argument's attributes."""
    first, *pieces = template.split("{}")
    if len(pieces) > len(args):
        raise IndexError(f"too few arguments for the format string {template!r}")
    return first + "".join(format(arg) + piece for arg, piece in zip(args, pieces, strict=False))


class _PlainFields(string.Formatter):
    """`str.format` for a file's code, where a field may not lead on to attributes."""

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> Any:
        if "." in field_name:
            raise ValueError(f"a file may not format the attribute {{{field_name}}}")
        return super().get_field(field_name, args, kwargs)


def _product(numbers: Any, start: object = 1) -> Any:
    for number in numbers:
        start = start * number
    return start


def _frozenset(items: Iterable[object] = ()) -> frozenset[object]:
    items = tuple(items)
    if any(isinstance(part, Sym) for part in parts(items)):
        raise NotNative("it makes a set of numbers that are only known at run time")
    return frozenset(items)


def _zip_length(*lengths: object) -> Any:
    if any(length != lengths[0] for length in lengths[1:]):
        raise ValueError("zip() arguments have different lengths")
    return lengths[0]


def _unpack_starred(sequence: Any, before: int, after: int) -> tuple[Any, ...]:
    items = list(sequence)
    if len(items) < before + after:
        expected = f"expected at least {before + after}, got {len(items)}"
        raise ValueError(f"not enough values to unpack ({expected})")
    end = len(items) - after
    return (*items[:before], items[before:end], *items[end:])


def _merge_keywords(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    if repeated := first.keys() & second.keys():
        raise TypeError(f"got multiple values for keyword argument {min(repeated)!r}")
    return {**first, **second}


READERS: Table = {
    "aten::len": len,
    "aten::list": list,
    Kind.TUPLE: tuple,
    Kind.SIZE: lambda sizes: Size(sizes) if isinstance(sizes, list) else sizes,
    Kind.RANGE: range,
    "aten::dict": dict,
    "aten::keys": lambda mapping: list(mapping.keys()),
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
    Kind.REVERSED: lambda sequence: list(reversed(sequence)),
    Kind.UNPACK_STARRED: _unpack_starred,
    Kind.MERGE_KEYWORDS: _merge_keywords,
    Kind.ZIP: lambda columns, strict: list(zip(*columns, strict=strict)),
    Kind.ZIP_LENGTH: _zip_length,
    "aten::ord": ord,
    "aten::chr": chr,
    "aten::bin": bin,
    "aten::hex": hex,
    "aten::oct": oct,
    **_methods("copy", *STRING_METHODS),
}

LOOKUPS: Table = {
    "aten::__getitem__": operator.getitem,
    Kind.TUPLE_INDEX: operator.getitem,
    "aten::slice": _slice,
    **_methods("get"),
}

SEARCHES: Table = {
    "aten::__contains__": operator.contains,
    "aten::sorted": sorted,
    "aten::sum": sum,
    Kind.PRODUCT: _product,
    "aten::any": any,
    "aten::all": all,
    "aten::hash": hash,
    Kind.FROZENSET: _frozenset,
    **_methods("index", "count"),
}

WRITERS: Table = _methods("append", "extend", "clear", "reverse", "update", "popitem")

KEYED_WRITERS: Table = {
    "aten::_set_item": _set_item,
    "aten::Delete": operator.delitem,
    **_methods("insert", "pop", "setdefault"),
}

SEARCHING_WRITERS: Table = _methods("remove") | {
    "aten::sort": lambda items, reverse=False: items.sort(reverse=reverse)
}

TEXT: Table = {
    "aten::format": _format,
    "aten::percentFormat": lambda template, *args: template % args,
    "aten::str": str,
    Kind.REPR: repr,
    Kind.ASCII: ascii,
    Kind.FORMAT_VALUE: format,
    Kind.STR_FORMAT: str.format,
    Kind.FORMAT_FIELDS: _PlainFields().format,
}
