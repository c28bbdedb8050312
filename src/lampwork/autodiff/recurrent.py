"""Recurrent operators as graphs of simpler ones, which can be differentiated.

A layer becomes a loop. An LSTM cell is opened up as well, since eager's `h` has `c` in its history.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from lampwork.autodiff.writer import Writer
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Exit, walk
from lampwork.ir.types import ANY, INT, TENSOR, list_of
from lampwork.ops.families.recurrent import STEPS, Step, run_layers
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.emission import current, require

EXPANDED = frozenset({"aten::lstm_cell", *(f"aten::{name}" for name in STEPS)})


def expansion(
    kind: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Graph, list[Any]]:
    """A graph that does what the call does, and its arguments."""
    operator, arguments = table.resolve(kind, args, kwargs)
    # The graph would broadcast what the operator refuses, so the operator's guards must stand.
    with current().nested() as block:
        operator.define(*arguments)
    require(not any(isinstance(s, Exit) for s in walk(block)), "data decide its sizes")
    x, state, *rest = arguments
    state = state if isinstance(state, list) else [state]
    if kind == "aten::lstm_cell":
        return _cell(), [x, *state, *rest]
    parameters, _, layers, dropout, train, bidirectional, batch_first = rest
    counts = (len(state), len(parameters), int(layers), float(dropout) if train else 0.0)
    step = STEPS[kind.removeprefix("aten::")]
    return _layers(step, *counts, bidirectional, batch_first), [x, *state, *parameters]


@dataclass(frozen=True)
class _Traced:
    """A value of a graph, whose methods write nodes."""

    value: Value
    writer: Writer

    def __getattr__(self, name: str) -> Callable[..., _Traced]:
        return partial(_call, self.writer, f"aten::{name}", self)

    def chunk(self, count: int, dim: int) -> list[_Traced]:
        parts = self.writer.emit("aten::chunk", self.value, count, dim, type=ANY)
        unpack = self.writer.node(Kind.LIST_UNPACK, parts, types=[TENSOR] * count)
        return [_Traced(part, self.writer) for part in unpack.outputs]

    def __add__(self, other: _Traced) -> _Traced:
        return self.add(other)

    def __sub__(self, other: _Traced) -> _Traced:
        return self.sub(other)

    def __mul__(self, other: _Traced) -> _Traced:
        return self.mul(other)


def _call(writer: Writer, kind: str, *args: object) -> _Traced:
    return _Traced(writer.emit(kind, *map(_untraced, args), type=ANY), writer)


def _untraced(x: object) -> Any:
    if isinstance(x, list):
        return list(map(_untraced, x))
    return x.value if isinstance(x, _Traced) else x


def _started(name: str, count: int) -> tuple[Graph, Writer, list[Any]]:
    graph = Graph(name)
    writer = Writer(graph.tail)
    return graph, writer, [_Traced(graph.add_input(ANY), writer) for _ in range(count)]


# The specialiser remembers its choices by node, so it must meet the same graph on each attempt.
@cache
def _cell() -> Graph:
    graph, _, (x, h, c, w_ih, w_hh, b_ih, b_hh) = _started("lstm_cell", 7)
    state: Any = STEPS["lstm"](x.linear(w_ih, b_ih), h.linear(w_hh, b_hh), [h, c])
    graph.set_outputs([part.value for part in state])
    return graph


@cache
def _layers(
    step: Step,
    parts: int,
    weights: int,
    layers: int,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> Graph:
    graph, writer, (xs, *rest) = _started("recurrent layers", 1 + parts + weights)
    ways = (partial(_sweep, writer, step), partial(_call, writer))
    results: Any = run_layers(
        *ways, xs, rest[:parts], rest[parts:], layers, dropout, bidirectional, batch_first
    )
    graph.set_outputs([y.value for y in results])
    return graph


def _sweep(
    writer: Writer, step: Step, xs: Any, first: Any, weights: Any, backwards: bool
) -> tuple[Any, Any]:
    w_ih, w_hh, b_ih, b_hh = [*weights, None, None][:4]
    projected = (xs.flip([0]) if backwards else xs).linear(w_ih, b_ih)
    rows = writer.emit(Kind.LIST_CONSTRUCT, type=list_of(TENSOR), native=1)
    starts = [part.contiguous().value for part in first]
    loop = writer.node(Kind.LOOP, xs.size(0).value, True, *starts, types=[TENSOR] * len(first))
    body = loop.add_block()
    inside, time = Writer(body.tail), body.add_input(INT)
    state: Any = [_Traced(body.add_input(TENSOR), inside) for _ in first]
    row: Any = _call(inside, "aten::select", projected, 0, time)
    state = step(row, state[0].linear(w_hh, b_hh), state)
    inside.emit("aten::append", rows, state[0].value, type=ANY)
    body.set_outputs([inside.value(True), *(part.value for part in state)])
    outputs = _call(writer, "aten::stack", rows)
    return outputs.flip([0]) if backwards else outputs, [_Traced(y, writer) for y in loop.outputs]
