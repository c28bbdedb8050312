"""Moves elementwise operators from the result of a `cat` onto its parts."""

from __future__ import annotations

from dataclasses import replace

from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.types import TensorType
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.behaviour import CONSTRUCTS, aten
from lampwork.passes.analysis.evaluate import is_elementwise
from lampwork.passes.analysis.facts import TensorFact, has_known_layout
from lampwork.passes.edits import insert, replace_node

_CATS = aten("cat concat concatenate")
# Every operator moved is copied once for each part. The graph may grow by this and half its size.
_SPARE_NODES = 128


def optimize_cat(graph: Graph, analysis: Analysis | None = None) -> bool:
    """Turn `f(cat([x, y]))` into `cat([f(x), f(y)])`, for an elementwise `f` of one tensor.

    The parts must be known to have one dtype, since `cat` would otherwise promote before `f`. A
    `cat` with several users is needed anyway, and is left alone.
    """
    nodes = list(graph.walk())
    if not any(node.kind in _CATS for node in nodes):
        return False
    mover = _Mover(analysis or Analysis(graph), _SPARE_NODES + len(nodes) // 2)
    mover.visit(graph)
    return mover.changed


class _Mover:
    def __init__(self, analysis: Analysis, budget: int) -> None:
        self.analysis, self.budget = analysis, budget
        self.changed = False

    def visit(self, block: Block) -> None:
        analysis = self.analysis
        # The cats that could still run here instead: those that cannot raise, and those that can.
        movable: set[Value] = set()
        raising: set[Value] = set()
        for node in block.nodes():
            for nested in node.blocks:
                self.visit(nested)
            joined = next((v for v in node.inputs if v in movable or v in raising), None)
            if joined is not None and (moved := self.move(node, joined)):
                (movable if joined in movable else raising).add(moved)
                continue
            if node.blocks or not analysis.is_pure(node):
                movable, raising = set(), set()
            elif not analysis.is_infallible(node):
                raising = set()
            if node.kind in _CATS and analysis.is_pure(node) and len(node.outputs) == 1:
                (movable if analysis.is_infallible(node) else raising).add(node.output)

    def move(self, user: Node, joined: Value) -> Value | None:
        """The result of the new `cat`, if `user` can be moved."""
        analysis, cat = self.analysis, joined.node
        parts = cat.inputs[0].node
        if parts.kind not in CONSTRUCTS or parts.output in analysis.mutated:
            return None
        if len(parts.inputs) > self.budget or not self.can_move(user, joined, parts):
            return None
        self.budget -= len(parts.inputs)
        mapped = [self.apply(user, joined, part) for part in parts.inputs]
        items = insert(parts.kind, mapped, parts.output.type, user)
        result = insert(cat.kind, [items, *cat.inputs[1:]], user.output.type, user, cat.keywords)
        result.node.source, result.node.infallible = cat.source, cat.infallible
        analysis.facts[result] = analysis.fact(user.output)
        replace_node(user, [result])
        cat.remove()
        if not parts.output.uses:
            parts.remove()
        self.changed = True
        return result

    def can_move(self, user: Node, joined: Value, parts: Node) -> bool:
        analysis = self.analysis
        if not is_elementwise(user.kind) or any(other is not user for other, _ in joined.uses):
            return False
        if not all(value is joined or analysis.is_immutable(value) for value in user.inputs):
            return False
        if not analysis.is_pure(user) or not analysis.is_infallible(user) or len(user.outputs) != 1:
            return False
        whole = analysis.tensor_type(joined)
        types = [analysis.tensor_type(part) for part in parts.inputs]
        if whole.sizes is None or whole.dtype is None:
            return False
        if any((type.dtype, type.device) != (whole.dtype, whole.device) for type in types):
            return False
        # With 4 or 5 dims, the parts' layout decides the result's, and `user` may change it.
        return len(whole.sizes) not in (4, 5) or all(map(_is_plainly_row_major, types))

    def apply(self, user: Node, joined: Value, part: Value) -> Value:
        before, after = map(self.analysis.tensor_type, (part, user.output))
        keeps_strides = _is_plainly_row_major(before)
        type = replace(after, sizes=before.sizes, strides=before.strides if keeps_strides else None)
        inputs = [part if value is joined else value for value in user.inputs]
        result = insert(user.kind, inputs, type, user, user.keywords)
        result.node.infallible = user.infallible
        self.analysis.facts[result] = TensorFact.of(type)
        return result


def _is_plainly_row_major(type: TensorType) -> bool:
    if not has_known_layout(type) or type.sizes is None or type.strides is None:
        return False
    expected = 1
    for size, stride in zip(reversed(type.sizes), reversed(type.strides), strict=True):
        if stride != expected:
            return False
        expected *= max(size, 1) if size is not None and size >= 0 else 0
    return True
