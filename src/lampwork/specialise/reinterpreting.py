"""Finds where `x.view(dtype)` may be a copy, since native memory has only one dtype.

Nobody can tell the two apart if the source is never seen again, or if the result is only read,
before anything could be written.
"""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Origin
from lampwork.ir.graph import Node
from lampwork.ir.kinds import Kind
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.layout import is_dense, row_major
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract


def may_copy(node: Node, operands: Sequence[Abstract]) -> bool:
    if node.kind != "aten::view" or node.block is None or len(operands) != 2:
        return False
    x, dtype = operands
    if not (isinstance(x, Tensor) and isinstance(dtype, DType)):
        return False
    is_last_use = x.buffer.origin is Origin.TEMPORARY and _has_own_source(node)
    # The copy is contiguous, so it has the view's strides only if the source is too.
    return (is_last_use or _is_only_read(node)) and is_dense(x.shape, x.strides, row_major(x.rank))


def _shares_nothing(node: Node) -> bool:
    """Whether it is an operator that writes to no operand, and returns only new tensors."""
    schemas = [operator.schema for operator in table.overloads(node.kind)]
    parts = (part for schema in schemas for part in (*schema.parameters, *schema.results))
    return bool(schemas) and "out" not in node.keywords and not any(part.alias for part in parts)


def _has_own_source(view: Node) -> bool:
    source = view.inputs[0]
    is_new = source.node.block is view.block and _shares_nothing(source.node)
    return is_new and len(source.uses) == 1


def _is_only_read(view: Node) -> bool:
    readers, node = {user for user, _ in view.output.uses}, view.next
    while readers and (node.kind == Kind.CONSTANT or _shares_nothing(node)):
        readers.discard(node)
        node = node.next
    return not readers
