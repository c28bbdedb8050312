"""The support library's records, each an array of 64-bit words, and the words it adds to abi's."""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen import abi
from lampwork.codegen.builder import I64, NULL, PTR, Function, Operand, Value
from lampwork.ir.dtypes import DType


class Host(IntEnum):
    """The library that a tensor object belongs to."""

    NUMPY = 0
    TORCH = 1


class Call(IntEnum):
    """What follows `abi.Context`."""

    BINDING = len(abi.Context)
    STORAGES = BINDING + 1  # The first of those that this call has allocated and not freed.
    THREAD_STATE = BINDING + 2  # CPython's, while the GIL is released; otherwise null.
    NEXT_POLL = BINDING + 3


class Block(IntEnum):
    """What follows `abi.Storage`. An allocated one fills the line just before its data."""

    OWNER = len(abi.Storage)  # A Python object, or null.
    HOST = OWNER + 1  # The owner's.
    NEXT = OWNER + 2
    LINK = OWNER + 3  # The word that points at this block.
    START = OWNER + 4  # What malloc returned.


class Binding(IntEnum):
    """How to call one program: these words, then a `Parameter` for each parameter."""

    RUN = 0
    CONSTANTS = 1
    THREADS = 2  # The address of the thread count.
    HOST = 3
    LONG_RUNNING = 4
    ARGUMENT_WORDS = 5
    RESULT_WORDS = 6
    PARAMETER_COUNT = 7


class Parameter(IntEnum):
    RANK = 0  # -1 for a scalar.
    DTYPE = 1
    HOST = 2
    WRITTEN = 3
    REQUIRES_GRAD = 4  # -1 where either will do.


class Import(IntEnum):
    """Objects and functions that Python stores in the `imports` global before they are needed."""

    NONE = 0
    RUNTIME_ERROR = 1
    TYPE_ERROR = 2
    NDARRAY = 3
    NUMPY_NEW = 4
    NUMPY_SET_BASE = 5
    NUMPY_SAME_DTYPE = 6
    NUMPY_ALLOCATOR = 7
    TORCH_TENSOR = 8
    TORCH_PARAMETER = 9
    TORCH_PLAIN_VTABLE = 10  # That of a TensorImpl which is of no derived class.
    TORCH_AUTOCAST_KEYS = 11
    TORCH_TRACER_KEYS = 12
    TORCH_EMPTY_LARGE = 13
    TORCH_AS_STRIDED = 14
    TORCH_VIEW = 15
    TORCH_CONVERT = 16
    INTERRUPTED_RESULTS = 17


class ElementType(IntEnum):
    """The `element_types` global has one of these for each dtype's number."""

    SIZE = 0
    NUMPY = 1
    TORCH = 2
    TORCH_CODE = 3  # Its c10::ScalarType.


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
