"""A kernel that goes over each row several times waits for memory in the first pass and the last,
and leaves it idle between. So its costliest loop fetches the next row, and the one to write."""

from __future__ import annotations

from lampwork.ir.expr import Expr, substitute
from lampwork.ir.expr.buffers import Buffer, Load, load, loads_among, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Kernel
from lampwork.loops.analysis.affine import axes_of, constant_step
from lampwork.loops.analysis.cost import LINE_BYTES, RESIDENT_BYTES
from lampwork.loops.cpu.vectorise import Group

# A loop with less to do than this for each element is itself waiting for memory.
_LEAST_COST = 16


def row_prefetches(kernel: Kernel, groups: list[Group], loads: list[Load]) -> list[Load]:
    """`groups` are the kernel's inner loops that have vectors of their own."""
    loop = max(groups, key=lambda group: group.cost)
    k, *others = loop.axes
    rows = [a for a in kernel.axes if a in loop.free]
    if others or not rows or loop.contracts or loop.cost < _LEAST_COST:
        return []
    wanted: dict[Expr, None] = {}
    streams: list[tuple[Buffer, Expr, int]] = [(x.buffer, x.address, 1) for x in loads]
    streams += [(store.buffer, store.address, 0) for store in kernel.stores]
    for buffer, address, ahead in streams:
        size, inner = buffer.dtype.itemsize, [a for a in axes_of(address) if a not in rows]
        is_row = len(inner) == 1 and inner[0].extent is k.extent and rows[-1] in address.free
        is_large = hint(buffer.size) * size > RESIDENT_BYTES > hint(k.extent) * size
        # An address that data decide could not be worked out past the last row.
        if is_row and is_large and constant_step(address, inner[0]) == 1 and not loads_in(address):
            start = substitute(address, {inner[0]: k, rows[-1]: rows[-1] + ahead})
            lines = range(0, kernel.scheduled.lanes[k], LINE_BYTES // size)
            wanted.update((load(buffer, start + n), None) for n in lines)
    return loads_among(wanted)
