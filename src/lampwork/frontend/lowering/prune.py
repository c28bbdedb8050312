"""Removes the values that lowering made in case they were needed, and nothing that was written."""

from __future__ import annotations

from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind

# A node of these kinds can neither fail nor be noticed.
_SCAFFOLDING = frozenset(
    {Kind.CONSTANT, Kind.UNINITIALIZED, Kind.TUPLE_CONSTRUCT, Kind.SLICE, "aten::__not__"}
)


def prune(graph: Graph) -> None:
    nodes = list(graph.walk())
    live = _live_values(graph, nodes)
    for node in nodes:
        if node.kind == Kind.IF:
            _drop_outputs(node, [output in live for output in node.outputs], skipped=0)
        elif node.kind == Kind.LOOP:
            (body,) = node.blocks
            kept = [output in live for output in node.outputs]
            _drop_outputs(node, kept, skipped=1)
            node.set_inputs(_select(node.inputs, kept, skipped=2))
            body.head.outputs = _select(body.inputs, kept, skipped=1)
    for node in reversed(nodes):
        is_empty = node.kind == Kind.IF and not any(block.nodes() for block in node.blocks)
        if (is_empty or _is_scaffolding(node)) and not any(value.uses for value in node.outputs):
            node.remove()
        node.attributes.pop("fresh", None)


def _is_scaffolding(node: Node) -> bool:
    return node.kind in _SCAFFOLDING or "fresh" in node.attributes


def _live_values(graph: Graph, nodes: list[Node]) -> set[Value]:
    pending = list(graph.outputs)
    needs: dict[Value, list[Value]] = {}
    for node in nodes:
        if node.kind == Kind.IF:
            pending += node.inputs
            for position, output in enumerate(node.outputs):
                needs[output] = [block.outputs[position] for block in node.blocks]
        elif node.kind == Kind.LOOP:
            (body,) = node.blocks
            pending += (*node.inputs[:2], body.outputs[0])
            carried = node.outputs, body.inputs[1:], node.inputs[2:], body.outputs[1:]
            for output, inner, initial, following in zip(*carried, strict=True):
                needs[inner], needs[output] = [output], [initial, following]
        elif _is_scaffolding(node):
            needs[node.output] = list(node.inputs)
        else:
            pending += node.inputs
    live: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += needs.get(value, ())
    return live


def _drop_outputs(node: Node, kept: list[bool], skipped: int) -> None:
    node.outputs = _select(node.outputs, kept, skipped=0)
    for block in node.blocks:
        block.set_outputs(_select(block.outputs, kept, skipped))


def _select(values: list[Value] | tuple[Value, ...], kept: list[bool], skipped: int) -> list[Value]:
    flags = [True] * skipped + kept
    return [value for value, keep in zip(values, flags, strict=True) if keep]
