"""Loads and stores of whole vectors, whatever their stride, and of the masked tail."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lampwork.codegen.builder import (
    I1,
    I8,
    I32,
    VOID,
    Function,
    Value,
    constant,
    constant_vector,
    element_of,
    lanes_of,
    mangle,
    vector,
)
from lampwork.codegen.scalar import memory_type
from lampwork.codegen.target import Target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Var


@dataclass(frozen=True, slots=True)
class Lanes:
    """One step of a vectorised axis. Lanes outside `mask`, if there is one, touch no memory."""

    axis: Var
    count: int
    first: Value
    mask: Value | None = None
    active: int = 0  # How many lanes the mask lets through, if that is a constant.
    left: Value | None = None  # If it is not, how many steps of the axis are left.


def from_memory(function: Function, value: Value, dtype: DType) -> Value:
    return function.compare("ne", value, 0) if dtype is DType.BOOL else value


def to_memory(function: Function, value: Value) -> Value:
    if element_of(value.type) != I1:
        return value
    return function.convert("zext", value, vector(I8, lanes_of(value.type)))


def load_run(function: Function, pointer: Value, dtype: DType, lanes: Lanes) -> Value:
    """Consecutive elements."""
    type = vector(memory_type(dtype), lanes.count)
    if lanes.mask is None:
        return function.load(type, pointer)
    return masked_load(function, type, pointer, lanes.mask)


def first_lanes(function: Function, active: Value, count: int) -> Value:
    """A mask of `count` lanes that lets the first `active` through."""
    bound = function.splat(function.convert("trunc", active, I32), count)
    return function.compare("slt", constant_vector(I32, range(count)), bound)


def masked_load(
    function: Function, type: str, pointer: Value, mask: Value, others: Value | None = None
) -> Value:
    name = f"llvm.masked.load.{mangle(type)}.p0"
    return function.call(name, type, pointer, mask, others or constant(type, 0))


def load_clamped(
    function: Function, pointer: Value, dtype: DType, count: int, last: Value
) -> Value:
    """Consecutive elements, of which that at offset `last` stands for all those after it."""
    element = memory_type(dtype)
    final = function.load(element, function.offset(pointer, last, element))
    before = function.call("llvm.smax.i64", last.type, last, constant(last.type, 0))
    mask = first_lanes(function, before, count)
    return masked_load(
        function, vector(element, count), pointer, mask, function.splat(final, count)
    )


def load_strided(function: Function, pointer: Value, dtype: DType, count: int, step: int) -> Value:
    """Every `step`th element, by loading all that lies between the first and the last."""
    element = memory_type(dtype)
    type = vector(element, count)
    if step == -1:
        run = function.load(type, function.offset(pointer, 1 - count, element))
        return function.shuffle(run, range(count - 1, -1, -1))
    end = (count - 1) * step + 1
    starts = [min(n * count, end - count) for n in range(step)]
    runs = [function.load(type, function.offset(pointer, s, element)) for s in starts]
    owners = [min(lane * step // count, step - 1) for lane in range(count)]
    picks = [n * count + lane * step - starts[n] for lane, n in enumerate(owners)]
    return function.shuffle(concatenate(function, runs), picks)


def load_transposed(
    function: Function, starts: Sequence[Value], dtype: DType, length: int, register: int
) -> list[Value]:
    """`length` adjacent elements from each lane's address, as one vector for each of them.

    Shuffles are cheap only within 128 bits, so the loads themselves fill a register's parts.
    """
    if len(starts) > register:
        halves = [
            load_transposed(function, starts[n : n + register], dtype, length, register)
            for n in range(0, len(starts), register)
        ]
        return [concatenate(function, parts) for parts in zip(*halves, strict=True)]
    element, count = memory_type(dtype), len(starts)
    side = min(16 // max(dtype.itemsize, 4), length, count)
    columns: list[Value] = []
    for offset in range(0, length, side):
        rows = [
            function.load(
                vector(element, side), function.offset(start, offset, element), dtype.itemsize
            )
            for start in starts
        ]
        square = [concatenate(function, rows[n::side]) for n in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(square[: side // 2], square[side // 2 :], strict=True)
            square = [
                function.shuffle(a, _zipped(count, side, half), b)
                for a, b in pairs
                for half in (0, 1)
            ]
        columns += square
    return columns


def load_records(
    function: Function, pointer: Value, dtype: DType, count: int, length: int, register: int
) -> list[Value]:
    """`count` records that lie end to end, as one vector for each of their `length` elements.

    Each round parts the even elements from the odd, which AVX-512 does in one shuffle a register.
    """
    element, width = memory_type(dtype), min(register, count)
    starts = range(0, count * length, width)
    runs = [
        function.load(vector(element, width), function.offset(pointer, n, element)) for n in starts
    ]
    if length.bit_count() > 1:
        groups = [concatenate(function, runs[n : n + length]) for n in range(0, len(runs), length)]
        picks = (range(field, length * width, length) for field in range(length))
        return [concatenate(function, [function.shuffle(x, p) for x in groups]) for p in picks]
    for _ in range(length.bit_length() - 1):
        pairs = list(zip(runs[::2], runs[1::2], strict=True))
        runs = [function.shuffle(a, range(n, 2 * width, 2), b) for n in (0, 1) for a, b in pairs]
    each = count // width
    return [concatenate(function, runs[n : n + each]) for n in range(0, len(runs), each)]


def store_records(function: Function, values: Sequence[Value], pointer: Value, width: int) -> None:
    """The reverse of `load_records`, for a power of two."""
    count = lanes_of(values[0].type)
    runs = [run for value in values for run in split(function, value, width, count)]
    for _ in range(len(values).bit_length() - 1):
        pairs = zip(runs[: len(runs) // 2], runs[len(runs) // 2 :], strict=True)
        runs = [
            function.shuffle(a, _zipped(width, width, half), b) for a, b in pairs for half in (0, 1)
        ]
    for n, run in enumerate(runs):
        function.store(run, function.offset(pointer, n * width, element_of(run.type)))


def _zipped(count: int, side: int, half: int) -> list[int]:
    """The lanes that interleave two vectors' low or high halves, in each group of `side`."""
    return [
        lane - lane % side + half * side // 2 + lane % side // 2 + lane % 2 * count
        for lane in range(count)
    ]


