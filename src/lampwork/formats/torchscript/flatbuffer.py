"""Reads the FlatBuffers form of an archive, which torch writes for its mobile interpreter.

Its bytecode is not used, since the file also holds the code as text. Fields are found by their
positions in torch's `mobile_bytecode.fbs`.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from lampwork.formats.nesting import DEEPEST_NESTING, Allowance
from lampwork.formats.tensors import Bytes, Placement
from lampwork.formats.torchscript.objects import Objects, parts_of
from lampwork.formats.zips import LARGEST_CODE
from lampwork.ir.dtypes import Device, DType


def is_flatbuffer(head: bytes) -> bool:
    return head[4:8] == b"PTMF"


_Tag = IntEnum(
    "_Tag",
    "INT BOOL DOUBLE COMPLEX TENSOR STRING LIST TUPLE DICT OBJECT INTS DOUBLES BOOLS DEVICE ENUM",
)
_NUMBERS = {_Tag.INT: "q", _Tag.BOOL: "?", _Tag.DOUBLE: "d"}
_NUMBER_LISTS = {_Tag.INTS: "q", _Tag.DOUBLES: "d", _Tag.BOOLS: "?"}
_EXTRA_FILES, _ROOT, _VALUES, _STORAGES, _CLASSES, _SOURCES, _CONSTANTS, _VERSION = (
    1, 3, 4, 6, 7, 8, 9, 10,
)  # fmt: skip
_WITH_ATTRIBUTES = 1  # The kind of a class whose instances are saved without `__getstate__`.


class _Buffer:
    """Many fields may point to one vector, so all that is read is counted."""

    def __init__(self, data: bytes) -> None:
        self.data = memoryview(data)
        self._bytes_left = 16 * len(data)

    def numbers(self, code: str, start: int, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.span(start, count * struct.calcsize(code)))

    def span(self, start: int, size: int) -> memoryview:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ValueError("its data is too large once shared parts are counted")
        if not 0 <= start <= len(self.data) - size:
            raise ValueError("it is truncated or damaged")
        return self.data[start : start + size]

    def follow(self, pointer: int) -> int:
        return pointer + int(self.numbers("I", pointer)[0])


@dataclass(frozen=True, slots=True)
class _Table:
    buffer: _Buffer
    start: int

    def _place(self, field: int) -> int | None:
        """None if the field is left out."""
        index = self.start - self.buffer.numbers("i", self.start)[0]
        if 4 + 2 * field >= self.buffer.numbers("H", index)[0]:
            return None
        offset: int = self.buffer.numbers("H", index + 4 + 2 * field)[0]
        return self.start + offset if offset else None

    def number(self, field: int, code: str) -> Any:
        place = self._place(field)
        return 0 if place is None else self.buffer.numbers(code, place)[0]

    def table(self, field: int) -> _Table | None:
        place = self._place(field)
        return None if place is None else _Table(self.buffer, self.buffer.follow(place))

    def _vector(self, field: int) -> tuple[int, int]:
        """Where its items start, and how many there are."""
        vector = self.table(field)
        return (vector.start + 4, self.buffer.numbers("I", vector.start)[0]) if vector else (0, 0)

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        return self.buffer.numbers(code, *self._vector(field))

    def content(self, field: int) -> memoryview:
        return self.buffer.span(*self._vector(field))

    def text(self, field: int) -> str:
        return str(self.content(field), errors="replace")

    def tables(self, field: int) -> list[_Table]:
        start, count = self._vector(field)
        offsets = self.buffer.numbers("I", start, count)
        return [_Table(self.buffer, start + 4 * n + offset) for n, offset in enumerate(offsets)]

    def texts(self, field: int) -> list[str]:
        spans = ((x.start + 4, self.buffer.numbers("I", x.start)[0]) for x in self.tables(field))
        return [str(self.buffer.span(*span), errors="replace") for span in spans]


class Flatbuffer:
    def __init__(self, data: bytes) -> None:
        buffer = _Buffer(data)
        self._module = module = _Table(buffer, buffer.follow(0))
        self.version: int = module.number(_VERSION, "I")
        self.code = {file.text(0): file.text(1) for file in module.tables(_SOURCES)}
        if not self.code:
            raise ValueError("it holds only mobile bytecode; save it with torch.jit.save")
        if sum(map(len, self.code.values())) > LARGEST_CODE:
            raise ValueError(f"its code is over the limit of {LARGEST_CODE} bytes")
        self.extra_files = {f.text(0): bytes(f.content(1)) for f in module.tables(_EXTRA_FILES)}
        self._values, self._classes = module.tables(_VALUES), module.tables(_CLASSES)
        self.storages = module.tables(_STORAGES)
        self._allowance = Allowance(len(data), parts_of)
        self._made: dict[int, object] = {}
        self._bytes: dict[tuple[int, DType], Bytes] = {}

    def root(self, objects: Objects) -> object:
        constants = self._module.numbers(_CONSTANTS, "I")
        objects.code.constants = tuple(self._each(objects, constants, 0))
        root = self._value(objects, self._module.number(_ROOT, "I"), 0)
        self._allowance.check([root, objects.code.constants])
        return root

    def _each(self, objects: Objects, positions: Sequence[int], depth: int) -> list[object]:
        return [self._value(objects, position, depth + 1) for position in positions]

    def _value(self, objects: Objects, position: int, depth: int) -> object:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"its data nests more than {DEEPEST_NESTING} deep")
        if position not in self._made:
            entry = self._values[position]
            tag, table = entry.number(0, "B"), entry.table(1)
            self._made[position] = table and self._make(objects, _Tag(tag), table, depth)
        return self._made[position]

    def _make(self, objects: Objects, tag: _Tag, table: _Table, depth: int) -> object:
        def held(field: int) -> list[object]:
            return self._each(objects, table.numbers(field, "I"), depth)

        if tag in _NUMBERS:
            return table.buffer.numbers(_NUMBERS[tag], table.start)[0]
        if tag in _NUMBER_LISTS:
            return list(table.numbers(0, _NUMBER_LISTS[tag]))
        match tag:
            case _Tag.COMPLEX:
                return complex(*table.buffer.numbers("d", table.start, 2))
            case _Tag.TENSOR:
                return self._tensor(objects, table)
            case _Tag.STRING:
                return table.text(0)
            case _Tag.DEVICE:
                return Device.parse(table.text(0))
            case _Tag.LIST:
                return held(0)
            case _Tag.TUPLE:
                return tuple(held(0))
            case _Tag.DICT:
                self._allowance.check(keys := held(0))
                return dict(zip(keys, held(1), strict=True))
            case _Tag.ENUM:
                self._allowance.check(value := self._each(objects, [table.number(1, "I")], depth))
                return objects.member(table.text(0), *value)
        cls = self._classes[table.number(0, "I")]
        if cls.number(1, "B") == _WITH_ATTRIBUTES:
            state: object = dict(zip(cls.texts(2), held(2), strict=True))
        else:
            state = self._value(objects, table.number(1, "I"), depth + 1)
            self._allowance.check([state])
        return objects.restore(objects.blank(cls.text(0)), state)

    def _tensor(self, objects: Objects, table: _Table, may_be_quantized: bool = True) -> object:
        tensors, position, dtype = (
            objects.tensors,
            table.number(0, "I"),
            DType(table.number(1, "B")),
        )
        if (position, dtype) not in self._bytes:
            content = self.storages[position].content(0)
            self._bytes[position, dtype] = tensors.copy_of(content, dtype, "little")
        storage = tensors.storage(self._bytes[position, dtype], dtype)
        place = Placement(table.number(2, "i"), table.numbers(3, "i"), table.numbers(4, "i"))
        if not (may_be_quantized and (scheme := table.table(6))):
            return tensors.view(storage, place, bool(table.number(5, "?")))
        scales, zeros = scheme.table(3), scheme.table(4)
        if not (scales and zeros):
            return tensors.quantized(storage, place, scheme.number(1, "d"), scheme.number(2, "i"))
        scale, zero = (self._tensor(objects, part, False) for part in (scales, zeros))
        return tensors.quantized(storage, place, scale, zero, scheme.number(5, "i"))
