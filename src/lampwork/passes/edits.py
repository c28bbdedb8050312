"""Small edits to a graph that several passes make."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import Type


def insert(
    kind: str, inputs: Iterable[Value], type: Type, anchor: Node, keywords: Sequence[str] = ()
) -> Value:
    """The result of a new node, put before `anchor` and given its source line."""
    return Node(kind, inputs, [type], anchor.source, keywords).move_before(anchor).output


def replace_node(node: Node, values: Sequence[Value]) -> None:
    for output, value in zip(node.outputs, values, strict=True):
        value.name = value.name or output.name
        output.replace_uses(value)
    node.remove()


def splice(block: Block, node: Node) -> None:
    """Replace `node` by the contents of one of its blocks, which has no inputs."""
    for inner in block.nodes():
        inner.move_before(node)
    replace_node(node, block.outputs)


def keep_outputs(node: Node, kept: Sequence[bool]) -> None:
    """Drop outputs of an If, or values that a Loop carries. Their uses must be going too."""

    def select(values: Sequence[Value]) -> list[Value]:
        flags = [True] * (len(values) - len(kept)) + list(kept)
        return [value for value, keep in zip(values, flags, strict=True) if keep]

    node.outputs = select(node.outputs)
    for block in node.blocks:
        block.set_outputs(select(block.outputs))
    if node.kind == Kind.LOOP:
        node.set_inputs(select(node.inputs))
        node.blocks[0].head.outputs = select(node.blocks[0].inputs)
