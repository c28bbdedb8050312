"""Aligned blocks from malloc, with a bounded cache of the big ones.

A call links the storages that it allocates into a list, and frees what is left on it at the end.
So only the thread that runs the call may allocate and free for it.
"""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen.abi import ALIGNMENT, Storage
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
from lampwork.codegen.support.interface import KEPT_RESULT_BYTES
from lampwork.codegen.support.records import (
    BLOCK_WORDS,
    Block,
    Call,
    ElementType,
    address,
    element_type,
    is_null,
    is_set,
    leave_if,
)
from lampwork.codegen.target import Target

HEADER_BYTES = BLOCK_WORDS * WORD
# From about here, malloc gives freed memory back to the system, and each page faults anew.
BIG_BYTES = 64 << 10
CACHED_BLOCKS = 32
CACHED_BYTES = 512 << 20
HUGE_PAGE_BYTES = 2 << 20
_LARGEST_PAGE_BYTES = 64 << 10
ABSURD_BYTES = 1 << 47
# A cached block serves for a request up to this many times smaller, so that when sizes vary from
# call to call, the cache does not hold a set of blocks for each.
_SLACK = 4


class Cache(IntEnum):
    """A thread that finds the cache busy goes to malloc instead, so nobody ever waits."""

    BUSY = 0
    COUNT = 1
    BYTES = 2
    BLOCKS = 3  # Oldest first.


def define(module: Module, target: Target) -> None:
    cache = module.words("block_cache", Cache.BLOCKS + CACHED_BLOCKS + 1)
    _define_cache(module, cache)
    _define_blocks(module, cache, target)
    _define_storages(module)


def _capacity(f: Function, size: Value) -> Value:
    """A big size rounded up to one of eight steps in each doubling, so that near sizes match."""
    zeros = f.call("llvm.ctlz.i64", I64, size, constant(I1, 0))
    slack = f.binary("lshr", -1, f.add(zeros, 4))
    return f.binary("and", f.add(size, slack), f.binary("xor", slack, -1))


def _capacity_of(f: Function, block: Value) -> Value:
    """It is kept in the first word of what malloc returned."""
    return f.load(I64, f.load_word(PTR, block, Block.START))


def _evict(f: Function, index: Operand) -> None:
    f.call("free", VOID, f.load_word(PTR, f.call("uncache", PTR, index), Block.START))


def _try_lock(f: Function, cache: Value) -> Value:
    return f.compare("eq", f.update_atomic("xchg", f.offset(cache, Cache.BUSY, I64), 1), 0)


def _unlock(f: Function, cache: Value) -> None:
    f.store_atomic(0, f.offset(cache, Cache.BUSY, I64), "release")


def _define_cache(module: Module, cache: Value) -> None:
    with module.define("uncache", PTR, I64) as f:
        (index,) = f.parameters
        place = f.offset(cache, f.add(index, Cache.BLOCKS), I64)
        block = f.load(PTR, place)
        count = f.sub(f.load_word(I64, cache, Cache.COUNT), 1)
        f.call("memmove", PTR, place, f.offset(place, WORD), f.mul(f.sub(count, index), WORD))
        f.store_word(count, cache, Cache.COUNT)
        total = f.load_word(I64, cache, Cache.BYTES)
        f.store_word(f.sub(total, _capacity_of(f, block)), cache, Cache.BYTES)
        f.leave(block)

    # The least block that is large enough, and of those the newest. Failing that, the nearest
    # smaller one is freed, since the block about to be made will serve in its place.
    with module.define("take_cached", PTR, I64) as f:
        (wanted,) = f.parameters
        leave_if(f, f.binary("xor", _try_lock(f, cache), 1), NULL)
        above, below = (
            f.variable(f.mul(wanted, _SLACK)),
            f.variable(f.binary("udiv", wanted, _SLACK)),
        )
        taken, outgrown, found = f.variable(-1), f.variable(-1), f.variable(NULL)
        with f.loop(0, f.load_word(I64, cache, Cache.COUNT)) as index:
            capacity = _capacity_of(f, f.load_word(PTR, cache, f.add(index, Cache.BLOCKS)))
            for nearest, chosen, side, nearer in (
                (above, taken, "uge", "ule"),
                (below, outgrown, "ult", "uge"),
            ):
                with (
                    f.when(f.compare(side, capacity, wanted)),
                    f.when(f.compare(nearer, capacity, nearest.get())),
                ):
                    nearest.set(capacity)
                    chosen.set(index)
        with f.when(f.compare("sge", taken.get(), 0)):
            found.set(f.call("uncache", PTR, taken.get()))
            outgrown.set(-1)
        with f.when(f.compare("sge", outgrown.get(), 0)):
            _evict(f, outgrown.get())
        _unlock(f, cache)
        f.leave(found.get())

    with module.define("keep_cached", I1, PTR) as f:
        (block,) = f.parameters
        capacity = _capacity_of(f, block)
        with f.when(f.compare("ule", capacity, CACHED_BYTES)), f.when(_try_lock(f, cache)):
            with f.forever() as roomy:
                count = f.load_word(I64, cache, Cache.COUNT)
                total = f.add(f.load_word(I64, cache, Cache.BYTES), capacity)
                crowded = f.compare("eq", count, CACHED_BLOCKS)
                f.jump_unless(f.binary("or", crowded, f.compare("ugt", total, CACHED_BYTES)), roomy)
                _evict(f, 0)
            f.store_word(block, cache, f.add(count, Cache.BLOCKS))
            f.store_word(f.add(count, 1), cache, Cache.COUNT)
            f.store_word(total, cache, Cache.BYTES)
            _unlock(f, cache)
            f.leave(1)
        f.leave(0)

    with module.define("empty_cache", VOID) as f:
        with f.when(_try_lock(f, cache)):
            with f.loop(0, f.load_word(I64, cache, Cache.COUNT)):
                _evict(f, 0)
            _unlock(f, cache)
        f.leave()


