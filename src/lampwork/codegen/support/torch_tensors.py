"""Reads torch tensors through DLPack's C exchange API, and makes them through Python callables."""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen.abi import Descriptor, Storage
from lampwork.codegen.builder import I1, I32, I64, NULL, PTR, VOID, Function, Module, Value
from lampwork.codegen.support.records import (
    Block,
    ElementType,
    Import,
    Parameter,
    address,
    element_type,
    imported,
    is_null,
    is_set,
    leave_if,
)

# From here on, reusing a dropped result's memory saves more in page faults than it costs in Python.
LARGE_BYTES = 1 << 20

_DLPACK_CPU = 1
_DLTENSOR_BYTES = 48
# Real data seldom lies below this address, and no offset into a storage reaches it.
_LOW_ADDRESS = 1 << 40


class DLTensor(IntEnum):
    """Offsets in bytes."""

    DATA = 0
    DEVICE = 8
    RANK = 16
    DTYPE = 20
    SIZES = 24
    STRIDES = 32
    BYTE_OFFSET = 40


def define(module: Module) -> None:
    _define_read(module)
    _define_call(module)
    _define_new(module)


def _describe(f: Function, tensor: Value) -> tuple[Value, Value]:
    """A DLTensor, and whether torch raised instead of filling it in."""
    described = f.stack(_DLTENSOR_BYTES, 8)
    return described, is_set(f, f.call(imported(f, Import.TORCH_DESCRIBE), I32, tensor, described))


def _data(f: Function, described: Value) -> Value:
    start = f.load(PTR, f.offset(described, DLTensor.DATA))
    return f.offset(start, f.load(I64, f.offset(described, DLTensor.BYTE_OFFSET)))


def _has_memory(f: Function, tensor: Value, data: Value, dtype: Value) -> Value:
    """A view of a storage with no memory, such as a wrapper's, gives its offset as its address."""
    start = f.variable(address(f, data))
    with f.when(f.compare("ult", start.get(), _LOW_ADDRESS), rare=True):
        offset = f.call(
            "PyObject_CallOneArg", PTR, imported(f, Import.TORCH_STORAGE_OFFSET), tensor
        )
        leave_if(f, is_null(f, offset), 0)
        elements = f.call("PyLong_AsLongLong", I64, offset)
        f.call("Py_DecRef", VOID, offset)
        start.set(f.sub(start.get(), f.mul(elements, element_type(f, dtype, ElementType.SIZE))))
    return is_set(f, start.get())


def _define_read(module: Module) -> None:
    # Fill in a descriptor's data, sizes and strides, and say whether the object fits the parameter.
    with module.define("read_tensor", I1, PTR, PTR, PTR) as f:
        tensor, parameter, descriptor = f.parameters
        described, failed = _describe(f, tensor)
        leave_if(f, failed, 0)
        rank = f.load_word(I64, parameter, Parameter.RANK)
        dtype = f.load_word(I64, parameter, Parameter.DTYPE)
        code = element_type(f, dtype, ElementType.DLPACK)
        for field, wanted in (
            (DLTensor.DEVICE, _DLPACK_CPU),
            (DLTensor.RANK, f.convert("trunc", rank, I32)),
            (DLTensor.DTYPE, f.convert("trunc", code, I32)),
        ):
            leave_if(f, f.compare("ne", f.load(I32, f.offset(described, field)), wanted), 0)

        data, layout = _data(f, described), f.offset(descriptor, Descriptor.SIZES, I64)
        f.store_word(data, descriptor, Descriptor.DATA)
        sizes = f.load(PTR, f.offset(described, DLTensor.SIZES))
        strides = f.load(PTR, f.offset(described, DLTensor.STRIDES))
        reachable = f.variable(_has_memory(f, tensor, data, dtype))
        with f.loop(0, rank) as dim:
            size = f.load_word(I64, sizes, dim)
            reachable.set(f.binary("or", reachable.get(), f.compare("eq", size, 0)))
            f.store_word(size, layout, dim)
            f.store_word(f.load_word(I64, strides, dim), layout, f.add(rank, dim))
        # Any address will do: weights mapped from a checkpoint often start at an odd one.
        f.leave(reachable.get())


