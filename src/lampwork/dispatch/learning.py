"""Interprets a call, or the rest of one, and notes what its operators and Python functions give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lampwork.dispatch.plain import Plain
from lampwork.dispatch.updates import taking_turns
from lampwork.hosts.torch.loaded import is_grad_enabled, set_grad_enabled
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.graph import Block, Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.table import find_builtin
from lampwork.ops.symbolic.host_calls import Position, Site
from lampwork.passes.analysis.behaviour import behaviour_with
from lampwork.runtime.fallback.container_dtypes import as_taken
from lampwork.runtime.fallback.errors import add_location
from lampwork.runtime.fallback.interpreter import STRUCTURAL, Environment, Interpreter
from lampwork.runtime.fallback.profile import Profile
from lampwork.specialise.frames import returned, spread

# About half a second's worth. A call that goes on for longer is in a loop, and should be compiled.
_MOST_BLOCKS = 20_000


class Learner(Plain):
    """It serves one call. `faster` takes over if that is long.

    Private weights must stay constants for the code that is compiled next. So it hands out only
    those that may be changed, and whoever goes on with its values must call `let_go`.
    """

    def __init__(self, profile: Profile, faster: Plain) -> None:
        super().__init__(faster.weights)
        self._profile, self._faster, self._blocks_left = profile, faster, _MOST_BLOCKS
        profile.has_run = True

    def run_graph(self, graph: Graph, args: Sequence[Any]) -> Any:
        run = super().run_graph
        return taking_turns(graph, lambda *args: run(graph, args))(*args)

    def run_block(self, block: Block, env: Environment) -> None:
        self._blocks_left -= 1
        if self._blocks_left > 0:
            return super().run_block(block, env)
        self.let_go(env)
        return self._faster.run_block(block, env)

    def let_go(self, values: object) -> None:
        if self.weights is not None:
            self.weights.hand_out(values, into_objects=False)

    def get_attribute(self, owner: object, name: str) -> Any:
        return Interpreter.get_attribute(self, owner, name)

    def evaluate(self, node: Node, env: Environment) -> Any:
        operands = [env[value] for value in node.inputs]
        if node.kind in STRUCTURAL and node.kind != Kind.PYTHON_OP:
            return super().evaluate(node, env)
        positional = operands[: len(operands) - len(node.keywords)]
        builtin = node.kind != Kind.PYTHON_OP and find_builtin(node.kind, positional, is_tensor)
        if builtin:
            self.let_go(operands if builtin.mutates else ())
            return super().evaluate(node, env)
        if self.weights is not None and node.kind.partition("::")[0] != "prim":
            behaviour = behaviour_with(node, operands)
            self.let_go(operands if behaviour.opaque else [operands[n] for n in behaviour.written])
        result = super().evaluate(node, env)
        self._note(node, operands, result)
        return result

    def _note(self, node: Node, operands: Sequence[object], result: object) -> None:
        # Native code will meet the result as its callee gives it, with torch's dtypes.
        self._profile.note(node, operands, self._export(result), is_grad_enabled())

    def resume(
        self, site: Site, operands: Sequence[object], result: object, live: Sequence[Any]
    ) -> Any:
        """Go on from a call that native code could not go on from, and give the outputs."""
        callers_mode = is_grad_enabled()
        try:
            if site.grad_mode is not None:
                set_grad_enabled(site.grad_mode)
            self._note(site.node, operands, result)
            count = len(site.node.outputs)
            values = [as_taken(result)] * count if count < 2 else list(as_taken(result))
            for depth, position in enumerate(site.positions):
                try:
                    values = self._finish(position, live[depth], values, is_innermost=not depth)
                except Exception as error:
                    for outer in site.positions[depth + 1 :]:
                        add_location(error, None if outer.node.blocks else outer.node.source)
                    raise
        except BaseException:
            set_grad_enabled(callers_mode)
            raise
        self.let_go(values)
        return tuple(values)

    def _finish(
        self, position: Position, live: Sequence[object], values: list[Any], is_innermost: bool
    ) -> list[Any]:
        """The outputs of a block, given those of the block or the callee that its node was in."""
        node = position.node
        env: Environment = {x: x.node.attributes.get("value") for x in position.constants}
        env.update(zip(position.live, live, strict=True))
        try:
            if node.kind == Kind.LOOP:
                self.run_steps(node, env, env[node.blocks[0].inputs[0]] + 1, values)
            else:
                is_call = not node.blocks and not is_innermost
                env.update(
                    zip(
                        node.outputs,
                        spread(node, returned(values)) if is_call else values,
                        strict=True,
                    )
                )
            while node is not position.last:
                self.run_node(node := node.next, env)
        except BaseException as error:
            self._unwind(env, error)
            raise
        return [env[value] for value in position.outputs]
