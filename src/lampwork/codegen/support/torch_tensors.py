"""Reads and makes torch tensors through the functions that torch's libraries export."""

from __future__ import annotations

from lampwork.codegen.abi import Descriptor, Storage
from lampwork.codegen.builder import (
    I1,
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
    HANDLE_OFFSET,
    ElementType,
    Import,
    Parameter,
    Symbol,
)
from lampwork.codegen.support.records import (
    Block,
    address,
    element_type,
    imported,
    is_null,
    is_set,
    leave_if,
)
from lampwork.codegen.support.torch_symbols import ask_torch, call_torch, torch_function
from lampwork.ir.loops.buffers import Role

# From here on, reusing a dropped result's memory saves more in page faults than it costs in Python.
LARGE_BYTES = 1 << 20


_TYPE_OFFSET = object.__basicsize__ - WORD
_CPU = constant(I32, 0)


def define(module: Module) -> None:
    _define_read(module)
    _define_call(module)
    _define_new(module)
    _define_direct_view(module)
    _define_view(module)


def _get(f: Function, getter: Symbol, type: str, handle: Value, failure: str) -> Value:
    place = f.stack(WORD, WORD)
    f.jump_unless(f.compare("eq", call_torch(f, getter, I32, handle, place), 0), failure)
    return f.load(type, place)


def _dtype_code(f: Function, dtype: Value) -> Value:
    return element_type(f, dtype, ElementType.TORCH_CODE)


def _has_dtype(f: Function, handle: Value, dtype: Value, failure: str) -> Value:
    code = f.convert("sext", _get(f, Symbol.DTYPE, I32, handle, failure), I64)
    return f.compare("eq", code, _dtype_code(f, dtype))


def _define_read(module: Module) -> None:
    # Fill in a descriptor's data, sizes and strides, and say whether the object fits the parameter.
    with module.define("read_tensor", I1, PTR, PTR, PTR) as f:
        tensor, parameter, descriptor = f.parameters
        handle, miss = f.offset(tensor, HANDLE_OFFSET), f.label()

        def expect(found: Value, wanted: Value) -> None:
            f.jump_unless(f.compare("eq", found, wanted), miss)

        # A getter that fails writes to the log, so whatever could make one fail is ruled out first.
        # Sparse, nested, quantised and opaque tensors and functorch's wrappers are derived classes.
        cls = f.load(PTR, f.offset(tensor, _TYPE_OFFSET))
        with f.when(f.compare("ne", cls, imported(f, Import.TORCH_TENSOR))):
            expect(cls, imported(f, Import.TORCH_PARAMETER))
        implementation = f.load(PTR, handle)
        expect(f.load(PTR, implementation), imported(f, Import.TORCH_PLAIN_VTABLE))
        expect(_get(f, Symbol.DEVICE_TYPE, I32, handle, miss), _CPU)

        rank = f.load_word(I64, parameter, Parameter.RANK)
        dtype = f.load_word(I64, parameter, Parameter.DTYPE)
        expect(_get(f, Symbol.RANK, I64, handle, miss), rank)
        f.jump_unless(_has_dtype(f, handle, dtype, miss), miss)
        leave_if(f, ask_torch(f, Symbol.IS_NEGATED, handle), 0)
        wanted = f.load_word(I64, parameter, Parameter.REQUIRES_GRAD)
        with f.when(f.compare("sge", wanted, 0)):
            expect(ask_torch(f, Symbol.REQUIRES_GRAD, implementation), is_set(f, wanted))

        data = _get(f, Symbol.DATA, PTR, handle, miss)
        f.store_word(data, descriptor, Descriptor.DATA)
        sizes = _get(f, Symbol.SIZES, PTR, handle, miss)
        strides = _get(f, Symbol.STRIDES, PTR, handle, miss)
        # A view of a storage with no memory gives its offset as its address.
        offset = _get(f, Symbol.STORAGE_OFFSET, I64, handle, miss)
        offset = f.mul(offset, element_type(f, dtype, ElementType.SIZE))
        reachable = f.variable(f.compare("ne", address(f, data), offset))
        layout = f.offset(descriptor, Descriptor.SIZES, I64)
        with f.loop(0, rank) as dim:
            size = f.load_word(I64, sizes, dim)
            reachable.set(f.binary("or", reachable.get(), f.compare("eq", size, 0)))
            f.store_word(size, layout, dim)
            f.store_word(f.load_word(I64, strides, dim), layout, f.add(rank, dim))
        # Any address will do: weights mapped from a checkpoint often start at an odd one.
        f.leave(reachable.get())
        f.place(miss)
        f.leave(0)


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


