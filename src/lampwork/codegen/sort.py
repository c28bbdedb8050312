"""A stable sort of 64-bit keys: a radix sort from the most significant end.

Each level finds the range that its keys really span, and scatters them into about as many buckets
as there are keys. That uses up at least four bits of the range, so there are at most sixteen
levels. Neighbouring buckets are then finished a vector at a time, by counting each key's rank.
"""

from __future__ import annotations

from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    PTR,
    VOID,
    WORD,
    Function,
    Module,
    Value,
    constant,
    vector,
)
from lampwork.codegen.target import Target

# Two copies of the keys, and one of the indices: `order` itself is the other.
SCRATCH_WORDS = 3

_NAME = "stable_order"
_LEAF = 16
# Scattering to more places than this at once misses the first-level cache.
_MAX_BITS = 10


def sort_function(module: Module, target: Target) -> str:
    """The name of `void (ptr order, ptr keys, ptr scratch, i64 length)`, defined if need be.

    It fills `order` with the indices that put the signed `keys` in stable ascending order.
    """
    if _NAME not in module.functions:
        _define_leaf(module)
        _define_range(module)
        _define_entry(module)
    return _NAME


def _copy(f: Function, destination: Value, source: Value, count: Value) -> None:
    f.call("memmove", PTR, destination, source, f.mul(count, WORD))


def _define_entry(module: Module) -> None:
    with module.define(_NAME, VOID, PTR, PTR, PTR, I64) as f:
        order, given, scratch, length = f.parameters
        # A leaf reads a whole vector of keys, so something of ours must follow the last one.
        short = f.compare("sle", length, _LEAF)
        keys = f.select(short, f.stack(SCRATCH_WORDS * _LEAF * WORD), scratch)
        spare_keys, indices = f.offset(keys, length, I64), f.offset(keys, f.mul(length, 2), I64)
        with f.loop(0, length) as i:
            f.store_word(f.load_word(I64, given, i), keys, i)
            f.store_word(i, indices, i)
        f.call("order_range", VOID, order, keys, indices, spare_keys, order, length)
        f.leave()


def _define_leaf(module: Module) -> None:
    with module.define("order_leaf", VOID, PTR, PTR, PTR, I64) as f:
        order, keys, indices, length = f.parameters
        saved = f.stack(_LEAF * WORD)  # `indices` may be `order`.
        _copy(f, saved, indices, length)
        others = f.emit(vector(I64, _LEAF), f"freeze {f.load(vector(I64, _LEAF), keys, WORD)}")

        def first_lanes(count: Value) -> Value:
            return f.sub(f.binary("shl", 1, count), 1)

        def lanes_where(predicate: str, key: Value) -> Value:
            bits = f.convert("bitcast", f.compare(predicate, others, key), f"i{_LEAF}")
            return f.convert("zext", bits, I64)

        with f.loop(0, length) as i:
            key = f.splat(f.load_word(I64, keys, i), _LEAF)
            less = f.binary("and", lanes_where("slt", key), first_lanes(length))
            earlier_ties = f.binary("and", lanes_where("eq", key), first_lanes(i))
            rank = f.intrinsic("ctpop", f.binary("or", less, earlier_ties))
            f.store_word(f.load_word(I64, saved, i), order, rank)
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
        cursors = f.stack(((1 << _MAX_BITS) + 1) * WORD)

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