def _align(f: Function, pointer: Value, alignment: int) -> Value:
    return f.offset(pointer, f.binary("and", f.sub(0, address(f, pointer)), alignment - 1))


def _malloc_block(f: Function, capacity: Value) -> Value:
    start = f.call("malloc", PTR, f.add(capacity, WORD + HEADER_BYTES + ALIGNMENT))
    leave_if(f, is_null(f, start), NULL)
    f.store(capacity, start)
    data = _align(f, f.offset(start, WORD + HEADER_BYTES), ALIGNMENT)
    block = f.offset(data, -HEADER_BYTES)
    f.store_word(start, block, Block.START)
    f.store_word(data, block, Storage.DATA)
    return block


def _define_blocks(module: Module, cache: Value, target: Target) -> None:
    with module.define("new_big_block", PTR, I64) as f:
        (size,) = f.parameters
        leave_if(f, f.compare("uge", size, ABSURD_BYTES), NULL)
        capacity = _capacity(f, size)
        cached = f.call("take_cached", PTR, capacity)
        with f.when(is_set(f, cached)):
            f.store_word(size, cached, Storage.BYTES)
            f.leave(cached)
        block = _malloc_block(f, capacity)
        with f.when(f.compare("uge", size, 2 * HUGE_PAGE_BYTES)):
            pages = _align(f, block, _LARGEST_PAGE_BYTES)
            target.system.advise_huge_pages(f, pages, f.sub(capacity, _LARGEST_PAGE_BYTES))
        f.store_word(size, block, Storage.BYTES)
        f.leave(block)

    with module.define("new_block", PTR, I64) as f:
        (size,) = f.parameters
        with f.when(f.compare("uge", size, BIG_BYTES), rare=True):
            f.leave(f.call("new_big_block", PTR, size))
        block = _malloc_block(f, size)
        f.store_word(size, block, Storage.BYTES)
        f.leave(block)

    with module.define("free_block", VOID, PTR) as f:
        (block,) = f.parameters
        with f.when(f.compare("uge", f.load_word(I64, block, Storage.BYTES), BIG_BYTES), rare=True):
            leave_if(f, f.call("keep_cached", I1, block))
        f.call("free", VOID, f.load_word(PTR, block, Block.START))
        f.leave()

    # Whoever drops a result expects its memory back, so less is kept of those than of temporaries.
    with module.define("free_result", VOID, PTR) as f:
        (block,) = f.parameters
        total = f.add(f.load_word(I64, cache, Cache.BYTES), _capacity_of(f, block))
        with f.when(f.compare("ugt", total, KEPT_RESULT_BYTES), rare=True):
            f.call("free", VOID, f.load_word(PTR, block, Block.START))
            f.leave()
        f.call("free_block", VOID, block)
        f.leave()


def _define_storages(module: Module) -> None:
    with module.define("allocate", PTR, PTR, I64) as f:
        context, size = f.parameters
        block = f.call("new_block", PTR, size)
        leave_if(f, is_null(f, block), NULL)
        f.store_word(1, block, Storage.COUNT)
        f.store_word(NULL, block, Block.OWNER)
        f.call("link_storage", VOID, f.offset(context, Call.STORAGES, I64), block)
        f.leave(block)

    with module.define("link_storage", VOID, PTR, PTR) as f:
        head, block = f.parameters
        following = f.load(PTR, head)
        f.store_word(following, block, Block.NEXT)
        f.store_word(head, block, Block.LINK)
        f.store(block, head)
        with f.when(is_set(f, following)):
            f.store_word(f.offset(block, Block.NEXT, I64), following, Block.LINK)
        f.leave()

    with module.define("unlink_storage", VOID, PTR) as f:
        (block,) = f.parameters
        following, link = f.load_word(PTR, block, Block.NEXT), f.load_word(PTR, block, Block.LINK)
        f.store(following, link)
        with f.when(is_set(f, following)):
            f.store_word(link, following, Block.LINK)
        f.leave()

    # The bytes in a dense tensor of this dtype, rank and sizes; an absurd number on overflow.
    with module.define("dense_bytes", I64, I64, I64, PTR) as f:
        dtype, rank, sizes = f.parameters
        total = f.variable(element_type(f, dtype, ElementType.SIZE))
        with f.loop(0, rank) as dim:
            size = f.load_word(I64, sizes, dim)
            leave_if(f, f.compare("slt", size, 0), ABSURD_BYTES)
            product = f.mul(f.convert("zext", total.get(), "i128"), f.convert("zext", size, "i128"))
            total.set(f.convert("trunc", f.intrinsic("umin", product, ABSURD_BYTES), I64))
        f.leave(total.get())
