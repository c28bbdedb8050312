"""The derivative of one call of an operator, by transposing what its definition writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lampwork.ir.expr import pair
from lampwork.ops.derivatives import substitutes_within
from lampwork.ops.derivatives.transpose import Transpose
from lampwork.ops.symbolic.emission import current
from lampwork.ops.symbolic.layout import stride_order
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.mutation import clone


@contextmanager
def _differentiating(substitutes: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    trace = current()
    outer, trace.substitutes = trace.substitutes, substitutes
    try:
        yield
    finally:
        trace.substitutes = outer


def derived_pullback(
    kind: str,
    define: Callable[..., Sequence[Tensor]],
    operands: Sequence[Abstract],
    wanted: Sequence[int],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor]:
    """The cotangents of the `wanted` operands, given those of the results of `define`."""
    # A copy has memory of its own, so its loads are told from those of any other operand.
    copies = {position: clone(operands[position]) for position in wanted}
    block = current().block
    start = len(block)
    with _differentiating(substitutes_within(kind)):
        results = define(*(copies.get(n, operand) for n, operand in enumerate(operands)))
    statements, block[start:] = block[start:], []
    transpose = Transpose(statements, copies.values())
    for result, cotangent in zip(results, cotangents, strict=True):
        if cotangent is not None:
            transpose.seed(result, cotangent)
    transpose.run()
    return [_cotangent_of(x, transpose.total(x.buffer)) for x in copies.values()]


def _cotangent_of(x: Tensor, total: Tensor) -> Tensor:
    order = stride_order(x.strides)
    if x.is_paired:
        return compute(x.shape, lambda *i: pair(total.at(*i, 0), total.at(*i, 1)), order)
    return converted(total, x.dtype, order)