def _define_call(module: Module) -> None:
    # A tuple of ints. Python's error is set if it is null or lacks an item.
    with module.define("int_tuple", PTR, PTR, I64) as f:
        words, count = f.parameters
        items = f.call("PyTuple_New", PTR, count)
        leave_if(f, is_null(f, items), NULL)
        with f.loop(0, count) as index:
            item = f.call("PyLong_FromLongLong", PTR, f.load_word(I64, words, index))
            f.call("PyTuple_SetItem", I32, items, index, item)
        f.leave(items)


def _call_with_layout(
    f: Function, function: Value, dtype: Value, rank: Value, layout: Value, *others: Value
) -> Value:
    """`function(sizes, strides, dtype, *others)`, where the others are objects or integers."""
    arguments = f.call("PyTuple_New", PTR, 3 + len(others))
    leave_if(f, is_null(f, arguments), NULL)
    items = [f.call("int_tuple", PTR, part, rank) for part in (layout, f.offset(layout, rank, I64))]
    for other in (element_type(f, dtype, ElementType.TORCH, PTR), *others):
        items.append(
            f.call("Py_NewRef" if other.type == PTR else "PyLong_FromLongLong", PTR, other)
        )
    for index, item in enumerate(items):
        f.call("PyTuple_SetItem", I32, arguments, index, item)
    result = f.variable(NULL)
    with f.when(is_null(f, f.call("PyErr_Occurred", PTR))):
        result.set(f.call("PyObject_Call", PTR, function, arguments, NULL))
    f.call("Py_DecRef", VOID, arguments)
    return result.get()


def _define_new(module: Module) -> None:
    # A dense tensor of this many bytes, and the address of its data. Where there is no memory for
    # it, the result is null and no error is set.
    with module.define("new_tensor", PTR, I64, I64, PTR, I64, PTR) as f:
        dtype, rank, layout, size, data = f.parameters
        large, small = imported(f, Import.TORCH_EMPTY_LARGE), imported(f, Import.TORCH_EMPTY)
        empty = f.select(f.compare("uge", size, LARGE_BYTES), large, small)
        tensor, failure = _call_with_layout(f, empty, dtype, rank, layout), f.label()
        f.jump_unless(is_set(f, tensor), failure)
        described, failed = _describe(f, tensor)
        with f.when(failed):
            f.call("Py_DecRef", VOID, tensor)
            f.leave(NULL)
        f.store(_data(f, described), data)
        f.leave(tensor)
        f.place(failure)
        refused = f.call("PyErr_ExceptionMatches", I32, imported(f, Import.RUNTIME_ERROR))
        with f.when(is_set(f, refused)):
            f.call("PyErr_Clear", VOID)
        f.leave(NULL)

    with module.define("copy_as_tensor", PTR, PTR, I64, I64, PTR) as f:
        storage, dtype, rank, layout = f.parameters
        size, data = f.call("dense_bytes", I64, dtype, rank, layout), f.stack(8, 8)
        tensor = f.call("new_tensor", PTR, dtype, rank, layout, size, data)
        with f.when(is_set(f, tensor)):
            f.call("memcpy", PTR, f.load(PTR, data), f.load_word(PTR, storage, Storage.DATA), size)
        f.leave(tensor)

    with module.define("view_tensor", PTR, PTR, I64, I64, PTR) as f:
        storage, dtype, rank, descriptor = f.parameters
        start = f.load_word(I64, storage, Storage.DATA)
        offset = f.sub(f.load_word(I64, descriptor, Descriptor.DATA), start)
        layout = f.offset(descriptor, Descriptor.SIZES, I64)
        owner = f.load_word(PTR, storage, Block.OWNER)
        role = f.load_word(I64, descriptor, Descriptor.ROLE)
        view = imported(f, Import.TORCH_VIEW)
        f.leave(_call_with_layout(f, view, dtype, rank, layout, owner, offset, role))
