"""Writes calls of torch's functions, both exported ones and those written in Python."""

from __future__ import annotations

from lampwork.codegen.builder import I8, I32, I64, NULL, PTR, VOID, Function, Module, Operand, Value
from lampwork.codegen.support.records import is_null, is_set, leave_if
from lampwork.hosts.torch.binding.interface import LINKS, SYMBOLS, Link, Symbol


def linked(f: Function, link: Link, type: str = PTR) -> Value:
    return f.load_word(type, f.module.words(LINKS, len(Link)), link)


def is_public(f: Function) -> Value:
    """Whether the public binding has taken over."""
    return is_set(f, linked(f, Link.READ))


def torch_function(f: Function, symbol: Symbol) -> Value:
    return f.load_word(PTR, f.module.words(SYMBOLS, len(Symbol)), list(Symbol).index(symbol))


def call_torch(f: Function, symbol: Symbol, result: str, *operands: Operand) -> Value:
    return f.call(torch_function(f, symbol), result, *operands)


def ask_torch(f: Function, symbol: Symbol, *operands: Operand) -> Value:
    """Call one that returns a C++ bool."""
    return is_set(f, call_torch(f, symbol, I8, *operands))


def define(module: Module) -> None:
    # A tuple of ints. Python's error is set if it is null or lacks an item.
    with module.define("int_tuple", PTR, PTR, I64) as f:
        words, count = f.parameters
        items = f.call("PyTuple_New", PTR, count)
        leave_if(f, is_null(f, items), NULL)
        with f.loop(0, count) as index:
            item = f.call("PyLong_FromLongLong", PTR, f.load_word(I64, words, index))
            f.call("PyTuple_SetItem", I32, items, index, item)
        f.leave(items)


def call_python(f: Function, function: Link, *operands: Value | tuple[Value, Value]) -> Value:
    """Call a Python function with objects, integers, and tuples given as their words and count."""
    arguments = f.call("PyTuple_New", PTR, len(operands))
    result, end = f.variable(NULL), f.label()
    f.jump_unless(is_set(f, arguments), end)
    for index, operand in enumerate(operands):
        if isinstance(operand, tuple):
            item = f.call("int_tuple", PTR, *operand)
        else:
            make = "Py_NewRef" if operand.type == PTR else "PyLong_FromLongLong"
            item = f.call(make, PTR, operand)
        f.call("PyTuple_SetItem", I32, arguments, index, item)
    with f.when(is_null(f, f.call("PyErr_Occurred", PTR))):
        result.set(f.call("PyObject_Call", PTR, linked(f, function), arguments, NULL))
    f.call("Py_DecRef", VOID, arguments)
    f.place(end)
    return result.get()
