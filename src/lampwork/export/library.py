"""The LLVM module of an exported model: private but for its functions, and holding its data."""

from __future__ import annotations

import ctypes
import hashlib
import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from lampwork.codegen.abi import ALIGNMENT
from lampwork.codegen.builder import PTR, TARGET_ATTRIBUTES, Function, Module, Value
from lampwork.errors import CompileError
from lampwork.export.state import span_of

# The small code model reaches 2 GiB, which the rest of the user's program shares.
MOST_DATA_BYTES = 1 << 30

MENTION = re.compile(r"@([\w.]+)")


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
        self.prototypes: dict[str, list[str]] = {}  # The types of their results and parameters.
        self._data_sizes: dict[str, int] = {}
        self._data_bytes = 0

    def add(self, function: Function) -> Value:
        function.exported = False
        return super().add(function)

    def publish(self, function: Function) -> None:
        function.exported = True
        self.public[function.name] = function.text()
        self.prototypes[function.name] = [function.result, *(p.type for p in function.parameters)]

    def annotate(self, attributes: str) -> None:
        """Give LLVM's attributes to all the functions so far."""
        old, new = f" {TARGET_ATTRIBUTES} ", f" {TARGET_ATTRIBUTES} {attributes} "
        for table in (self.functions, self.public):
            for name, text in table.items():
                table[name] = text.replace(old, new, 1)

    def absorb(self, other: Library, suffix: str) -> None:
        """Take in all that another defines, privately and with a suffix. Equal data are shared."""
        other._check_names()
        variables = {name for name, text in other.declarations.items() if text.startswith("@")}
        own = {*other.functions, *other.public, *(variables - other._data_sizes.keys())}

        def renamed(text: str) -> str:
            return MENTION.sub(lambda match: match[0] + suffix * (match[1] in own), text)

        for name, text in other.declarations.items():
            if name in other._data_sizes:
                self._add_data(name, other._data_sizes[name], text)
            else:
                self.declarations[name + suffix * (name in own)] = renamed(text)
        for name, text in other.functions.items():
            self.functions[name + suffix] = renamed(text)
        for name, text in other.public.items():
            self.functions[name + suffix] = renamed(text.replace("define", "define internal", 1))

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
        """It is named after its content."""
        name = f"data.{hashlib.sha256(content).hexdigest()[:32]}.{align}"
        if name not in self._data_sizes:
            self._require_room(len(content))
            text = f"@{name} = private constant {byte_array(content)}, align {align}"
            self._add_data(name, len(content), text)
        return Value(PTR, f"@{name}")

    def _add_data(self, name: str, size: int, text: str) -> None:
        if name not in self._data_sizes:
            self._require_room(size)
            self._data_bytes += size
            self._data_sizes[name], self.declarations[name] = size, text

    def _require_room(self, size: int) -> None:
        if self._data_bytes + size > MOST_DATA_BYTES:
            raise CompileError(f"an object holds at most {MOST_DATA_BYTES >> 20} MiB of weights")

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
        self._check_names()
        return "\n".join([super().text(), *self.public.values()])

    def _check_names(self) -> None:
        if clashes := self.public.keys() & {*self.functions, *self.declarations}:
            raise CompileError(f"the name {min(clashes)} is taken: give the model another name")


def byte_array(content: bytes) -> str:
    """Every byte is escaped, so no text of the user's can become code."""
    escaped = "\\" * bool(content) + content.hex("\\")
    return f'[{len(content)} x i8] c"{escaped}"'


def encoded(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")
