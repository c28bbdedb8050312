"""Indexing a tensor by ints, slices, None and `...`, as one view after another."""

from __future__ import annotations

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import INT, NONE, TENSOR


def basic_view(builder: Builder, tensor: Value, index: Value) -> Value | None:
    """None if the index may be of any other kind."""
    items = builder.known_items(index) if index.node.kind == Kind.TUPLE_CONSTRUCT else [index]
    assert items is not None
    ellipses = [at for at, item in enumerate(items) if builder.known(item) is Ellipsis]
    if len(ellipses) > 1 or len(items) == len(ellipses):
        return None
    for item in items:
        parts = item.node.inputs if item.node.kind == Kind.SLICE else [item]
        if builder.known(item) is not Ellipsis and not all(
            builder.is_sure(p, INT, NONE) for p in parts
        ):
            return None
    split = ellipses[0] if ellipses else len(items)
    before, after = items[:split], items[split + 1 :]
    if before and after:
        return None  # Counting from both ends would miss that there are too many indices.
    dim = 0
    for item in before:
        tensor = _view(builder, tensor, dim, item)
        dim += item.type != INT
    dim = -1
    for item in reversed(after):
        tensor = _view(builder, tensor, dim, item)
        dim -= item.type != INT
    return tensor


def _view(builder: Builder, tensor: Value, dim: int, item: Value) -> Value:
    if item.node.kind == Kind.SLICE:
        start, stop, step = item.node.inputs
        step = builder.constant(1) if step.type == NONE else step
        return builder.emit(
            "aten::slice", tensor, builder.constant(dim), start, stop, step, type=TENSOR
        )
    if item.type == NONE:
        return builder.emit("aten::unsqueeze", tensor, builder.constant(dim), type=TENSOR)
    return builder.emit("aten::select", tensor, builder.constant(dim), item, type=TENSOR)
