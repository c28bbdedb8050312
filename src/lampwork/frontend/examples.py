"""Follows a module's calls on the object at hand, before any is made.

That raises the errors of every method that it can reach, and gives types to attributes and to the
results of submodules. The types are for readers and passes: calls are still resolved when made.
"""

from __future__ import annotations

from typing import Any

import torch

from lampwork.errors import CompileError
from lampwork.frontend.lowering.dead_branches import holds_refusal
from lampwork.frontend.lowering.function import Compiled
from lampwork.frontend.python.names import type_of_example
from lampwork.frontend.python.source import Origin, origin_of
from lampwork.frontend.resolve import resolve_call
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, Type
from lampwork.ops.builtins.table import builtin_named

# Enough to skip a branch that a flag or a missing submodule turns off.
_TESTS = ("aten::Bool", "aten::__not__", "aten::__is__", "aten::__isnot__")


def _is_compiled(module: object) -> bool:
    return isinstance(module, Compiled) or is_torchscript(module)


class CallFollower:
    def __init__(self, graph: Graph) -> None:
        """Only `graph` is given types, because other modules share the graphs that it calls."""
        self._own = graph
        self._seen: set[tuple[Graph, int]] = set()

    def has_met_refusal(self) -> bool:
        return any(holds_refusal(graph) for graph in {graph for graph, _ in self._seen})

    def follow(self, graph: Graph, module: object) -> None:
        """`module` is the graph's first input."""
        if graph.inputs and (graph, id(module)) not in self._seen:
            self._seen.add((graph, id(module)))
            self._follow_block(graph, {graph.inputs[0]: module})

    def _follow_block(self, block: Block, examples: dict[Value, Any]) -> None:
        for node in block.nodes():
            first = examples.get(node.inputs[0]) if node.inputs else None
            if node.kind == Kind.CONSTANT:
                examples[node.output] = node.attributes.get("value")
            elif "is_mistake" in node.attributes and _is_users_forward(block, examples):
                raise CompileError(str(first), node.source)
            elif node.kind == Kind.IF and isinstance(first, bool):
                self._follow_block(node.blocks[0 if first else 1], examples)
            elif node.blocks:
                for inner in node.blocks:
                    self._follow_block(inner, examples)
            elif node.kind in _TESTS and (test := builtin_named(node.kind)):
                operands = [examples.get(value, self) for value in node.inputs]
                if all(isinstance(operand, bool | None) for operand in operands):
                    examples[node.output] = test.function(*operands)
            elif isinstance(first, torch.nn.Module) and not _is_compiled(first):
                try:
                    type = self._follow_use(node, first, examples)
                except CompileError as error:
                    raise CompileError(str(error), node.source) from None
                if type != ANY and block.graph is self._own and node.output.type == ANY:
                    node.output.type = type

    def _follow_use(self, node: Node, module: Any, examples: dict[Value, Any]) -> Type:
        name = node.attributes.get("name", "")
        if node.kind == Kind.GET_ATTR and not hasattr(type(module), name):
            examples[node.output] = getattr(module, name, None)
            return type_of_example(examples[node.output])
        if node.kind == Kind.CALL_FUNCTION:
            self.follow(node.attributes["graph"], module)
        elif node.kind == Kind.CALL_METHOD and name == "__iter__":
            for child in module.children():
                self._follow_call(child, "__call__", 1, ())
        elif node.kind == Kind.CALL_METHOD:
            if module._modules.get(name) is not None:
                module, name = module._modules[name], "__call__"
            count = len(node.inputs) - len(node.keywords) - 1
            return self._follow_call(module, name, count, node.keywords)
        return ANY

    def _follow_call(
        self, module: object, name: str, count: int, keywords: tuple[str, ...]
    ) -> Type:
        if _is_compiled(module):
            return ANY
        graph = resolve_call(module, "forward" if name == "__call__" else name, count, keywords)
        self.follow(graph, module)
        callees = [node for node in graph.walk() if node.kind == Kind.CALL_FUNCTION]
        return callees[0].output.type if len(callees) == 1 else ANY


def _is_users_forward(block: Block, examples: dict[Value, Any]) -> bool:
    """Whether it is the whole of one, so that no call of the module could get past a mistake."""
    if block is not block.graph or block.graph.name != "forward":
        return False
    return origin_of(type(examples[block.inputs[0]]).__module__) is Origin.USER
