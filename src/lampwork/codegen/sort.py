"""A stable sort of 64-bit keys: a radix sort from the most significant end.

Each level finds the range that its keys really span, and scatters them into about as many buckets
as there are keys. That uses up at least four bits of the range, so there are at most sixteen
levels. Neighbouring buckets are then finished a vector at a time, by counting each key's rank.
"""

from __future__ import annotations

from lampwork.codegen.access import masked_load
from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    PTR,
    VOID,
    WORD,
    Function,
    Module,
    Operand,
    Value,
    constant,
    constant_vector,
    lanes_of,
    vector,
)

# Two copies of the keys, and one of the indices: `order` itself is the other.
SCRATCH_WORDS = 3

_NAME = "stable_order"
_LEAF = 16
# Scattering to more places than this at once misses the first-level cache.
_MAX_BITS = 10


def sort_function(module: Module) -> str:
    """The name of `void (ptr order, ptr keys, ptr scratch, i64 length)`, defined if need be.

    It fills `order` with the indices that put the signed `keys` in stable ascending order.
    """
    if _NAME not in module.functions:
        _define_entry(module)
    return _NAME


def range_function(module: Module) -> str:
    """The name of `void (ptr order, ptr keys, ptr indices, ptr spare_keys, ptr spare_indices,
    i64 length)`, which puts `indices` into `order` by their `keys` and spoils the other arrays."""
    if "order_range" not in module.functions:
        _define_leaf(module)
        _define_range(module)
    return "order_range"


def _copy(f: Function, destination: Value, source: Value, count: Value) -> None:
    f.call("memmove", PTR, destination, source, f.mul(count, WORD))


def _define_entry(module: Module) -> None:
    with module.define(_NAME, VOID, PTR, PTR, PTR, I64) as f:
        order, given, keys, length = f.parameters
        spare_keys, indices = f.offset(keys, length, I64), f.offset(keys, f.mul(length, 2), I64)
        with f.loop(0, length) as i:
            f.store_word(f.load_word(I64, given, i), keys, i)
            f.store_word(i, indices, i)
        f.call(range_function(module), VOID, order, keys, indices, spare_keys, order, length)
        f.leave()


def count_less(f: Function, lanes: Value, keys: Value, length: Operand) -> Value:
    """For each of the lanes, how many of the keys are less."""
    counts = f.variable(constant(lanes.type, 0))
    with f.loop(0, length) as i:
        less = f.compare("slt", f.splat(f.load_word(I64, keys, i), lanes_of(lanes.type)), lanes)
        counts.set(f.sub(counts.get(), f.convert("sext", less, lanes.type)))
    return counts.get()


def _define_leaf(module: Module) -> None:
    with module.define("order_leaf", VOID, PTR, PTR, PTR, I64) as f:
        order, keys, indices, length = f.parameters
        type, ranks, saved = vector(I64, _LEAF), f.stack(_LEAF * WORD), f.stack(_LEAF * WORD)
        mask = f.compare("slt", constant_vector(I64, range(_LEAF)), f.splat(length, _LEAF))
        f.store(masked_load(f, type, indices, mask), saved)  # `indices` may be `order`.
        f.store(count_less(f, masked_load(f, type, keys, mask), keys, length), ranks)
        # Keys that tie have one rank. Four bits for each rank count those already placed.
        placed = f.variable(0)
        with f.loop(0, length) as i:
            rank = f.load_word(I64, ranks, i)
            shift = f.mul(rank, 4)
            ties = f.binary("and", f.binary("lshr", placed.get(), shift), 15)
            placed.set(f.add(placed.get(), f.binary("shl", 1, shift)))
            f.store_word(f.load_word(I64, saved, i), order, f.add(rank, ties))
        f.leave()


def _bit_length(f: Function, value: Value) -> Value:
    return f.sub(64, f.call("llvm.ctlz.i64", I64, value, constant(I1, 0)))


def _define_range(module: Module) -> None:
    with module.define("order_range", VOID, PTR, PTR, PTR, PTR, PTR, I64) as f:
        order, keys, indices, spare_keys, spare_indices, length = f.parameters
        with f.when(f.compare("sle", length, _LEAF)):
            f.call("order_leaf", VOID, order, keys, indices, length)
            f.leave()

        first = f.load(I64, keys)
        lowest, highest = f.variable(first), f.variable(first)
        with f.loop(1, length) as i:
            key = f.load_word(I64, keys, i)
            lowest.set(f.intrinsic("smin", lowest.get(), key))
            highest.set(f.intrinsic("smax", highest.get(), key))
        least = lowest.get()
        span = f.sub(highest.get(), least)
        with f.when(f.compare("eq", span, 0)):
            _copy(f, order, indices, length)
            f.leave()

        bits = f.intrinsic("umin", f.sub(_bit_length(f, length), 1), _MAX_BITS)
        shift = f.intrinsic("usub.sat", _bit_length(f, span), bits)
        buckets = f.add(f.binary("lshr", span, shift), 1)
        # No larger than need be: the levels of a recursion then take about 50 KiB at worst.
        cursors = f.emit(PTR, f"alloca i64, {f.add(buckets, 1)}, align {WORD}")

        def advance(key: Value) -> Value:
            cursor = f.offset(cursors, f.binary("lshr", f.sub(key, least), shift), I64)
            before = f.load(I64, cursor)
            f.store(f.add(before, 1), cursor)
            return before

        f.call("memset", PTR, cursors, constant(I32, 0), f.mul(buckets, WORD))
        with f.loop(0, length) as i:
            advance(f.load_word(I64, keys, i))
        total = f.variable(0)
        with f.loop(0, buckets) as bucket:
            count = f.load_word(I64, cursors, bucket)
            f.store_word(total.get(), cursors, bucket)
            total.set(f.add(total.get(), count))
        with f.loop(0, length) as i:
            key = f.load_word(I64, keys, i)
            place = advance(key)
            f.store_word(key, spare_keys, place)
            f.store_word(f.load_word(I64, indices, i), spare_indices, place)

        # Each cursor is now its bucket's end. A group is one bucket, or as many as fit in a leaf;
        # a last bucket that fits with nothing closes the last group.
        f.store_word(f.add(length, _LEAF + 1), cursors, buckets)
        group_start, group_end = f.variable(0), f.variable(0)
        with f.loop(0, f.add(buckets, 1)) as bucket:
            start, end, following = (
                group_start.get(),
                group_end.get(),
                f.load_word(I64, cursors, bucket),
            )
            with f.when(f.compare("sgt", f.sub(following, start), _LEAF)):
                arrays = (order, spare_keys, spare_indices, keys, indices)
                parts = [f.offset(array, start, I64) for array in arrays]
                f.call("order_range", VOID, *parts, f.sub(end, start))
                group_start.set(end)
            group_end.set(following)
        f.leave()
