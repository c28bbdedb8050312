"""Makes a backward raise if a tensor no longer holds what the forward saw."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from lampwork.autodiff.writer import Writer
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Reduction, as_expr, bitcast, cast
from lampwork.ir.graph import Value
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.layout import stride_order
from lampwork.ops.symbolic.primitives import compute, reduce_over
from lampwork.ops.symbolic.scalars import Scalar
from lampwork.ops.symbolic.tensor import Tensor

_MIXER = 0x2C1B3C6D  # Any odd number with bits spread throughout would do.
CHANGED = (
    "one of the variables needed for gradient computation has been modified since the forward,"
    " through `.data` or shared memory. Change it after the backward, or pass a copy"
)


def checksum(x: Value, writer: Writer) -> Value:
    return writer.call(Closure("checksum", _checksum), [x])[0]


def check_unchanged(x: Value, earlier: Value, writer: Writer) -> None:
    is_same = writer.emit("aten::eq", checksum(x, writer), earlier)
    writer.node("aten::_assert_async", is_same, CHANGED)


def _checksum(tensors: Sequence[Tensor], _: Sequence[Scalar]) -> list[Tensor]:
    x = tensors[0].pairs if tensors[0].is_paired else tensors[0]
    order = stride_order(x.strides)
    along_memory = x.permute([*order])

    def term(*point: Expr) -> Expr:
        # Salted by position and mixed, so that neither swaps nor changes of sign cancel out.
        position = sum(i * prod(x.shape[dim + 1 :]) for dim, i in zip(order, point, strict=True))
        mixed = (_bits(along_memory.at(*point)) ^ cast(as_expr(position), DType.INT32)) * _MIXER
        return mixed ^ (mixed >> 15)

    return [compute([], lambda: reduce_over(Reduction.SUM, along_memory.shape, term))]


def _bits(x: Expr) -> Expr:
    if x.dtype.itemsize == 8:
        whole = bitcast(x, DType.INT64) if x.dtype.is_floating else x
        return cast(whole, DType.INT32) + cast(whole >> 32, DType.INT32)
    if x.dtype.is_floating:
        return bitcast(cast(x, DType.FLOAT32), DType.INT32)
    return cast(x, DType.INT32)
