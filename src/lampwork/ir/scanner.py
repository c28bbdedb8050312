"""Reads the small pieces of IR text: words, types and constants."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from lampwork.errors import CompileError
from lampwork.ir.dtypes import Device, DType
from lampwork.ir.literals import DEEPEST_LITERAL, DTYPES_BY_SPELLING, NAMED_CONSTANTS, Elided
from lampwork.ir.printer import TextSource
from lampwork.ir.types import (
    BOOL,
    DEVICE,
    FLOAT,
    NamedType,
    TensorType,
    Type,
    list_of,
    optional,
    tuple_of,
)

Item = TypeVar("Item")

NAME = re.compile(r"[\w.]+")
_SPACE = re.compile(r"(?:\s+|#[^\n]*)*+")
_TYPE_NAME = re.compile(r"Enum<[\w.]+>|[\w.]+")
_FIELD = re.compile(r"(\w+)\s*(?:=|: )")
_INTEGER = re.compile(r"-?[0-9]{1,19}(?![0-9])")
_DEVICE = re.compile(r"[a-z_]+(?::[0-9]{1,9})?")
_REAL = r"(?:inf|nan|(?:[0-9]+\.?[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
_NUMBER = re.compile(rf"(?:-?0x[0-9a-f]++|(?>[-+]?{_REAL})(?:[-+]{_REAL}j|j)?)(?![\w.])")
_STRING = re.compile(r""""((?:[^"\\\n]|\\.)*+)"|'((?:[^'\\\n]|\\.)*+)'""")
_ESCAPE = re.compile(r"((?:\\u[0-9a-fA-F]{4})+)|((?:\\[)-7]{3})+)|\\(.)")
_LETTER_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_SLAB = r"\([0-9,.]+\) = *"
_ARRAY = re.compile(rf"((?:[-+\w.*]++ +|{_SLAB})*+)\[ (\w+)Type\{{([0-9,]*)\}}[^\]\n]*\]")
_UNREADABLE = re.compile(r"<[^>\n]*>|\[ Tensor \(undefined\) \]|[\w.]+(?:\([^()\n]*\))?")
_TYPE_SYNONYMS = {"None": "NoneType", "number": "Scalar", "string": "str", "NamedTuple": "Tuple"}
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "slice": slice,
    "range": range,
    "torch.device": lambda text: Device.parse(str(text)),
}
_WIDEST_EXCERPT = 240


class ParseError(CompileError):
    """Text that is not a graph. `line` and `column` count from 1."""

    __module__ = "lampwork"

    def __init__(self, message: str, source: TextSource) -> None:
        self.line, self.column = source.line, source.column + 1
        super().__init__(f"line {self.line}, column {self.column}: {message}", source)


