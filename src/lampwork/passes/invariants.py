"""Moves what every trip of a loop computes alike to before the loop."""

from __future__ import annotations

from lampwork.ir.graph import Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.aliases import Region
from lampwork.passes.analysis.behaviour import OPERANDS


def hoist_loop_invariants(graph: Graph, analysis: Analysis | None = None) -> bool:
    """Hoist pure nodes whose inputs the loop neither defines nor writes.

    One that may raise moves only if the loop is sure to run, and nothing before it in the body
    has an effect or may raise. One whose result is written or kept stays: each trip needs its own.
    """
    analysis = analysis or Analysis(graph)
    loops = [node for node in graph.walk() if node.kind == Kind.LOOP]
    changed = False
    for loop in reversed(loops):  # Inner loops first, so that a node can leave several.
        changed |= _hoist_from(loop, analysis)
    return changed


def _hoist_from(loop: Node, analysis: Analysis) -> bool:
    (body,) = loop.blocks
    written = analysis.writes_within(body)
    is_first_to_act = analysis.is_sure_to_run(loop)
    moved: dict[Node, None] = {}
    for node in body.nodes():
        outside = all(v.node.block is not body or v.node in moved for v in node.inputs)
        if (
            outside
            and _is_invariant(node, written, analysis)
            and (is_first_to_act or analysis.is_speculatable(node))
        ):
            moved[node] = None
        elif node.blocks or not (analysis.is_pure(node) and analysis.is_infallible(node)):
            is_first_to_act = False
    if all(node.kind in OPERANDS for node in moved):
        return False
    for node in moved:
        node.move_before(loop)
    return True


def _is_invariant(node: Node, written: set[Region], analysis: Analysis) -> bool:
    if node.blocks or not analysis.is_pure(node) or not written.isdisjoint(analysis.reads(node)):
        return False
    return all(
        analysis.is_immutable(value)
        or not (value in analysis.mutated or analysis.is_visible(value))
        for value in node.outputs
    )
