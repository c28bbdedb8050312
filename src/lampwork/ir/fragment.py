"""The part of a graph that is compiled as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lampwork.ir.graph import Graph, Node, Value


@dataclass(frozen=True)
class Fragment:
    """Consecutive nodes of one block, the values that they need, and those needed of them."""

    name: str
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    whole: Graph | None = None  # The graph, if this is all of one.

    @staticmethod
    def of(graph: Graph) -> Fragment:
        return Fragment(graph.name, graph.inputs, graph.nodes(), graph.outputs, graph)

    @staticmethod
    def of_nodes(nodes: Sequence[Node]) -> Fragment:
        inside = list(nodes)
        for node in inside:
            for block in node.blocks:
                inside += (block.head, *block.nodes(), block.tail)
        own = set(inside)
        inputs = (value for node in inside for value in node.inputs if value.node not in own)
        made = (value for node in nodes for value in node.outputs)
        outputs = [value for value in made if any(user not in own for user, _ in value.uses)]
        assert nodes[0].block is not None
        return Fragment(nodes[0].block.graph.name, list(dict.fromkeys(inputs)), nodes, outputs)
