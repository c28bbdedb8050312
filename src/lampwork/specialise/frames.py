"""The blocks that the evaluator is in the middle of, and the values that they still need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lampwork.errors import Source
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.host_calls import Position
from lampwork.ops.symbolic.values import Abstract

Environment = dict[Value, Abstract]


@dataclass(frozen=True, slots=True)
class Context:
    """The calls that have been inlined to reach a node."""

    calls: Source | None = None
    depth: int = 0
    is_in_trace: bool = False
    graphs: frozenset[Graph] = frozenset()


@dataclass(slots=True)
class Frame:
    """A block that is being run, and how far it has got."""

    nodes: Sequence[Node]
    outputs: Sequence[Value]
    env: Environment
    context: Context
    position: int = 0

    @property
    def node(self) -> Node:
        return self.nodes[self.position]


class Liveness:
    """Finds what is needed after a node, and remembers its sweep of each block."""

    def __init__(self) -> None:
        # By a block's first node: for each value, where it is defined and where it is last used.
        self._spans: dict[Node, list[tuple[int, int, Value]]] = {}

    def position(self, frame: Frame) -> Position:
        node, here = frame.node, frame.position
        if frame.nodes[0] not in self._spans:
            self._spans[frame.nodes[0]] = _spans(frame)
        needed = [x for first, last, x in self._spans[frame.nodes[0]] if first < here < last]
        if node.kind == Kind.LOOP:  # Its later steps are still to come.
            needed += [node.inputs[0], node.blocks[0].inputs[0], *_free_in_blocks(node)]
        live: list[Value] = []
        constants: list[Value] = []
        for value in dict.fromkeys(needed):
            is_constant = value.node.kind == Kind.CONSTANT
            is_fixed = is_constant and type(value.node.attributes.get("value")) is not list
            (constants if is_fixed else live).append(value)
        return Position(node, frame.nodes[-1], frame.outputs, live, constants)


def _spans(frame: Frame) -> list[tuple[int, int, Value]]:
    defined = {value: n for n, node in enumerate(frame.nodes) for value in node.outputs}
    used = {
        value: n
        for n, node in enumerate(frame.nodes)
        for value in (*node.inputs, *_free_in_blocks(node))
    }
    used |= dict.fromkeys(frame.outputs, len(frame.nodes))
    return [(defined.get(value, -1), last, value) for value, last in used.items()]


def _free_in_blocks(node: Node) -> Iterator[Value]:
    """The values from outside a node that its blocks use."""
    inside = [node]
    for outer in inside:
        for block in outer.blocks:
            inside += (block.head, *block.nodes(), block.tail)
    own = set(inside)
    return (value for inner in inside[1:] for value in inner.inputs if value.node not in own)


def returned(results: Sequence[Abstract]) -> Abstract:
    """What a call gives, given its graph's outputs."""
    return results[0] if len(results) == 1 else tuple(results) or None


def spread(node: Node, result: Abstract) -> list[Abstract]:
    """A value for each of the node's outputs."""
    if len(node.outputs) < 2:
        return [result] * len(node.outputs)
    fits = isinstance(result, (list, tuple)) and len(result) == len(node.outputs)
    require(fits, "it has other results")
    return list(result)
