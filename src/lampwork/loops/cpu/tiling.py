"""The register tile and the cache blocks of a kernel that reduces along its vectors.

The vector axis is some registers wide, and the axes that share the vectors' loads give the tile
its rows. With the vector operand packed, that is the matmul micro-kernel, and whatever was fused
around the product is its epilogue. Convolution and attention need nothing more.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, factorial, prod

from lampwork.ir.expr import (
    ONE,
    ZERO,
    Binder,
    Expr,
    Reduction,
    Var,
    axis,
    maximum,
    minimum,
    post_order,
    reduce,
    substitute,
)
from lampwork.ir.expr.buffers import Load, load, loads_among, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Kernel
from lampwork.loops.analysis.affine import axes_of, constant_step, typical_step
from lampwork.loops.analysis.cost import LINE_BYTES, RESIDENT_BYTES, binders, points
from lampwork.loops.cpu.machine import LATENCY, Machine
from lampwork.loops.cpu.packing import is_fixed
from lampwork.loops.cpu.vectorise import Group, Vectoriser, grouped
from lampwork.loops.kernels import MOST_STORES, blocks, replace_parts, substituted, unflatten

# The rows of one block should stay in the second-level cache, beside two panels.
_BLOCK_BYTES = 160 * 1024
# Where fewer tiles than the first of these fit, it is 5% faster to keep the panel there instead,
# and to stream as many as the second past it from the last-level cache.
_FEWEST_TILES, _STREAMED_TILES = 8, 48
# Cycles lost in each step to the loop itself, and to each vector from beyond the first-level cache.
_LOOP, _STREAMED = 0.2, 0.05
# Each row needs a pointer in a register, and may need a way of the first-level cache.
_MOST_ROWS = 8
# A larger frozen weight has the same panels for any number of rows, so that it is packed only once.
_MOST_REPACKED_BYTES = 2 * RESIDENT_BYTES


@dataclass(frozen=True, slots=True)
class Tile:
    vectors: int
    rows: int
    shared: Sequence[Var]  # The axes along which the vector operand does not change.


def shared_axes(
    kernel: Kernel, vector: Var, groups: Sequence[Group], vectoriser: Vectoriser
) -> list[Var]:
    streamed = [x for group in groups for x in group.loads if vector in x.free]
    free = frozenset({vector, *vectoriser.serial}).union(*(x.free for x in streamed))
    return [variable for variable in kernel.axes if variable not in free]


def choose_tile(
    kernel: Kernel, vector: Var, along: Sequence[Group], vectoriser: Vectoriser, machine: Machine
) -> Tile:
    held = max(len(group.members) for group in along)
    loads = [group.loads for group in along]
    # Each term's vector stays in a register for all the rows, though several come from one load.
    terms = max(group.terms for group in along)
    streams = max(terms, *(sum(vector in x.free for x in own) for own in loads))
    scalars = max(sum(vector not in x.free for x in own) for own in loads)
    budget = max(machine.vector_registers * 3 // 4 // held, 1)
    vectors = max(ceil(hint(vector.extent) / vectoriser.width), 1)
    shared = shared_axes(kernel, vector, along, vectoriser)
    height = max(points(shared), 1)

    def cycles(height: int, shape: tuple[int, int]) -> tuple[float, int]:
        wide, rows = shape

        def step(wide: int) -> float:
            ports = machine.step_cycles(wide * rows * held, wide * streams, rows * scalars)
            return ports + _LOOP + wide * streams * _STREAMED

        whole, left = divmod(vectors, wide)
        tail = step(1 << (left - 1).bit_length()) if left else 0
        return (whole * step(wide) + tail) * ceil(height / rows), -wide * rows

    shapes = [
        (wide, rows)
        for wide in (1, 2, 4, 8)
        for rows in range(1, min(_MOST_ROWS, MOST_STORES // len(kernel.stores)) + 1)
        if wide * rows <= budget and wide // 2 < vectors
        if rows == 1 or wide * (rows * held + streams) < machine.vector_registers
    ]
    weights = [x for own in loads for x in own if vector in x.free and is_fixed(x)]
    is_large = sum(points(axes_of(x)) * x.dtype.itemsize for x in weights) > _MOST_REPACKED_BYTES
    if is_large or terms > 1:
        usual, _ = min(shapes, key=partial(cycles, factorial(_MOST_ROWS)))
        shapes = [shape for shape in shapes if shape[0] == usual]
    fitting = (shape for shape in shapes if shape[1] <= height)
    return Tile(*min(fitting, key=partial(cycles, height)), shared)


def _interleave_sums(kernel: Kernel, tile: Tile) -> None:
    """In a tile with too few sums to hide their latency, deal each one's steps out to several."""
    parts: dict[Expr, Expr] = {}
    for group in grouped(binders(kernel.roots())):
        *outer, last = group.axes
        wanted = 2 * LATENCY // (tile.vectors * tile.rows * len(group.members))
        ways = next((n for n in (4, 2) if n <= wanted and last.extent % n is ZERO), 1)
        are_whole = all(x.contracts and x.is_whole for x in group.members) and group.terms == 1
        if ways > 1 and are_whole and last not in kernel.scheduled.lanes:
            step = axis(last.extent // ways, "k")
            for x in group.members:
                bodies = (substitute(x.body, {last: step * ways + n}) for n in range(ways))
                first, *rest = (reduce(Reduction.DOT, body, (*outer, step)) for body in bodies)
                parts[x] = sum(rest, first)
    replace_parts(kernel, parts)


def apply_tile(
    kernel: Kernel, vector: Var, tile: Tile, along: Sequence[Group], panels: Sequence[Load]
) -> Kernel:
    """Order the loops as block, vector, tile, and unroll the rows of a tile into its stores.

    The rows run through all the shared axes as one. The last tile repeats its last row to fill up.
    """
    sizes = [variable.extent for variable in tile.shared]
    height = prod(sizes, start=ONE)
    count = (height + tile.rows - 1) // tile.rows
    depth = sum(points(x.axes) * x.terms * x.members[0].dtype.itemsize for x in along)
    resident = depth * points(a for a in kernel.axes if a not in tile.shared) <= RESIDENT_BYTES
    per_block = _BLOCK_BYTES // max(depth * tile.rows, 1)
    if resident and depth < _BLOCK_BYTES // 32:
        per_block = 1
    elif per_block < _FEWEST_TILES:
        per_block = _STREAMED_TILES
    outer, inner, number = blocks(count, per_block)
    axes = [a for a in kernel.axes if a is not vector and a not in tile.shared]
    if count is ONE:
        _interleave_sums(kernel, tile)
    copies = []
    for row in range(tile.rows):
        index = minimum(number * tile.rows + row, height - 1) if row else number * tile.rows
        values = dict(zip(tile.shared, unflatten(index, sizes), strict=True))
        copies.append(substituted(kernel, (*axes, *outer, vector, *inner), values))
    tiled = copies[0]
    tiled.stores = [store for copy in copies for store in copy.stores]
    if not resident and inner:  # A single pass is a plain stream, which the processor sees coming.
        tiled.scheduled.prefetches = [
            x for read in panels for x in _prefetches(tiled, vector, inner[0], read)
        ]
    tiled.scheduled.prefetches += _epilogue_prefetches(tiled, vector, tile)
    return tiled


def _epilogue_prefetches(kernel: Kernel, vector: Var, tile: Tile) -> list[Load]:
    """What a tile will read and write when its sums are done is fetched while they are made."""
    parts = post_order(kernel.roots(), lambda x: () if isinstance(x, Binder) else x.args)
    places = [*loads_among(parts), *(load(store.buffer, store.address) for store in kernel.stores)]
    return [
        x.at(x.address + offset)
        for x in (places if tile.rows > 1 else ())
        if hint(x.buffer.size) * x.dtype.itemsize > RESIDENT_BYTES
        if constant_step(x.address, vector) == 1 and len(axes_of(x)) > 1 and not loads_in(x.address)
        for offset in range(0, kernel.scheduled.lanes[vector], LINE_BYTES // x.dtype.itemsize)
    ]


def _prefetches(kernel: Kernel, vector: Var, tile: Var, read: Load) -> list[Load]:
    """The last tiles to run over a panel each fetch a share of the next, so memory is not idle."""
    start, address = kernel.scheduled.tile_start, read.address
    assert start is not None
    inside = [
        variable
        for variable in address.free
        if variable.extent is not ZERO and variable not in kernel.axes and variable is not start
    ]
    width = min(typical_step(address, variable) for variable in inside)
    panel = substitute(address, {vector: start, **dict.fromkeys(inside, ZERO)})
    steps = prod((variable.extent for variable in inside), start=ONE)
    position = (substitute(address, {vector: start}) - panel) // width
    tiles = min(max(hint(tile.extent), 1), 16)
    share = ceil(width / tiles)
    turn = maximum(tile - maximum(tile.extent - tiles, 0), 0)
    ahead = panel + steps * width + (position + turn * steps) * share
    line = LINE_BYTES // read.dtype.itemsize
    return [read.at(ahead + offset) for offset in range(0, share, line)]