class Scanner:
    """`position` is always at the start of a token, and `consumed` at the end of the last one."""

    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text)), len(text) + 1]
        self._advance(0)

    def _advance(self, end: int) -> None:
        space = _SPACE.match(self.text, end)
        assert space is not None
        self.consumed, self.position = end, space.end()

    def source(self, position: int, width: int = 1) -> TextSource:
        line = bisect_right(self._line_starts, position)
        start, end = self._line_starts[line - 1], self._line_starts[line] - 1
        excerpt = self.text[start:end] if end - start <= _WIDEST_EXCERPT else ""
        return TextSource(self.file, line, "", excerpt, position - start, position - start + width)

    def fail(self, message: str, position: int | None = None) -> NoReturn:
        raise ParseError(message, self.source(self.position if position is None else position))

    def expected(self, what: str) -> NoReturn:
        found = self.text[self.position : self.position + 20].partition("\n")[0]
        self.fail(f"expected {what}, found {repr(found) if found else 'the end of the text'}")

    def sees(self, word: str) -> bool:
        return self.text.startswith(word, self.position)

    def accept(self, word: str) -> bool:
        if seen := self.sees(word):
            self._advance(self.position + len(word))
        return seen

    def expect(self, word: str) -> None:
        if not self.accept(word):
            self.expected(f"`{word}`")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self._advance(found.end())
        return found

    def read(self, pattern: re.Pattern[str], what: str) -> str:
        return (self.match(pattern) or self.expected(what))[0]

    def items(self, item: Callable[[], Item], closer: str) -> list[Item]:
        """Items with commas between them, up to and including `closer`."""
        found = []
        while not self.accept(closer):
            found.append(item())
            if not self.accept(",") and not self.sees(closer):
                self.expected(f"`,` or `{closer}`")
        return found

    def _deeper(self, depth: int) -> int:
        if depth >= DEEPEST_LITERAL:
            self.fail(f"a type or a constant may be nested at most {DEEPEST_LITERAL} deep")
        return depth + 1

    def type(self, depth: int = 0) -> Type:
        depth = self._deeper(depth)

        def parameter() -> Type:
            self.match(_FIELD)  # A named tuple's field.
            return self.type(depth)

        type: Type
        if self.accept("("):
            type = tuple_of(*self.items(parameter, ")"))
        else:
            name = self.read(_TYPE_NAME, "a type")
            dtype = DTYPES_BY_SPELLING.get(name.removesuffix("Tensor"))
            if dtype is not None or name == "Tensor":
                type = self._tensor_type(dtype, has_rank=not name.endswith("Tensor"))
            else:
                closer = self.accept("(") and ")"
                if not closer and not self.sees("[]") and self.accept("["):
                    closer = "]"
                parameters = self.items(parameter, closer) if closer else []
                type = NamedType(_TYPE_SYNONYMS.get(name, name), tuple(parameters))
        while (
            wrap := list_of if self.accept("[]") else self.accept("?") and optional
        ) is not False:
            depth, type = self._deeper(depth), wrap(type)
        return type

    def _tensor_type(self, dtype: DType | None, has_rank: bool) -> TensorType:
        start = self.position
        if not self.accept("("):
            return TensorType(dtype)
        sizes: list[int | None] = []
        fields: dict[str, Any] = {}

        def field() -> None:
            position = self.position
            match (named := self.match(_FIELD)) and named[1]:
                case None:
                    sizes.append(self._size())
                case "strides":
                    self.expect("[")
                    fields["strides"] = tuple(self.items(self._stride, "]"))
                case "requires_grad":
                    fields["requires_grad"] = bool(int(self.read(_INTEGER, "0 or 1")))
                case "device":
                    fields["device"] = Device.parse(self.read(_DEVICE, "a device"))
                case _:
                    self.fail("expected a size, `strides`, `requires_grad` or `device`", position)

        self.items(field, ")")
        if "strides" in fields and len(fields["strides"]) != len(sizes):
            self.fail(f"{len(sizes)} sizes have {len(fields['strides'])} strides", start)
        if not (has_rank or sizes or "strides" in fields):
            return TensorType(dtype, **fields)
        return TensorType(dtype, tuple(sizes), **(fields if sizes else {**fields, "strides": ()}))

    def _stride(self) -> int | None:
        return None if self.accept("*") else int(self.read(_INTEGER, "a number or `*`"))

    def _size(self) -> int | None:
        start = self.position
        symbolic = self.accept("SS(")
        size = self._stride()
        if symbolic != (size is not None and size < 0):
            self.fail("a size is a count, `*`, or a symbol such as `SS(-2)`", start)
        if symbolic:
            self.expect(")")
        return size

    def literal(self, types: bool = False, depth: int = 0) -> Any:
        """A constant. With `types`, a bare name that is no known constant is a type."""
        start, depth = self.position, self._deeper(depth)
        try:
            return self._literal(types, lambda: self.literal(types, depth))
        except (TypeError, ValueError, OverflowError) as error:
            self.fail(f"this is not a valid constant: {error}", start)

    def _literal(self, types: bool, item: Callable[[], Any]) -> Any:
        if found := self.match(_STRING):
            return _ESCAPE.sub(_unescape, found[1] or found[2] or "")
        if found := self.match(_ARRAY):
            return _array(found)
        if found := self.match(_NUMBER):
            return _number(found[0])
        if self.sees("[ Tensor ("):
            return Elided(self.read(_UNREADABLE, "a constant"))
        if self.accept("["):
            return self.items(item, "]")
        if self.accept("("):
            return tuple(self.items(item, ")"))
        if self.accept("{"):
            entries = self.items(lambda: (item(), *([item()] if self.accept(":") else [])), "}")
            return np.array(entries[0][0]) if list(map(len, entries)) == [1] else dict(entries)
        if self.accept("annotate("):
            self._skip_annotation()
            (value,) = self.items(item, ")")
            return value
        name = (found := NAME.match(self.text, self.position)) and found[0]
        if name in _CONSTRUCTORS and self.accept(f"{name}("):
            return _CONSTRUCTORS[name](*self.items(item, ")"))
        if name and types and (name == "Tensor" or name not in NAMED_CONSTANTS):
            return self.type()
        text = self.read(_UNREADABLE, "a constant")
        return NAMED_CONSTANTS.get(text, Elided(text))

    def _skip_annotation(self) -> None:
        """Pass over a type in Python's notation, and the comma after it."""
        brackets = 0
        while brackets or not self.accept(","):
            if self.accept("[") or self.accept("("):
                brackets += 1
            elif self.accept("]") or self.accept(")"):
                brackets -= 1
            elif not self.accept(","):
                self.read(NAME, "a type")


