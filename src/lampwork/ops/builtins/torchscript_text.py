"""TorchScript's strings, which are C++'s: sequences of bytes, whose only letters are ASCII's.

Its methods also have bounds and defaults of their own. An `end` of -1 is the very end.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from lampwork.ir.containers import map_leaves, parts
from lampwork.ir.dtypes import DType, Layout, MemoryFormat
from lampwork.ir.literals import DTYPES_BY_SPELLING, is_array, type_of_array
from lampwork.ops.builtins.scalars import Table
from lampwork.ops.builtins.torchscript_numbers import is_whole
from lampwork.ops.builtins.torchscript_tensor_text import tensor_text
from lampwork.ops.symbolic.scalars import Sym

_BLANKS = b" \n\t\f\v"
# Its list of line breaks is searched byte by byte, so each byte of U+2028 and U+2029 is one.
_LINE_BREAK = re.compile(rb"([\n\r\v\f\x1c\x1d\x1e\x85\xe2\x80\xa8\xa9])")
_HASH_SEED, _HASH_FACTOR = 0xC70F6907, 0xC6A4A7935BD1E995
_LARGEST_WITH_A_BARE_POINT = 1e10


def _on_bytes(function: Callable[..., object], /, *args: object, **named: object) -> object:
    """A part of a character is kept in a string as a lone surrogate."""

    def encoded(x: object) -> object:
        return x.encode(errors="surrogateescape") if isinstance(x, str) else x

    def decoded(x: object) -> object:
        return x.decode(errors="surrogateescape") if isinstance(x, bytes) else x

    result = function(*map(encoded, args), **{name: encoded(x) for name, x in named.items()})
    return map_leaves(result, decoded)


def _bounds(text: bytes, start: int, end: int) -> tuple[int, int]:
    size = len(text)
    return max(size + start, 0) if start < 0 else start, max(size + end + 1, 0) if end < 0 else end


def _search(
    method: Callable[[bytes, bytes], int], text: bytes, part: bytes, start: int = 0, end: int = -1
) -> int:
    start, end = _bounds(text, start, end)
    position = method(text[start:end], part)
    return position + start if position >= 0 else -1


def _has_at_end(
    method: Callable[[bytes, bytes], bool], text: bytes, part: bytes, start: int = 0, end: int = -1
) -> bool:
    start, end = _bounds(text, start, end)
    return method(text[start : end if end >= start else None], part)


def _count(text: bytes, part: bytes, start: int = 0, end: int = -1) -> int:
    """An occurrence need only start before the end."""
    start, end = _bounds(text, start, end)
    return text.count(part, start, end + len(part) - 1) if end > start else 0


def _split(text: bytes, separator: bytes | None = None, max: int = -1) -> list[bytes]:
    if separator is None:
        return re.findall(rb"[^ \t\n\v\f\r\x1c-\x1f]+", text)
    return text.split(separator, max)


def _lines(text: bytes, keepends: bool = False) -> list[bytes]:
    """A line break that is kept is an item of its own."""
    *pieces, last = _LINE_BREAK.split(text)
    return pieces[:: 1 if keepends else 2] + ([last] if last else [])


def _expand_tabs(text: bytes, tabsize: int = 8) -> bytes:
    """Columns are counted from the start of the text, and not of each line."""
    first, *others = text.split(b"\t")
    expanded = bytearray(first)
    for piece in others:
        expanded += b" " * (tabsize - len(expanded) % tabsize if tabsize > 0 else 0) + piece
    return bytes(expanded)


def _item(text: bytes, position: int) -> bytes:
    return bytes([text[position]])


def _character(code: int) -> bytes:
    if not 0 <= code < 0x110000:
        raise ValueError("chr() arg not in range(0x110000)")
    return bytes([code % 256])


def _float_text(x: float) -> str:
    is_bare = abs(x) < _LARGEST_WITH_A_BARE_POINT and x == math.trunc(x)
    return f"{math.trunc(x)}." if is_bare else f"{x:.17g}"


def _text(value: object) -> str:
    match value:
        case DType() | Layout() | MemoryFormat():
            return str(int(value))
        case Enum():
            return f"Enum<{type(value).__module__}.{type(value).__name__}.{value.name}>"
        case float():
            return _float_text(value)
        case complex():
            sign = "+" if value.imag >= 0 else "-"
            return f"{_float_text(value.real)}{sign}{_float_text(abs(value.imag))}j"
        case list():
            return f"[{', '.join(map(_text, value))}]"
        case tuple():
            return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
        case dict():
            return "{" + ", ".join(f"{_text(k)}: {_text(v)}" for k, v in value.items()) + "}"
    return _tensor_text(value) if is_array(value) else str(value)


def _tensor_text(tensor: Any) -> str:
    """`tensor` is torch's or NumPy's."""
    dtype = type_of_array(tensor).dtype
    name = next((name for name, x in DTYPES_BY_SPELLING.items() if x is dtype), "")
    return tensor_text(np.array(tensor.tolist()).real.astype(float).reshape(tensor.shape), name)


def _shown(value: object) -> object:
    """What to format in its place. Ints that are only known at run time stay as they are."""
    is_symbolic = any(isinstance(x, Sym) for x in parts(value))
    are_ints = all(isinstance(x, list) or is_whole(x) for x in parts(value))
    return value if is_symbolic and are_ints else _text(value)


def _percent_format(template: str, *args: object) -> str:
    args = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
    codes = re.findall(r"%(.)", template)
    if not set(codes) <= set("dieEfFcs") or len(codes) != len(args):
        raise ValueError(f"{template!r} does not fit its arguments, or has an unknown field")
    fields = (_text(x) if code == "s" else x for code, x in zip(codes, args, strict=True))
    return template % tuple(fields)


def _hash(value: object) -> int:
    """As on Linux, where C++ hashes bytes by 64-bit MurmurHash2. Models have seeded with it."""
    if isinstance(value, str):
        data = value.encode(errors="surrogateescape")
    elif isinstance(value, float) and value:
        data = struct.pack("<d", value)
    else:
        return int(value or 0) if isinstance(value, int | float | None) else hash(value)

    def times(x: int) -> int:
        return x * _HASH_FACTOR % 2**64

    def mixed(x: int) -> int:
        return x ^ (x >> 47)

    state, whole = _HASH_SEED ^ times(len(data)), len(data) - len(data) % 8
    for (word,) in struct.iter_unpack("<Q", data[:whole]):
        state = times(state ^ times(mixed(times(word))))
    if whole < len(data):
        state = times(state ^ int.from_bytes(data[whole:], "little"))
    return (mixed(times(mixed(state))) + 2**63) % 2**64 - 2**63


_AS_BYTES_DO = (
    "capitalize", "center", "isalnum", "isalpha", "isdigit", "islower", "isspace", "istitle",
    "isupper", "ljust", "lower", "partition", "replace", "rjust", "rpartition", "swapcase", "title",
    "upper",
)  # fmt: skip
_ON_BYTES: Table = {
    **{name: getattr(bytes, name) for name in _AS_BYTES_DO},
    **{
        name: partial(_search, getattr(bytes, name))
        for name in ("find", "rfind", "index", "rindex")
    },
    **{name: partial(_has_at_end, getattr(bytes, name)) for name in ("startswith", "endswith")},
    "strip": lambda text, chars=_BLANKS: text.strip(chars),
    "lstrip": lambda text, chars=_BLANKS: text.lstrip(chars),
    "rstrip": lambda text, chars=_BLANKS: text.rstrip(chars),
    "isdecimal": bytes.isdigit,
    "isnumeric": bytes.isdigit,
    "isidentifier": lambda text: text.isalnum() and not text[:1].isdigit(),
    "isprintable": lambda text: all(32 <= byte < 127 for byte in text),
    "count": _count,
    "split": _split,
    "rsplit": lambda text, separator=b" ", max=-1: text.rsplit(separator, max),
    "splitlines": _lines,
    "expandtabs": _expand_tabs,
    "zfill": lambda text, width: text.rjust(width, b"0"),
    "len": len,
    "list": lambda text: [bytes([byte]) for byte in text],
    "slice": lambda text, start=None, end=None, step=1: text[start:end:step],
    "__getitem__": _item,
    "ord": ord,
    "chr": _character,
}
STRINGS: Table = {f"torchscript::{name}": partial(_on_bytes, f) for name, f in _ON_BYTES.items()}
TEXT: Table = {
    "torchscript::hash": _hash,
    "torchscript::str": _text,
    "torchscript::shown": _shown,
    "torchscript::percentFormat": _percent_format,
}
