"""Splits a graph that runs under torch's autograd into a forward and a backward."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import ANY, BOOL, TENSOR, TensorType
from lampwork.passes.gradients.recall import Recall
from lampwork.passes.gradients.reverse import Cotangent, Cotangents, Reverse
from lampwork.passes.gradients.writer import Writer


def backward_of(
    reverse: Reverse, outputs: Sequence[Value], inputs: Sequence[Value]
) -> tuple[Graph, list[Value]]:
    """The backward graph, and the values that the forward must save for it, tensors first.

    It takes a cotangent or None for each output, and then those values. For each input it gives a
    gradient, and whether any output reached that input.
    """
    backward = Graph(f"backward of {reverse.graph.name}")
    writer, cotangents = Writer(backward.tail), Cotangents()
    for output in outputs:
        given = backward.add_input(ANY, "cotangent")
        flag = writer.emit("aten::__isnot__", given, None, type=BOOL)
        choice = writer.node("prim::If", flag, types=[TENSOR])
        choice.add_block().set_outputs([given])
        absent = choice.add_block()
        absent.set_outputs([reverse.filled(output, 0, Writer(absent.tail))])
        reverse.add(cotangents, output, Cotangent(choice.output, flag), writer)
    reverse.sweep(reverse.graph.nodes(), cotangents, writer)
    results = []
    for found in map(cotangents.get, inputs):
        is_reached = found is not None if found is None or found.flag is None else found.flag
        results += [writer.value(found and found.value), writer.value(is_reached)]
    backward.set_outputs(results)
    recall = Recall(reverse.graph, backward, reverse.steps, may_keep=True, results=outputs)
    saved = sorted(recall.needed(), key=lambda x: not isinstance(x.type, TensorType))
    recall.finish({x: backward.add_input(ANY, x.name) for x in saved}, backward.head.next)
    return backward, saved
