"""Runs a chain of kernels a slice at a time, where what they hand on is far larger than the rest.

Attention is the usual case, however it was written: its scores are made, normalised and used for a
few queries at a time, and the whole matrix never exists.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from lampwork.ir.expr import Expr, Var, axis, rewrite
from lampwork.ir.expr.buffers import Buffer, Load, Origin, load, loads_among, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import (
    Define,
    Kernel,
    Program,
    Statement,
    Store,
    buffers_read,
    buffers_written,
    nested_blocks,
    walk,
)
from lampwork.loops.analysis.affine import (
    coefficient,
    delinearise,
    is_packed,
    linearise,
    packed_strides,
)
from lampwork.loops.analysis.assumptions import assume
from lampwork.loops.cpu.slices import Slices
from lampwork.loops.kernels import substituted, without_unit_axes

# A slice stays in the last-level cache, and is still work enough to share among threads.
_SLICE_BYTES = 2 << 20
# Fewer rows than this would not repay streaming the other operand of a product.
_FEWEST_ROWS = 96
_LONGEST_CHAIN = 24


@dataclass
class _Chain:
    kernels: list[Kernel] = field(default_factory=list)
    before: list[Statement] = field(default_factory=list)  # What the chain does not affect.
    inner: set[Buffer] = field(default_factory=set)  # Written and read by the chain alone.
    end: int = 0


def chunk_chains(program: Program) -> None:
    program.body = _chunked(program.body)


def _chunked(block: list[Statement], blank: Iterable[Buffer] = ()) -> list[Statement]:
    """`blank` are temporaries, defined outside the block, that nothing has read yet."""
    is_worth_looking = any(map(_is_large, block))
    last_use = {
        buffer: position
        for position, statement in enumerate(block if is_worth_looking else ())
        for inner in walk([statement])
        for buffer in (*buffers_read(inner), *buffers_written(inner))
    }
    result: list[Statement] = []
    position = 0
    while position < len(block):
        for nested in nested_blocks(block[position]):
            nested[:] = _chunked(nested)
        chain = _chain_from(block, position, last_use, set(blank))
        if chain is not None and not chain.kernels[0].is_precomputed and (sliced := _sliced(chain)):
            result += sliced
            position = chain.end
        else:
            result.append(block[position])
        position += 1
    return result


def _bytes(buffer: Buffer) -> int:
    return hint(buffer.size) * buffer.dtype.itemsize


def _is_large(statement: Statement) -> bool:
    return isinstance(statement, Define) and _bytes(statement.buffer) > 2 * _SLICE_BYTES


def _chain_from(
    block: list[Statement], start: int, last_use: dict[Buffer, int], fresh: set[Buffer]
) -> _Chain | None:
    """From the definition of a large temporary, to where none as large is left to be read."""
    first = block[start]
    if not isinstance(first, Define) or not _is_large(first):
        return None
    chain, large = _Chain(end=last_use[first.buffer]), _bytes(first.buffer) // 2
    written: dict[Buffer, Kernel] = {}
    read: set[Buffer] = set()
    for position, statement in enumerate(block[start : start + _LONGEST_CHAIN], start):
        if isinstance(statement, Define):
            fresh.add(statement.buffer)
            chain.before.append(statement)
            continue
        stores = buffers_written(statement)
        if not isinstance(statement, Kernel) or statement.ordered or not fresh.issuperset(stores):
            return None
        # Every slice must find what the chain reads as it was, and what it writes left alone.
        if not written.keys().isdisjoint(stores) or not read.isdisjoint(stores):
            return None
        if first.buffer in stores or not written.keys().isdisjoint(buffers_read(statement)):
            chain.kernels.append(statement)
            written.update(dict.fromkeys(stores, statement))
            read.update(buffers_read(statement))
            chain.end = max([chain.end, *(last_use[b] for b in stores if _bytes(b) > large)])
        else:
            chain.before.append(statement)
        if position == chain.end:
            own = {s.buffer for s in chain.before if isinstance(s, Define)}
            chain.inner = {b for b in own & read & written.keys() if last_use[b] <= position}
            stands_out = all(_bytes(buffer) <= large for buffer in read - written.keys())
            parted = any(
                b in written
                for s in chain.before
                if isinstance(s, Kernel)
                for b in buffers_written(s)
            )
            is_large = stands_out and not parted and assume(first.buffer.size > _SLICE_BYTES // 4)
            return chain if is_large and chain.inner else None
    return None


def _indices(writer: Kernel, buffer: Buffer, address: Expr) -> list[Expr] | None:
    """The point of `writer` that writes the element at `address`."""
    own = [store.address for store in writer.stores if store.buffer is buffer]
    shape = [variable.extent for variable in writer.axes]
    strides = [step for a in writer.axes if (step := coefficient(own[0], a)) is not None]
    if len(own) > 1 or len(strides) < len(shape) or not is_packed(shape, strides):
        return None
    return (
        delinearise(address, shape, strides) if own[0] is linearise(writer.axes, strides) else None
    )


def _follow(chain: _Chain, start: Var) -> dict[Kernel, Var] | None:
    """Each kernel's own axis for `start`, if each step of it needs only that step of the others."""
    along = {chain.kernels[0]: start}
    writers = {store.buffer: kernel for kernel in chain.kernels for store in kernel.stores}
    for kernel in chain.kernels[1:]:
        for read in (x for x in loads_in(*kernel.roots()) if x.buffer in writers):
            writer = writers[read.buffer]
            if (indices := _indices(writer, read.buffer, read.address)) is None:
                return None
            index = indices[writer.axes.index(along[writer])]
            if (
                not isinstance(index, Var)
                or index not in kernel.axes
                or index.extent is not start.extent
            ):
                return None
            if along.setdefault(kernel, index) is not index:
                return None
    return along


