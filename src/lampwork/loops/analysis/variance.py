"""Which buffers may hold something else on a later trip of a loop."""

from __future__ import annotations

from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.mentions import targets_of
from lampwork.ir.loops.program import Define, While, buffers_written, walk
from lampwork.loops.analysis.aliases import Aliases


class Variance:
    def __init__(self, loop: While, aliases: Aliases) -> None:
        inside = list(walk(loop.body))
        defined = {s.buffer for s in inside if isinstance(s, Define)}
        written = {buffer for s in inside for buffer in buffers_written(s)}
        self._aliases = aliases
        self._changed = {*written, *(target for s in inside for target in targets_of(s))}
        self._groups = {aliases.group(buffer) for buffer in written - defined}

    def changes(self, buffer: Buffer) -> bool:
        return buffer in self._changed or self._aliases.group(buffer) in self._groups
