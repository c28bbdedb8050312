"""Which values vary smoothly with some others."""

from __future__ import annotations

from collections.abc import Container, Iterable

from lampwork.autodiff.steps import Steps, is_constructor, operands_of
from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import NamedType, TensorType


def active_values(
    graph: Block, steps: Steps, seeds: Iterable[Value], ends: Container[Value] = ()
) -> set[Value]:
    """All that a gradient could flow back from to `seeds`, short of passing any of `ends`, in a
    graph that changes no tensor."""
    active = set(seeds)
    followers = followers_in(graph, steps)
    pending = list(active)
    while pending:
        for value in followers.get(pending.pop(), ()):
            if value not in active and value not in ends:
                active.add(value)
                pending.append(value)
    return active


def own_leaves(graph: Block) -> list[Value]:
    """What the program itself makes require grad."""
    return [node.output for node in graph.walk() if node.kind == "aten::requires_grad_"]


def followers_in(graph: Block, steps: Steps) -> dict[Value, list[Value]]:
    """For each value, those that pass their gradient straight to it."""
    followers: dict[Value, list[Value]] = {}
    for node in graph.walk():
        for source, target in flows_through(node, steps):
            if _may_hold_floats(target):
                followers.setdefault(source, []).append(target)
    return followers


def _may_hold_floats(value: Value) -> bool:
    if isinstance(value.type, TensorType):
        return value.type.dtype is None or value.type.dtype.is_inexact
    return isinstance(value.type, NamedType) and value.type.name in ("List", "Tuple")


def flows_through(node: Node, steps: Steps) -> list[tuple[Value, Value]]:
    operands = operands_of(node.inputs)
    if (step := steps.get(node)) is not None:
        return [(operands[n], y) for k, y in enumerate(step.outputs) for n in step.sources(k)]
    if node.kind == Kind.IF:
        return [pair for b in node.blocks for pair in zip(b.outputs, node.outputs, strict=False)]
    if node.kind == Kind.LOOP:
        (body,) = node.blocks
        ends = zip(node.inputs[2:], body.outputs[1:], body.inputs[1:], node.outputs, strict=True)
        return [
            (x, y) for *sources, inside, after in ends for x in sources for y in (inside, after)
        ]
    if node.kind == "aten::grad" and not node.inputs[4].node.attributes["value"]:
        return []
    if node.kind == Kind.HOST_CALL and node.attributes["site"].grad_mode is False:
        return []
    # What is not understood passes on everything, and is refused if a gradient gets to it.
    is_list_edit = node.kind in (
        "aten::append",
        "aten::insert",
        "aten::_set_item",
        "aten::extend",
        "aten::add_",
    )
    targets = [] if is_constructor(node) else [*node.outputs, *node.inputs[:is_list_edit]]
    return [(x, y) for x in operands for y in targets]
