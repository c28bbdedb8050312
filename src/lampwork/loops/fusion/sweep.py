"""Fuses producers into their consumers, in one sweep from the end of each block to its start.

A temporary is computed where it is read if that repeats little work, or once for each row if its
readers share rows. Otherwise it gets a kernel, which joins the next one if they walk memory alike.
A `cat` is fused by cutting the reader's loop where the parts meet.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from lampwork.ir.expr import Expr
from lampwork.ir.expr.buffers import Buffer, Load, load, loads_in
from lampwork.ir.loops.program import (
    Define,
    Kernel,
    Program,
    Statement,
    Update,
    buffers_read,
    buffers_written,
    nested_blocks,
)
from lampwork.loops.analysis.aliases import Aliases
from lampwork.loops.fusion.inlining import (
    ROUND_TRIP,
    Refusal,
    cut,
    element,
    evaluations,
    rows,
    split_for_reshape,
    worth_repeating,
)
from lampwork.loops.fusion.nest import MOST_OPERATIONS, Nest
from lampwork.loops.fusion.producers import Producer, find_producers
from lampwork.loops.kernels import MOST_STORES, aligned, extents, kernels_of, replace_parts

_MOST_PIECES = 16


def fuse(program: Program) -> None:
    program.body = Sweep(Aliases(program)).run(program.body)


class Sweep:
    def __init__(self, aliases: Aliases) -> None:
        self.aliases = aliases
        self.later: list[Nest | Statement] = []  # Last first.
        self.readers: dict[Buffer, dict[Nest, None]] = defaultdict(dict)
        self.pinned: dict[Buffer, str] = {}
        # What the block uses of the memory defined outside it, once it has been swept.
        self.read: dict[Buffer, None] = {}
        self.written: dict[Buffer, None] = {}
        self.next_write: dict[object, int] = {}  # By what `Aliases.written` calls the memory.

    def run(self, block: list[Statement]) -> list[Statement]:
        producers = find_producers(block)
        for position, statement in reversed(list(enumerate(block))):
            if isinstance(statement, Update):
                self.pinned[statement.buffer] = "it is written in place afterwards"
                for nest in self.add_kernels(statement, position, ""):
                    self.next_write[self.aliases.written(statement)] = nest.position
            elif not isinstance(statement, Define):
                self.add_barrier(statement, position)
            elif statement.buffer in self.pinned or self.consumers(statement.buffer):
                if statement.buffer.is_kept:
                    self.pinned.setdefault(statement.buffer, "its operator asks for that")
                producer = producers.get(statement.buffer)
                try:
                    self.fuse(statement, producer)
                except Refusal as reason:
                    # Sharing a kernel would stop it from being its product's epilogue.
                    is_alone = bool(statement.buffer.is_kept and producer and producer.contracts)
                    self.materialise(statement, position, str(reason), is_alone)
        result: list[Statement] = []
        for item in reversed(self.later):
            if isinstance(item, Nest):
                result += [Define(buffer, []) for buffer in item.allocates]
                result += [part.settle() for part in _leaves(item)]
            else:
                result.append(item)
        for statement in result:
            self.read |= buffers_read(statement)
            self.written |= dict.fromkeys(buffers_written(statement))
        for define in (statement for statement in result if isinstance(statement, Define)):
            self.read.pop(define.buffer, None)
            del self.written[define.buffer]
        return result

    def add_barrier(self, statement: Statement, position: int) -> None:
        read, written = buffers_read(statement), dict.fromkeys(buffers_written(statement))
        for nested in nested_blocks(statement):
            inner = Sweep(self.aliases)
            nested[:] = inner.run(nested)
            read, written = read | inner.read, written | inner.written
        reason = _PINNED_BY.get(type(statement).__name__, "it is needed outside this block")
        self.pinned.update(dict.fromkeys(read | written, reason))
        self.next_write.update(dict.fromkeys(map(self.aliases.group, written), position))
        self.read |= read
        self.written |= written
        self.later.append(statement)

    def materialise(self, define: Define, position: int, reason: str, is_alone: bool) -> None:
        if self.add_kernels(define, position, reason, is_alone):
            last = self.later[-1]
            assert isinstance(last, Nest)
            last.allocates.append(define.buffer)
        else:
            self.later.append(Define(define.buffer, []))

    def add_kernels(
        self, statement: Define | Update, position: int, reason: str, is_alone: bool = False
    ) -> list[Nest]:
        kernels, memory = kernels_of(statement), self.aliases.written(statement)
        following = self.later[-1] if self.later else None
        if (
            len(kernels) == 1
            and not is_alone
            and isinstance(following, Nest)
            and self.join(kernels[0], memory, following)
        ):
            return [following]
        nests = [Nest(kernel, position, {memory}) for kernel in reversed(kernels)]
        for nest in nests:
            nest.kernel.unfused = reason
            self.register(nest)
        self.later += nests
        return nests

    def register(self, nest: Nest) -> None:
        for buffer in nest.reads:
            self.readers[buffer][nest] = None

    def consumers(self, buffer: Buffer) -> list[Nest]:
        return [n for n in self.readers[buffer] if n.parts == [n] and n.reads.get(buffer)]

    def join(self, kernel: Kernel, memory: object, nest: Nest) -> bool:
        """Put `kernel` at the start of the following nest, if no point needs another's work."""
        if nest.parts != [nest] or kernel.ordered or nest.kernel.ordered:
            return False
        if extents(kernel) != extents(nest.kernel) or nest.operations > MOST_OPERATIONS // 2:
            return False
        if len(kernel.stores) + len(nest.kernel.stores) > MOST_STORES:
            return False
        first = Nest(aligned(kernel, nest.kernel), nest.position, {memory})
        if kernel.is_precomputed != nest.kernel.is_precomputed:
            return False
        if first.has_loops and (first.contracts or nest.contracts or not nest.has_loops):
            return False
        nest.settle()
        if not nest.writes.isdisjoint(self.aliases.read(kernel.stores[0].buffer)):
            return False
        for reader, writer in ((first, nest), (nest, first)):
            if self.conflicts(writer, (read for reads in reader.reads.values() for read in reads)):
                return False
        stores = first.kernel.stores
        replace_parts(
            nest.kernel, {load(store.buffer, store.address): store.value for store in stores}
        )
        nest.kernel.stores[:0] = stores
        nest.kernel.sources += kernel.sources
        nest.writes = nest.writes | {memory}
        nest.restart()
        self.register(nest)
        return True

    def conflicts(self, writer: Nest, reads: Iterable[Load]) -> bool:
        """Whether one point of `writer` may write what these loads read at another."""
        affected = (x for x in reads if not writer.writes.isdisjoint(self.aliases.read(x.buffer)))
        return not all(map(writer.stores_at, affected))

    def written_at(self, buffer: Buffer) -> float:
        """The position of the next statement that may change the buffer."""
        return min(self.next_write.get(memory, math.inf) for memory in self.aliases.read(buffer))

    def fuse(self, define: Define, producer: Producer | None) -> None:
        buffer = define.buffer
        if producer is None or buffer in self.pinned:
            raise Refusal(self.pinned.get(buffer, ""))
        for nest in self.consumers(buffer):
            self.check_movable(producer, nest)
        if len(define.pieces) > 1:
            self.cut_consumers(producer)
        for nest in self.consumers(buffer):
            if (kernel := split_for_reshape(producer, nest)) is not None:
                nest.parts = [Nest(kernel, nest.position, nest.writes)]
                self.register(nest.parts[0])
        nests = self.consumers(buffer)
        if worth_repeating(producer, nests):
            plans = [{x: element(producer, x, n) for x in n.reads[buffer]} for n in nests]
        elif len(nests) == 1:
            plans = [rows(producer, nests[0])]
        else:
            raise Refusal("several kernels read it, and it costs more to repeat than to store")
        for nest, plan in zip(nests, plans, strict=True):
            self.check_reads(producer, nest, plan)
        for nest, plan in zip(nests, plans, strict=True):
            del nest.reads[buffer]
            nest.inlined.update(plan.items())
            nest.take(list(plan.values()))
            nest.kernel.sources += [define.source] if define.source else []
            self.register(nest)

    def check_movable(self, producer: Producer, nest: Nest) -> None:
        if nest.operations + len(nest.reads[producer.define.buffer]) > MOST_OPERATIONS:
            raise Refusal("the kernel that reads it is as large as a kernel may be")
        if nest.kernel.ordered and producer.cost > ROUND_TRIP:
            raise Refusal("the loop that reads it runs in order, without vectors")
        is_constant = producer.define.buffer.is_precomputed
        if is_constant and producer.reads and not nest.kernel.is_precomputed:
            raise Refusal("it depends only on weights, so it is computed once")
        for buffer in producer.reads:
            if self.written_at(buffer) < nest.position:
                raise Refusal("what it reads is overwritten before it is used")

    def check_reads(self, producer: Producer, nest: Nest, plan: dict[Load, Expr]) -> None:
        for read in loads_in(*plan.values()):
            if read.buffer in producer.reads:
                written_here = self.written_at(read.buffer) == nest.position
                if written_here and not nest.stores_at(read):
                    raise Refusal("the kernel that reads it overwrites what it reads")

    def cut_consumers(self, producer: Producer) -> None:
        """Cut each reader's loops until every read lies within one piece."""
        buffer = producer.define.buffer
        pending = self.consumers(buffer)
        if (
            len(producer.define.pieces) > _MOST_PIECES
            or evaluations(producer, pending) > ROUND_TRIP * producer.size
        ):
            raise Refusal("it is a concatenation, whose parts are written into place")
        for _ in range(_MOST_PIECES * len(pending)):
            if not pending:
                return
            nest = pending.pop()
            if (kernels := cut(producer, nest)) is not None:
                nest.parts = [Nest(kernel, nest.position, nest.writes) for kernel in kernels]
                for part in nest.parts:
                    self.register(part)
                pending += nest.parts


def _leaves(nest: Nest) -> list[Nest]:
    return [nest] if nest.parts == [nest] else [leaf for p in nest.parts for leaf in _leaves(p)]


_PINNED_BY = {
    "Exit": "it is a result",
    "Assign": "it is read as a number, or carried out of a branch or round a loop",
    "ListEdit": "it is put in a list",
    "Call": "it is given to a fallback",
    "Compress": "its true elements are picked out",
    "Sort": "it is sorted",
}
