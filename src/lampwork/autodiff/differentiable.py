"""A backward that has a history itself, as `create_graph=True` asks for.

Saved values have no history, so it is a program of the call's inputs and the cotangents that takes
the gradient inside itself. It is then compiled, and joins autograd, like any other program.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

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
    forward: Graph,
    outputs: Sequence[int],
    inputs: Sequence[int],
    results: Sequence[int],
    cuts: Collection[int],
) -> Graph:
    """It takes the forward's inputs and a cotangent for each of these outputs, and gives one tuple:
    a gradient or None for each of these inputs, and then for each of these results.

    No gradient flows through one of the `cuts`, though a higher order does. So whatever is computed
    from one reads it from an earlier copy of the forward, which the gradient is not taken by.
    """
    graph = Graph(f"backward of {forward.name}")
    writer, args = Writer(graph.tail), [graph.add_input(ANY, x.name) for x in forward.inputs]
    seeds = [graph.add_input(ANY, "cotangent") for _ in outputs]
    earlier = _run(forward, _copies(forward, args, (), writer), {}, writer) if cuts else []
    stand_ins = {n: private_leaf(earlier[n], writer) if n in results else earlier[n] for n in cuts}
    own = _copies(forward, args, inputs, writer)
    made = _run(forward, own, stand_ins, writer)
    for node in graph.walk():
        if node.kind == Kind.SET_ATTR:
            node.remove()
    ends = [made[n] for n in outputs]
    leaves = [*(own[n] for n in inputs), *(stand_ins[n] for n in results)]
    found = writer.emit("aten::grad", ends, leaves, seeds, True, True, True, type=ANY)
    graph.set_outputs([writer.emit(Kind.TUPLE, found, type=ANY)])
    return graph


def _copies(
    forward: Graph, args: Sequence[Value], leaves: Collection[int], writer: Writer
) -> list[Value]:
    """Of the arguments, since the forward may write to them."""
    copies = list(args)
    for n, x in enumerate(forward.inputs):
        if n in leaves:
            copies[n] = private_leaf(args[n], writer)
        elif isinstance(x.type, TensorType):
            copies[n] = writer.emit("aten::clone", args[n])
    return copies


def _run(
    forward: Graph, args: Sequence[Value], stand_ins: Mapping[int, Value], writer: Writer
) -> list[Value]:
    """Write the forward out, with the uses of some of its results given their stand-ins."""
    values = dict(zip(forward.inputs, args, strict=True))
    for node in forward.nodes():
        node.copy_before(writer.anchor, values)
    made = [values[y] for y in forward.outputs]
    for n, other in stand_ins.items():
        made[n].replace_uses(other)
    return made
