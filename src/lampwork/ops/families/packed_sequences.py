"""Packed sequences, and recurrent layers over them.

The sequences are sorted by length, longest first. Their data hold the first step of each, then the
second of those that have one, and so on. `batch_sizes` counts the sequences at each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO, Expr, as_expr, maximum, minimum, select
from lampwork.ops.families.recurrent import (
    STEPS,
    Projection,
    State,
    Step,
    check_projected,
    projections_of,
    run_layers,
    state_parts,
)
from lampwork.ops.families.views import window
from lampwork.ops.symbolic.emission import check, current, require
from lampwork.ops.symbolic.primitives import (
    accumulate,
    blank,
    check_each,
    compute,
    read_size,
    store,
)
from lampwork.ops.symbolic.scalars import Scalar, Size, greatest
from lampwork.ops.symbolic.table import call, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import element_of
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.positions import position_at
from lampwork.ops.toolkit.promotion import check_shape


def _descending(counts: Tensor, most: Size, name: str) -> Tensor:
    """A private copy of counts that never rise, and lie between 1 and `most`."""
    require(current().substitutes is None, "it has no native derivative")
    is_vector = counts.rank == 1 and counts.dtype is DType.INT64
    check(is_vector, RuntimeError, "{} must be one dim of int64", name)
    check(counts.count > 0, RuntimeError, "{} cannot be empty", name)

    def holds(i: Expr) -> Expr:
        own = position_at(counts, i)
        return (own > 0) & (own <= most) & (own <= position_at(counts, maximum(i - 1, 0)))

    message = "{} must be sorted in decreasing order, and lie between 1 and {}"
    check_each(counts.shape, holds, RuntimeError, message, name, most)
    return converted(counts, DType.INT64)


def _is_present(counts: Tensor) -> Tensor:
    """Row `k` says which of the counts are above `k`."""
    shape = read_size(counts.at(ZERO)), counts.count
    return compute(shape, lambda k, i: k < position_at(counts, i))


def _starts(data: Tensor, sizes: Tensor) -> Any:
    """Where each step begins in the data."""
    total = sizes.sum()
    message = "the batch sizes must add up to the {} rows of the data"
    fits = total.eq(data.shape[0])
    check_each([], fits.at, RuntimeError, message, data.shape[0])
    return sizes.cumsum(0) - sizes


@op(
    "aten::_pack_padded_sequence(Tensor input, Tensor lengths, bool batch_first)"
    " -> (Tensor, Tensor)"
)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    require(x.rank >= 2 and x.count != 0, "it has no sequences")
    x = x.transpose(0, 1) if batch_first else x
    lengths = _descending(lengths, x.shape[0], "lengths")
    check_shape("the lengths", lengths.shape, x.shape[1:2])
    is_present = _is_present(lengths)
    rows = call("aten::index", window(x, 0, 0, is_present.shape[0]), [is_present])
    return rows.contiguous(), is_present.sum(1)


@op(
    "aten::_pad_packed_sequence(Tensor data, Tensor batch_sizes, bool batch_first,"
    " Scalar padding_value, int total_length) -> (Tensor, Tensor)"
)
def pad(
    data: Tensor, sizes: Tensor, batch_first: bool, padding: Scalar, length: Size
) -> tuple[Tensor, Tensor]:
    require(data.rank >= 1, "it has no sequences")
    sizes = _descending(sizes, data.shape[0], "batch sizes")
    steps, starts, is_present = sizes.count, _starts(data, sizes), _is_present(sizes)
    message = "a total length of {} is less than the longest sequence"
    check((length <= 0) | (length >= steps), RuntimeError, message, length)

    def element(t: Expr, b: Expr, *rest: Expr) -> Expr:
        step = minimum(t, steps - 1)
        row = minimum(position_at(starts, step) + b, data.shape[0] - 1)
        is_real = (t < steps) & (b < position_at(sizes, step))
        return select(is_real, data.at(row, *rest), element_of(padding, data.dtype))

    padded = compute((greatest(length, steps), is_present.shape[0], *data.shape[1:]), element)
    return padded.transpose(0, 1) if batch_first else padded, is_present.sum(1)


def _sweep(
    step: Step,
    sizes: Tensor,
    starts: Tensor,
    xs: Tensor,
    first: State,
    projections: Sequence[Projection],
    backwards: bool,
) -> tuple[Tensor, State]:
    """One direction of one layer. The state of a sequence that is not running stays as it is."""
    (project_input, project_state), data = projections, xs.squeeze(1)
    projected, state = project_input(data), [converted(part, part.dtype) for part in first]
    check_projected(step, window(projected, 0, 0, first[0].shape[0]), first)
    outputs = blank((data.shape[0], first[0].shape[1]), xs.dtype)

    def advance(count: Size, total: Size) -> Size:
        time = as_expr(sizes.count - 1 - count if backwards else count)
        start, size = read_size(starts.at(time)), read_size(sizes.at(time))
        running = [window(part, 0, 0, size) for part in state]
        check_projected(step, from_state := project_state(running[0]), running)
        following = step(window(projected, 0, start, size), from_state, running)
        store(window(outputs, 0, start, size), following[0])
        for part, value in zip(running, following, strict=True):
            store(part, value)
        return total

    accumulate(sizes.count, advance)
    return outputs.unsqueeze(1), state


def _layers(
    step: Step,
    data: Tensor,
    sizes: Tensor,
    given: object,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: Size,
    dropout: Scalar,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    first = state_parts(step, given)
    projections = projections_of(data, first, parameters, has_biases, layers * (1 + bidirectional))
    options = layers, dropout if train else 0, bidirectional
    return run_packed(step, data, first, projections, *options, sizes)


def run_packed(
    step: Step,
    data: Tensor,
    first: State,
    projections: Sequence[Projection],
    layers: Size,
    dropout: Scalar,
    bidirectional: bool,
    sizes: Tensor,
) -> tuple[Tensor, ...]:
    sweeps = (1 + bidirectional) * layers
    require(data.rank == 2 and all(part.rank == 3 for part in first), "its dims are unusual")
    sizes = _descending(sizes, data.shape[0], "batch sizes")
    for part in first:
        check_shape("the state", part.shape[:2], [sweeps, read_size(sizes.at(ZERO))])
    sweep = partial(_sweep, step, sizes, _starts(data, sizes))
    options = layers, dropout, bidirectional, False
    outputs, *last = run_layers(sweep, call, data.unsqueeze(1), first, projections, *options)
    return outputs.squeeze(1), *last


for _name, _step in STEPS.items():
    _state, _results = ("Tensor[]", "Tensor, Tensor") if _name == "lstm" else ("Tensor", "Tensor")
    op(
        f"aten::{_name}.data(Tensor data, Tensor batch_sizes, {_state} hx, Tensor[] params,"
        " bool has_biases, int num_layers, float dropout, bool train, bool bidirectional)"
        f" -> (Tensor, {_results})"
    )(partial(_layers, _step))
