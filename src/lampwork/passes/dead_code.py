"""Removes what nothing depends on."""

from __future__ import annotations

from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TensorType
from lampwork.passes.analysis import Analysis
from lampwork.passes.edits import keep_outputs

# TorchScript gives a `while` loop the largest trip count there is.
_ENDLESS = 2**62


def eliminate_dead_code(graph: Graph, analysis: Analysis | None = None) -> bool:
    """Remove unused nodes, branch results and loop-carried values.

    A node stays if it may write, draw, print or raise, and a loop if it may never end.
    """
    analysis = analysis or Analysis(graph)
    nodes = list(graph.walk())
    live = _live(graph, [node for node in nodes if _must_run(node, analysis)])
    changed = False
    for node in reversed(nodes):
        if node not in live:
            node.remove()
            changed = True
        elif node.kind in (Kind.IF, Kind.LOOP):
            kept = [output in live for output in node.outputs]
            if not all(kept):
                keep_outputs(node, kept)
                changed = True
    return changed


def _must_run(node: Node, analysis: Analysis) -> bool:
    if node.kind == Kind.IF:
        return isinstance(node.inputs[0].type, TensorType)  # Its truth may be ambiguous.
    if node.kind == Kind.LOOP:
        trips = analysis.known(node.inputs[0], 0)
        return not isinstance(trips, int) or trips >= _ENDLESS
    return not (analysis.is_pure(node) and analysis.is_infallible(node))


def _live(graph: Graph, roots: list[Node]) -> set[Node | Value]:
    live: set[Node | Value] = set()
    pending: list[Node | Value] = [*graph.outputs, *roots]
    positions: dict[Value, int] = {}
    while pending:
        item = pending.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Node):
            pending += _needed_by_node(item)
            continue
        node = item.node
        if item not in positions and (node.blocks or node.kind == Kind.PARAM):
            positions.update((value, n) for n, value in enumerate(node.outputs))
        pending += _needed_by_value(item, positions.get(item, 0))
    return live


def _needed_by_node(node: Node) -> list[Node | Value]:
    assert node.block is not None
    around = [node.block.owner] if node.block.owner else []
    if node.kind == Kind.LOOP:
        return [*around, *node.inputs[:2], node.blocks[0].outputs[0]]
    results = () if node.kind == Kind.IF else (v for b in node.blocks for v in b.outputs)
    return [*around, *node.inputs, *results]


def _needed_by_value(value: Value, position: int) -> list[Node | Value]:
    node = value.node
    assert node.block is not None
    if node.kind == Kind.PARAM:
        loop = node.block.owner
        is_carried = loop is not None and loop.kind == Kind.LOOP and position > 0
        return [loop.outputs[position - 1]] if loop and is_carried else []
    if node.kind == Kind.IF:
        return [node, *(block.outputs[position] for block in node.blocks)]
    if node.kind == Kind.LOOP:
        return [node, node.inputs[position + 2], node.blocks[0].outputs[position + 1]]
    return [node]
