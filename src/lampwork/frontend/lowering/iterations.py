"""What a `for` goes through, as lengths and a way to get the item at a position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lampwork.frontend.lowering.builder import UNKNOWN, Builder
from lampwork.ir.graph import Value
from lampwork.ir.types import INT, TENSOR

Use = Callable[[Value], None]


@dataclass(frozen=True, slots=True)
class Column:
    """One of the pairs that `py::has_item` takes, or with no origin, a fixed length."""

    items: Value
    origin: Value | None = None


@dataclass(frozen=True, slots=True)
class Iteration:
    """It lasts as long as its shortest column. `visit` emits the use of the item at a position."""

    columns: Sequence[Column]
    visit: Callable[[Value, Use], None]
    is_strict: bool = False


def over_sequence(builder: Builder, value: Value, origin: Value | None = None) -> Iteration:
    sequence = builder.sequence(value)
    column = Column(sequence, origin) if origin else Column(builder.operator("aten::len", sequence))
    return Iteration([column], lambda counter, use: use(builder.item(sequence, counter)))


def over_slices(builder: Builder, value: Value) -> Iteration:
    """Over what a call of `unbind` has just given. Without the tuple, any length will do."""
    call = value.node.inputs[0].node if "fresh" in value.node.attributes else value.node
    is_plain = call.kind == "aten::unbind" and call.keywords in ((), ("dim",))
    sure_types = [x.type for x in call.inputs if builder.is_sure(x, x.type)]
    is_sure = len(sure_types) == len(call.inputs) and sure_types in ([TENSOR], [TENSOR, INT])
    if not (is_plain and is_sure):
        return over_sequence(builder, value)
    zero = builder.constant(0)
    tensor, dim = (*call.inputs, zero)[:2]
    for node in dict.fromkeys((value.node, call)):
        node.remove()
    count = builder.emit("aten::size", tensor, dim, type=INT)
    slices = builder.emit("aten::movedim", tensor, dim, zero, type=TENSOR)
    return Iteration([Column(count)], lambda counter, use: use(builder.item(slices, counter)))


def over_range(builder: Builder, args: Sequence[Value]) -> Iteration:
    if not 1 <= len(args) <= 3:
        builder.refuse(f"range() takes 1 to 3 arguments, not {len(args)}")
    bounds = [
        v if builder.is_sure(v, INT) else builder.operator("aten::IntImplicit", v) for v in args
    ]
    if len(bounds) == 1 and (builder.known(bounds[0]) is UNKNOWN or builder.known(bounds[0]) >= 0):
        return Iteration([Column(bounds[0])], lambda counter, use: use(counter))
    bounds = [builder.constant(0), *bounds] if len(bounds) == 1 else bounds
    start, stop, step = (*bounds, builder.constant(1))[:3]
    length = builder.operator("aten::__range_length", start, stop, step)
    return Iteration(
        [Column(length)],
        lambda i, use: use(builder.operator("aten::__derive_index", i, start, step)),
    )
