"""The memory of an instance, from which its calls take their temporaries, results and state.

A real-time caller cannot wait for `malloc`, so an instance keeps chunks from it and cuts blocks
from those. Free blocks merge with their neighbours, and wait in a bin for each power of two. Taking
or freeing one therefore needs a fixed number of steps.

A call that finds no block gets a chunk. When it ends, `make_room` gets one more, large enough for
later calls at its sizes: they also hold its results, and may take other branches.
"""

from __future__ import annotations

from enum import IntEnum

from lampwork.codegen.abi import ALIGNMENT, Storage
from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    NULL,
    PTR,
    VOID,
    Function,
    Module,
    Operand,
    Value,
    constant,
)
from lampwork.codegen.support.memory import ABSURD_BYTES, HEADER_BYTES
from lampwork.codegen.support.records import CALL_WORDS, Block, Call, is_null, is_set, leave_if
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.hints import hint, is_guardable
from lampwork.ir.loops.program import Define, Program, walk

_LEAST_CHUNK_BYTES = 64 << 10
# No more than this is set aside on an estimate alone, or touched before it is needed.
_MOST_GUESSED_BYTES = 64 << 20
# A block in a chunk has these two words for its neighbours. Its COUNT is zero while it is free.
_SPAN = Block.START  # Its bytes, header included. Zero in the marker that ends a chunk.
_SPAN_BEFORE = Block.HOST  # Zero at the start of a chunk.


class Heap(IntEnum):
    """An instance's words for its heap, which follow its context. All amounts are in bytes."""

    USED = CALL_WORDS
    USED_BEFORE = USED + 1  # When this call began.
    PEAK = USED + 2  # During this call.
    ROOM = USED + 3  # In the chunk that `make_room` got. Zero if it has proved too small.
    RESERVED = USED + 4  # What the caller has asked for besides.
    OCCUPIED = USED + 5  # A bit for each bin that is not empty.
    BINS = USED + 6


END = Heap.BINS + 64


def define(module: Module) -> None:
    """It builds on `support.memory`, whose storages are the chunks."""
    _define_bins(module)
    _define_chunks(module)
    _define_blocks(module)
    _define_make_room(module)


def estimate(program: Program) -> int:
    """The bytes that a typical call would take if it went down every branch and freed nothing."""
    defined = [s.buffer for s in walk(program.body) if isinstance(s, Define)]
    tensors = [x for x in (*program.parameters, *defined) if isinstance(x, Buffer)]
    # A size that depends on data is most often that of a selection from some other tensor.
    largest = max((hint(x.size) for x in tensors if is_guardable(x.size)), default=0)
    total = program.plan.arena_bytes
    for buffer in defined:
        if buffer not in program.plan.offsets:
            count = max(hint(buffer.size), 0 if is_guardable(buffer.size) else largest)
            total += count * buffer.dtype.itemsize + 2 * HEADER_BYTES
    return min(total, _MOST_GUESSED_BYTES)


def scaled_estimate(f: Function, program: Program, argument_bytes: Value) -> Value:
    """`estimate`, in proportion to the arguments of this call."""
    tensors = [x for x in program.parameters if isinstance(x, Buffer)]
    typical = sum(hint(tensor.size) * tensor.dtype.itemsize for tensor in tensors)
    if all(tensor.size.is_const for tensor in tensors) or not typical:
        return constant(I64, estimate(program))
    times = f.intrinsic("umin", f.binary("udiv", argument_bytes, typical), _MOST_GUESSED_BYTES)
    return f.intrinsic("umin", f.mul(f.add(times, 1), estimate(program)), _MOST_GUESSED_BYTES)


def _span(f: Function, block: Value) -> Value:
    return f.load_word(I64, block, _SPAN)


def _is_free(f: Function, block: Value) -> Value:
    return f.compare("eq", f.load_word(I64, block, Storage.COUNT), 0)


def _bin(f: Function, span: Operand) -> Value:
    """A block of 2**n bytes, up to twice that, waits in bin n."""
    return f.sub(63, f.call("llvm.ctlz.i64", I64, span, constant(I1, 0)))


