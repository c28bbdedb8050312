"""The one builtin through which Python calls every program, and the callbacks that need Python.

Its `self` is a tuple that starts with the program's `Binding`, as bytes.
"""

from __future__ import annotations

from lampwork.codegen.abi import Context, Descriptor, Status, Storage
from lampwork.codegen.builder import I1, I32, I64, NULL, PTR, VOID, WORD, Function, Module, Value
from lampwork.codegen.support.interface import (
    BUILTIN,
    Binding,
    Host,
    Import,
    Parameter,
)
from lampwork.codegen.support.memory import ABSURD_BYTES
from lampwork.codegen.support.records import (
    CALL_WORDS,
    Block,
    Call,
    binding_word,
    descriptor_words,
    imported,
    is_null,
    is_set,
    leave_if,
)
from lampwork.codegen.support.seeding import OWN_GENERATOR_WORDS
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Role

# Taking the GIL back from a busy thread costs its switch interval, 5 ms, so it is done rarely.
POLL_NANOSECONDS = 50_000_000

_ARGUMENT_STORAGE_WORDS = Block.HOST + 1
_NEVER_ZERO = 1 << 62
_CALLBACKS = {
    Context.ALLOCATE: "allocate",
    Context.ALLOCATE_RESULT: "allocate_result",
    Context.FREE: "free_storage",
    Context.PARALLEL: "parallel",
    Context.POLL: "poll_signals",
    Context.CALL: "call_host",
    Context.GENERATOR: "default_generator",
}


def define(module: Module) -> None:
    _define_gil(module)
    _define_callbacks(module)
    _define_arguments(module)
    _define_invoke(module)
    _define_builtin(module)


def _define_gil(module: Module) -> None:
    """Both do nothing in a call that keeps the GIL."""
    with module.define("take_gil", VOID, PTR) as f:
        state = f.load_word(PTR, f.parameters[0], Call.THREAD_STATE)
        with f.when(is_set(f, state)):
            f.call("PyEval_RestoreThread", VOID, state)
        f.leave()

    with module.define("return_gil", VOID, PTR) as f:
        with f.when(is_set(f, f.load_word(PTR, f.parameters[0], Call.THREAD_STATE))):
            f.call("PyEval_SaveThread", PTR)
        f.leave()


def _define_callbacks(module: Module) -> None:
    with module.define("allocate_result", PTR, PTR, I64, I64, PTR) as f:
        context, dtype, rank, layout = f.parameters
        size = f.call("dense_bytes", I64, dtype, rank, layout)
        leave_if(f, f.compare("uge", size, ABSURD_BYTES), NULL)
        with f.when(f.compare("eq", binding_word(f, context, Binding.HOST), Host.NUMPY)):
            f.leave(f.call("allocate", PTR, context, size))
        storage = f.call("allocate", PTR, context, 0)
        leave_if(f, is_null(f, storage), NULL)
        data = f.offset(storage, Storage.DATA, I64)
        f.call("take_gil", VOID, context)
        tensor = f.call("new_tensor", PTR, dtype, rank, layout, size, data)
        f.call("return_gil", VOID, context)
        f.store_word(tensor, storage, Block.OWNER)
        f.store_word(Host.TORCH, storage, Block.HOST)
        f.leave(f.select(is_null(f, tensor), NULL, storage))

    with module.define("free_storage", VOID, PTR, PTR) as f:
        context, block = f.parameters
        f.call("unlink_storage", VOID, block)
        owner = f.load_word(PTR, block, Block.OWNER)
        with f.when(is_set(f, owner)):
            # A NumPy owner has taken the block over, and frees it itself.
            adopted = f.compare("eq", f.load_word(I64, block, Block.HOST), Host.NUMPY)
            f.call("take_gil", VOID, context)
            f.call("Py_DecRef", VOID, owner)
            f.call("return_gil", VOID, context)
            leave_if(f, adopted)
        f.call("free_block", VOID, block)
        f.leave()

    with module.define("default_generator", PTR, PTR) as f:
        leave_if(f, is_set(f, torchs := imported(f, Import.TORCH_GENERATOR)), torchs)
        own = module.words("own_generator", OWN_GENERATOR_WORDS)
        f.leave(f.call("seeded_generator", PTR, own))

    with module.define("poll_signals", I64, PTR) as f:
        (context,) = f.parameters
        now, due = f.call("now", I64), f.load_word(I64, context, Call.NEXT_POLL)
        leave_if(f, f.compare("slt", now, due), 0)
        f.store_word(f.add(now, POLL_NANOSECONDS), context, Call.NEXT_POLL)
        # The first poll only starts the clock.
        leave_if(f, f.compare("eq", due, 0), 0)
        f.call("take_gil", VOID, context)
        raised = f.call("PyErr_CheckSignals", I32)
        f.call("return_gil", VOID, context)
        f.leave(f.convert("sext", raised, I64))


