"""A backward that has a history itself, as `create_graph=True` asks for.

Saved values have no history, so it is a program of the call's inputs and the cotangents that takes
the gradient inside itself. It is then compiled, and joins autograd, like any other program.
"""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.autodiff.writer import PRIVATE, Writer
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, TensorType


def private_leaf(x: Value, writer: Writer) -> Value:
    """A copy to differentiate by. It keeps any history that `x` has, and leaves its flag alone."""
    leaf = writer.emit("aten::requires_grad_", writer.emit("aten::clone", x))
    leaf.node.attributes[PRIVATE] = 1
    return leaf


def differentiable_backward(
    forward: Graph, outputs: Sequence[int], sources: Sequence[int]
) -> Graph:
    """It takes the forward's inputs and a cotangent for each of these outputs, and gives one tuple:
    a gradient or None for each of these inputs."""
    graph = Graph(f"backward of {forward.name}")
    writer, values = Writer(graph.tail), dict[Value, Value]()
    for n, x in enumerate(forward.inputs):
        values[x] = graph.add_input(ANY, x.name)
        if n in sources:
            values[x] = private_leaf(values[x], writer)
        elif isinstance(x.type, TensorType):  # The forward may write to it.
            values[x] = writer.emit("aten::clone", values[x])
    seeds = [graph.add_input(ANY, "cotangent") for _ in outputs]
    for node in forward.nodes():
        node.copy_before(graph.tail, values)
    for node in graph.walk():
        if node.kind == Kind.SET_ATTR:
            node.remove()
    ends = [values[forward.outputs[n]] for n in outputs]
    leaves = [values[forward.inputs[n]] for n in sources]
    found = writer.emit("aten::grad", ends, leaves, seeds, True, True, True, type=ANY)
    graph.set_outputs([writer.emit(Kind.TUPLE, found, type=ANY)])
    return graph
