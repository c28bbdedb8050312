"""The LLVM module of an exported model: private but for its functions, and holding its data."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from lampwork.codegen.abi import ALIGNMENT
from lampwork.codegen.builder import PTR, Function, Module, Value
from lampwork.errors import CompileError
from lampwork.export.state import span_of

# The small code model reaches 2 GiB, which the rest of the user's program shares.
MOST_DATA_BYTES = 1 << 30


class Code(IntEnum):
    """What an exported function returns."""

    OK = 0
    RAISED = 1
    NOT_COVERED = 2
    OUT_OF_MEMORY = 3
    INVALID_ARGUMENT = 4
    BUFFER_TOO_SMALL = 5


class Library(Module):
    """Only `public` functions can be seen by the linker, so two models never clash."""

    shares_generators = False

    def __init__(self) -> None:
        super().__init__()
        self.public: dict[str, str] = {}
        self._data: dict[bytes, Value] = {}
        self._data_bytes = 0

    def add(self, function: Function) -> Value:
        function.exported = False
        return super().add(function)

    def publish(self, function: Function) -> None:
        function.exported = True
        self.public[function.name] = function.text()

    def words(self, name: str, count: int) -> Value:
        value = super().words(name, count)
        self.declarations[name] = self.declarations[name].replace("= global", "= internal global")
        return value

    def table(self, name: str, items: Sequence[Value]) -> Value:
        """A constant array of words."""
        types, values = ", ".join(item.type for item in items), ", ".join(map(str, items))
        self.declarations[name] = f"@{name} = internal constant {{{types}}} {{{values}}}, align 8"
        return Value(PTR, f"@{name}")

    def data(self, content: bytes, align: int = ALIGNMENT) -> Value:
        """Every byte is escaped, so no text of the user's can become code."""
        key = hashlib.sha256(content).digest() + bytes([align])
        if key not in self._data:
            self._data_bytes += len(content)
            if self._data_bytes > MOST_DATA_BYTES:
                raise CompileError(
                    f"an object holds at most {MOST_DATA_BYTES >> 20} MiB of weights"
                )
            name = f"data.{len(self._data)}"
            escaped = "\\" * bool(content) + content.hex("\\")
            self.declarations[name] = (
                f'@{name} = private constant [{len(content)} x i8] c"{escaped}", align {align}'
            )
            self._data[key] = Value(PTR, f"@{name}")
        return self._data[key]

    def string(self, text: str) -> Value:
        return self.data(encoded(text) + b"\0", align=1)

    def memory(self, span: range) -> Value:
        return self.data(ctypes.string_at(span.start, len(span)))

    def array(self, array: np.ndarray) -> Value:
        """The address of the first element of a copy that has the same strides."""
        span = span_of(array)
        offset = array.ctypes.data - span.start if span else 0
        return Value(PTR, f"getelementptr (i8, {self.memory(span)}, i64 {offset})")

    def text(self) -> str:
        if clashes := self.public.keys() & {*self.functions, *self.declarations}:
            raise CompileError(f"the name {min(clashes)} is taken: give the model another name")
        return "\n".join([super().text(), *self.public.values()])


def encoded(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")
