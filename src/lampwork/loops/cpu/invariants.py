"""Takes out of a loop the packing of operands that the loop leaves alone, such as its weights."""

from __future__ import annotations

from lampwork.ir.expr import ZERO
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.hints import is_guardable
from lampwork.ir.loops.program import (
    Assign,
    Call,
    Define,
    If,
    Kernel,
    ListRead,
    Program,
    Statement,
    While,
    buffers_read,
    buffers_written,
    nested_blocks,
    walk,
)
from lampwork.loops.analysis.aliases import Aliases


def hoist_packing(program: Program) -> None:
    program.body = _hoisted(program.body, Aliases(program))


def _hoisted(block: list[Statement], aliases: Aliases) -> list[Statement]:
    result: list[Statement] = []
    for statement in block:
        for nested in nested_blocks(statement):
            nested[:] = _hoisted(nested, aliases)
        if isinstance(statement, While) and any(map(_is_packing, statement.body)):
            result += _take_invariant(statement, aliases)
        result.append(statement)
    return result


def _is_packing(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and statement.is_packing


def _take_invariant(loop: While, aliases: Aliases) -> list[Statement]:
    """A copy can be made even if the loop never runs, since guards alone keep it in bounds."""
    inside = list(walk(loop.body))
    defined = {s.buffer for s in inside if isinstance(s, Define)}
    changed = {b for s in inside for b in buffers_written(s)}
    changed |= {
        t
        for s in inside
        if isinstance(s, (Assign, ListRead, Call))
        for t in s.targets
        if isinstance(t, Buffer)
    }
    groups = {aliases.group(b) for s in inside for b in buffers_written(s) if b not in defined}
    taken: list[Statement] = []
    for before, kernel in zip(loop.body, loop.body[1:], strict=False):
        if isinstance(before, If) and is_guardable(before.condition):
            break  # What follows may rely on its outcome.
        if isinstance(kernel, Kernel) and kernel.is_packing:
            parts = (*kernel.roots(), *(variable.extent for variable in kernel.axes))
            from_entry = all(v.entry or v.extent is not ZERO for x in parts for v in x.free)
            reads = buffers_read(kernel)
            if (
                from_entry
                and changed.isdisjoint(reads)
                and groups.isdisjoint(map(aliases.group, reads))
            ):
                taken += [before, kernel]  # A copy directly follows its definition.
    loop.body = [statement for statement in loop.body if statement not in taken]
    return taken
