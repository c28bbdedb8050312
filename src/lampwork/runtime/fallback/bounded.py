"""The interpreter for the code that restores an object's state while a file is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lampwork.errors import CompileError
from lampwork.ir.graph import Block, Node
from lampwork.ops.quantized_packing import PACKERS
from lampwork.runtime.fallback.interpreter import Environment, Interpreter

# The `__setstate__` methods of real archives take some tens of steps each.
_STEPS_WHILE_LOADING = 1_000_000


class Bounded(Interpreter):
    """Loading ends, whatever the code that restores an object's state does."""

    def __init__(self) -> None:
        self._steps_left = _STEPS_WHILE_LOADING

    def _step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise CompileError(f"loading takes more than {_STEPS_WHILE_LOADING} steps of its code")

    def run_block(self, block: Block, env: Environment) -> None:
        self._step()
        super().run_block(block, env)

    def run_node(self, node: Node, env: Environment) -> None:
        self._step()
        super().run_node(node, env)

    def run_operator(self, node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if node.kind in PACKERS:
            return PACKERS[node.kind](*args, **kwargs)
        return super().run_operator(node, args, kwargs)