def as_declared(value: object, type: Type) -> Any:
    """What a constant means, given that `1` may be a bool or a float and `"cpu"` a device."""
    match value, type:
        case np.ndarray(shape=()), TensorType(dtype=DType() as dtype) if dtype.is_native:
            return Elided("<Tensor>") if dtype is DType.BFLOAT16 else value.astype(dtype.numpy)
        case _, NamedType("Optional", [element]):
            return as_declared(value, element)
        case list(), NamedType("List", [element]):
            return [as_declared(item, element) for item in value]
        case tuple(), NamedType("Tuple", elements) if len(elements) == len(value):
            return tuple(map(as_declared, value, elements))
        case int(), _ if type in (BOOL, FLOAT):
            return bool(value) if type == BOOL else float(value)
        case str(), _ if type == DEVICE:
            return Device.parse(value)
    return value


def _number(text: str) -> Any:
    if text.endswith("j"):
        return complex(text)
    if "x" in text:
        return int(text, 16)
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _unescape(match: re.Match[str]) -> str:
    units, octals, letter = match.groups()
    if units:
        return bytes.fromhex(units.replace("\\u", "")).decode("utf-16-be", "surrogatepass")
    if octals:
        # Torch takes bytes to be signed, so the digits of one past 127 lie below "0".
        digits = [ord(character) - ord("0") for character in octals.replace("\\", "")]
        triples = zip(digits[::3], digits[1::3], digits[2::3], strict=True)
        return bytes((64 * a + 8 * b + c) % 256 for a, b, c in triples).decode()
    return _LETTER_ESCAPES.get(letter, letter)


def _array(match: re.Match[str]) -> Any:
    elements = re.sub(_SLAB, "", match[1]).split()
    dtype = DTYPES_BY_SPELLING.get(match[2].removeprefix("CPU"))
    shape = [int(size) for size in match[3].split(",") if size]
    plain = len(elements) == math.prod(shape) and all(map(_NUMBER.fullmatch, elements))
    if not plain or dtype is None or not dtype.is_native or dtype is DType.BFLOAT16:
        return Elided(match[0])
    return np.array(list(map(_number, elements)), dtype.numpy).reshape(shape)
