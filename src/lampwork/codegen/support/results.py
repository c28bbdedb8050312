"""Turns the results that a program describes into Python objects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lampwork.codegen.abi import Descriptor, List, Storage, Tag
from lampwork.codegen.builder import I1, I32, I64, NULL, PTR, VOID, WORD, Function, Module, Value
from lampwork.codegen.support.interface import Binding, ElementType, Host, Import
from lampwork.codegen.support.records import (
    Block,
    binding_word,
    descriptor_words,
    element_type,
    imported,
    is_null,
    is_set,
    leave_if,
)
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Role


@dataclass(frozen=True)
class Result:
    """A result as a run of elements: a list's, or just one. Scalars have the rank -1."""

    index: Value
    is_list: Value
    dtype: Value
    rank: Value
    length: Value
    elements: Value
    element_words: Value

    def element(self, f: Function, index: Value) -> Value:
        return f.offset(self.elements, f.mul(index, self.element_words), I64)


def define(module: Module) -> None:
    _define_owner(module)
    _define_element(module)
    _define_results(module)


@contextmanager
def each_result(f: Function, results: Value) -> Iterator[Result]:
    cursor = f.variable(f.offset(results, WORD))
    with f.loop(0, f.load(I64, results)) as index:
        record = cursor.get()
        tag, dtype = f.load_word(I64, record, 0), f.load_word(I64, record, 1)
        is_scalar, is_list = f.compare("eq", tag, Tag.SCALAR), f.compare("eq", tag, Tag.LIST)
        rank = f.select(is_scalar, -1, f.load_word(I64, record, 2))
        body = f.offset(record, f.select(is_scalar, 2, 3), I64)
        words = f.select(f.compare("slt", rank, 0), 1, descriptor_words(f, rank))
        cursor.set(f.offset(body, f.select(is_list, len(List), words), I64))
        length, elements = f.variable(1), f.variable(body)
        with f.when(is_list):
            length.set(f.load_word(I64, body, List.LENGTH))
            elements.set(f.load_word(PTR, body, List.DATA))
        yield Result(index, is_list, dtype, rank, length.get(), elements.get(), words)


def is_owner(f: Function, descriptor: Value) -> Value:
    return f.compare("eq", f.load_word(I64, descriptor, Descriptor.ROLE), Role.OWNER)


def _define_owner(module: Module) -> None:
    # The object of this host that owns a descriptor's storage, made if need be; null on failure.
    with module.define("owner_of", PTR, I64, I64, I64, PTR) as f:
        host, dtype, rank, descriptor = f.parameters
        storage = f.load_word(PTR, descriptor, Descriptor.STORAGE)
        present, made, end = f.load_word(PTR, storage, Block.OWNER), f.variable(NULL), f.label()
        with f.when(is_set(f, present)):
            leave_if(f, f.compare("eq", f.load_word(I64, storage, Block.HOST), host), present)
            made.set(f.call("PyObject_CallOneArg", PTR, imported(f, Import.CONVERT), present))
            f.jump(end)

        # Where only views are returned, their owner is the whole storage as one row.
        row, size = f.stack(2 * WORD, WORD), f.load_word(I64, storage, Storage.BYTES)
        f.store_word(f.binary("udiv", size, element_type(f, dtype, ElementType.SIZE)), row, 0)
        f.store_word(1, row, 1)
        whole = is_owner(f, descriptor)
        layout = f.select(whole, f.offset(descriptor, Descriptor.SIZES, I64), row)
        adopt, copy = Value(PTR, "@adopt_as_array"), Value(PTR, "@copy_as_tensor")
        make = f.select(f.compare("eq", host, Host.NUMPY), adopt, copy)
        made.set(f.call(make, PTR, storage, dtype, f.select(whole, rank, 1), layout))

        f.place(end)
        with f.when(is_set(f, made.get())):
            f.store_word(made.get(), storage, Block.OWNER)
            f.store_word(host, storage, Block.HOST)
        f.leave(made.get())


def _define_element(module: Module) -> None:
    with module.define("element_object", PTR, I64, I64, I64, PTR) as f:
        host, dtype, rank, element = f.parameters
        with f.when(f.compare("slt", rank, 0)):
            with f.when(f.compare("eq", dtype, DType.FLOAT64)):
                f.leave(f.call("PyFloat_FromDouble", PTR, f.load("double", element)))
            with f.when(f.compare("eq", dtype, DType.BOOL)):
                f.leave(f.call("PyBool_FromLong", PTR, f.load(I64, element)))
            f.leave(f.call("PyLong_FromLongLong", PTR, f.load(I64, element)))
        # A variable that is unset on the path taken is never read, so any object will do.
        with f.when(is_null(f, f.load_word(PTR, element, Descriptor.STORAGE))):
            f.leave(f.call("PyBool_FromLong", PTR, Value(I64, "0")))
        owner = f.call("owner_of", PTR, host, dtype, rank, element)
        leave_if(f, is_null(f, owner), NULL)
        with f.when(is_owner(f, element)):
            f.leave(f.call("Py_NewRef", PTR, owner))
        with f.when(f.compare("eq", host, Host.NUMPY)):
            f.leave(f.call("view_array", PTR, owner, dtype, rank, element))
        storage = f.load_word(PTR, element, Descriptor.STORAGE)
        f.leave(f.call("view_tensor", PTR, storage, dtype, rank, element))


def _define_results(module: Module) -> None:
    # Owners come first, since a view may be listed before the tensor that it is a view of.
    with module.define("make_owners", I1, I64, PTR) as f:
        host, results = f.parameters
        with (
            each_result(f, results) as result,
            f.when(f.compare("sge", result.rank, 0)),
            f.loop(0, result.length) as index,
        ):
            descriptor = result.element(f, index)
            storage = f.load_word(PTR, descriptor, Descriptor.STORAGE)
            with f.when(is_set(f, storage)), f.when(is_owner(f, descriptor)):
                owner = f.call("owner_of", PTR, host, result.dtype, result.rank, descriptor)
                leave_if(f, is_null(f, owner), 0)
        f.leave(1)

    # `(exit_code, *results)`, or null on failure.
    with module.define("result_tuple", PTR, PTR, I64, PTR) as f:
        context, exit_code, results = f.parameters
        host, failure = binding_word(f, context, Binding.HOST), f.label()
        leave_if(f, f.compare("eq", f.call("make_owners", I1, host, results), 0), NULL)
        items = f.call("PyTuple_New", PTR, f.add(f.load(I64, results), 1))
        leave_if(f, is_null(f, items), NULL)

        def put(setter: str, container: Value, index: Value | int, item: Value) -> None:
            f.jump_unless(is_set(f, item), failure)
            f.call(setter, I32, container, index, item)

        put("PyTuple_SetItem", items, 0, f.call("PyLong_FromLongLong", PTR, exit_code))
        with each_result(f, results) as result:
            place, onward = f.add(result.index, 1), f.label()
            kind = (host, result.dtype, result.rank)
            with f.when(result.is_list):
                members = f.call("PyList_New", PTR, result.length)
                put("PyTuple_SetItem", items, place, members)
                with f.loop(0, result.length) as index:
                    member = f.call("element_object", PTR, *kind, result.element(f, index))
                    put("PyList_SetItem", members, index, member)
                f.jump(onward)
            item = f.call("element_object", PTR, *kind, result.elements)
            put("PyTuple_SetItem", items, place, item)
            f.place(onward)
        f.leave(items)

        f.place(failure)
        f.call("Py_DecRef", VOID, items)
        f.leave(NULL)
