"""Splits off the work that depends only on constant weights, to be done once."""

from __future__ import annotations

from lampwork.ir.loops.buffers import Buffer, Origin, loads_in
from lampwork.ir.loops.program import (
    Define,
    Kernel,
    Place,
    Statement,
    Update,
    buffers_read,
    nested_blocks,
    walk,
    words_of,
)
from lampwork.loops.cost import straight_cost

# What needs no weight at all is kept too, if it is as costly as a sine: a window, or twiddles.
_LEAST_TABLE_COST = 20
# Nothing is kept that is larger than both this and what it is made from.
_MOST_TABLE_ELEMENTS = 1 << 20


def constant_buffers(block: list[Statement]) -> set[Buffer]:
    """The temporaries that hold the same on every call, and that only this program sees."""
    statements = list(walk(block))
    changeable = {s.buffer for s in statements if isinstance(s, Update)}
    changeable |= {w.buffer for s in statements for w in words_of(s) if isinstance(w, Place)}
    fixed: dict[Buffer, dict[Buffer, None]] = {}  # Each with what it reads.
    constant: set[Buffer] = set()
    for define in statements:
        if not isinstance(define, Define) or not define.pieces or define.buffer in changeable:
            continue
        reads = buffers_read(define)
        if all(b.origin is Origin.CONSTANT or b in fixed for b in reads) and _needs_no_context(
            define
        ):
            weighs = any(b.origin is Origin.CONSTANT or b in constant for b in reads)
            sources = sum(b.size.integer for b in reads)
            if define.buffer.size.integer <= max(_MOST_TABLE_ELEMENTS, sources):
                fixed[define.buffer] = reads
                if (
                    weighs
                    or straight_cost(piece.body for piece in define.pieces) >= _LEAST_TABLE_COST
                ):
                    constant.add(define.buffer)
    for buffer in reversed(fixed):
        if buffer in constant:
            constant.update(source for source in fixed[buffer] if source in fixed)
    return constant


def _needs_no_context(define: Define) -> bool:
    """A gather is left where it is, behind the check on its indices."""
    return all(
        piece.body.free <= set(piece.axes)
        and all(variable.extent.is_const for variable in piece.axes)
        and not any(loads_in(read.address) for read in loads_in(piece.body))
        for piece in define.pieces
    )


def take_constant_kernels(block: list[Statement], constant: set[Buffer]) -> list[Statement]:
    """Remove the kernels that write constant buffers, and return them in order."""
    taken: list[Statement] = []
    kept: list[Statement] = []
    for statement in block:
        for nested in nested_blocks(statement):
            taken += take_constant_kernels(nested, constant)
        if (isinstance(statement, Kernel) and statement.stores[0].buffer in constant) or (
            isinstance(statement, Define) and statement.buffer in constant
        ):
            taken.append(statement)
        else:
            kept.append(statement)
    block[:] = kept
    return taken