def _sliced(chain: _Chain) -> list[Statement]:
    first = chain.kernels[0]
    options = [along for a in first.axes[:-1] if (along := _follow(chain, a)) is not None]
    if not options:
        return []
    along, extent = options[0], options[0][first].extent
    length = max(hint(extent) * _SLICE_BYTES // max(map(_bytes, chain.inner)), 1)
    if len(options) == 1:
        length = max(length, _FEWEST_ROWS)
    if length >= extent.high:
        return []
    cut = Slices.of(extent, length)
    writers = {s.buffer: k for k in chain.kernels for s in k.stores if s.buffer in chain.inner}
    slices = {}
    for buffer, writer in writers.items():
        shape = tuple(cut.length if a is along[writer] else a.extent for a in writer.axes)
        slices[buffer] = Buffer(
            Origin.TEMPORARY, buffer.dtype, shape, packed_strides(shape, range(len(shape)))
        )

    def in_slice(x: Expr) -> Expr:
        if not isinstance(x, Load) or x.buffer not in slices:
            return x
        writer, indices = writers[x.buffer], _indices(writers[x.buffer], x.buffer, x.address)
        assert indices is not None
        indices[writer.axes.index(along[writer])] -= cut.start
        return load(slices[x.buffer], linearise(indices, slices[x.buffer].strides))

    body: list[Statement] = []
    parts = []
    for kernel in chain.kernels:
        written = [load(store.buffer, store.address) for store in kernel.stores]
        places = loads_among(rewrite(written, in_slice))
        values = rewrite([store.value for store in kernel.stores], in_slice)
        stores = [
            Store(place.buffer, place.address, x) for place, x in zip(places, values, strict=True)
        ]
        parts.append(replace(kernel, stores=stores))
    for kernel, part in zip(chain.kernels, parts, strict=True):
        own = axis(cut.count)
        axes = (own if a is along[kernel] else a for a in part.axes)
        body += [Define(slices[buffer], []) for buffer in slices if writers[buffer] is kernel]
        body.append(without_unit_axes(substituted(part, axes, {along[kernel]: cut.start + own})))
    results = [store.buffer for kernel in chain.kernels for store in kernel.stores]
    before = [s for s in chain.before if not (isinstance(s, Define) and s.buffer in slices)]
    return [*before, *cut.loop(_chunked(body, blank=results))]
