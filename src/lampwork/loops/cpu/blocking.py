"""Reorders the loops of a kernel with no reductions, so that what it reads twice stays cached."""

from __future__ import annotations

from lampwork.ir.expr import Var, axis, minimum
from lampwork.ir.expr.buffers import loads_in
from lampwork.ir.loops.program import TINY, Kernel
from lampwork.loops.analysis.affine import constant_step, typical_step
from lampwork.loops.analysis.assumptions import assume
from lampwork.loops.analysis.cost import RESIDENT_BYTES, binders, points, straight_cost
from lampwork.loops.cpu.vectorise import Vectoriser
from lampwork.loops.kernels import MOST_STORES, blocks, substituted

# Rows of a transposed operand to finish before moving on, so that each cache line is fetched once.
_TRANSPOSED_BLOCK = 64
_MOST_SQUARED_COST = 12
# This much of a broadcast operand stays in the first-level cache while the others stream by.
_BROADCAST_BYTES = 16 * 1024
_FEWEST_REUSES = 4


def block_broadcast(kernel: Kernel) -> Kernel:
    """If a large operand is the same for each step of the first axis, as a table of positions is
    for each head, use a block of it for all those steps before going on to the next."""
    if len(kernel.axes) < 2 or kernel.ordered or kernel.is_packing:
        return kernel
    first, second, *rest = kernel.axes
    reads = loads_in(*kernel.roots())
    shared = [x for x in reads if first not in x.free and x.free.issuperset(kernel.axes[1:])]
    row = points(rest) * sum(x.dtype.itemsize for x in shared)
    is_large = row * points([second]) > 4 * _BROADCAST_BYTES >= 4 * row
    streams = points(kernel.axes) > RESIDENT_BYTES and points([first]) >= _FEWEST_REUSES
    is_dense = all(constant_step(x.address, kernel.axes[-1]) in (0, 1) for x in reads)
    if not (is_large and streams and is_dense and second.extent.is_const):
        return kernel
    # Blocks that divide the axis leave every loop a constant length.
    most, whole = _BROADCAST_BYTES // row, second.extent.integer
    size = next((n for n in range(most, most // 4, -1) if whole % n == 0), None)
    if size is None or binders(kernel.roots()):
        return kernel
    block, inside = axis(whole // size, "block"), axis(size)
    return substituted(kernel, (block, first, inside, *rest), {second: block * size + inside})


def block_transposed(kernel: Kernel, vector: Var, vectoriser: Vectoriser) -> Kernel:
    """If the lanes gather from far apart, go next along the axis where the elements are adjacent:
    a square at a time, which is loaded by rows and transposed in registers."""
    far = [x.address for x in vectoriser.loads]
    far = [x for x in far if vector in x.free and not 0 < typical_step(x, vector) <= TINY]
    inner = next((a for x in far for a in kernel.axes if constant_step(x, a) == 1), None)
    if inner is None:
        return kernel
    side = vectoriser.width
    written = {store.buffer for store in kernel.stores}
    in_place = any(x.buffer in written for x in vectoriser.loads)
    squares = (
        len(kernel.stores) * side <= MOST_STORES
        and straight_cost(kernel.roots()) <= _MOST_SQUARED_COST
    )
    rows = (
        side
        if squares and inner.extent.low >= 2 and not in_place and assume(inner.extent >= side)
        else 1
    )
    outer, inside, number = blocks((inner.extent + rows - 1) // rows, _TRANSPOSED_BLOCK // rows)
    # The last square overlaps the one before it.
    start = minimum(number * rows, inner.extent - rows) if rows > 1 else number
    axes = (
        *(a for a in kernel.axes if a is not inner and a is not vector),
        *outer,
        vector,
        *inside,
    )
    copies = [substituted(kernel, axes, {inner: start + row}) for row in range(rows)]
    copies[0].stores = [store for copy in copies for store in copy.stores]
    if rows > 1:
        copies[0].scheduled.lanes[vector] = min(copies[0].scheduled.lanes[vector], 2 * side)
    return copies[0]
