"""The interpreter, as it runs the code of a module whose weights may be private."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.graph import Node
from lampwork.ops.builtins.table import find_builtin
from lampwork.runtime.fallback.interpreter import Environment, Interpreter
from lampwork.runtime.weights.ownership import PrivateWeights


class Plain(Interpreter):
    """The interpreter, telling private weights what it takes from them."""

    def __init__(self, weights: PrivateWeights | None) -> None:
        self.weights, self.has_private_weights = weights, weights is not None

    def evaluate(self, node: Node, env: Environment) -> Any:
        if self.weights is not None and node.kind.startswith(("aten::", "py::")):
            args = [env[value] for value in node.inputs]
            # It may run a method of the user's, such as `__getitem__`.
            if (builtin := find_builtin(node.kind, args, is_tensor)) and builtin.effect:
                self.weights.hand_out(args)
        return super().evaluate(node, env)

    def get_attribute(self, owner: object, name: str) -> Any:
        value = super().get_attribute(owner, name)
        if self.weights is not None:
            self.weights.hand_out(value, into_objects=False)
        return value

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        if self.weights is not None:
            self.weights.note_write(owner, name)
            self.weights.hand_out(value)
        super().set_attribute(owner, name, value)

    def call_python(
        self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        if self.weights is not None:
            self.weights.hand_out((args, kwargs))
        return super().call_python(function, args, kwargs)
