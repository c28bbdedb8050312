"""Fuses producers into their consumers, in one sweep from the end of each block to its start.

A temporary is computed where it is read if that repeats little work, or once for each row if its
readers share rows. Otherwise it gets a kernel, which joins the next one if they walk memory alike.
A `cat` is fused by cutting the reader's loop where the parts meet.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from lampwork.ir.expr import Expr, Var, make, post_order, rebuild, substitute
from lampwork.ir.hints import hint
from lampwork.ir.program import (
    MOST_ROW_BYTES,
    Buffer,
    Define,
    Kernel,
    Statement,
    Update,
    buffers_read,
    buffers_written,
    nested_blocks,
    walk,
)
from lampwork.loops.affine import assume, axes_of, constant_step, memory_order
from lampwork.loops.aliases import Aliases, Holder
from lampwork.loops.cost import BINDERS, TASK_WORK, Trips, is_tiny, points
from lampwork.loops.nests import (
    MOST_STORES,
    aligned,
    extents,
    kernels_of,
    piece_starts,
    split,
    unroll,
)
from lampwork.loops.producers import Producer, find_producers

# Writing an element and reading it back costs about as much as this many operations.
ROUND_TRIP = 4
# Past this many operations a kernel spills registers, and compiles slower than two would.
MOST_OPERATIONS = 600
MOST_PIECES = 16


class Refusal(Exception):
    """Why a temporary is written to memory."""


class Nest:
    """A kernel that is still taking in producers. They are substituted once, by `settle`."""

    def __init__(self, kernel: Kernel, position: int) -> None:
        self.kernel, self.position = kernel, position
        self.allocates: list[Buffer] = []
        self.parts = [self]  # What it has been cut into.
        self.restart()

    def restart(self) -> None:
        self.inlined: dict[Expr, Expr] = {}
        self.reads: dict[Buffer, dict[Expr, None]] = defaultdict(dict)
        self.seen: set[Expr] = set()
        self.has_loops = self.contracts = False
        self.trips = Trips(self.kernel.axes)
        self.take(self.kernel.roots())

    def take(self, roots: list[Expr]) -> None:
        self.trips.note_binders(roots)
        for x in post_order(roots, lambda x: () if x in self.seen else x.args):
            if x.op == "load" and x not in self.inlined:
                self.reads[x.data][x] = None
            self.has_loops |= x.op in BINDERS
            self.contracts |= x.op == "reduce" and x.data[0] == "dot"
            if x.op not in ("const", "var", "poly"):
                self.seen.add(x)

    @property
    def operations(self) -> int:
        return len(self.seen) - len(self.inlined)

    def settle(self) -> Kernel:
        def operands(x: Expr) -> tuple[Expr, ...]:
            return (self.inlined[x],) if x in self.inlined else x.args

        if self.inlined:
            new: dict[Expr, Expr] = {}
            for x in post_order(self.kernel.roots(), operands):
                args = tuple(new[arg] for arg in operands(x))
                new[x] = args[0] if x in self.inlined else rebuild(x, args)
            self.kernel.stores = self.kernel.with_roots([new[x] for x in self.kernel.roots()])
            self.restart()
        return self.kernel

    def stores_at(self, read: Expr) -> bool:
        """Whether this very point of the kernel is the one that writes what `read` reads."""
        stores = self.kernel.stores
        same = any(store.buffer is read.data and store.address is read.args[0] for store in stores)
        return same and not self.kernel.ordered


class Sweep:
    def __init__(self, aliases: Aliases, constant: set[Buffer]) -> None:
        self.aliases, self.constant = aliases, constant
        self.later: list[Nest | Statement] = []  # Last first.
        self.readers: dict[Buffer, dict[Nest, None]] = defaultdict(dict)
        self.pinned: dict[Buffer, str] = {}
        self.next_write: dict[Holder, int] = {}

    def run(self, block: list[Statement]) -> list[Statement]:
        producers = find_producers(block)
        for position, statement in reversed(list(enumerate(block))):
            if isinstance(statement, Update):
                self.pinned[statement.buffer] = "it is written in place afterwards"
                nests = self.add_kernels(statement, position, "")
                for nest in nests:
                    self.next_write[self.aliases.group(statement.buffer)] = nest.position
            elif not isinstance(statement, Define):
                self.add_barrier(statement, position)
            elif statement.buffer in self.pinned or self.consumers(statement.buffer):
                try:
                    self.fuse(statement, producers.get(statement.buffer))
                except Refusal as reason:
                    self.materialise(statement, position, str(reason))
        result: list[Statement] = []
        for item in reversed(self.later):
            if isinstance(item, Nest):
                result += [Define(buffer, []) for buffer in item.allocates]
                result += [part.settle() for part in _leaves(item)]
            else:
                result.append(item)
        return result

    def add_barrier(self, statement: Statement, position: int) -> None:
        for nested in nested_blocks(statement):
            nested[:] = Sweep(self.aliases, self.constant).run(nested)
        reason = _PINNED_BY.get(type(statement).__name__, "it is needed outside this block")
        for inner in walk([statement]):
            written = buffers_written(inner)
            self.pinned.update(dict.fromkeys([*buffers_read(inner), *written], reason))
            self.next_write.update(dict.fromkeys(map(self.aliases.group, written), position))
        self.later.append(statement)

    def materialise(self, define: Define, position: int, reason: str) -> None:
        if self.add_kernels(define, position, reason):
            last = self.later[-1]
            assert isinstance(last, Nest)
            last.allocates.append(define.buffer)
        else:
            self.later.append(Define(define.buffer, []))

    def add_kernels(self, statement: Define | Update, position: int, reason: str) -> list[Nest]:
        kernels = kernels_of(statement)
        following = self.later[-1] if self.later else None
        if len(kernels) == 1 and isinstance(following, Nest) and self.join(kernels[0], following):
            return [following]
        nests = [Nest(kernel, position) for kernel in reversed(kernels)]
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

    def is_constant(self, kernel: Kernel) -> bool:
        return kernel.stores[0].buffer in self.constant

    def join(self, kernel: Kernel, nest: Nest) -> bool:
        """Put `kernel` at the start of the nest that follows it, if no point needs another's work."""
        if nest.parts != [nest] or kernel.ordered or nest.kernel.ordered:
            return False
        if extents(kernel) != extents(nest.kernel) or nest.operations > MOST_OPERATIONS // 2:
            return False
        if len(kernel.stores) + len(nest.kernel.stores) > MOST_STORES:
            return False
        first = Nest(aligned(kernel, nest.kernel), nest.position)
        if self.is_constant(kernel) != self.is_constant(nest.kernel) or first.has_loops:
            return False
        nest.settle()
        group = self.aliases.group(kernel.stores[0].buffer)
        if any(self.aliases.group(store.buffer) is group for store in nest.kernel.stores):
            return False
        for reader, writer in ((first, nest), (nest, first)):
            if self.conflicts(writer, (read for reads in reader.reads.values() for read in reads)):
                return False
        written = {(store.buffer, store.address): store.value for store in first.kernel.stores}
        new: dict[Expr, Expr] = {}
        for x in post_order(nest.kernel.roots()):
            stored = written.get((x.data, x.args[0])) if x.op == "load" else None
            new[x] = rebuild(x, tuple(new[arg] for arg in x.args)) if stored is None else stored
        following = nest.kernel.with_roots([new[x] for x in nest.kernel.roots()])
        nest.kernel.stores = [*first.kernel.stores, *following]
        nest.kernel.sources += kernel.sources
        nest.restart()
        self.register(nest)
        return True

    def conflicts(self, writer: Nest, reads: Iterable[Expr]) -> bool:
        """Whether one point of `writer` may write what these loads read at another."""
        written = {self.aliases.group(store.buffer) for store in writer.kernel.stores}
        return any(self.aliases.group(x.data) in written and not writer.stores_at(x) for x in reads)

    def fuse(self, define: Define, producer: Producer | None) -> None:
        buffer = define.buffer
        if producer is None or buffer in self.pinned:
            raise Refusal(self.pinned.get(buffer, ""))
        for nest in self.consumers(buffer):
            self.check_movable(producer, nest)
        if len(define.pieces) > 1:
            self.cut_consumers(producer)
        nests = self.consumers(buffer)
        evaluations = sum(n.trips.evaluations(x.free) for n in nests for x in n.reads[buffer])
        if _worth_repeating(producer, evaluations):
            plans = [{x: self.element(producer, x, n) for x in n.reads[buffer]} for n in nests]
        elif len(nests) == 1:
            plans = [self.rows(producer, nests[0])]
        else:
            raise Refusal("several kernels read it, and it costs more to repeat than to store")
        for nest, plan in zip(nests, plans, strict=True):
            self.check_reads(producer, nest, plan)
        for nest, plan in zip(nests, plans, strict=True):
            del nest.reads[buffer]
            nest.inlined.update(plan)
            nest.take(list(plan.values()))
            nest.kernel.sources += [define.source] if define.source else []
            self.register(nest)

    def check_movable(self, producer: Producer, nest: Nest) -> None:
        if nest.operations + len(nest.reads[producer.define.buffer]) > MOST_OPERATIONS:
            raise Refusal("the kernel that reads it is as large as a kernel may be")
        if nest.kernel.ordered and producer.cost > ROUND_TRIP:
            raise Refusal("the loop that reads it runs in order, without vectors")
        is_constant = producer.define.buffer in self.constant
        if is_constant and producer.reads and not self.is_constant(nest.kernel):
            raise Refusal("it depends only on weights, so it is computed once")
        for buffer in producer.reads:
            if self.next_write.get(self.aliases.group(buffer), nest.position) < nest.position:
                raise Refusal("what it reads is overwritten before it is used")

    def check_reads(self, producer: Producer, nest: Nest, plan: dict[Expr, Expr]) -> None:
        for read in post_order(plan.values()):
            if read.op == "load" and read.data in producer.reads:
                written_here = self.next_write.get(self.aliases.group(read.data)) == nest.position
                if written_here and not nest.stores_at(read):
                    raise Refusal("the kernel that reads it overwrites what it reads")

    def element(self, producer: Producer, read: Expr, nest: Nest) -> Expr:
        if producer.reductions:
            axes = [variable for variable in nest.kernel.axes if not is_tiny(variable)]
            if any(variable not in nest.kernel.axes for variable in axes_of(read)):
                raise Refusal("it is a reduction that another reduction reads")
            if producer.contracts and not read.free.issuperset(axes):
                raise Refusal("it is a matrix product that is then broadcast")
            if (
                axes
                and read.free.isdisjoint(axes)
                and max(points(axes), producer.cost) > TASK_WORK // 8
            ):
                raise Refusal("every thread needs the whole of this reduction")
        element = producer.at_address(read.args[0])
        if element is None:
            raise Refusal("it is read through a view or an index that would need divisions")
        return element

    def rows(self, producer: Producer, nest: Nest) -> dict[Expr, Expr]:
        """Compute the producer's innermost dim into a cache, once for each row of the nest."""
        define = producer.define
        refusal = Refusal("it is read several times, and costs more to repeat than to store")
        order = memory_order(define.shape, define.strides)
        if not order or len(define.pieces) > 1 or producer.reductions or producer.contracts:
            raise refusal
        dim, piece = order[-1], define.pieces[0]
        along = piece.axes[dim]
        rows: dict[Expr, int] = {}
        plan = {}
        for read in nest.reads[define.buffer]:
            if (indices := producer.indices(read.args[0])) is None:
                raise refusal
            values: dict[Var, Expr] = dict(zip(piece.axes, indices, strict=True))
            position = values.pop(along)
            leading = frozenset(variable for x in values.values() for variable in axes_of(x))
            inner = [a for a in nest.kernel.axes[-1:] if a in leading]
            if not leading <= set(nest.kernel.axes) or (inner and len(nest.kernel.axes) > 1):
                raise refusal
            if not leading and max(nest.trips.of.values(), default=1) > TASK_WORK // 8:
                raise refusal
            body = substitute(piece.body, values)
            row = make("row", body.dtype, (body, along.extent), ("row", (along,)))
            rows[row] = nest.trips.evaluations(leading) * hint(along.extent)
            plan[read] = make("element", body.dtype, (row, position))
        if is_tiny(along) or sum(rows.values()) > producer.size or nest.contracts:
            raise refusal
        if not assume(along.extent * define.buffer.dtype.itemsize * len(rows) <= MOST_ROW_BYTES):
            raise Refusal("its rows are too long to keep in the cache")
        return plan

    def cut_consumers(self, producer: Producer) -> None:
        """Cut each reader's loops until every read lies within one piece."""
        buffer = producer.define.buffer
        pending = self.consumers(buffer)
        evaluations = sum(n.trips.evaluations(x.free) for n in pending for x in n.reads[buffer])
        if len(producer.define.pieces) > MOST_PIECES or evaluations > ROUND_TRIP * producer.size:
            raise Refusal("it is a concatenation, whose parts are written into place")
        for _ in range(MOST_PIECES * len(pending)):
            if not pending:
                return
            nest = pending.pop()
            if (kernels := _cut(producer, nest)) is not None:
                nest.parts = [Nest(kernel, nest.position) for kernel in kernels]
                for part in nest.parts:
                    self.register(part)
                pending += nest.parts


