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
    Var,
    axis,
    cast,
    const,
    maximum,
    minimum,
    reduce,
    substitute,
)
from lampwork.ir.hints import hint
from lampwork.ir.loops.buffers import Buffer, Origin, load, loads_in
from lampwork.ir.loops.program import Define, Kernel, Statement, Store
from lampwork.loops.affine import typical_step
from lampwork.loops.cost import TASK_WORK, binders, points, straight_cost
from lampwork.loops.kernels import replace_parts
from lampwork.loops.vectorise import grouped

CHUNKS = 64
# With more results than this, threads share those instead.
MOST_RESULTS = 256
# Chunks of a contiguous reduction start on whole vectors.
_CHUNK_MULTIPLE = 32
# The processor follows about this many rows at once. Bands halve the time on a matrix of 80 MB.
_BAND, _FAR_BYTES, _LARGE_BYTES = 16, 1024, 6 << 20


def split_long_reductions(kernel: Kernel) -> list[Statement]:
    """Statements to run first, which leave partial results for `kernel` to combine."""
    found = binders(kernel.roots())
    if kernel.ordered or not found:
        return []
    is_few = points(kernel.axes) <= MOST_RESULTS
    before: list[Statement] = []
    combined: dict[Expr, Expr] = {}
    for axes, group in ((each.axes, each.members) for each in grouped(found)):
        own = [a for a in kernel.axes if any(a in x.free for x in group)]
        work = points(own) * points(axes) * straight_cost(group)
        plain = all(_is_plain(x, kernel) for x in group)
        long = axes[0].extent
        if plain and _crosses_large_matrix(group, own):
            count = (long + (_BAND - 1)) // _BAND
            before += _chunked(group, own, kernel, combined, count, const(_BAND))
        elif (
            plain and is_few and work > 2 * TASK_WORK and hint(long) >= CHUNKS * max(points(own), 4)
        ):
            unit = 1 if axes[1:] else _CHUNK_MULTIPLE
            length = (long + (CHUNKS * unit - 1)) // (CHUNKS * unit) * unit
            before += _chunked(group, own, kernel, combined, const(CHUNKS), length)
    replace_parts(kernel, combined)
    return before


def _crosses_large_matrix(group: list[Expr], own: list[Var]) -> bool:
    """Whether every step of these reductions lands far from the last, with their results adjacent
    in between. A product is left to its own tiles."""
    down, *others = group[0].data[1]
    if others or not own or hint(down.extent) < 4 * _BAND or any(x.data[0] == "dot" for x in group):
        return False
    return any(
        typical_step(x.args[0], own[-1]) == 1
        and min(typical_step(x.args[0], down), points(own)) * x.dtype.itemsize >= _FAR_BYTES
        and points([down, *own]) * x.dtype.itemsize >= _LARGE_BYTES
        for x in loads_in(*group)
    )


def _is_plain(x: Expr, kernel: Kernel) -> bool:
    inner = any(v.extent is not ZERO and v not in kernel.axes for v in x.free)
    whole = x.args[1:] == tuple(variable.extent for variable in x.data[1])
    simple = x.data[0] in ("sum", "dot", "prod", "max", "min") and not binders(x.args[:1])
    return simple and whole and not inner


def _chunked(
    group: list[Expr],
    own: list[Var],
    kernel: Kernel,
    combined: dict[Expr, Expr],
    count: Expr,
    length: Expr,
) -> list[Statement]:
    long, *rest = group[0].data[1]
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
        body = substitute(x.args[0], {long: chunk * length + inside})
        part = reduce(x.data[0], body, (inside, *rest), extents)
        partial.stores.append(Store(buffer, chunk * size + address, part))
        defines.append(Define(buffer, []))
        kind = "sum" if x.data[0] == "dot" else x.data[0]
        dtype = DType.FLOAT64 if kind == "sum" and x.dtype.is_floating else x.dtype
        parts = cast(load(buffer, gathering * size + address), dtype)
        combined[x] = cast(reduce(kind, parts, (gathering,)), x.dtype)
    return [*defines, partial]
