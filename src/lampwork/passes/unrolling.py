"""Replaces a short loop by a copy of its body for each trip."""

from __future__ import annotations

from lampwork.ir.graph import Graph, Node, constant
from lampwork.ir.kinds import Kind
from lampwork.passes.analysis import Analysis
from lampwork.passes.edits import replace_node

MOST_NODES_FROM_ONE_LOOP = 4096


def unroll_loops(graph: Graph, analysis: Analysis | None = None, max_trips: int = 64) -> bool:
    """Unroll each loop that is known to make exactly some number of trips, up to `max_trips`."""
    analysis = analysis or Analysis(graph)
    changed = False
    for loop in reversed([node for node in graph.walk() if node.kind == Kind.LOOP]):
        (body,) = loop.blocks
        trips = analysis.known(loop.inputs[0])
        if not isinstance(trips, int) or trips > max_trips:
            continue
        may_stop = analysis.known(body.outputs[0]) is not True and trips > 1
        if analysis.known(loop.inputs[1]) is not True or may_stop:
            continue
        if trips * len(list(body.walk())) <= MOST_NODES_FROM_ONE_LOOP:
            _unroll(loop, trips)
            changed = True
    return changed


def _unroll(loop: Node, trips: int) -> None:
    (body,) = loop.blocks
    counter, *inputs = body.inputs
    carried = list(loop.inputs[2:])
    for trip in range(trips):
        values = dict(zip(inputs, carried, strict=True))
        if counter.uses:
            values[counter] = constant(trip, loop.source).move_before(loop).output
        for node in body.nodes():
            node.copy_before(loop, values)
        carried = [values.get(value, value) for value in body.outputs[1:]]
    replace_node(loop, carried)
