"""Tunes the products of a model that is too large for the caches, where they use each weight once.

Such a product waits for memory, as in decoding a token. It takes longer than its arithmetic says,
so it is worth sharing between threads sooner.
"""

from __future__ import annotations

from math import prod

from lampwork.ir.expr import ONE, Expr
from lampwork.ir.expr.buffers import Load, Origin
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Kernel, Program, buffers_read, walk
from lampwork.loops.analysis.affine import axes_of
from lampwork.loops.analysis.cost import binders
from lampwork.loops.cpu.packing import reuse
from lampwork.loops.cpu.schedule import parallel_axes
from lampwork.loops.cpu.vectorise import grouped

# More weights than this do not stay in a core's share of the last-level cache.
_CACHED_BYTES = 16 << 20
# So threads share 100 KB. That took a seventh off the time of a layer's small products.
_WORK_PER_BYTE = 2
# A few heads of attention may share their keys and values, and still wait for them.
_MOST_REUSE = 4


def stream_weights(program: Program) -> None:
    kernels = [s for s in walk(program.body) if isinstance(s, Kernel)]
    weights = {x for kernel in kernels for x in buffers_read(kernel) if x.origin is Origin.CONSTANT}
    if sum(hint(x.size) * x.dtype.itemsize for x in weights) > _CACHED_BYTES:
        for kernel in kernels:
            if not kernel.is_precomputed:
                _stream(kernel)


def _stream(kernel: Kernel) -> None:
    groups = (group for group in grouped(binders(kernel.roots())) if group.contracts)
    reads = [x for group in groups for x in group.loads if reuse(x, kernel) <= _MOST_REUSE]
    if not reads:
        return
    schedule = kernel.schedule = kernel.scheduled.copy()
    schedule.work = sum((_bytes(x, kernel) * _WORK_PER_BYTE for x in reads), schedule.work)
    schedule.parallel = parallel_axes(kernel)


def _bytes(read: Load, kernel: Kernel) -> Expr:
    extents = (a.extent for a in axes_of(read) if a is not kernel.scheduled.tile_start)
    return prod((n for n in extents if not axes_of(n)), start=ONE) * read.dtype.itemsize
