"""Gives backward code the forward values that it reads: kept, or computed again if that is cheaper.

The same choice is made for a whole graph, whose kept values are saved for autograd, and for the
body of a loop, whose kept values are taped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from math import prod

from lampwork.autodiff.steps import Steps, is_constructor, operands_of
from lampwork.autodiff.writer import EFFECT, MARKS, refuse_unless
from lampwork.ir.expr import Reduction
from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.kinds import Kind
from lampwork.ir.types import NamedType, TensorType

# A copy may lie in memory otherwise than the original did.
_RESHAPES = {
    "aten::view": "aten::reshape",
    "aten::_unsafe_view": "aten::reshape",
    "aten::view_as": "aten::reshape_as",
}
_CONTAINERS = ("List", "Tuple", "Any")
# A value that takes more nodes than this to compute again is kept, which also bounds the search.
_MOST_RECOMPUTED = 96


def is_list(value: Value) -> bool:
    return (
        isinstance(value.type, NamedType)
        and value.type.name == "List"
        and not is_constructor(value.node)
    )


def _bytes(value: Value) -> int:
    if not isinstance(value.type, TensorType) or value.type.dtype is None:
        return 0
    sizes = (TYPICAL_SIZE if n is None or n < 0 else n for n in value.type.sizes or ())
    return prod(sizes) * value.type.dtype.itemsize


def _within(node: Node) -> Iterator[Node]:
    """A node and all that is nested in it, the ends of blocks included."""
    yield node
    for block in node.blocks:
        for inner in (block.head, *block.nodes(), block.tail):
            yield from _within(inner)


def _is_effect(node: Node, own: set[Node]) -> bool:
    """Whether a node that is being copied changes something outside the copy."""
    if node.kind == "aten::append":
        return node.inputs[0].node not in own
    return node.kind in (Kind.SET_ATTR, *MARKS) or EFFECT in node.attributes


class Recall:
    """`kept` is what `backward` cannot do without of the values that `forward` itself defines.

    Values that are `at_hand` are kept anyway. To keep one that `is_fragile` takes a copy.
    """

    def __init__(
        self,
        forward: Block,
        backward: Block,
        steps: Steps,
        may_keep: bool,
        at_hand: Collection[Value] = (),
        is_fragile: Callable[[Value], bool] = lambda _: False,
    ) -> None:
        self.forward, self.backward, self.steps = forward, backward, steps
        self.kept = dict.fromkeys(at_hand)
        self._at_hand = set(at_hand)
        self._copied: set[Node] = set()
        self._users = [n for node in (*backward.nodes(), backward.tail) for n in _within(node)]
        order = {node: n for n, node in enumerate((forward.head, *forward.nodes()))}
        needed = dict.fromkeys(x for n in self._users for x in n.inputs if x.node in order)
        self._order, self._may_keep, self._is_fragile = order, may_keep, is_fragile
        for value in sorted(needed, key=lambda x: order[x.node]):
            self._provide(value)

    def _inputs(self, node: Node) -> list[Value]:
        own = set(_within(node))
        users = (inner for inner in _within(node) if not _is_effect(inner, own))
        return [x for user in users for x in user.inputs if x.node in self._order]

    def _is_at_hand(self, value: Value) -> bool:
        return value in self.kept or value.node in self._copied

    def _must_keep(self, value: Value) -> bool:
        node = value.node
        if node is self.forward.head or node.kind == Kind.HOST_CALL:
            return True
        is_container = isinstance(value.type, NamedType) and value.type.name in _CONTAINERS
        if not self._may_keep or is_container or node.kind == "aten::requires_grad_":
            return False
        node = node.inputs[0].node if node.kind.endswith("Unpack") else node
        if (step := self.steps.get(node)) is None:
            # Arithmetic on numbers is done again, but nothing that looks into a tensor or a list.
            operands = operands_of(node.inputs)
            return bool(node.blocks) or any(
                isinstance(x.type, TensorType) or is_list(x) for x in operands
            )
        if any(EFFECT in user.attributes and n == 0 for x in node.inputs for user, n in x.uses):
            return True  # It reads one of the caller's tensors, which is then changed.
        # What a product reads is written to memory anyway.
        users = (self.steps[user] for user, _ in value.uses if user in self.steps)
        is_stored = bool(step.statements) and any(
            Reduction.DOT in user.reductions for user in users
        )
        return is_stored or not step.is_cheap

    def _provide(self, value: Value) -> None:
        step = self.steps.get(value.node)
        is_computed = self._may_keep and step is not None and bool(step.statements)
        nodes, frontier, pending = set[Node](), dict[Value, None](), [value]
        while pending and not (is_computed and len(nodes) > _MOST_RECOMPUTED):
            x = pending.pop()
            if self._is_at_hand(x) or x.node in nodes:
                continue
            if self._must_keep(x):
                frontier[x] = None
            else:
                nodes.add(x.node)
                pending += self._inputs(x.node)
        # A graph's inputs are in memory as it is, but a loop's have to be taped.
        inputs = self.forward.inputs if self.forward.owner is None else ()
        cost = sum(_bytes(x) for x in frontier if x not in inputs or self._is_fragile(x))
        if is_computed and (pending or cost > _bytes(value)):
            self.kept[value] = None
        else:
            self.kept.update(frontier)
            self._copied.update(nodes)

    def recomputed(self) -> set[Node]:
        """The nodes of the forward that the backward runs again."""
        return {inner for node in self._copied for inner in _within(node)}

    def needed(self) -> list[Value]:
        return [x for x in self.kept if x in self._at_hand or x.node not in self._copied]

    def finish(self, values: dict[Value, Value], start: Node) -> None:
        """Copy the rest to before `start`, given the stand-in for each needed value."""
        for node in sorted(self._copied, key=self._order.__getitem__):
            own = set(_within(node))
            copy = node.copy_before(start, values)
            for original, inner in list(zip(_within(node), _within(copy), strict=True)):
                if _is_effect(original, own):
                    inner.remove()
                    continue
                draws = original in self.steps and self.steps[original].draws
                refuse_unless(not draws, original, "its random numbers cannot be kept")
                lists = [x for x in original.inputs if is_list(x) and x.node not in own]
                is_safe = (
                    not lists or original.kind == Kind.LOOP or original.kind.endswith("Unpack")
                )
                refuse_unless(is_safe, original, "it reads a list that may change afterwards")
                inner.kind = _RESHAPES.get(inner.kind, inner.kind)
        for user in self._users:
            if any(x in values for x in user.inputs):
                user.set_inputs([values.get(x, x) for x in user.inputs])
