"""`Context.CALL` under Python: the handle is a callable.

It is given `(code, *operands)`, and returns a tuple of the results, or None to leave native code.
"""

from __future__ import annotations

from lampwork.codegen.abi import Descriptor, Storage
from lampwork.codegen.builder import I1, I32, I64, PTR, VOID, WORD, Function, Module, Operand, Value
from lampwork.codegen.support.interface import Binding, Host, Import, Parameter
from lampwork.codegen.support.records import (
    Block,
    Call,
    descriptor_words,
    imported,
    is_null,
    is_set,
    leave_if,
)
from lampwork.codegen.support.results import each_result, is_owner

# torch allows no more dims than this.
_MOST_DIMS = 64


def define(module: Module) -> None:
    _define_take_results(module)
    _define_watching(module)
    _define_call(module)


def _plain_tensor(f: Function, dtype: Value, rank: Value) -> Value:
    """A `Parameter` for a torch tensor that does not require grad."""
    parameter = f.stack(len(Parameter) * WORD, WORD)
    fields: dict[Parameter, Operand] = {Parameter.RANK: rank, Parameter.DTYPE: dtype}
    fields[Parameter.HOST] = Host.TORCH
    for field in Parameter:
        f.store_word(fields.get(field, 0), parameter, field)
    return parameter


def _define_take_results(module: Module) -> None:
    # Whether each object has the type that is wanted. Python's error may be set if not.
    with module.define("take_results", I1, PTR, PTR, PTR, PTR) as f:
        context, objects, wanted, results = f.parameters
        cursor, miss = f.variable(results), f.label()
        with f.loop(0, f.load(I64, wanted)) as index:
            dtype, rank = (f.load_word(I64, wanted, f.add(f.mul(index, 2), n)) for n in (1, 2))
            given, place = f.call("PyTuple_GetItem", PTR, objects, index), cursor.get()
            onward = f.label()
            with f.when(f.compare("slt", rank, 0)):
                f.jump_unless(f.call("read_scalar", I1, given, dtype, place), miss)
                cursor.set(f.offset(place, WORD))
                f.jump(onward)
            parameter = _plain_tensor(f, dtype, rank)
            f.jump_unless(f.call("read_tensor", I1, given, parameter, place), miss)
            storage = f.call("allocate", PTR, context, 0)
            f.jump_unless(is_set(f, storage), miss)
            f.store_word(f.load_word(PTR, place, Descriptor.DATA), storage, Storage.DATA)
            f.store_word(f.call("Py_NewRef", PTR, given), storage, Block.OWNER)
            f.store_word(Host.TORCH, storage, Block.HOST)
            f.store_word(storage, place, Descriptor.STORAGE)
            cursor.set(f.offset(place, descriptor_words(f, rank), I64))
            f.place(onward)
        f.leave(1)
        f.place(miss)
        f.leave(0)


def _define_watching(module: Module) -> None:
    # Whether the tensor that owns a descriptor's storage still has that data, sizes and strides.
    with module.define("is_as_described", I1, PTR, PTR) as f:
        parameter, descriptor = f.parameters
        storage = f.load_word(PTR, descriptor, Descriptor.STORAGE)
        leave_if(f, is_null(f, storage), 1)
        owner = f.load_word(PTR, storage, Block.OWNER)
        leave_if(f, is_null(f, owner), 1)
        rank = f.load_word(I64, parameter, Parameter.RANK)
        leave_if(f, f.compare("sgt", rank, _MOST_DIMS), 0)
        now, changed = f.stack((Descriptor.SIZES + 2 * _MOST_DIMS) * WORD, WORD), f.label()
        f.jump_unless(f.call("read_tensor", I1, owner, parameter, now), changed)
        data = (f.load_word(PTR, record, Descriptor.DATA) for record in (now, descriptor))
        f.jump_unless(f.compare("eq", *data), changed)
        with f.loop(0, rank) as dim:
            size, stride = f.add(dim, Descriptor.SIZES), f.add(f.add(dim, rank), Descriptor.SIZES)
            sizes = [f.load_word(I64, record, size) for record in (now, descriptor)]
            f.jump_unless(f.compare("eq", *sizes), changed)
            with f.when(f.compare("sgt", sizes[0], 1)):
                strides = (f.load_word(I64, record, stride) for record in (now, descriptor))
                f.jump_unless(f.compare("eq", *strides), changed)
        f.leave(1)
        f.place(changed)
        f.leave(0)

    with module.define("are_as_described", I1, PTR, PTR, PTR) as f:
        context, arguments, watched = f.parameters
        binding, changed = f.load_word(PTR, context, Call.BINDING), f.label()
        cursor = f.variable(arguments)
        with f.loop(0, f.load_word(I64, binding, Binding.PARAMETER_COUNT)) as index:
            parameter = f.offset(binding, f.add(f.mul(index, len(Parameter)), len(Binding)), I64)
            rank, place = f.load_word(I64, parameter, Parameter.RANK), cursor.get()
            words = f.select(f.compare("slt", rank, 0), 1, descriptor_words(f, rank))
            cursor.set(f.offset(place, words, I64))
            with f.when(f.compare("eq", f.load_word(I64, parameter, Parameter.HOST), Host.TORCH)):
                f.jump_unless(f.call("is_as_described", I1, parameter, place), changed)
        with each_result(f, watched) as result, f.when(is_owner(f, result.elements)):
            parameter = _plain_tensor(f, result.dtype, result.rank)
            f.jump_unless(f.call("is_as_described", I1, parameter, result.elements), changed)
        f.leave(1)
        f.place(changed)
        f.leave(0)


def _define_call(module: Module) -> None:
    with module.define("call_host", I32, PTR, I64, I64, PTR, PTR, PTR, PTR, PTR) as f:
        context, handle, code, operands, wanted, results, arguments, watched = f.parameters
        verdict, end, read = f.variable(I32), f.label(), f.label()
        verdict.set(-1)
        f.store_word(0, context, Call.CHOICE)
        f.call("take_gil", VOID, context)
        given = f.call("result_tuple", PTR, context, code, operands)
        f.jump_unless(is_set(f, given), end)
        answer = f.call("PyObject_CallOneArg", PTR, f.convert("inttoptr", handle, PTR), given)
        f.call("Py_DecRef", VOID, given)
        f.jump_unless(is_set(f, answer), end)

        verdict.set(0)
        f.jump_unless(f.compare("ne", answer, imported(f, Import.NONE)), read)
        with f.when(is_set(f, watched)):
            f.jump_unless(f.call("are_as_described", I1, context, arguments, watched), read)
        f.jump_unless(f.call("take_results", I1, context, answer, wanted, results), read)
        verdict.set(1)
        f.place(read)
        f.call("PyErr_Clear", VOID)
        f.call("Py_DecRef", VOID, answer)
        f.place(end)
        f.call("return_gil", VOID, context)
        f.leave(verdict.get())
