"""Reads and makes NumPy arrays through the struct and the function table of NumPy 2's C API.

A result takes over the block that it was computed in: the array owns its data, and names an
allocator whose functions are the ones here. So nothing is copied, and no GIL is needed to allocate.
"""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen.abi import Descriptor, Storage
from lampwork.codegen.builder import (
    I1,
    I8,
    I32,
    I64,
    NULL,
    PTR,
    VOID,
    WORD,
    Function,
    Module,
    Value,
    constant,
)
from lampwork.codegen.support.interface import (
    ElementType,
    Import,
    Parameter,
)
from lampwork.codegen.support.memory import HEADER_BYTES
from lampwork.codegen.support.records import (
    address,
    element_type,
    imported,
    is_null,
    is_set,
    leave_if,
)

_OWNS_DATA, _WRITEABLE = 0x4, 0x400
_MAX_RANK = 64


class Array(IntEnum):
    """The words of a PyArrayObject, counted from the end of the header that all objects have."""

    TYPE = -1
    DATA = 0
    RANK = 1  # 32 bits
    SIZES = 2
    STRIDES = 3
    DTYPE = 5
    FLAGS = 6  # 32 bits
    ALLOCATOR = 9


def array_field(f: Function, array: Value, field: Array) -> Value:
    return f.offset(array, object.__basicsize__ + field * WORD)


def define(module: Module) -> None:
    _define_read(module)
    _define_new(module)
    _define_allocator(module)


def _writeable_flag(f: Function, array: Value) -> Value:
    return f.binary("and", f.load(I32, array_field(f, array, Array.FLAGS)), _WRITEABLE)


def _define_read(module: Module) -> None:
    # Fill in a descriptor's data, sizes and strides, and say whether the object fits the parameter.
    with module.define("read_array", I1, PTR, PTR, PTR) as f:
        array, parameter, descriptor = f.parameters

        def field(type: str, which: Array) -> Value:
            return f.load(type, array_field(f, array, which))

        cls, ndarray = field(PTR, Array.TYPE), imported(f, Import.NDARRAY)
        with f.when(f.compare("ne", cls, ndarray), rare=True):
            leave_if(f, f.compare("eq", f.call("PyType_IsSubtype", I32, cls, ndarray), 0), 0)
        rank = f.load_word(I64, parameter, Parameter.RANK)
        leave_if(f, f.compare("ne", f.convert("sext", field(I32, Array.RANK), I64), rank), 0)
        dtype = f.load_word(I64, parameter, Parameter.DTYPE)
        given, wanted = field(PTR, Array.DTYPE), element_type(f, dtype, ElementType.NUMPY, PTR)
        with f.when(f.compare("ne", given, wanted)):
            same = f.call(imported(f, Import.NUMPY_SAME_DTYPE), I8, given, wanted)
            leave_if(f, f.compare("eq", same, 0), 0)
        with f.when(is_set(f, f.load_word(I64, parameter, Parameter.WRITTEN))):
            leave_if(f, f.compare("eq", _writeable_flag(f, array), 0), 0)

        size = element_type(f, dtype, ElementType.SIZE)
        shift = f.call("llvm.cttz.i64", I64, size, constant(I1, 1))
        data, sizes = field(PTR, Array.DATA), f.offset(descriptor, Descriptor.SIZES, I64)
        f.store_word(data, descriptor, Descriptor.DATA)
        offsets = f.variable(address(f, data))
        with f.loop(0, rank) as dim:
            stride = f.load_word(I64, field(PTR, Array.STRIDES), dim)
            offsets.set(f.binary("or", offsets.get(), stride))
            f.store_word(f.load_word(I64, field(PTR, Array.SIZES), dim), sizes, dim)
            f.store_word(f.binary("ashr", stride, shift), sizes, f.add(rank, dim))
        f.leave(f.compare("eq", f.binary("and", offsets.get(), f.sub(size, 1)), 0))


def _define_new(module: Module) -> None:
    with module.define("wrap_array", PTR, I64, I64, PTR, PTR, I32) as f:
        dtype, rank, layout, data, flags = f.parameters
        strides, size = f.stack(_MAX_RANK * WORD, WORD), element_type(f, dtype, ElementType.SIZE)
        # NumPy refuses a higher rank before it looks at the strides.
        with f.loop(0, f.intrinsic("smin", rank, _MAX_RANK)) as dim:
            f.store_word(f.mul(f.load_word(I64, layout, f.add(rank, dim)), size), strides, dim)
        descr = element_type(f, dtype, ElementType.NUMPY, PTR)
        f.call("Py_IncRef", VOID, descr)
        new, ndarray = imported(f, Import.NUMPY_NEW), imported(f, Import.NDARRAY)
        dims = f.convert("trunc", rank, I32)
        f.leave(f.call(new, PTR, ndarray, descr, dims, layout, strides, data, flags, NULL))

    with module.define("adopt_as_array", PTR, PTR, I64, I64, PTR) as f:
        storage, dtype, rank, layout = f.parameters
        data = f.load_word(PTR, storage, Storage.DATA)
        array = f.call("wrap_array", PTR, dtype, rank, layout, data, constant(I32, _WRITEABLE))
        leave_if(f, is_null(f, array), NULL)
        allocator, flags = imported(f, Import.NUMPY_ALLOCATOR), array_field(f, array, Array.FLAGS)
        f.call("Py_IncRef", VOID, allocator)
        f.store(allocator, array_field(f, array, Array.ALLOCATOR))
        f.store(f.binary("or", f.load(I32, flags), _OWNS_DATA), flags)
        f.leave(array)

    with module.define("view_array", PTR, PTR, I64, I64, PTR) as f:
        owner, dtype, rank, descriptor = f.parameters
        layout = f.offset(descriptor, Descriptor.SIZES, I64)
        data = f.load_word(PTR, descriptor, Descriptor.DATA)
        view = f.call("wrap_array", PTR, dtype, rank, layout, data, _writeable_flag(f, owner))
        leave_if(f, is_null(f, view), NULL)
        # This fails only if the view has a base already, or is the owner.
        f.call("Py_IncRef", VOID, owner)
        f.call(imported(f, Import.NUMPY_SET_BASE), I32, view, owner)
        f.leave(view)


def _define_allocator(module: Module) -> None:
    with module.define("array_malloc", PTR, PTR, I64, exported=True) as f:
        block = f.call("new_block", PTR, f.parameters[1])
        f.leave(f.select(is_null(f, block), NULL, f.offset(block, HEADER_BYTES)))

    with module.define("array_calloc", PTR, PTR, I64, I64, exported=True) as f:
        state, count, item_size = f.parameters
        size = f.mul(count, item_size)  # NumPy has checked for overflow.
        data = f.call("array_malloc", PTR, state, size)
        leave_if(f, is_null(f, data), NULL)
        f.leave(f.call("memset", PTR, data, constant(I32, 0), size))

    with module.define("array_realloc", PTR, PTR, PTR, I64, exported=True) as f:
        state, old, size = f.parameters
        new = f.call("array_malloc", PTR, state, size)
        with f.when(f.binary("and", is_set(f, new), is_set(f, old))):
            block = f.offset(old, -HEADER_BYTES)
            kept = f.intrinsic("umin", size, f.load_word(I64, block, Storage.BYTES))
            f.call("memcpy", PTR, new, old, kept)
            f.call("free_result", VOID, block)
        f.leave(new)

    with module.define("array_free", VOID, PTR, PTR, I64, exported=True) as f:
        with f.when(is_set(f, f.parameters[1])):
            f.call("free_result", VOID, f.offset(f.parameters[1], -HEADER_BYTES))
        f.leave()
