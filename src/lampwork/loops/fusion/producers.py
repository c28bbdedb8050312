"""A temporary's definition, seen as something to be computed where it is read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from lampwork.ir.expr import ZERO, Binder, Expr, Var, substitute
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Define, Statement, buffers_read
from lampwork.loops.analysis.affine import delinearise, memory_order, merge_axes, within
from lampwork.loops.analysis.cost import binders, points, straight_cost
from lampwork.loops.kernels import piece_starts


@dataclass(eq=False)
class Producer:
    """`cost` and `contracts` include the producers that would come along with this one."""

    define: Define
    reads: dict[Buffer, None]
    reductions: list[Binder]
    cost: int
    contracts: bool  # Whether it holds a matrix product or a convolution.
    from_indices: bool = False  # Whether it needs nothing from memory, as a causal mask does not.
    depth: int = 0  # The most reductions on any path that leads to it.

    @cached_property
    def size(self) -> int:
        return hint(self.define.buffer.size)

    def indices(self, address: Expr) -> list[Expr] | None:
        return delinearise(address, self.define.shape, self.define.strides)

    def at(self, indices: list[Expr]) -> Expr | None:
        """The element at these indices; None if they run across more than one piece."""
        define = self.define
        for piece, start in zip(define.pieces, piece_starts(define), strict=True):
            values: dict[Var, Expr] = dict(zip(piece.axes, indices, strict=True))
            if len(define.pieces) > 1:
                along = piece.axes[define.dim]
                values[along] = values[along] - start
                if not within(values[along], along.extent):
                    continue
            return substitute(piece.body, values)
        return None

    def at_address(self, address: Expr) -> Expr | None:
        if (indices := self.indices(address)) is not None:
            return self.at(indices)
        if self._flattened is None:
            return None
        axes, strides, body = self._flattened
        indices = delinearise(address, [variable.extent for variable in axes], strides)
        return None if indices is None else substitute(body, dict(zip(axes, indices, strict=True)))

    @cached_property
    def _flattened(self) -> tuple[list[Var], list[Expr], Expr] | None:
        """The definition over as few axes as it needs, which lets it be read through a reshape."""
        define = self.define
        if len(define.pieces) > 1:
            return None
        piece, order = define.pieces[0], memory_order(define.shape, define.strides)
        axes, values = merge_axes([piece.axes[dim] for dim in order], [piece.body])
        strides = [define.strides[d] for d in order if values.get(piece.axes[d]) is not ZERO]
        values |= {a: ZERO for dim, a in enumerate(piece.axes) if dim not in order}
        return axes, strides, substitute(piece.body, values)


def find_producers(block: list[Statement]) -> dict[Buffer, Producer]:
    reads = [buffers_read(statement) for statement in block]
    readers: dict[Buffer, int] = {}
    for buffer in (buffer for read in reads for buffer in read):
        readers[buffer] = readers.get(buffer, 0) + 1
    producers: dict[Buffer, Producer] = {}
    for define, read in zip(block, reads, strict=True):
        if not isinstance(define, Define) or not define.pieces:
            continue
        bodies = [piece.body for piece in define.pieces]
        reductions = binders(bodies)
        cost = max(straight_cost([body]) for body in bodies)
        cost += sum(points(x.axes) * straight_cost([x]) for x in reductions)
        contracts = any(x.contracts for x in reductions)
        producer = producers[define.buffer] = Producer(define, read, reductions, cost, contracts)
        producer.from_indices = all(b in producers and producers[b].from_indices for b in read)
        for buffer in read:
            inner = producers.get(buffer)
            producer.depth = max(
                producer.depth, inner.depth + bool(inner.reductions) if inner else 0
            )
            if inner and readers[buffer] == 1 and inner.size >= producer.size and len(bodies) == 1:
                producer.cost += max(inner.cost - 1, 0)
                producer.contracts |= inner.contracts
    return producers
