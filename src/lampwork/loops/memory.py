"""The memory plan: where each temporary lives, and when it is given up.

A temporary of constant size that nothing refers to has a fixed place in the call's arena, which
later ones reuse. Any other is counted, and is allocated when its definition is reached.
"""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass, field

from lampwork.ir.program import (
    Assign,
    Buffer,
    Define,
    Exit,
    ListEdit,
    ListRead,
    ListResult,
    Origin,
    Place,
    Release,
    Statement,
    While,
    buffers_read,
    buffers_written,
    nested_blocks,
    walk,
    words_of,
)
from lampwork.loops.aliases import Holder, flows

ALIGNMENT = 64
# A larger temporary is allocated when it is reached, which it may never be.
_MOST_PLANNED_BYTES = 1 << 30


@dataclass
class MemoryPlan:
    offsets: dict[Buffer, int] = field(default_factory=dict)
    arena_bytes: int = 0
    # Made once a call and probably returned, so the host allocates them as tensors of its own.
    results: set[Buffer] = field(default_factory=set)


def plan_memory(block: list[Statement]) -> MemoryPlan:
    """Insert a `Release` after each last use, and lay out the arena."""
    _Lifetimes(block).release(block)
    statements = list(walk(block))
    referred = {w.buffer for s in statements for w in words_of(s) if isinstance(w, Place)}
    plan = MemoryPlan(results=_results(block))
    taken: list[tuple[int, int]] = []
    spans: dict[Holder, tuple[int, int]] = {}
    for statement in statements:
        if isinstance(statement, Release) and statement.held in spans:
            taken.remove(spans[statement.held])
        elif isinstance(statement, Define) and statement.buffer not in referred:
            buffer = statement.buffer
            size = -(-buffer.size.high * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
            if buffer.size.is_const and size <= _MOST_PLANNED_BYTES:
                start = 0
                for begin, end in taken:
                    if begin - start >= size:
                        break
                    start = max(start, end)
                plan.offsets[buffer], spans[buffer] = start, (start, start + size)
                plan.arena_bytes = max(plan.arena_bytes, start + size)
                insort(taken, spans[buffer])
    return plan


def _mentions(statement: Statement) -> list[Holder]:
    held: list[Holder] = [*buffers_read(statement), *buffers_written(statement)]
    if isinstance(statement, (Assign, ListRead)):
        held += [target for target in statement.targets if isinstance(target, Buffer)]
    if isinstance(statement, (ListEdit, ListRead)):
        held.append(statement.items)
    if isinstance(statement, Exit):
        held += [result.items for result in statement.results if isinstance(result, ListResult)]
    borrowed = (Origin.ARGUMENT, Origin.CONSTANT)
    return [h for h in held if not isinstance(h, Buffer) or h.origin not in borrowed]


class _Lifetimes:
    """A thing is released in the innermost block that holds all its uses, after the last."""

    def __init__(self, block: list[Statement]) -> None:
        self.position: dict[Statement, int] = {}
        self.first: dict[Holder, int] = {}
        last: dict[Holder, Statement] = {}
        for position, statement in enumerate(walk(block)):
            self.position[statement] = position
            for held in _mentions(statement):
                self.first.setdefault(held, position)
                last[held] = statement
        self.ending: dict[Statement, list[Holder]] = {}
        for held, statement in last.items():
            self.ending.setdefault(statement, []).append(held)

    def release(self, block: list[Statement]) -> list[Holder]:
        """Returns what ends in this block but began outside it."""
        outer, result = [], []
        for statement in block:
            ended = list(self.ending.get(statement, ()))
            for nested in nested_blocks(statement):
                ended += self.release(nested)
            result.append(statement)
            for held in ended:
                if self.first[held] < self.position[block[0]]:
                    outer.append(held)
                else:
                    result.append(Release(held))
        block[:] = result
        return outer


def _results(block: list[Statement]) -> set[Buffer]:
    looped = {s for loop in walk(block) if isinstance(loop, While) for s in walk(loop.body)}
    carried = {target for s in looped for _, target in flows(s)}
    returned: set[Holder] = set()
    results = set()
    for statement in reversed(list(walk(block))):
        if isinstance(statement, Exit):
            returned.update(buffers_read(statement))
        elif isinstance(statement, Assign):
            returned.update(a for a, b in flows(statement) if b in returned and b not in carried)
        elif isinstance(statement, Define) and statement not in looped:
            results |= {statement.buffer} & returned
    return results
