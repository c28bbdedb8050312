"""The memory plan: where each temporary lives, and when it is given up.

A temporary of constant size that nothing refers to has a fixed place in the call's arena, which
later ones reuse. One of symbolic size has a small place there too, for when it fits. Any other is
counted, and is allocated when its definition is reached.
"""

from __future__ import annotations

from bisect import insort

from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import (
    SMALL_BYTES,
    Assign,
    Call,
    Define,
    Exit,
    ListEdit,
    ListRead,
    ListResult,
    MemoryPlan,
    Place,
    Program,
    Release,
    Statement,
    While,
    buffers_read,
    buffers_written,
    nested_blocks,
    walk,
    words_of,
)
from lampwork.loops.analysis.aliases import Holder, flows, lent_by

ALIGNMENT = 64
# A larger temporary is allocated when it is reached, which it may never be.
_MOST_PLANNED_BYTES = 1 << 30
# A temporary up to this many times larger in the call being compiled may well be small in others.
_SHRINKAGE = 8


def plan_memory(program: Program) -> None:
    """Insert a `Release` after each last use, and lay out the arena."""
    block = program.body
    _Lifetimes(block).release(block)
    statements = list(walk(block))
    referred = {w.buffer for s in statements for w in words_of(s) if isinstance(w, Place)}
    looped = {s for loop in statements if isinstance(loop, While) for s in walk(loop.body)}
    program.plan = plan = MemoryPlan(results=_results(block, looped) | _lent(statements))
    taken: list[tuple[int, int]] = []
    spans: dict[Holder, tuple[int, int]] = {}
    for statement in statements:
        if isinstance(statement, Release) and statement.held in spans:
            taken.remove(spans[statement.held])
        if not isinstance(statement, Define):
            continue
        buffer = statement.buffer
        size = -(-hint(buffer.size) * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        if buffer in referred:
            if statement in looped and size <= SMALL_BYTES and buffer not in plan.results:
                plan.recycled.add(buffer)
            continue
        if buffer.size.is_const and size <= _MOST_PLANNED_BYTES:
            places = plan.offsets
        elif size <= _SHRINKAGE * SMALL_BYTES:
            places, size = plan.reserves, SMALL_BYTES
        else:
            continue
        start = 0
        for begin, end in taken:
            if begin - start >= size:
                break
            start = max(start, end)
        places[buffer], spans[buffer] = start, (start, start + size)
        plan.arena_bytes = max(plan.arena_bytes, start + size)
        insort(taken, spans[buffer])


def _mentions(statement: Statement) -> list[Holder]:
    held: list[Holder] = [*buffers_read(statement), *buffers_written(statement)]
    if isinstance(statement, (Assign, ListRead, Call)):
        held += [target for target in statement.targets if isinstance(target, Buffer)]
    if isinstance(statement, (ListEdit, ListRead)):
        held.append(statement.items)
    if isinstance(statement, Exit):
        held += [result.items for result in statement.results if isinstance(result, ListResult)]
    if isinstance(statement, Call):
        held += [lent.items for lent in statement.operands if isinstance(lent, ListResult)]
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


def _results(block: list[Statement], looped: set[Statement]) -> set[Buffer]:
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


def _lent(statements: list[Statement]) -> set[Buffer]:
    """The temporaries that may reach a `Call`, by whatever references and lists."""
    pending = [held for s in statements if isinstance(s, Call) for held in lent_by(s)]
    if not pending:
        return set()
    sources: dict[Holder, list[Holder]] = {}
    for source, destination in (pair for s in statements for pair in flows(s)):
        sources.setdefault(destination, []).append(source)
    reached: set[Holder] = set()
    while pending:
        if (held := pending.pop()) not in reached:
            reached.add(held)
            pending += sources.get(held, ())
    return {b for b in reached if isinstance(b, Buffer) and b.origin is Origin.TEMPORARY}
