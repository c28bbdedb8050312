"""Copies the nodes of a block into a function, for a node that decides when to run them."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import Parameter, Signature

from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.prune import prune
from lampwork.ir.graph import Block, Graph, Value
from lampwork.ir.kinds import Kind


def outlined(block: Block, leading: Sequence[Value] = ()) -> tuple[Function, list[Value]]:
    """A function that does what the block does, and its arguments after the `leading` ones."""
    nodes = list(block.walk())
    blocks = [block, *(inner for node in nodes for inner in node.blocks)]
    own = {*nodes, *(each.head for each in blocks)}
    users = (*nodes, *(each.tail for each in blocks))
    free = dict.fromkeys(x for user in users for x in user.inputs if x.node not in own)

    graph, arguments = Graph(block.graph.name), []
    builder = Builder(graph)
    renamed = {value: graph.add_input(value.type, value.name) for value in leading}
    for value in free:
        if value.node.kind == Kind.CONSTANT:
            renamed[value] = builder.constant(builder.known(value))
        elif value not in renamed:
            renamed[value] = graph.add_input(value.type, value.name)
            arguments.append(value)
    graph.fill_from(block, renamed)
    prune(graph)

    names = (f"value_{position}" for position in range(len(graph.inputs)))
    signature = Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names])
    function = Function(graph.name, signature, lambda _: None)
    function.define(graph)
    return function, arguments
