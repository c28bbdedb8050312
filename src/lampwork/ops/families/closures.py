"""The operator by which a pass puts a definition of its own making into a graph."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.scalars import Scalar
from lampwork.ops.symbolic.table import on_complex, op
from lampwork.ops.symbolic.tensor import Tensor


@on_complex("grad::call")
@op("grad::call(Tensor[] tensors, Scalar[] numbers, Any closure) -> Tensor[]")
def call(
    tensors: Sequence[Tensor], numbers: Sequence[Scalar], closure: Closure
) -> tuple[Tensor, ...]:
    return tuple(closure.define(tensors, numbers, *closure.data))


@op(
    "grad::draw(Tensor[] tensors, Scalar[] numbers, Any closure, Generator? generator=None)"
    " -> Tensor[]"
)
def draw(
    tensors: Sequence[Tensor], numbers: Sequence[Scalar], closure: Closure, _: None
) -> tuple[Tensor, ...]:
    """The same for a closure that draws random numbers, as its signature tells the passes."""
    return call(tensors, numbers, closure)
