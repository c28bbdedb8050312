"""Lays temporaries out in memory as suits the kernels, whatever their logical strides.

A definition may name the order that it would rather have, as a convolution names channels last.
Whatever is computed from it then follows suit, so a whole network changes layout once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from lampwork.ir.expr import ONE, Expr, rewrite
from lampwork.ir.expr.buffers import Buffer, Load, load, loads_in
from lampwork.ir.loops.program import (
    Define,
    Piece,
    Program,
    Update,
    buffers_read,
    buffers_written,
    walk,
    words_of,
)
from lampwork.loops.analysis.affine import (
    delinearise,
    linearise,
    memory_order,
    packed_strides,
    typical_step,
)
from lampwork.loops.analysis.cost import points


def relayout(program: Program) -> None:
    statements = list(walk(program.body))
    if not any(isinstance(s, Define) and s.preferred for s in statements):
        return
    fixed: set[Buffer] = set()
    reads: dict[Buffer, list[Expr]] = defaultdict(list)
    for statement in statements:
        if isinstance(statement, (Define, Update)):
            for read in loads_in(*(x for x in words_of(statement) if isinstance(x, Expr))):
                reads[read.buffer].append(read.address)
        else:
            fixed.update(buffers_read(statement))
        if not isinstance(statement, Define):
            fixed.update(buffers_written(statement))
    moved: dict[Buffer, tuple[Define, tuple[Expr, ...]]] = {}  # With the strides that it had.

    def follow(x: Expr) -> Expr:
        if not isinstance(x, Load) or x.buffer not in moved:
            return x
        define, before = moved[x.buffer]
        address = _moved(x.address, define.shape, before, define.strides)
        assert address is not None
        return load(x.buffer, address)

    for s in statements:
        follows = not moved.keys().isdisjoint(buffers_read(s))
        if isinstance(s, Update) and follows:
            s.address, s.value = rewrite([s.address, s.value], follow)
        if not isinstance(s, Define):
            continue
        if follows:
            s.pieces = [Piece(piece.axes, *rewrite([piece.body], follow)) for piece in s.pieces]
        # Eager pads into row-major order whatever the source, which would be a transposition.
        sources = buffers_read(s) if len(s.pieces) > 1 else moved
        order = s.preferred or (_order_of_source(s, sources) if follows or s.pieces[1:] else None)
        if order is None or s.buffer in fixed:
            continue
        order = [dim for dim in order if s.shape[dim] is not ONE]
        strides = packed_strides(s.shape, order)
        if order != memory_order(s.shape, s.strides) and all(
            _moved(address, s.shape, s.strides, strides) is not None for address in reads[s.buffer]
        ):
            moved[s.buffer] = s, s.strides
            s.strides = strides


def _moved(
    address: Expr, shape: Sequence[Expr], before: Sequence[Expr], after: Sequence[Expr]
) -> Expr | None:
    """Where an element goes. Dims that stay together count as one, so they may be read flat."""
    runs: list[tuple[Expr, Expr, Expr]] = []
    for dim in memory_order(shape, before):
        size = shape[dim]
        if runs and runs[-1][2] is after[dim] * size:
            size = size * runs.pop()[0]
        runs.append((size, before[dim], after[dim]))
    sizes, old, new = zip(*runs, strict=True)
    indices = delinearise(address, sizes, old)
    return None if indices is None else linearise(indices, new)


def _order_of_source(define: Define, sources: Container[Buffer]) -> Sequence[int] | None:
    """The order in which the definition would walk straight through the most of what it reads."""
    dims = memory_order(define.shape, define.strides)
    for piece in sorted(define.pieces, key=lambda piece: -points(piece.axes)):
        for read in loads_in(piece.body):
            steps = {dim: typical_step(read.address, piece.axes[dim]) for dim in dims}
            if read.buffer in sources and all(steps.values()):
                return sorted(dims, key=steps.__getitem__, reverse=True)
    return None
