"""The support library's records, each an array of 64-bit words, and the words it adds to abi's."""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen import abi
from lampwork.codegen.builder import I64, NULL, PTR, Function, Operand, Value
from lampwork.codegen.support.interface import (
    Binding,
    Import,
)
from lampwork.codegen.support.interface import ElementType as ElementType
from lampwork.ir.dtypes import DType


class Call(IntEnum):
    """What follows `abi.Context`."""

    BINDING = len(abi.Context)
    STORAGES = BINDING + 1  # The first of those that this call has allocated and not freed.
    THREAD_STATE = BINDING + 2  # CPython's, while the GIL is released; otherwise null.
    NEXT_POLL = BINDING + 3
    CHOICE = BINDING + 4  # Of the threads that run its jobs; zero until one is made.


class Block(IntEnum):
    """What follows `abi.Storage`. An allocated one fills the line just before its data."""

    OWNER = len(abi.Storage)  # A Python object, or null.
    HOST = OWNER + 1  # The owner's.
    NEXT = OWNER + 2
    LINK = OWNER + 3  # The word that points at this block.
    START = OWNER + 4  # What malloc returned.


CALL_WORDS = len(abi.Context) + len(Call)
BLOCK_WORDS = len(abi.Storage) + len(Block)


def imported(f: Function, which: Import) -> Value:
    return f.load_word(PTR, f.module.words("imports", len(Import)), which)


def element_type(f: Function, dtype: Value, field: ElementType, type: str = I64) -> Value:
    table = f.module.words("element_types", (max(DType) + 1) * len(ElementType))
    return f.load_word(type, table, f.add(f.mul(dtype, len(ElementType)), field))


def binding_word(f: Function, context: Value, field: Binding, type: str = I64) -> Value:
    return f.load_word(type, f.load_word(PTR, context, Call.BINDING), field)


def descriptor_words(f: Function, rank: Operand) -> Value:
    return f.add(f.mul(rank, 2), abi.Descriptor.SIZES)


def is_null(f: Function, pointer: Value) -> Value:
    return f.compare("eq", pointer, NULL)


def is_set(f: Function, value: Value) -> Value:
    return f.compare("ne", value, NULL if value.type == PTR else 0)


def address(f: Function, pointer: Value) -> Value:
    return f.convert("ptrtoint", pointer, I64)


def leave_if(f: Function, condition: Value, result: Operand | None = None) -> None:
    with f.when(condition):
        f.leave(result)
