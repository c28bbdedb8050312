"""Replaces what is the same in every run by a constant, and prunes the branches never taken."""

from __future__ import annotations

from lampwork.ir.graph import Block, Graph, Node, Value, constant
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.aliases import is_plain
from lampwork.passes.analysis.behaviour import CONSTRUCTS
from lampwork.passes.analysis.facts import Known, constant_of, is_constant, type_of
from lampwork.passes.dead_code import eliminate_dead_code
from lampwork.passes.edits import replace_node, splice


def propagate_constants(graph: Graph) -> bool:
    """Fold numbers, strings, their tuples and unchanged lists, and sizes that types determine.

    No tensor is folded, since each call must get a new one. A node that raises is left to do so.
    """
    analysis = Analysis(graph)
    changed = _fold_block(graph, analysis)
    if changed:
        eliminate_dead_code(graph, analysis)
    return changed


def _fold_block(block: Block, analysis: Analysis) -> bool:
    changed = False
    for node in block.nodes():
        if node.kind != Kind.CONSTANT:
            for nested in node.blocks:
                changed |= _fold_block(nested, analysis)
            for output in node.outputs:
                changed |= fold_value(output, analysis)
            changed |= _prune(node, analysis)
    return changed


def fold_value(value: Value, analysis: Analysis) -> bool:
    """Give the users of `value` a constant instead, if they could not tell the difference."""
    fact = analysis.fact(value)
    if not value.uses or not is_constant(fact):
        return False
    if analysis.specialised and value.node.kind in CONSTRUCTS:
        return False  # It is only another spelling, and any change costs a second lowering.
    folded = constant_of(fact)
    if not is_plain(folded):
        # A constant list is made afresh, so it can only stand for one that is new here too.
        is_new = value.node.kind == Kind.LIST_CONSTRUCT or not analysis.behaviour(value.node).shared
        if not (is_new and not value.node.blocks and type(folded) is list):
            return False
        if not all(map(is_plain, folded)):
            return False
    inferred = type_of(fact)
    declared = value.type if value.type != ANY and folded == [] else inferred
    output = constant(folded, value.node.source, declared).move_before(value.node).output
    output.name, analysis.facts[output] = value.name, fact
    value.replace_uses(output)
    return True


def _prune(node: Node, analysis: Analysis) -> bool:
    if node.kind == Kind.IF:
        condition = analysis.fact(node.inputs[0])
        if isinstance(condition, Known):
            splice(node.blocks[not condition.value], node)
            return True
    elif node.kind == Kind.LOOP:
        trips, go_on = analysis.known(node.inputs[0]), analysis.known(node.inputs[1])
        if go_on is False or (isinstance(trips, int) and trips <= 0):
            replace_node(node, node.inputs[2:])
            return True
    return False