def _bin_head(f: Function, heap: Value, bin: Value) -> Value:
    return f.offset(heap, f.add(bin, Heap.BINS), I64)


def _define_bins(module: Module) -> None:
    with module.define("enter_bin", VOID, PTR, PTR, I64) as f:
        heap, block, span = f.parameters
        f.store_word(0, block, Storage.COUNT)
        f.store_word(span, block, _SPAN)
        f.store_word(span, f.offset(block, span), _SPAN_BEFORE)
        bin = _bin(f, span)
        f.call("link_storage", VOID, _bin_head(f, heap, bin), block)
        occupied = f.load_word(I64, heap, Heap.OCCUPIED)
        f.store_word(f.binary("or", occupied, f.binary("shl", 1, bin)), heap, Heap.OCCUPIED)
        f.leave()

    with module.define("leave_bin", VOID, PTR, PTR) as f:
        heap, block = f.parameters
        f.call("unlink_storage", VOID, block)
        bin = _bin(f, _span(f, block))
        with f.when(is_null(f, f.load(PTR, _bin_head(f, heap, bin)))):
            occupied = f.load_word(I64, heap, Heap.OCCUPIED)
            f.store_word(f.binary("xor", occupied, f.binary("shl", 1, bin)), heap, Heap.OCCUPIED)
        f.leave()

    # The newest free block of about this span if it is enough, or else one from a higher bin.
    with module.define("find_block", PTR, PTR, I64) as f:
        heap, span = f.parameters
        bin = _bin(f, span)
        with f.when(is_set(f, near := f.load(PTR, _bin_head(f, heap, bin)))):
            leave_if(f, f.compare("uge", _span(f, near), span), near)
        higher = f.binary("and", f.load_word(I64, heap, Heap.OCCUPIED), f.binary("shl", -2, bin))
        leave_if(f, f.compare("eq", higher, 0), NULL)
        lowest = f.call("llvm.cttz.i64", I64, higher, constant(I1, 0))
        f.leave(f.load(PTR, _bin_head(f, heap, lowest)))


def _define_chunks(module: Module) -> None:
    with module.define("free_chunk", VOID, PTR) as f:
        f.call("unlink_storage", VOID, f.parameters[0])
        f.call("free", VOID, f.load_word(PTR, f.parameters[0], Block.START))
        f.leave()

    # Give back the chunks that are not in use, and get one that is a free block of this span.
    with module.define("add_chunk", PTR, PTR, I64) as f:
        heap, span = f.parameters
        f.store_word(0, heap, Heap.ROOM)
        following = f.variable(f.load_word(PTR, heap, Call.STORAGES))
        with f.forever() as end:
            f.jump_unless(is_set(f, chunk := following.get()), end)
            following.set(f.load_word(PTR, chunk, Block.NEXT))
            first = f.load_word(PTR, chunk, Storage.DATA)
            is_alone = f.compare("eq", _span(f, f.offset(first, _span(f, first))), 0)
            with f.when(f.binary("and", _is_free(f, first), is_alone)):
                f.call("leave_bin", VOID, heap, first)
                f.call("free_chunk", VOID, chunk)
        span = _aligned(f, span)
        chunk = f.call("allocate", PTR, heap, f.add(span, HEADER_BYTES))
        leave_if(f, is_null(f, chunk), NULL)
        block = f.load_word(PTR, chunk, Storage.DATA)
        f.store_word(0, block, _SPAN_BEFORE)
        f.store_word(1, marker := f.offset(block, span), Storage.COUNT)
        f.store_word(0, marker, _SPAN)
        f.call("enter_bin", VOID, heap, block, span)
        f.leave(block)


def _aligned(f: Function, size: Value) -> Value:
    return f.binary("and", f.add(size, ALIGNMENT - 1), -ALIGNMENT)


