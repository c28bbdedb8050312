"""Follows a module's calls on the object at hand, before any is made.

That raises the errors of every method that it can reach, and gives types to attributes and to the
results of submodules. The types are for readers and passes: calls are still resolved when made.
"""

from __future__ import annotations

from typing import Any

import torch

from lampwork.errors import CompileError
from lampwork.frontend.function import Compiled
from lampwork.frontend.python import type_of_example
from lampwork.frontend.resolve import resolve_call
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.types import ANY


def follow_calls(graph: Graph, module: Any, seen: set[tuple[Graph, int]] | None = None) -> None:
    """`module` is the graph's first input."""
    seen = set() if seen is None else seen
    if graph.inputs and (graph, id(module)) not in seen:
        seen.add((graph, id(module)))
        _follow_block(graph, {graph.inputs[0]: module}, seen)


def _follow_block(block: Block, examples: dict[Value, Any], seen: set[tuple[Graph, int]]) -> None:
    for node in block.nodes():
        first = examples.get(node.inputs[0]) if node.inputs else None
        if node.kind == "prim::If" and isinstance(first, bool):
            _follow_block(node.blocks[0 if first else 1], examples, seen)
        elif node.blocks:
            for inner in node.blocks:
                _follow_block(inner, examples, seen)
        elif node.kind == "aten::Bool" and isinstance(first, bool):
            examples[node.output] = first
        elif isinstance(first, torch.nn.Module) and not isinstance(first, Compiled):
            try:
                _follow_node(node, first, examples, seen)
            except CompileError as error:
                raise CompileError(str(error), node.source) if node.source else error from None


def _follow_node(
    node: Node, module: Any, examples: dict[Value, Any], seen: set[tuple[Graph, int]]
) -> None:
    name = node.attributes.get("name", "")
    if node.kind == "prim::GetAttr" and not hasattr(type(module), name):
        examples[node.output] = getattr(module, name, None)
        if node.output.type == ANY:
            node.output.type = type_of_example(examples[node.output])
    elif node.kind == "prim::CallFunction":
        follow_calls(node.attributes["graph"], module, seen)
    elif node.kind == "prim::CallMethod" and name == "__iter__":
        for child in module.children():
            _follow_forward(child, seen)
    elif node.kind == "prim::CallMethod":
        if name in module._modules:
            module, name = module._modules[name], "__call__"
        count = len(node.inputs) - len(node.keywords) - 1
        graph = resolve_call(
            module, "forward" if name == "__call__" else name, count, node.keywords
        )
        follow_calls(graph, module, seen)
        callees = [inner for inner in graph.walk() if inner.kind == "prim::CallFunction"]
        if len(callees) == 1 and node.output.type == ANY and not name.startswith("__g"):
            node.output.type = callees[0].output.type


def _follow_forward(module: Any, seen: set[tuple[Graph, int]]) -> None:
    if not isinstance(module, Compiled):
        follow_calls(resolve_call(module, "forward", 1), module, seen)
