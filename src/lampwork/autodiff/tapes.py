"""Makes a loop keep, for each step, the values that its reverse needs.

The tapes are carried by the loop, so that whoever needs one depends on the loop that fills it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from lampwork.autodiff.recall import Recall
from lampwork.autodiff.steps import Steps
from lampwork.autodiff.writer import Writer
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, INT, TENSOR, TensorType, list_of
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.primitives import blank
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract
from lampwork.ops.toolkit.arguments import checked_shape


class Sweep(Protocol):
    steps: Steps
    recomputed: set[Node]
    dims: dict[int | None, tuple[Value, int]]  # Where each size is found among the inputs.

    def shape(self, value: Value) -> list[int | Value]: ...


def tape(loop: Node, mirror: Block, sweep: Sweep, is_saved: bool) -> Value:
    """Connect the reverse loop's body to the loop, and give the number of steps that were taken.

    A tape that `is_saved` for a later call is one tensor if its size is known in advance. Any other
    is a native list, which cannot be saved: the backward call then runs the loop again.
    """
    (body,) = loop.blocks
    recall = Recall(body, mirror, sweep.steps, may_keep=True)
    before, inside = Writer(loop, loop.source), Writer(body.tail, loop.source)
    reading = Writer(mirror.head.next, loop.source)
    if is_counted(loop):
        count = before.emit(Kind.MAX, loop.inputs[0], 0, type=INT)
    else:
        count = _carry(
            loop, before.value(0), inside.emit("aten::add", body.add_input(INT), 1, type=INT)
        )
    last = reading.emit("aten::sub", count, 1, type=INT)
    index = reading.emit("aten::sub", last, mirror.inputs[0], type=INT)
    values = {body.inputs[0]: index}
    taped = [value for value in recall.needed() if value not in values]
    is_tensor = is_saved and is_counted(loop) and all(_is_steady(value, sweep) for value in taped)
    for value in taped:
        if is_tensor:
            rows = _blank([count, *sweep.shape(value)], value, before)
            own = body.add_input(TENSOR)
            inside.emit("aten::copy_", inside.emit("aten::select", own, 0, body.inputs[0]), value)
            values[value] = reading.emit("aten::select", _carry(loop, rows, own), 0, index)
        else:
            items = before.emit(Kind.LIST_CONSTRUCT, type=list_of(ANY), native=1)
            own = body.add_input(items.type)
            inside.emit("aten::append", own, value, type=ANY)
            values[value] = reading.emit("aten::__getitem__", _carry(loop, items, own), index)
    recall.finish(values, reading.anchor)
    sweep.recomputed |= recall.recomputed()
    return count


def draws_out_of(branch: Node, side: Block, sweep: Sweep) -> dict[Value, Value]:
    """The backward runs a branch again, but for its random numbers. They become results of it."""
    results = {}
    for node in side.nodes():
        inner = [node, *(n for block in node.blocks for n in block.walk())]
        if not any(n in sweep.steps and sweep.steps[n].draws for n in inner):
            continue
        made = sweep.steps[node].outputs if node in sweep.steps else node.outputs
        for value in (x for x in made if _is_steady(x, sweep)):
            for block in branch.blocks:
                writer = Writer(block.tail, branch.source)
                own = value if block is side else _blank(sweep.shape(value), value, writer)
                block.set_outputs([*block.outputs, writer.emit("aten::contiguous", own)])
            results[value] = branch.add_output(value.type)
    return results


def is_counted(loop: Node) -> bool:
    conditions = (loop.inputs[1], loop.blocks[0].outputs[0])
    return all(x.node.attributes.get("value") is True for x in conditions)


def _blank(shape: list[int | Value], like: Value, writer: Writer) -> Value:
    """Unlike `aten::empty`, it is not cleared: the loop writes every row."""
    assert isinstance(like.type, TensorType) and like.type.dtype is not None
    return writer.call(Closure("tape", _new_tape, (like.type.dtype,)), [], shape)[0]


def _new_tape(_: Sequence[Tensor], sizes: Sequence[Abstract], dtype: DType) -> list[Tensor]:
    return [blank(checked_shape(sizes), dtype)]


def _carry(loop: Node, first: Value, following: Value) -> Value:
    loop.set_inputs([*loop.inputs, first])
    loop.blocks[0].set_outputs([*loop.blocks[0].outputs, following])
    return loop.add_output(first.type)


def _is_steady(value: Value, sweep: Sweep) -> bool:
    """Whether it is a tensor whose sizes are known before the loop starts."""
    if not isinstance(value.type, TensorType) or value.type.sizes is None:
        return False
    return all(size in sweep.dims or (size is not None and size >= 0) for size in value.type.sizes)