def _storage_of_argument(f: Function, storages: Value, index: Value) -> Value:
    return f.offset(storages, f.mul(index, _ARGUMENT_STORAGE_WORDS), I64)


def _define_arguments(module: Module) -> None:
    with module.define("read_scalar", I1, PTR, I64, PTR) as f:
        scalar, dtype, word = f.parameters
        read = f.label()
        with f.when(f.compare("eq", dtype, DType.FLOAT64)):
            f.store(f.call("PyFloat_AsDouble", "double", scalar), word)
            f.jump(read)
        f.store(f.call("PyLong_AsLongLong", I64, scalar), word)
        f.place(read)
        f.leave(is_null(f, f.call("PyErr_Occurred", PTR)))

    # Whether every object fits its parameter. Python's error may be set if not.
    with module.define("read_arguments", I1, PTR, PTR, PTR, PTR) as f:
        binding, objects, arguments, storages = f.parameters
        cursor = f.variable(arguments)
        with f.loop(0, f.load_word(I64, binding, Binding.PARAMETER_COUNT)) as index:
            parameter = f.offset(binding, f.add(f.mul(index, len(Parameter)), len(Binding)), I64)
            given, place, onward = f.load_word(PTR, objects, index), cursor.get(), f.label()
            rank = f.load_word(I64, parameter, Parameter.RANK)
            storage = _storage_of_argument(f, storages, index)
            f.store_word(given, storage, Block.OWNER)
            with f.when(f.compare("slt", rank, 0)):
                dtype = f.load_word(I64, parameter, Parameter.DTYPE)
                leave_if(f, f.compare("eq", f.call("read_scalar", I1, given, dtype, place), 0), 0)
                cursor.set(f.offset(place, WORD))
                f.jump(onward)
            host = f.load_word(I64, parameter, Parameter.HOST)
            is_array = f.compare("eq", host, Host.NUMPY)
            reader = f.select(is_array, Value(PTR, "@read_array"), Value(PTR, "@read_tensor"))
            leave_if(f, f.compare("eq", f.call(reader, I1, given, parameter, place), 0), 0)
            f.store_word(_NEVER_ZERO, storage, Storage.COUNT)
            f.store_word(f.load_word(PTR, place, Descriptor.DATA), storage, Storage.DATA)
            f.store_word(host, storage, Block.HOST)
            f.store_word(storage, place, Descriptor.STORAGE)
            f.store_word(Role.OWNER, place, Descriptor.ROLE)
            cursor.set(f.offset(place, descriptor_words(f, rank), I64))
            f.place(onward)
        f.leave(1)


