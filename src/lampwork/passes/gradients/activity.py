"""Which values vary smoothly with some others."""

from __future__ import annotations

from collections.abc import Iterable

from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.types import NamedType, TensorType
from lampwork.passes.gradients.steps import Steps, is_constructor, operands_of


def active_values(
    graph: Block, steps: Steps, seeds: Iterable[Value], with_leaves: bool = False
) -> set[Value]:
    """All that a gradient could flow back from to `seeds`, in a graph that changes no tensor.

    With `with_leaves`, whatever the program makes require grad is a seed too.
    """
    active = set(seeds)
    nodes = list(graph.walk())
    if with_leaves:
        active.update(node.output for node in nodes if node.kind == "aten::requires_grad_")
    followers: dict[Value, list[Value]] = {}
    for node in nodes:
        for source, target in _flows(node, steps):
            followers.setdefault(source, []).append(target)
    pending = list(active)
    while pending:
        for value in followers.get(pending.pop(), ()):
            if value not in active and _may_hold_floats(value):
                active.add(value)
                pending.append(value)
    return active


def derived_values(graph: Block, steps: Steps, sources: set[Value]) -> set[Value]:
    """Like `active_values`, but a source is among them only if it varies with another."""
    flows = (flow for node in graph.walk() for flow in _flows(node, steps))
    return active_values(
        graph, steps, (y for x, y in flows if x in sources and _may_hold_floats(y))
    )


def _may_hold_floats(value: Value) -> bool:
    if isinstance(value.type, TensorType):
        return value.type.dtype is None or value.type.dtype.is_floating
    return isinstance(value.type, NamedType) and value.type.name in ("List", "Tuple")


def _flows(node: Node, steps: Steps) -> list[tuple[Value, Value]]:
    operands = operands_of(node.inputs)
    if (step := steps.get(node)) is not None:
        return [(operands[n], y) for k, y in enumerate(step.outputs) for n in step.sources(k)]
    if node.kind == "prim::If":
        return [pair for b in node.blocks for pair in zip(b.outputs, node.outputs, strict=False)]
    if node.kind == "prim::Loop":
        (body,) = node.blocks
        ends = zip(node.inputs[2:], body.outputs[1:], body.inputs[1:], node.outputs, strict=True)
        return [
            (x, y) for *sources, inside, after in ends for x in sources for y in (inside, after)
        ]
    if node.kind == "aten::grad" and not node.inputs[4].node.attributes["value"]:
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