def prefetch(function: Function, pointer: Value) -> None:
    """Start reading a line of data into the second-level cache. No address is invalid."""
    reading, locality, data = (constant(I32, number) for number in (0, 2, 1))
    function.call("llvm.prefetch.p0", VOID, pointer, reading, locality, data)


def store_run(
    function: Function, target: Target, value: Value, pointer: Value, dtype: DType, lanes: Lanes
) -> None:
    """Consecutive elements. Without AVX-512 a masked store costs tens of cycles, so a tail is
    stored in powers of two instead."""
    element, width = memory_type(dtype), target.vector_bytes // dtype.itemsize
    if lanes.mask is None and lanes.count > width:
        # Only volatile stores keep their order, and a stream written out of order is slower.
        for n, part in enumerate(split(function, value, width, lanes.count)):
            place = function.offset(pointer, n * width, element)
            function.emit(VOID, f"store volatile {part}, {place}, align 1")
    elif lanes.mask is None:
        function.store(value, pointer)
    elif lanes.left is None:
        start = 0
        while start < lanes.active:
            stop = start + (1 << (lanes.active - start).bit_length() - 1)
            part = function.shuffle(value, range(start, stop))
            function.store(part, function.offset(pointer, start, element))
            start = stop
    elif target.vector_bytes == 64:
        name = f"llvm.masked.store.{mangle(value.type)}.p0"
        function.call(name, VOID, value, pointer, lanes.mask)
    else:
        _store_first(function, value, pointer, lanes.left)


def _store_first(f: Function, value: Value, pointer: Value, count: Value) -> None:
    """The first `count` lanes, or all of them if there are no more."""
    size, end = lanes_of(value.type), f.label()
    with f.when(f.compare("sge", count, size)):
        f.store(value, pointer)
        f.jump(end)
    while size := size // 2:
        low, high = (f.shuffle(value, range(n, n + size)) for n in (0, size))
        rest, step = f.variable(low), f.binary("and", count, size)
        with f.when(f.compare("ne", step, 0)):
            f.store(low, pointer)
            rest.set(high)
        value, pointer = rest.get(), f.offset(pointer, step, element_of(value.type))
    f.place(end)


def store_interleaved(function: Function, values: Sequence[Value], pointer: Value) -> None:
    """Lane 0 of each value, then lane 1 of each, and so on."""
    count = lanes_of(values[0].type)
    whole = concatenate(function, values)
    picks = [n * count + lane for lane in range(count) for n in range(len(values))]
    for start in range(0, len(picks), count):
        run = function.shuffle(whole, picks[start : start + count])
        function.store(run, function.offset(pointer, start, element_of(run.type)))


def concatenate(function: Function, values: Sequence[Value]) -> Value:
    """Equal vectors end to end, the last repeated up to a power of two."""
    values = list(values)
    while len(values) > 1:
        values += values[-1:] * (len(values) % 2)
        both = range(2 * lanes_of(values[0].type))
        values = [
            function.shuffle(a, both, b) for a, b in zip(values[::2], values[1::2], strict=True)
        ]
    return values[0]


def split(function: Function, value: Value, width: int, count: int) -> list[Value]:
    """`count` lanes in vectors of `width`. A scalar stands for itself in every lane."""
    if lanes_of(value.type) in (1, width):
        return [function.splat(value, width)] * (count // width)
    return [function.shuffle(value, range(n, n + width)) for n in range(0, count, width)]


def assemble(function: Function, scalars: Sequence[Value], count: int = 0) -> Value:
    """A vector of the scalars, filled up to `count` lanes with zeros."""
    type = vector(scalars[0].type, count or len(scalars))
    result = Value(type, "zeroinitializer")
    for lane, scalar in enumerate(scalars):
        result = function.emit(type, f"insertelement {result}, {scalar}, {I32} {lane}")
    return result
