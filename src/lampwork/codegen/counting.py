"""The functions that a program's driver uses to count storage and to keep lists."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.codegen.abi import Context, Descriptor, List, Storage
from lampwork.codegen.builder import (
    I1,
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
from lampwork.ir.loops.program import SMALL_BYTES

_FIRST_CAPACITY_BYTES = 512


def service(
    function: Function, context: Value, which: Context, result: str, *args: Operand
) -> Value:
    return function.call(function.load_word(PTR, context, which), result, context, *args)


def _helper(result: str, *parameters: str) -> Callable[[Callable[..., None]], Callable[..., Value]]:
    """Make a call to the function that a template writes, adding it to the module when needed."""

    def decorate(template: Callable[..., None]) -> Callable[..., Value]:
        def call(caller: Function, *args: Operand) -> Value:
            module: Module = caller.module
            if template.__name__ not in module.functions:
                with module.define(template.__name__, result, *parameters) as function:
                    template(function, *function.parameters)
            return caller.call(template.__name__, result, *args)

        return call

    return decorate


@_helper(VOID, PTR)
def retain(f: Function, storage: Value) -> None:
    with f.when(f.compare("ne", storage, NULL)):
        f.store_word(f.add(f.load_word(I64, storage, Storage.COUNT), 1), storage, Storage.COUNT)
    f.leave()


@_helper(VOID, PTR, PTR)
def release(f: Function, context: Value, storage: Value) -> None:
    with f.when(f.compare("ne", storage, NULL)):
        count = f.sub(f.load_word(I64, storage, Storage.COUNT), 1)
        f.store_word(count, storage, Storage.COUNT)
        with f.when(f.compare("eq", count, 0)):
            service(f, context, Context.FREE, VOID, storage)
    f.leave()


@_helper(VOID, PTR, PTR, PTR)
def retire(f: Function, context: Value, spares: Value, storage: Value) -> None:
    """Give up a storage, but keep a small one among two `spares`, the older first. A tensor that
    is carried round a loop is still in use on the next trip, and is free on the one after."""
    with f.when(f.compare("eq", storage, NULL)):
        f.leave()
    with f.when(f.compare("sgt", f.load_word(I64, storage, Storage.BYTES), SMALL_BYTES)):
        release(f, context, storage)
        f.leave()
    older = f.load_word(PTR, spares, 0)
    f.store_word(f.load_word(PTR, spares, 1), spares, 0)
    f.store_word(storage, spares, 1)
    release(f, context, older)
    f.leave()


@_helper(PTR, PTR, PTR, I64)
def revive(f: Function, context: Value, spares: Value, size: Value) -> None:
    """The older spare, if it has this size and nothing else holds it; or else a new storage."""
    older = f.load_word(PTR, spares, 0)
    with (
        f.when(f.compare("ne", older, NULL)),
        f.when(f.compare("eq", f.load_word(I64, older, Storage.COUNT), 1)),
        f.when(f.compare("eq", f.load_word(I64, older, Storage.BYTES), size)),
    ):
        f.store_word(NULL, spares, 0)
        f.leave(older)
    f.leave(service(f, context, Context.ALLOCATE, PTR, size))


def element(f: Function, items: Value, index: Operand, width: Operand) -> Value:
    return f.offset(f.load_word(PTR, items, List.DATA), f.mul(index, width), I64)


def _move(f: Function, target: Value, source: Value, words: Value) -> None:
    f.call("llvm.memmove.p0.p0.i64", VOID, target, source, f.mul(words, WORD), constant(I1, 0))


@_helper(PTR, PTR, PTR, I64, I64)
def open_gap(f: Function, context: Value, items: Value, index: Value, width: Value) -> None:
    """Make room for an element at `index`, and return it; null if there is no memory."""
    length, old = f.load_word(I64, items, List.LENGTH), f.load_word(PTR, items, List.STORAGE)
    capacity = f.variable(0)
    with f.when(f.compare("ne", old, NULL)):
        capacity.set(f.load_word(I64, old, Storage.BYTES))
    needed = f.mul(f.mul(f.add(length, 1), width), WORD)
    with f.when(f.compare("sgt", needed, capacity.get())):
        size = f.add(f.mul(needed, 2), _FIRST_CAPACITY_BYTES)
        new = service(f, context, Context.ALLOCATE, PTR, size)
        with f.when(f.compare("eq", new, NULL)):
            f.leave(NULL)
        data = f.load_word(PTR, new, Storage.DATA)
        _move(f, data, f.load_word(PTR, items, List.DATA), f.mul(length, width))
        f.store_word(data, items, List.DATA)
        f.store_word(new, items, List.STORAGE)
        release(f, context, old)
    gap = element(f, items, index, width)
    with f.when(f.compare("slt", index, length)):
        _move(f, f.offset(gap, width, I64), gap, f.mul(f.sub(length, index), width))
    f.store_word(f.add(length, 1), items, List.LENGTH)
    f.leave(gap)


@_helper(VOID, PTR, I64, I64)
def close_gap(f: Function, items: Value, index: Value, width: Value) -> None:
    length = f.sub(f.load_word(I64, items, List.LENGTH), 1)
    gap = element(f, items, index, width)
    _move(f, gap, f.offset(gap, width, I64), f.mul(f.sub(length, index), width))
    f.store_word(length, items, List.LENGTH)
    f.leave()


def holds_tensors(width: int) -> bool:
    return width > 1


def forget_list(f: Function, items: Value) -> None:
    for field in List:
        f.store_word(0, items, field)


@_helper(VOID, PTR, PTR, I64)
def clear_list(f: Function, context: Value, items: Value, width: Value) -> None:
    with f.when(f.compare("sgt", width, 1)), f.loop(0, f.load_word(I64, items, List.LENGTH)) as n:
        release(f, context, f.load_word(PTR, element(f, items, n, width), Descriptor.STORAGE))
    release(f, context, f.load_word(PTR, items, List.STORAGE))
    forget_list(f, items)
    f.leave()