def _define_invoke(module: Module) -> None:
    # The builtin's result. Where that is null and no error is set, memory ran out.
    with module.define("invoke", PTR, PTR, PTR, I64) as f:
        context, objects, count = f.parameters
        binding, miss = f.load_word(PTR, context, Call.BINDING), f.label()
        mode = f.load_word(I64, binding, Binding.FLOAT_MODE)
        f.jump_unless(f.compare("eq", f.call("float_mode", I64), mode), miss)
        storage_words = f.mul(count, _ARGUMENT_STORAGE_WORDS)
        argument_words = f.load_word(I64, binding, Binding.ARGUMENT_WORDS)
        result_words = f.load_word(I64, binding, Binding.RESULT_WORDS)
        words = f.add(storage_words, f.add(argument_words, result_words))
        frame = f.call("allocate", PTR, context, f.mul(words, WORD))
        leave_if(f, is_null(f, frame), NULL)
        storages = f.load_word(PTR, frame, Storage.DATA)
        arguments = f.offset(storages, storage_words, I64)
        results = f.offset(arguments, argument_words, I64)
        f.jump_unless(f.call("read_arguments", I1, binding, objects, arguments, storages), miss)

        with f.when(is_set(f, f.load_word(I64, binding, Binding.LONG_RUNNING))):
            f.store_word(f.call("PyEval_SaveThread", PTR), context, Call.THREAD_STATE)
        run = f.load_word(PTR, binding, Binding.RUN)
        constants = f.load_word(PTR, binding, Binding.CONSTANTS)
        status = f.call(run, I32, context, constants, arguments, results)
        f.call("take_gil", VOID, context)
        f.store_word(NULL, context, Call.THREAD_STATE)
        f.jump_unless(f.compare("ne", status, Status.GUARD_FAILED), miss)
        leave_if(f, f.compare("slt", status, 0), NULL)

        # A signal that came meanwhile must not make the results be lost, since they hold the new
        # values of attributes. Its error is put aside, and then takes them with it.
        with f.when(is_null(f, f.call("PyErr_Occurred", PTR))):
            f.call("PyErr_CheckSignals", I32)
        error = f.stack(3 * WORD, WORD)
        places = [f.offset(error, n, I64) for n in range(3)]
        f.call("PyErr_Fetch", VOID, *places)
        items = f.call("result_tuple", PTR, context, f.convert("sext", status, I64), results)
        # An argument is borrowed, but its conversion to the other host is the call's own.
        with f.loop(0, count) as index:
            owner = f.load_word(PTR, _storage_of_argument(f, storages, index), Block.OWNER)
            with f.when(f.compare("ne", owner, f.load_word(PTR, objects, index))):
                f.call("Py_DecRef", VOID, owner)
        leave_if(f, is_null(f, f.load(PTR, error)), items)
        f.call("PyErr_Clear", VOID)
        f.call("PyErr_NormalizeException", VOID, *places)
        with f.when(is_set(f, items)):
            name = imported(f, Import.INTERRUPTED_RESULTS)
            f.call("PyObject_SetAttr", I32, f.load(PTR, places[1]), name, items)
            f.call("Py_DecRef", VOID, items)
        f.call("PyErr_Restore", VOID, *(f.load(PTR, place) for place in places))
        f.leave(NULL)

        f.place(miss)
        with f.when(is_set(f, f.call("PyErr_Occurred", PTR))):
            # Reading an argument may run Python, and so meet a Ctrl-C.
            is_ordinary = f.call("PyErr_ExceptionMatches", I32, imported(f, Import.EXCEPTION))
            leave_if(f, f.compare("eq", is_ordinary, 0), NULL)
            f.call("PyErr_Clear", VOID)
        f.leave(f.call("Py_NewRef", PTR, imported(f, Import.NONE)))


def _define_builtin(module: Module) -> None:
    with module.define(BUILTIN, PTR, PTR, PTR, I64, exported=True) as f:
        held, objects, count = f.parameters
        table = f.call("PyTuple_GetItem", PTR, held, 0)
        binding = f.call("PyBytes_AsString", PTR, table)
        with f.when(f.compare("ne", count, f.load_word(I64, binding, Binding.PARAMETER_COUNT))):
            message = f.call("PyTuple_GetItem", PTR, held, 1)
            f.call("PyErr_SetObject", VOID, imported(f, Import.TYPE_ERROR), message)
            f.leave(NULL)

        context = f.stack(CALL_WORDS * WORD, WORD)
        for service, name in _CALLBACKS.items():
            f.store_word(Value(PTR, f"@{name}"), context, service)
        for field in Call:
            f.store_word(binding if field is Call.BINDING else NULL, context, field)
        result = f.call("invoke", PTR, context, objects, count)

        # Whatever counts are left, the call is over, and its results have their own references.
        with f.forever() as released:
            storage = f.load_word(PTR, context, Call.STORAGES)
            f.jump_unless(is_set(f, storage), released)
            f.call("free_storage", VOID, context, storage)
        with f.when(is_null(f, result)), f.when(is_null(f, f.call("PyErr_Occurred", PTR))):
            f.call("PyErr_NoMemory", PTR)
        f.leave(result)