def _call(f: Function, function: Import, *operands: Value | tuple[Value, Value]) -> Value:
    """Call a Python function with objects, integers, and tuples given as their words and count."""
    arguments = f.call("PyTuple_New", PTR, len(operands))
    leave_if(f, is_null(f, arguments), NULL)
    for index, operand in enumerate(operands):
        if isinstance(operand, tuple):
            item = f.call("int_tuple", PTR, *operand)
        else:
            item = f.call(
                "Py_NewRef" if operand.type == PTR else "PyLong_FromLongLong", PTR, operand
            )
        f.call("PyTuple_SetItem", I32, arguments, index, item)
    result = f.variable(NULL)
    with f.when(is_null(f, f.call("PyErr_Occurred", PTR))):
        result.set(f.call("PyObject_Call", PTR, imported(f, function), arguments, NULL))
    f.call("Py_DecRef", VOID, arguments)
    return result.get()


def _wrapped(f: Function, handle: Value) -> Value:
    tensor = call_torch(f, Symbol.WRAP, PTR, handle)
    call_torch(f, Symbol.DELETE, I32, handle)
    return tensor


def _define_new(module: Module) -> None:
    with module.define("new_small_tensor", PTR, I64, I64, PTR, PTR) as f:
        dtype, rank, sizes, strides = f.parameters
        place, code = f.stack(WORD, WORD), f.convert("trunc", _dtype_code(f, dtype), I32)
        kind = (code, _CPU, constant(I32, 0))
        status = call_torch(f, Symbol.EMPTY, I32, rank, sizes, strides, *kind, place)
        leave_if(f, is_set(f, status), NULL)
        f.leave(_wrapped(f, f.load(PTR, place)))

    with module.define("new_large_tensor", PTR, I64, I64, PTR, PTR) as f:
        dtype, rank, sizes, strides = f.parameters
        kind_object = element_type(f, dtype, ElementType.TORCH, PTR)
        tensor = _call(f, Import.TORCH_EMPTY_LARGE, (sizes, rank), (strides, rank), kind_object)
        leave_if(f, is_set(f, tensor), tensor)
        refused = f.call("PyErr_ExceptionMatches", I32, imported(f, Import.RUNTIME_ERROR))
        with f.when(is_set(f, refused)):
            f.call("PyErr_Clear", VOID)
        f.leave(NULL)

    # A dense tensor of this many bytes, and the address of its data. Where there is no memory for
    # it, the result is null and no error is set.
    with module.define("new_tensor", PTR, I64, I64, PTR, I64, PTR) as f:
        dtype, rank, layout, size, data = f.parameters
        # One with no elements may yet have sizes so large that torch refuses them.
        is_small = f.compare("ult", f.sub(size, 1), LARGE_BYTES - 1)
        new = f.select(is_small, Value(PTR, "@new_small_tensor"), Value(PTR, "@new_large_tensor"))
        tensor, failure = (
            f.call(new, PTR, dtype, rank, layout, f.offset(layout, rank, I64)),
            f.label(),
        )
        leave_if(f, is_null(f, tensor), NULL)
        f.store(_get(f, Symbol.DATA, PTR, f.offset(tensor, HANDLE_OFFSET), failure), data)
        f.leave(tensor)
        f.place(failure)
        f.call("Py_DecRef", VOID, tensor)
        f.leave(NULL)

    with module.define("copy_as_tensor", PTR, PTR, I64, I64, PTR) as f:
        storage, dtype, rank, layout = f.parameters
        size, data = f.call("dense_bytes", I64, dtype, rank, layout), f.stack(8, 8)
        tensor = f.call("new_tensor", PTR, dtype, rank, layout, size, data)
        with f.when(is_set(f, tensor)):
            f.call("memcpy", PTR, f.load(PTR, data), f.load_word(PTR, storage, Storage.DATA), size)
        f.leave(tensor)