def _define_blocks(module: Module) -> None:
    with module.define("take_block", PTR, PTR, I64) as f:
        heap, size = f.parameters
        leave_if(f, f.compare("uge", size, ABSURD_BYTES), NULL)
        span, used = _aligned(f, f.add(size, HEADER_BYTES)), f.load_word(I64, heap, Heap.USED)
        found = f.variable(f.call("find_block", PTR, heap, span))
        with f.when(is_null(f, found.get()), rare=True):
            # Chunks grow with the heap, so that there are few of them.
            least = f.add(f.binary("lshr", used, 2), _LEAST_CHUNK_BYTES)
            found.set(f.call("add_chunk", PTR, heap, f.intrinsic("umax", span, least)))
            leave_if(f, is_null(f, found.get()), NULL)
        block = found.get()
        f.call("leave_bin", VOID, heap, block)
        with f.when(is_set(f, spare := f.sub(_span(f, block), span))):
            f.store_word(span, rest := f.offset(block, span), _SPAN_BEFORE)
            f.call("enter_bin", VOID, heap, rest, spare)
        f.store_word(span, block, _SPAN)
        f.store_word(1, block, Storage.COUNT)
        f.store_word(f.offset(block, HEADER_BYTES), block, Storage.DATA)
        f.store_word(size, block, Storage.BYTES)
        f.store_word(used := f.add(used, span), heap, Heap.USED)
        f.store_word(f.intrinsic("umax", used, f.load_word(I64, heap, Heap.PEAK)), heap, Heap.PEAK)
        f.leave(block)

    with module.define("return_block", VOID, PTR, PTR) as f:
        heap, block = f.parameters
        own = _span(f, block)
        f.store_word(f.sub(f.load_word(I64, heap, Heap.USED), own), heap, Heap.USED)
        start, merged = f.variable(block), f.variable(own)
        with f.when(_is_free(f, following := f.offset(block, own))):
            f.call("leave_bin", VOID, heap, following)
            merged.set(f.add(own, _span(f, following)))
        before = f.load_word(I64, block, _SPAN_BEFORE)
        previous = f.offset(block, f.sub(0, before))
        with f.when(is_set(f, before)), f.when(_is_free(f, previous)):
            f.call("leave_bin", VOID, heap, previous)
            start.set(previous)
            merged.set(f.add(merged.get(), before))
        f.call("enter_bin", VOID, heap, start.get(), merged.get())
        f.leave()


def _define_make_room(module: Module) -> None:
    with module.define("start_measuring", VOID, PTR) as f:
        (heap,) = f.parameters
        for field in (Heap.USED_BEFORE, Heap.PEAK):
            f.store_word(f.load_word(I64, heap, Heap.USED), heap, field)
        f.leave()

    # End a call, and say whether there is the room for more like it. Only a call at new sizes, or
    # one that has had to allocate already, may allocate here.
    with module.define("make_room", I1, PTR, I1, I64) as f:
        heap, has_new_sizes, estimated = f.parameters
        used, before, peak, room, reserved = (
            f.load_word(I64, heap, field)
            for field in (Heap.USED, Heap.USED_BEFORE, Heap.PEAK, Heap.ROOM, Heap.RESERVED)
        )
        f.call("start_measuring", VOID, heap)
        leave_if(f, f.binary("and", is_set(f, room), f.binary("xor", has_new_sizes, 1)), 1)
        # Twice what is taken leaves enough for the gaps between blocks.
        taken = f.mul(f.sub(peak, before), 2)
        wanted = f.add(f.add(used, taken), f.add(f.mul(estimated, 2), _LEAST_CHUNK_BYTES))
        leave_if(f, f.compare("uge", room, f.add(wanted, reserved)), 1)
        # Half as much again, so that sizes which creep upwards seldom come here.
        room = f.add(f.add(wanted, f.binary("lshr", wanted, 1)), reserved)
        block = f.call("add_chunk", PTR, heap, room)
        leave_if(f, is_null(f, block), 0)
        f.store_word(room, heap, Heap.ROOM)
        # The system provides a page when it is first touched, which had better be now.
        touched = f.add(f.intrinsic("umin", taken, _MOST_GUESSED_BYTES), reserved)
        f.call("memset", PTR, f.offset(block, HEADER_BYTES), constant(I32, 0), touched)
        f.leave(1)
