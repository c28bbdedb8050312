"""Copies an operand that is read many times into the order in which the vectors want it.

For a frozen weight the copy is made once, when the program is compiled.
"""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.expr import ONE, ZERO, Expr, Var, axis, const, minimum, substitute
from lampwork.ir.expr.buffers import Buffer, Load, Origin, load, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Kernel, Store
from lampwork.loops.analysis.affine import axes_of, coefficient
from lampwork.loops.analysis.cost import FAR_BYTES, LINE_BYTES, points
from lampwork.loops.kernels import blocks, replace_parts, substituted

# A strided copy costs about a cycle an element, which this many vector reads of it repay.
LEAST_REUSE = 16
# Overlapping windows are copied once each, so a copy may outgrow its source, but only so far.
_MOST_GROWTH = 16
# Copying 32 at once took half as long again.
_ROWS_AT_ONCE = 8


def is_fixed(read: Load) -> bool:
    """Whether a load goes through the same elements of a weight on every call."""
    weight = read.buffer.origin is Origin.CONSTANT or read.buffer.is_precomputed
    return weight and all(v.extent is not ZERO and v.extent.is_const for v in read.free)


def reuse(read: Load, kernel: Kernel) -> int:
    return points(variable for variable in kernel.axes if variable not in read.free)


def can_pack(read: Load, kernel: Kernel, shortened: set[Var]) -> bool:
    axes = axes_of(read)
    if kernel.ordered or not shortened.isdisjoint(axes) or loads_in(read.address):
        return False
    if any(coefficient(read.address, variable) is None for variable in axes):
        return False
    worthwhile = is_fixed(read) or reuse(read, kernel) >= LEAST_REUSE
    return worthwhile and points(axes) <= _MOST_GROWTH * hint(read.buffer.size)


def pack(
    kernel: Kernel, reads: Sequence[Load], along: Var, order: Sequence[Var]
) -> tuple[Kernel, Load]:
    """Make `kernel` take these loads, which share their axes, from a copy. Returns the kernel that
    writes the copy, and what the first load has become.

    `along` becomes contiguous. If it is the kernel's own vector axis, the copy is in panels one
    tile wide, each of which the kernel then streams from start to end.
    """
    schedule = kernel.scheduled
    others = [variable for variable in order if variable in reads[0].free and variable is not along]
    in_panels = along in kernel.axes and any(variable not in kernel.axes for variable in others)
    width = const(schedule.lanes[along]) if in_panels else along.extent
    address, size = ZERO, width * len(reads)
    if not in_panels and size.is_const and size.integer * reads[0].dtype.itemsize % FAR_BYTES == 0:
        size = size + LINE_BYTES // reads[0].dtype.itemsize
    for variable in reversed(others):
        address, size = address + variable * size, size * variable.extent
    lane, panel = axis(width), axis((along.extent + width - 1) // width if in_panels else ONE)
    buffer = Buffer(Origin.TEMPORARY, reads[0].dtype, (size * panel.extent,), (ONE,))
    buffer.is_precomputed = is_fixed(reads[0])
    source: Expr = lane
    start, axes = ZERO, (*others, lane)
    if in_panels:
        if schedule.tile_start is None:
            schedule.tile_start = axis(along.extent, "tile")
        start, axes = schedule.tile_start // width * (size - width), (panel, *axes)
        source = minimum(panel * width + lane, along.extent - 1)
    copy = Kernel(axes, [], (), list(kernel.sources), "it is a copy laid out for vector loads")
    copy.is_packing = True
    packed: dict[Expr, Load] = {}
    for number, read in enumerate(reads):
        place = address + width * number
        target = place + lane + (panel * size if in_panels else 0)
        copy.stores.append(Store(buffer, target, substitute(read, {along: source})))
        packed[read] = load(buffer, start + place + along)
    if in_panels and coefficient(reads[0].address, along) is ONE:
        # The source's rows run through all the panels, so a few at a time are read to their ends.
        outer, inner, row = blocks(others[-1].extent, _ROWS_AT_ONCE)
        copy = substituted(copy, (*others[:-1], *outer, panel, *inner, lane), {others[-1]: row})
    replace_parts(kernel, packed)
    return copy, packed[reads[0]]
