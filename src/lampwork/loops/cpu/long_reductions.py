"""Splits a long reduction with few results into chunks, so that threads can share it, and one
down the columns of a large matrix into bands of rows, so that memory is read nearly in order.

The chunks depend only on the length, so the result does not depend on the number of threads.
"""

from __future__ import annotations

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Reduce,
    Reduction,
    Var,
    axis,
    cast,
    const,
    maximum,
    minimum,
    reduce,
    substitute,
)
from lampwork.ir.expr.buffers import Buffer, Origin, load, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Define, Kernel, Program, Statement, Store
from lampwork.loops.analysis.affine import typical_step
from lampwork.loops.analysis.cost import TASK_WORK, binders, points, straight_cost
from lampwork.loops.cpu.vectorise import grouped
from lampwork.loops.kernels import replace_kernels, replace_parts

CHUNKS = 64
# With more results than this, threads share those instead.
MOST_RESULTS = 256
# Chunks of a contiguous reduction start on whole vectors.
_CHUNK_MULTIPLE = 32
# The processor follows about this many rows at once. Bands halve the time on a matrix of 80 MB.
_BAND, _FAR_BYTES, _LARGE_BYTES = 16, 1024, 6 << 20


def split_long_reductions(program: Program) -> None:
    program.body = replace_kernels(program.body, lambda kernel: [*_partial_sums(kernel), kernel])


def _partial_sums(kernel: Kernel) -> list[Statement]:
    """Statements to run first, which leave partial results for `kernel` to combine."""
    found = binders(kernel.roots())
    if kernel.is_precomputed or kernel.ordered or not found:
        return []
    is_few = points(kernel.axes) <= MOST_RESULTS
    before: list[Statement] = []
    combined: dict[Expr, Expr] = {}
    for shared in grouped(found):
        axes = shared.axes
        group = [x for x in shared.members if isinstance(x, Reduce) and _is_plain(x, kernel)]
        if len(group) < len(shared.members):
            continue
        own = [a for a in kernel.axes if any(a in x.free for x in group)]
        work = points(own) * points(axes) * straight_cost(group)
        long = axes[0].extent
        if _crosses_large_matrix(group, own):
            count = (long + (_BAND - 1)) // _BAND
            before += _chunked(group, own, kernel, combined, count, const(_BAND))
        elif is_few and work > 2 * TASK_WORK and hint(long) >= CHUNKS * max(points(own), 4):
            unit = 1 if axes[1:] else _CHUNK_MULTIPLE
            length = (long + (CHUNKS * unit - 1)) // (CHUNKS * unit) * unit
            before += _chunked(group, own, kernel, combined, const(CHUNKS), length)
    replace_parts(kernel, combined)
    return before


def _crosses_large_matrix(group: list[Reduce], own: list[Var]) -> bool:
    """Whether every step of these reductions lands far from the last, with their results adjacent
    in between. A product is left to its own tiles."""
    down, *others = group[0].axes
    if others or not own or hint(down.extent) < 4 * _BAND or any(x.contracts for x in group):
        return False
    return any(
        typical_step(x.address, own[-1]) == 1
        and min(typical_step(x.address, down), points(own)) * x.dtype.itemsize >= _FAR_BYTES
        and points([down, *own]) * x.dtype.itemsize >= _LARGE_BYTES
        for x in loads_in(*group)
    )


def _is_plain(x: Reduce, kernel: Kernel) -> bool:
    inner = any(v.extent is not ZERO and v not in kernel.axes for v in x.free)
    simple = not x.kind.finds_position and not binders([x.body])
    return simple and x.is_whole and not inner


def _chunked(
    group: list[Reduce],
    own: list[Var],
    kernel: Kernel,
    combined: dict[Expr, Expr],
    count: Expr,
    length: Expr,
) -> list[Statement]:
    long, *rest = group[0].axes
    chunk, inside = axis(count, "chunk"), axis(length, "k")
    extents = [maximum(minimum(length, long.extent - chunk * length), 0)]
    extents += [variable.extent for variable in rest]
    address, size = ZERO, ONE
    for variable in reversed(own):
        address, size = address + variable * size, size * variable.extent
    partial = Kernel((chunk, *own), [], (), list(kernel.sources), "threads each reduce a part")
    defines: list[Statement] = []
    gathering = axis(count, "k")
    for x in group:
        buffer = Buffer(Origin.TEMPORARY, x.dtype, (size * count,), (ONE,))
        body = substitute(x.body, {long: chunk * length + inside})
        part = reduce(x.kind, body, (inside, *rest), extents)
        partial.stores.append(Store(buffer, chunk * size + address, part))
        defines.append(Define(buffer, []))
        kind = Reduction.SUM if x.contracts else x.kind
        dtype = DType.FLOAT64 if kind is Reduction.SUM and x.dtype.is_floating else x.dtype
        parts = cast(load(buffer, gathering * size + address), dtype)
        combined[x] = cast(reduce(kind, parts, (gathering,)), x.dtype)
    return [*defines, partial]
