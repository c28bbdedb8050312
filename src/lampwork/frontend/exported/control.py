"""torch's operators that take graphs, as branches and loops.

Each graph gives a tuple, and so does each of these. A graph's other operands come as sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import COND, Kind
from lampwork.ir.types import ANY, BOOL, INT, TENSOR, list_of

Values = Sequence[Value]
_FOR_EVER = 2**63 - 1


def call(builder: Builder, graph: Graph, *operands: Value) -> Value:
    if len(operands) != len(graph.inputs):
        raise ValueError(f"the graph `{graph.name}` is given {len(operands)} operands")
    return builder.emit(Kind.CALL_FUNCTION, *operands, type=graph.outputs[0].type, graph=graph)


def _results(builder: Builder, graph: Graph, *operands: Value) -> Values:
    return builder.unpack(call(builder, graph, *operands), len(graph.outputs[0].node.inputs))


def cond(builder: Builder, test: Value, first: Graph, second: Graph, operands: Values) -> Value:
    result = builder.choose(
        builder.truth(test),
        lambda: call(builder, first, *operands),
        lambda: call(builder, second, *operands),
    )
    if result.node.kind == Kind.IF:
        result.node.written_as = COND
    return result


def _loop(
    builder: Builder,
    trips: Value,
    start: Value,
    carried: Values,
    step: Callable[[Value, Values], tuple[Value, Values]],
) -> Values:
    """`step` takes the counter and what is carried. It gives whether to go on, and what follows."""
    node = builder.node(Kind.LOOP, trips, start, *carried)
    with builder.inside(block := node.add_block()):
        go_on, following = step(block.add_input(INT), [block.add_input(ANY) for _ in carried])
        if len(following) != len(carried):
            raise ValueError("the body of a loop gives another number of values than it carries")
        block.set_outputs([go_on, *following])
    return [node.add_output(ANY) for _ in carried]


def while_loop(builder: Builder, test: Graph, body: Graph, first: Values, shared: Values) -> Value:
    """Its results are new tensors even if it takes no step."""

    def copied(x: Value) -> Value:
        is_tensor = builder.operator(Kind.ISINSTANCE, x, builder.constant(TENSOR))
        return builder.choose(is_tensor, lambda: builder.operator("aten::clone", x), lambda: x)

    def goes_on(carried: Values) -> Value:
        return builder.truth(builder.guess(call(builder, test, *carried, *shared)))

    def step(_: Value, carried: Values) -> tuple[Value, Values]:
        following = _results(builder, body, *carried, *shared)
        return goes_on(following), following

    first = [*map(copied, first)]
    return builder.tuple(_loop(builder, builder.constant(_FOR_EVER), goes_on(first), first, step))


def scan(builder: Builder, body: Graph, first: Values, sequences: Values, shared: Values) -> Value:
    """`body` gives what is carried, and then a row of each output."""
    zero, one, true = map(builder.constant, (0, 1, True))

    def results_at(position: Value, carried: Values) -> tuple[Values, Values]:
        rows = [builder.operator("aten::select", x, zero, position) for x in sequences]
        results = _results(builder, body, *carried, *rows, *shared)
        return results[: len(first)], results[len(first) :]

    def step(counter: Value, carried: Values) -> tuple[Value, Values]:
        following, rows = results_at(builder.operator("aten::add", counter, one), carried)
        for output, row in zip(outputs, rows, strict=True):
            builder.operator("aten::append", output, row)
        return true, following

    # The first step is apart, so that each list starts with a tensor of its type.
    carried, rows = results_at(zero, first)
    outputs = [builder.emit(Kind.LIST_CONSTRUCT, row, type=list_of(TENSOR)) for row in rows]
    trips = builder.operator("aten::sub", builder.operator("aten::size", sequences[0], zero), one)
    last = _loop(builder, trips, true, carried, step)
    return builder.tuple([*last, *(builder.operator("aten::stack", rows) for rows in outputs)])


def map_rows(builder: Builder, body: Graph, sequences: Values, shared: Values) -> Value:
    return scan(builder, body, (), sequences, shared)


def in_grad_mode(builder: Builder, mode: Value, body: Graph, *operands: Value) -> Value:
    before = builder.emit("aten::is_grad_enabled", type=BOOL)
    builder.node("aten::set_grad_enabled", mode)
    result = call(builder, body, *operands)
    builder.node("aten::set_grad_enabled", before)
    return result


def in_autocast(builder: Builder, *args: Any) -> Value:
    """Its arguments are the four of `torch.autocast`, a graph, and the operands of that."""
    block = builder.emit(Kind.ENTER_AUTOCAST, *args[:4])
    result = call(builder, *args[4:])
    builder.node(Kind.EXIT_AUTOCAST, block)
    return result


def invoke(builder: Builder, body: Graph, _identifier: Value, *operands: Value) -> Value:
    return call(builder, body, *operands)


# Each takes a builder and the operator's arguments: graphs, values, and sequences of values.
LOWERINGS: dict[str, Callable[..., Value]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": map_rows,
    "wrap": call,
    "wrap_with_autocast": in_autocast,
    "invoke_subgraph": invoke,
    "wrap_with_set_grad_enabled": in_grad_mode,
}
