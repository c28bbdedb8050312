"""Keeps a forward's random numbers, for the copy of it that a higher derivative runs again.

What the host gives to a call is kept in the same way, since that may be random too.
"""

from __future__ import annotations

from lampwork.autodiff.steps import Steps, operands_of
from lampwork.autodiff.writer import Writer, mode_of
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, TENSOR, list_of


def keep_draws(graph: Graph, replay: Graph, steps: Steps) -> list[Value]:
    """Give `replay`, a copy of `graph`, inputs in the place of its draws, and return their values.

    Each is a tensor, or a list of them for a draw in a loop or a branch.
    """
    kept: list[Value] = []
    pairs = list(zip(graph.walk(), replay.walk(), strict=False))
    copies = {x: y for a, b in pairs for x, y in zip(a.outputs, b.outputs, strict=True)}
    for node, copy in pairs:
        if node.kind == Kind.HOST_CALL:
            for value in node.outputs:
                kept.append(_saved(value, node, graph, Writer(node.next, node.source)))
                copies[value].replace_uses(_given(value, copy, replay, Writer(copy, node.source)))
            copy.remove()
        if (step := steps.get(node)) is None or not step.draws:
            continue
        drawn = [operands_of(node.inputs)[0]] if step.written else step.outputs
        makers = [node] if step.written else [x.node for x in drawn]
        saver, reader = Writer(makers[-1].next, node.source), Writer(copy, node.source)
        for value in drawn:
            kept.append(_saved(value, node, graph, saver))
            given = _given(value, copy, replay, reader)
            if step.written:
                reader.emit("aten::copy_", copy.inputs[0], given, **mode_of(step.is_tracked))
                copy.output.replace_uses(copy.inputs[0])
            else:
                copies[value].replace_uses(given)
        for user in [user for output in copy.outputs for user, _ in output.uses]:
            user.remove()  # It unpacks the results.
        copy.remove()
    return kept


def _saved(value: Value, node: Node, graph: Graph, writer: Writer) -> Value:
    # The program, or its caller, may change any but a dropout's mask.
    if node.kind != "grad::dropout_mask":
        value = writer.emit("aten::clone", value, **mode_of(False))
    if node.block is graph:
        return value
    items = Writer(graph.head.next).emit(Kind.LIST_CONSTRUCT, type=list_of(TENSOR), native=1)
    writer.emit("aten::append", items, value, type=ANY)
    return items


def _given(value: Value, node: Node, replay: Graph, writer: Writer) -> Value:
    if node.block is replay:
        return writer.emit("aten::clone", replay.add_input(value.type, "drawn"))
    given = replay.add_input(list_of(TENSOR), "drawn")
    items = Writer(replay.head.next).emit("aten::list", given, type=given.type)
    return writer.emit("aten::clone", writer.emit("aten::pop", items, 0))