def _cut(producer: Producer, nest: Nest) -> list[Kernel] | None:
    """The parts of `nest` that one of its reads asks for; None if no read spans pieces."""
    define = producer.define
    refusal = Refusal("it is a concatenation, and the loop that reads it cannot be cut to match")

    def spanning() -> Expr | None:
        for read in nest.reads[define.buffer]:
            if (indices := producer.indices(read.args[0])) is None:
                raise refusal
            if producer.at(indices) is None:
                return indices[define.dim]
        return None

    if spanning() is None:
        return None
    kernel = nest.settle()
    if (index := spanning()) is None:
        return None
    moving = axes_of(index)
    if len(moving) != 1 or moving[0] not in kernel.axes or kernel.ordered:
        raise refusal
    (variable,) = moving
    if is_tiny(variable):
        copies = variable.extent.data
        if len(kernel.stores) * copies > MOST_STORES or nest.operations * copies > MOST_OPERATIONS:
            raise refusal
        return unroll(kernel, variable)
    if nest.has_loops or constant_step(index, variable) != 1:
        raise refusal
    cuts = [start - (index - variable) for start in piece_starts(define)[1:]]
    cuts = [cut for cut in cuts if assume((cut >= 0) & (cut <= variable.extent))]
    cuts = [cut for cut in cuts if cut.high > 0 and cut is not variable.extent]
    if not cuts or 2 * len(kernel.stores) > MOST_STORES:
        raise refusal
    return split(kernel, variable, cuts)


def _worth_repeating(producer: Producer, evaluations: int) -> bool:
    stored = producer.size * (producer.cost + ROUND_TRIP) + evaluations
    once = evaluations <= producer.size
    return once or (not producer.reductions and evaluations * producer.cost <= stored)


def _leaves(nest: Nest) -> list[Nest]:
    return [nest] if nest.parts == [nest] else [leaf for p in nest.parts for leaf in _leaves(p)]


_PINNED_BY = {
    "Exit": "it is a result",
    "Assign": "it is read as a number, or carried out of a branch or round a loop",
    "ListEdit": "it is put in a list",
    "Sort": "it is sorted",
}