def _define_direct_view(module: Module) -> None:
    # `as_strided` without Python's argument parser, which costs as much again. The result is null
    # wherever torch might object, and Python's binding then has the say.
    with module.define("direct_view", PTR, PTR, I64, I64, PTR, I64) as f:
        handle, dtype, rank, sizes, first = f.parameters
        strides, doubtful = f.offset(sizes, rank, I64), f.label()
        f.jump_unless(is_set(f, torch_function(f, Symbol.AS_STRIDED)), doubtful)
        leave_if(f, ask_torch(f, Symbol.REQUIRES_GRAD, f.load(PTR, handle)), NULL)
        f.jump_unless(f.compare("sge", first, 0), doubtful)
        last = f.variable(first)
        with f.loop(0, rank) as dim:
            steps, stride = f.sub(f.load_word(I64, sizes, dim), 1), f.load_word(I64, strides, dim)
            f.jump_unless(f.compare("ult", f.binary("or", steps, stride), 1 << 28), doubtful)
            last.set(f.add(last.get(), f.mul(steps, stride)))
        size = _get(f, Symbol.STORAGE_BYTES, I64, handle, doubtful)
        room = f.binary("udiv", size, element_type(f, dtype, ElementType.SIZE))
        f.jump_unless(f.compare("ult", last.get(), room), doubtful)

        # A SymInt that is not negative is a plain word, and an optional is a value and a flag.
        offset, place = f.stack(2 * WORD, WORD), f.stack(WORD, WORD)
        f.store_word(first, offset, 0)
        f.store_word(1, offset, 1)
        leave_if(f, is_set(f, call_torch(f, Symbol.BLANK, I32, place)), NULL)
        view = f.load(PTR, place)
        result = Value("ptr sret(ptr)", view.name)
        call_torch(f, Symbol.AS_STRIDED, VOID, result, handle, sizes, rank, strides, rank, offset)
        f.leave(_wrapped(f, view))
        f.place(doubtful)
        f.leave(NULL)


def _define_view(module: Module) -> None:
    with module.define("view_tensor", PTR, PTR, I64, I64, PTR) as f:
        storage, dtype, rank, descriptor = f.parameters
        start = f.load_word(I64, storage, Storage.DATA)
        offset = f.sub(f.load_word(I64, descriptor, Descriptor.DATA), start)
        sizes = f.offset(descriptor, Descriptor.SIZES, I64)
        layout = (sizes, rank), (f.offset(sizes, rank, I64), rank)
        owner = f.load_word(PTR, storage, Block.OWNER)
        role = f.load_word(I64, descriptor, Descriptor.ROLE)

        handle, unusual = f.offset(owner, HANDLE_OFFSET), f.label()
        f.jump_unless(f.compare("ne", role, Role.DETACHED), unusual)
        f.jump_unless(_has_dtype(f, handle, dtype, unusual), unusual)
        elements = f.binary("sdiv", offset, element_type(f, dtype, ElementType.SIZE))
        first = f.add(_get(f, Symbol.STORAGE_OFFSET, I64, handle, unusual), elements)
        quick = f.call("direct_view", PTR, handle, dtype, rank, sizes, first)
        leave_if(f, is_set(f, quick), quick)
        f.leave(_call(f, Import.TORCH_AS_STRIDED, owner, *layout, first))

        f.place(unusual)
        kind = element_type(f, dtype, ElementType.TORCH, PTR)
        f.leave(_call(f, Import.TORCH_VIEW, *layout, kind, owner, offset, role))
