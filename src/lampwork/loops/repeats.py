"""Has passes that look at one kernel at a time do a repeated layer's kernels only once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from lampwork.ir.expr import TRUE, Binder, Var
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.outlines import Outline
from lampwork.ir.loops.program import If, Kernel, Program, Statement, nested_blocks, walk
from lampwork.ir.loops.stencils import Stencil
from lampwork.loops.kernels import replace_kernels


@contextmanager
def repeats_set_aside(program: Program) -> Iterator[None]:
    """Meanwhile the program has only the first kernel of each kind, in a block of its own.
    Afterwards each of the others becomes a copy of what that block holds."""
    kinds: dict[Hashable, list[tuple[Kernel, list[Buffer]]]] = {}
    for kernel in walk(program.body):
        if isinstance(kernel, Kernel):
            key, buffers = _key(kernel)
            kinds.setdefault(key, []).append((kernel, buffers))
    repeated = [kind for kind in kinds.values() if len(kind) > 1]
    places = {kernel: If(TRUE, []) for kind in repeated for kernel, _ in kind}
    for (first, _), *_ in repeated:
        places[first].then.append(first)
    program.body = replace_kernels(program.body, lambda kernel: [places.get(kernel, kernel)])
    yield
    for (first, own), *others in repeated:
        stencil = Stencil(places[first].then)
        for kernel, buffers in others:
            renaming = dict(zip(own, buffers, strict=True))
            places[kernel].then = stencil.copy(renaming, kernel.sources)
    program.body = _opened(program.body, set(places.values()))


def _key(kernel: Kernel) -> tuple[Hashable, list[Buffer]]:
    """All that a pass could tell it by, and its buffers."""
    outline = Outline(kernel)
    own = {*kernel.axes, *(a for x in outline.numbers if isinstance(x, Binder) for a in x.axes)}
    variables = [None if x in own else x for x in outline.numbers if isinstance(x, Var)]
    buffers = [x for x in outline.numbers if isinstance(x, Buffer)]
    return (outline.key, kernel.unfused, *variables, *map(Buffer.traits, buffers)), buffers


def _opened(block: list[Statement], places: set[If]) -> list[Statement]:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, If) and statement in places:
            result += statement.then
            continue
        for nested in nested_blocks(statement):
            nested[:] = _opened(nested, places)
        result.append(statement)
    return result
