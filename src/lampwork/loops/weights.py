"""Splits off the work that depends only on constant weights, to be done once."""

from __future__ import annotations

from lampwork.ir.expr.buffers import Buffer, Origin, loads_in
from lampwork.ir.loops.program import (
    Define,
    Kernel,
    Place,
    Program,
    Statement,
    Update,
    buffers_read,
    nested_blocks,
    walk,
    words_of,
)
from lampwork.loops.analysis.cost import straight_cost

# What needs no weight at all is kept too, if it is as costly as a sine: a window, or twiddles.
_LEAST_TABLE_COST = 20
# Nothing is kept that is larger than both this and what it is made from.
_MOST_TABLE_ELEMENTS = 1 << 20


def mark_constants(program: Program) -> None:
    """Mark the temporaries that hold the same on every call, and that only this program sees."""
    statements = list(walk(program.body))
    changeable = {s.buffer for s in statements if isinstance(s, Update)}
    changeable |= {w.buffer for s in statements for w in words_of(s) if isinstance(w, Place)}
    fixed: dict[Buffer, dict[Buffer, None]] = {}  # Each with what it reads.
    for define in statements:
        if not isinstance(define, Define) or not define.pieces or define.buffer in changeable:
            continue
        reads = buffers_read(define)
        if all(b.origin is Origin.CONSTANT or b in fixed for b in reads) and _needs_no_context(
            define
        ):
            weighs = any(b.origin is Origin.CONSTANT or b.is_precomputed for b in reads)
            sources = sum(b.size.integer for b in reads)
            if define.buffer.size.integer <= max(_MOST_TABLE_ELEMENTS, sources):
                fixed[define.buffer] = reads
                if (
                    weighs
                    or straight_cost(piece.body for piece in define.pieces) >= _LEAST_TABLE_COST
                ):
                    define.buffer.is_precomputed = True
    for buffer in reversed(fixed):
        for source in fixed[buffer] if buffer.is_precomputed else ():
            source.is_precomputed = source in fixed


def _needs_no_context(define: Define) -> bool:
    """A gather is left where it is, behind the check on its indices."""
    return all(
        piece.body.free <= set(piece.axes)
        and all(variable.extent.is_const for variable in piece.axes)
        and not any(loads_in(read.address) for read in loads_in(piece.body))
        for piece in define.pieces
    )


def take_constants(program: Program) -> None:
    """Move the kernels that write marked temporaries, now constants, into the preparation."""
    taken = _take(program.body)
    is_needed = any(b.is_precomputed for s in walk(program.body) for b in buffers_read(s))
    if is_needed:
        program.preparation += taken
    for buffer in (store.buffer for kernel in taken for store in kernel.stores):
        buffer.origin, buffer.is_precomputed = Origin.CONSTANT, False


def _take(block: list[Statement]) -> list[Kernel]:
    taken: list[Kernel] = []
    kept: list[Statement] = []
    for statement in block:
        for nested in nested_blocks(statement):
            taken += _take(nested)
        if isinstance(statement, Kernel) and statement.is_precomputed:
            taken.append(statement)
        elif not (isinstance(statement, Define) and statement.buffer.is_precomputed):
            kept.append(statement)
    block[:] = kept
    return taken
