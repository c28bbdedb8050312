"""Recurrent cells, and the layers that run one over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lampwork.ops import derivatives
from lampwork.ops.families.matmul import linear
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import accumulate, blank, store
from lampwork.ops.symbolic.scalars import Scalar, Size
from lampwork.ops.symbolic.table import call, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.promotion import check_shape, floating_type

State = Sequence[Tensor]
# The next state, given the projected input, the projected hidden state and the state itself.
Step = Callable[[Tensor, Tensor, State], State]
# Takes an input, or a hidden state, to its share of the gates.
Projection = Callable[[Tensor], Tensor]


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, keep, candidate, show = (from_input + from_state).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    reset, keep, _ = (from_input + from_state).sigmoid().chunk(3, -1)
    candidate = (from_input.chunk(3, -1)[2] + from_state.chunk(3, -1)[2] * reset).tanh()
    return ((state[0] - candidate) * keep + candidate,)


def _rnn_tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).tanh(),)


def _rnn_relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).relu(),)


STEPS: dict[str, Step] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _rnn_tanh, "rnn_relu": _rnn_relu}
_GATES: dict[Step, int] = {_lstm: 4, _gru: 3, _rnn_tanh: 1, _rnn_relu: 1}


def state_parts(step: Step, state: Any) -> list[Tensor]:
    if step is not _lstm:
        return [state]
    require(isinstance(state, list), "its state is a list of unknown length")
    check(len(state) == 2, RuntimeError, "an LSTM's state is two tensors, not {}", len(state))
    return list(state)


def _check_step(step: Step, x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor) -> None:
    floating_type(x, *state, w_ih, w_hh)
    require(x.rank == w_ih.rank == w_hh.rank == 2, "its input or a weight is not a matrix")
    hidden = w_hh.shape[1]
    check_shape("the input's weight", w_ih.shape, [_GATES[step] * hidden, x.shape[1]])
    check_shape("the state's weight", w_hh.shape, [_GATES[step] * hidden, hidden])
    for part in state:
        check_shape("the state", part.shape, [x.shape[0], hidden])


def _cell(
    step: Step,
    x: Tensor,
    given: object,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
) -> Any:
    state = state_parts(step, given)
    _check_step(step, x, state, w_ih, w_hh)
    state = list(step(linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh), state))
    return tuple(state) if step is _lstm else state[0]


def check_projected(step: Step, projected: Tensor, state: State) -> None:
    batch, hidden = state[0].shape
    check_shape("the gates", projected.shape, [batch, _GATES[step] * hidden])
    for part in state:
        check_shape("the state", part.shape, [batch, hidden])


def projections_of(
    xs: Tensor, state: State, parameters: Sequence[Tensor], has_biases: bool, sweeps: Size
) -> list[Projection]:
    """For each direction of each layer, that of its input and that of its state."""
    each = 4 if has_biases else 2
    require(isinstance(parameters, list), "its weights are a list of unknown length")
    require(0 < len(parameters) == each * sweeps, "it projects its hidden state")
    weights = [x for n, x in enumerate(parameters) if n % each < 2]
    biases = [x if has_biases else None for n, x in enumerate(parameters) if n % each >= each - 2]
    floating_type(xs, *state, *weights)
    require(all(weight.rank == 2 for weight in weights), "a weight is not a matrix")
    return [partial(linear, weight=w, bias=b) for w, b in zip(weights, biases, strict=True)]


def _sweep(
    step: Step, xs: Tensor, first: State, projections: Sequence[Projection], backwards: bool
) -> tuple[Tensor, State]:
    """One direction of one layer: its outputs, and its last state."""
    project_input, project_state = projections
    projected, length = project_input(xs), xs.shape[0]
    check_projected(step, projected.select(0, 0), first)
    state = [converted(part, part.dtype) for part in first]
    outputs = blank((length, *first[0].shape), xs.dtype)

    def row(x: Tensor, time: Size) -> Tensor:
        return x.restride(x.shape[1:], x.strides[1:], time * x.strides[0])

    def advance(count: Size, total: Size) -> Size:
        time = length - 1 - count if backwards else count
        check_projected(step, from_state := project_state(state[0]), state)
        following = step(row(projected, time), from_state, state)
        for part, value in zip(
            [row(outputs, time), *state], [following[0], *following], strict=True
        ):
            store(part, value)
        return total

    accumulate(length, advance)
    return outputs, state


def _layers(
    step: Step,
    xs: Tensor,
    given: object,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: Size,
    dropout: Scalar,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    first = state_parts(step, given)
    projections = projections_of(xs, first, parameters, has_biases, layers * (1 + bidirectional))
    options = layers, dropout if train else 0, bidirectional, batch_first
    return run_padded(step, xs, first, projections, *options)


def run_padded(
    step: Step,
    xs: Tensor,
    first: State,
    projections: Sequence[Projection],
    layers: Size,
    dropout: Scalar,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    require(all(t.rank == 3 for t in (xs, *first)), "its input or state does not have three dims")
    check(xs.shape[batch_first] > 0, RuntimeError, "the sequence is empty")
    for part in first:
        check_shape("the state's layers", part.shape[:1], [layers * (1 + bidirectional)])
    options = layers, dropout, bidirectional, batch_first
    return run_layers(partial(_sweep, step), call, xs, first, projections, *options)


def run_layers(
    sweep: Callable[..., tuple[Tensor, State]],
    call: Callable[..., Any],
    xs: Tensor,
    first: State,
    parameters: Sequence[Any],
    layers: Size,
    dropout: Scalar,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """It asks for no size, so that the gradient pass can run it to write a graph."""
    directions = 1 + bidirectional
    each, last = len(parameters) // (layers * directions), []
    xs = xs.transpose(0, 1) if batch_first else xs
    for layer in range(layers):
        if layer and dropout != 0:
            xs = call("aten::dropout", xs.contiguous(), dropout, True)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            state = [part.select(0, index) for part in first]
            weights = parameters[index * each : (index + 1) * each]
            output, final = sweep(xs, state, weights, backwards=index % directions == 1)
            outputs.append(output)
            last.append(final)
        xs = call("aten::cat", outputs, 2) if bidirectional else outputs[0]
    states = (call("aten::stack", list(parts)) for parts in zip(*last, strict=True))
    return xs.transpose(0, 1) if batch_first else xs, *states


for _name, _step in STEPS.items():
    _state, _results = ("Tensor[]", "Tensor, Tensor") if _step is _lstm else ("Tensor", "Tensor")
    op(
        f"aten::{_name}_cell(Tensor input, {_state} hx, Tensor w_ih, Tensor w_hh,"
        f" Tensor? b_ih=None, Tensor? b_hh=None) -> ({_results})"
    )(partial(_cell, _step))
    op(
        f"aten::{_name}(Tensor input, {_state} hx, Tensor[] params, bool has_biases,"
        " int num_layers, float dropout, bool train, bool bidirectional, bool batch_first)"
        f" -> (Tensor, {_results})"
    )(partial(_layers, _step))


derivatives.declare("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell")
