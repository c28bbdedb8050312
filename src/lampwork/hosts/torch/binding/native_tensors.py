"""Reads and makes torch tensors for the support library."""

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
    Operand,
    Value,
    constant,
)
from lampwork.codegen.support.interface import (
    ElementType,
    Import,
    Parameter,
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
from lampwork.hosts.torch.binding import native_calls
from lampwork.hosts.torch.binding.interface import Link, Symbol
from lampwork.hosts.torch.binding.native_calls import (
    ask_torch,
    call_python,
    call_torch,
    is_public,
    linked,
    torch_function,
)
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Role

# From here on, reusing a dropped result's memory saves more in page faults than it costs in Python.
LARGE_BYTES = 1 << 20


_TYPE_OFFSET = object.__basicsize__ - WORD
_CPU = constant(I32, 0)


def define(module: Module) -> None:
    native_calls.define(module)
    _define_public_read(module)
    _define_read(module)
    _define_new(module)
    _define_direct_view(module)
    _define_view(module)


def _handle(f: Function, tensor: Value) -> Value:
    return f.offset(tensor, linked(f, Link.HANDLE_OFFSET, I64))


def _get(f: Function, getter: Symbol, type: str, handle: Value, failure: str) -> Value:
    place = f.stack(WORD, WORD)
    f.jump_unless(f.compare("eq", call_torch(f, getter, I32, handle, place), 0), failure)
    return f.load(type, place)


def _dtype_code(f: Function, dtype: Value) -> Value:
    return element_type(f, dtype, ElementType.TORCH_CODE)


def _has_dtype(f: Function, handle: Value, dtype: Value, failure: str) -> Value:
    code = f.convert("sext", _get(f, Symbol.DTYPE, I32, handle, failure), I64)
    return f.compare("eq", code, _dtype_code(f, dtype))


def _define_public_read(module: Module) -> None:
    with module.define("read_through_python", I1, PTR, PTR, PTR) as f:
        tensor, parameter, descriptor = f.parameters
        rank = f.load_word(I64, parameter, Parameter.RANK)
        dtype = f.load_word(I64, parameter, Parameter.DTYPE)
        dtype = element_type(f, dtype, ElementType.TORCH, PTR)
        wanted = f.load_word(I64, parameter, Parameter.REQUIRES_GRAD)
        numbers = call_python(f, Link.READ, tensor, dtype, rank, wanted)
        leave_if(f, is_null(f, numbers), 0)

        def number(index: Operand) -> Value:
            return f.call("PyLong_AsLongLong", I64, f.call("PyTuple_GetItem", PTR, numbers, index))

        fits = f.compare("eq", f.call("PyTuple_Size", I64, numbers), f.add(f.mul(rank, 2), 1))
        with f.when(fits):
            f.store_word(number(0), descriptor, Descriptor.DATA)
            with f.loop(0, f.mul(rank, 2)) as index:
                f.store_word(number(f.add(index, 1)), descriptor, f.add(index, Descriptor.SIZES))
        f.call("Py_DecRef", VOID, numbers)
        f.leave(fits)


def _define_read(module: Module) -> None:
    # Fill in a descriptor's data, sizes and strides, and say whether the object fits the parameter.
    with module.define("read_tensor", I1, PTR, PTR, PTR, exported=True) as f:
        tensor, parameter, descriptor = f.parameters
        with f.when(is_public(f), rare=True):
            f.leave(f.call("read_through_python", I1, *f.parameters))
        handle, miss = _handle(f, tensor), f.label()

        def expect(found: Value, wanted: Value) -> None:
            f.jump_unless(f.compare("eq", found, wanted), miss)

        # A getter that fails writes to the log, so whatever could make one fail is ruled out first.
        # Sparse, nested, quantised and opaque tensors and functorch's wrappers are derived classes.
        cls = f.load(PTR, f.offset(tensor, _TYPE_OFFSET))
        with f.when(f.compare("ne", cls, linked(f, Link.TENSOR))):
            expect(cls, linked(f, Link.PARAMETER))
        implementation = f.load(PTR, handle)
        expect(f.load(PTR, implementation), linked(f, Link.PLAIN_VTABLE))
        expect(_get(f, Symbol.DEVICE_TYPE, I32, handle, miss), _CPU)

        rank = f.load_word(I64, parameter, Parameter.RANK)
        dtype = f.load_word(I64, parameter, Parameter.DTYPE)
        expect(_get(f, Symbol.RANK, I64, handle, miss), rank)
        f.jump_unless(_has_dtype(f, handle, dtype, miss), miss)
        leave_if(f, ask_torch(f, Symbol.IS_NEGATED, handle), 0)
        is_complex = f.compare("ule", f.sub(dtype, DType.COMPLEX64), 1)
        with f.when(is_complex, rare=True):
            leave_if(f, ask_torch(f, Symbol.IS_CONJUGATED, handle), 0)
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

    with module.define("new_tensor_through_python", PTR, I64, I64, PTR, PTR) as f:
        dtype, rank, sizes, strides = f.parameters
        kind_object = element_type(f, dtype, ElementType.TORCH, PTR)
        tensor = call_python(f, Link.EMPTY, (sizes, rank), (strides, rank), kind_object)
        leave_if(f, is_set(f, tensor), tensor)
        refused = f.call("PyErr_ExceptionMatches", I32, imported(f, Import.RUNTIME_ERROR))
        with f.when(is_set(f, refused)):
            f.call("PyErr_Clear", VOID)
        f.leave(NULL)

    # A dense tensor of this many bytes, and the address of its data. Where there is no memory for
    # it, the result is null and no error is set.
    with module.define("new_tensor", PTR, I64, I64, PTR, I64, PTR, exported=True) as f:
        dtype, rank, layout, size, data = f.parameters
        # One with no elements may yet have sizes so large that torch refuses them.
        is_small = f.compare("ult", f.sub(size, 1), LARGE_BYTES - 1)
        is_direct = f.binary("and", is_small, f.binary("xor", is_public(f), 1))
        makers = Value(PTR, "@new_small_tensor"), Value(PTR, "@new_tensor_through_python")
        new, failure = f.select(is_direct, *makers), f.label()
        tensor = f.call(new, PTR, dtype, rank, layout, f.offset(layout, rank, I64))
        leave_if(f, is_null(f, tensor), NULL)
        with f.when(is_public(f), rare=True):
            number = f.call("PyObject_CallOneArg", PTR, linked(f, Link.DATA_POINTER), tensor)
            f.jump_unless(is_set(f, number), failure)
            f.store(f.call("PyLong_AsVoidPtr", PTR, number), data)
            f.call("Py_DecRef", VOID, number)
            f.leave(tensor)
        f.store(_get(f, Symbol.DATA, PTR, _handle(f, tensor), failure), data)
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
    with module.define("view_tensor", PTR, PTR, I64, I64, PTR, exported=True) as f:
        storage, dtype, rank, descriptor = f.parameters
        start = f.load_word(I64, storage, Storage.DATA)
        offset = f.sub(f.load_word(I64, descriptor, Descriptor.DATA), start)
        sizes = f.offset(descriptor, Descriptor.SIZES, I64)
        layout = (sizes, rank), (f.offset(sizes, rank, I64), rank)
        owner = f.load_word(PTR, storage, Block.OWNER)
        role = f.load_word(I64, descriptor, Descriptor.ROLE)

        handle, unusual = _handle(f, owner), f.label()
        f.jump_unless(f.binary("xor", is_public(f), 1), unusual)
        f.jump_unless(f.compare("ne", role, Role.DETACHED), unusual)
        f.jump_unless(_has_dtype(f, handle, dtype, unusual), unusual)
        elements = f.binary("sdiv", offset, element_type(f, dtype, ElementType.SIZE))
        first = f.add(_get(f, Symbol.STORAGE_OFFSET, I64, handle, unusual), elements)
        quick = f.call("direct_view", PTR, handle, dtype, rank, sizes, first)
        leave_if(f, is_set(f, quick), quick)
        f.leave(call_python(f, Link.AS_STRIDED, owner, *layout, first))

        f.place(unusual)
        kind = element_type(f, dtype, ElementType.TORCH, PTR)
        f.leave(call_python(f, Link.VIEW, *layout, kind, owner, offset, role))
