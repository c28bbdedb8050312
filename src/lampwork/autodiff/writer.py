"""Writes nodes at one place in a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.errors import Source
from lampwork.ir.graph import Node, Value, constant
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, TENSOR, Type
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.host_objects import NeedsTorch

CALL, DRAWING_CALL = "grad::call", "grad::draw"
LAY_OUT = "aten::_to_copy"  # The name of the closure that gives a tensor its dtype and strides.
# These compute nothing. One says that its operand must not require grad, and one that the program
# changed its operand in place here, which eager notices if it saved that for the backward. The last
# stands where a gradient should have been None, on a path that must turn out not to exist.
UNTRACKED, OVERWRITTEN, UNREACHED = "grad::untracked", "grad::overwritten", "grad::unreached"
MARKS = (UNTRACKED, OVERWRITTEN, UNREACHED)
# Attributes of nodes: it ran with grad mode off; it changes the caller's memory.
NO_GRAD, EFFECT = "no_grad", "effect"
# It belongs to `lw.grad`, whose leaves give no result a history, and which takes zeros for None.
PRIVATE = "private"


def mode_of(is_tracked: bool) -> dict[str, Any]:
    """The attributes of a node that runs in this grad mode."""
    return {} if is_tracked else {NO_GRAD: 1}


def refuse_unless(condition: object, node: Node, reason: str) -> None:
    """Leave the whole call to torch's autograd, which gives the gradient or the error."""
    if not condition:
        error = NeedsTorch(f"gradients are computed by torch's operators, since {reason}")
        error.blame(node, node.source)
        raise error


@dataclass
class Writer:
    """The types that it writes only tell tensors from the rest; the specialiser infers them."""

    anchor: Node
    source: Source | None = None

    def node(
        self, kind: str, *args: object, types: Sequence[Type] = (), **attributes: object
    ) -> Node:
        node = Node(kind, list(map(self.value, args)), types, self.source, (), **attributes)
        return node.move_before(self.anchor)

    def emit(self, kind: str, *args: object, type: Type = TENSOR, **attributes: object) -> Value:
        return self.node(kind, *args, types=[type], **attributes).output

    def value(self, x: object) -> Value:
        if isinstance(x, Value):
            return x
        if isinstance(x, list):
            return self.emit(Kind.LIST_CONSTRUCT, *x, type=ANY)
        return constant(x, self.source).move_before(self.anchor).output

    def call(
        self,
        closure: Closure,
        tensors: Sequence[Value],
        numbers: Sequence[Value | int] = (),
        count: int = 1,
        **attributes: object,
    ) -> list[Value]:
        results = self.emit(CALL, [*tensors], [*numbers], closure, type=ANY, **attributes)
        return self.node(Kind.TUPLE_UNPACK, results, types=[TENSOR] * count).outputs
