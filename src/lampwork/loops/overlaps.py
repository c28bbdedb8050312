"""Guards that an argument which is written shares no memory with any other.

Every pass assumes so, except of the pairs that overlapped in the call being compiled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import product

from lampwork.ir.expr import ZERO, maximum, minimum
from lampwork.ir.expr.buffers import Buffer, address_of
from lampwork.ir.loops.program import Program, Span
from lampwork.loops.analysis.aliases import Aliases, written_arguments

# Up to this many pairs are tested one by one, which is quicker than sorting their addresses.
_MOST_PAIRS = 128


def guard_overlaps(program: Program) -> None:
    written = set(written_arguments(program))
    tensors = (x for x in program.parameters if isinstance(x, Buffer) and ZERO not in x.shape)
    spans = {x: _span(x, x in written) for x in tensors} if written else {}
    exempt = {frozenset(pair) for pair in program.overlapping}

    def test_pairs(buffers: Sequence[Buffer]) -> None:
        for a, b in product([x for x in buffers if x in written], buffers):
            if a is not b and (pair := frozenset((a, b))) not in exempt:
                exempt.add(pair)
                one, other = spans[a], spans[b]
                program.guards.append((one.end <= other.start) | (other.end <= one.start))

    if len(written) * len(spans) <= _MOST_PAIRS:
        test_pairs(list(spans))
        return
    aliases = Aliases(Program(overlapping=program.overlapping))
    groups: dict[object, list[Buffer]] = defaultdict(list)
    for buffer in spans:
        groups[aliases.group(buffer)].append(buffer)
    for group in groups.values():
        test_pairs(group)
        program.disjoint.append(reduce(_hull, map(spans.__getitem__, group)))


def _span(buffer: Buffer, is_written: bool) -> Span:
    size = buffer.dtype.itemsize
    start, end = address_of(buffer), address_of(buffer) + size
    reaches = [(n - 1) * step * size for n, step in zip(buffer.shape, buffer.strides, strict=True)]
    return Span(
        sum((minimum(reach, 0) for reach in reaches), start),
        sum((maximum(reach, 0) for reach in reaches), end),
        is_written,
    )


def _hull(a: Span, b: Span) -> Span:
    return Span(minimum(a.start, b.start), maximum(a.end, b.end), a.is_written or b.is_written)
