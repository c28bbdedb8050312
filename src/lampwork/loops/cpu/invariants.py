"""Takes out of a loop the packing of operands that the loop leaves alone, such as its weights."""

from __future__ import annotations

from lampwork.ir.expr import ZERO
from lampwork.ir.hints import is_guardable
from lampwork.ir.loops.program import (
    If,
    Kernel,
    Program,
    Statement,
    While,
    buffers_read,
)
from lampwork.loops.analysis.aliases import Aliases
from lampwork.loops.analysis.variance import Variance
from lampwork.loops.kernels import precede_loops


def hoist_packing(program: Program) -> None:
    aliases = Aliases(program)

    def copies_for(loop: While, _: list[Statement]) -> list[Statement]:
        return _take_invariant(loop, aliases) if any(map(_is_packing, loop.body)) else []

    program.body = precede_loops(program.body, copies_for)


def _is_packing(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and statement.is_packing


def _take_invariant(loop: While, aliases: Aliases) -> list[Statement]:
    """A copy can be made even if the loop never runs, since guards alone keep it in bounds."""
    variance = Variance(loop, aliases)
    taken: list[Statement] = []
    for before, kernel in zip(loop.body, loop.body[1:], strict=False):
        if isinstance(before, If) and is_guardable(before.condition):
            break  # What follows may rely on its outcome.
        if isinstance(kernel, Kernel) and kernel.is_packing:
            parts = (*kernel.roots(), *(variable.extent for variable in kernel.axes))
            from_entry = all(v.entry or v.extent is not ZERO for x in parts for v in x.free)
            if from_entry and not any(map(variance.changes, buffers_read(kernel))):
                taken += [before, kernel]  # A copy directly follows its definition.
    loop.body = [statement for statement in loop.body if statement not in taken]
    return taken
