"""Removes operators that return their first argument's contents unchanged."""

from __future__ import annotations

from collections.abc import Iterable

from lampwork.ir.graph import Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.behaviour import PASSES_ON, aten
from lampwork.passes.dead_code import eliminate_dead_code
from lampwork.passes.edits import insert

# In a graph with one of these, detaching shows in the results themselves.
_READS_GRADIENTS = {
    *aten("grad backward is_leaf requires_grad_ retain_grad"),
    *(Kind.GRAD, Kind.REQUIRES_GRAD, Kind.PYTHON_OP, Kind.HOST_CALL),
}


def eliminate_no_ops(
    graph: Graph, analysis: Analysis | None = None, custom_ops: Iterable[str] = ()
) -> bool:
    """Drop `detach`, and each of `custom_ops`, which must have the form `x = f(x, ...)`.

    Those whose result may reach an `is` stay. Gradients then flow where `detach` stopped them,
    so this is for inference: the pipeline only runs it where nothing requires grad.
    """
    if isinstance(custom_ops, str):
        raise TypeError(f'custom_ops is a set of names, such as {{"{custom_ops}"}}')
    custom = dict.fromkeys(custom_ops, PASSES_ON)
    nodes = list(graph.walk())
    kinds = set(custom)
    if not any(node.kind in _READS_GRADIENTS for node in nodes):
        kinds.add("aten::detach")
    candidates = [n for n in nodes if n.kind in kinds and n.inputs and len(n.outputs) == 1]
    if not candidates:
        return False
    if custom or analysis is None:
        analysis = Analysis(graph, assumed=custom)
    changed = False
    for node in candidates:
        if node.output in analysis.compared:
            continue
        if node.kind in custom:
            analysis.replace(node.output, node.inputs[0])
            node.remove()
            changed = True
        elif _is_detach_unobserved(node, analysis):
            changed |= bypass_view(node, analysis)
    if changed:
        eliminate_dead_code(graph, analysis)
    return changed


def _is_detach_unobserved(node: Node, analysis: Analysis) -> bool:
    if analysis.specialised:
        tracked = analysis.tensor_type(node.inputs[0]).requires_grad
        return not tracked and node.output not in analysis.exposed
    # Writing to a tensor that requires grad may raise, where writing to a detached one does not.
    return node.output not in analysis.mutated


def bypass_view(node: Node, analysis: Analysis) -> bool:
    """Remove a node that makes a new view of all of its first input, laid out as that is.

    Where the result is returned or compared it must stay a distinct object, so it becomes an
    `aten::alias`. That costs as much as the view did, so the pipeline does not bother.
    """
    result, source = node.output, node.inputs[0]
    if analysis.may_be_reshaped(result):
        return False
    if result in analysis.identified:
        if analysis.specialised or node.kind == "aten::alias":
            return False
        source = insert("aten::alias", [source], result.type, node)
        source.name, analysis.facts[source] = result.name, analysis.fact(result)
        analysis.derive(source, [node.inputs[0]])
    analysis.replace(result, source)
    node.remove()
    return True
