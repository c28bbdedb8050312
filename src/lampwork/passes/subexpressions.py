"""Computes a repeated expression once."""

from __future__ import annotations

from collections.abc import Hashable

from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.aliases import Region
from lampwork.passes.analysis.behaviour import CONSTRUCTS, OPERANDS
from lampwork.passes.analysis.facts import Items, Known, is_constant


def eliminate_common_subexpressions(graph: Graph, analysis: Analysis | None = None) -> bool:
    """Replace a pure node by an equal one that has already run, if nothing it reads has changed.

    Two new tensors or lists merge only if neither is written and no one can hold them both.
    """
    merger = _Merger(analysis or Analysis(graph))
    merger.visit(graph)
    return merger.changed


class _Merger:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.changed = False
        self.clock = 0
        self.last_write: dict[Region, int] = {}

    def visit(
        self, block: Block, available: dict[Hashable, tuple[Node, int]] | None = None
    ) -> None:
        available = {} if available is None else available
        shadowed = []
        for node in block.nodes():
            self.clock += 1
            if node.kind == Kind.LOOP:
                # On a later trip, the body's writes have all happened before its first node.
                writes = self.analysis.writes_within(node.blocks[0])
                self.last_write.update(dict.fromkeys(writes, self.clock))
            for nested in node.blocks:
                self.visit(nested, available)
            self.last_write.update(dict.fromkeys(self.analysis.writes(node), self.clock))
            if (key := self.key(node)) is None:
                continue
            earlier = available.get(key)
            if earlier and self.can_merge(*earlier, node):
                self.merge(earlier[0], node)
            else:
                shadowed.append((key, earlier))
                available[key] = node, self.clock
        for key, earlier in reversed(shadowed):
            if earlier:
                available[key] = earlier
            else:
                del available[key]

    def key(self, node: Node) -> Hashable:
        if node.kind in OPERANDS and self.analysis.specialised:
            return None  # They cost nothing, whereas any change costs a second lowering.
        if node.kind == Kind.CONSTANT:
            fact = self.analysis.fact(node.output)
            return (fact, node.output.type) if is_constant(fact) else None
        if node.blocks or not node.inputs or not self.analysis.is_pure(node):
            return None
        if node.attributes.keys() - {"graph"}:
            return None
        operands = tuple(map(self.operand, node.inputs))
        callee = node.attributes.get("graph") or node.written_as
        return node.kind, callee, operands, node.keywords, len(node.outputs)

    def operand(self, value: Value) -> Hashable:
        """Equal for values that are sure to be equal, even where they have not been merged."""
        fact = self.analysis.fact(value)
        if isinstance(fact, Known):
            return fact
        if (
            self.analysis.specialised
            and isinstance(fact, Items)
            and value not in self.analysis.identified
        ):
            items = value.node.inputs if value.node.kind in CONSTRUCTS else ()
            if is_constant(fact) or items:
                return fact, tuple(
                    item for item in items if not is_constant(self.analysis.fact(item))
                )
        return value

    def can_merge(self, first: Node, time: int, second: Node) -> bool:
        if any(self.last_write.get(region, 0) > time for region in self.analysis.reads(second)):
            return False
        pairs = zip(first.outputs, second.outputs, strict=True)
        return all(self.are_indistinguishable(*pair) for pair in pairs)

    def are_indistinguishable(self, first: Value, second: Value) -> bool:
        analysis = self.analysis
        if analysis.is_immutable(second):
            return True
        if analysis.may_be_reshaped(first) or analysis.may_be_reshaped(second):
            return False
        if first in analysis.mutated or second in analysis.mutated:
            return False
        if not analysis.is_visible(second):
            return True
        # Inside a loop, the second would be many objects.
        return first.node.block is second.node.block and not analysis.is_visible(first)

    def merge(self, first: Node, second: Node) -> None:
        for old, new in zip(second.outputs, first.outputs, strict=True):
            if self.analysis.is_immutable(old):
                old.replace_uses(new)
            else:
                self.analysis.replace(old, new)
        second.remove()
        self.changed = True
