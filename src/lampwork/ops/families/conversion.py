"""Copying: into another dtype or layout, into new memory, or over an existing tensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.expr import Expr, cast
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.symbolic.emission import check, decided, fail, require
from lampwork.ops.symbolic.joins import view_or_copy
from lampwork.ops.symbolic.layout import (
    Order,
    Sizes,
    dense_strides,
    format_order,
    lies_in_order,
    suggested_order,
)
from lampwork.ops.symbolic.primitives import compute, store
from lampwork.ops.symbolic.scalars import Scalar, least, same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import element_of, require_cpu
from lampwork.ops.toolkit.mutation import check_writable, op_with_functional
from lampwork.ops.toolkit.promotion import broadcast_to

_FLAGS = "bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None"
_PLACE = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"


def order_for(shape: Sizes, strides: Sizes, memory_format: MemoryFormat | None) -> Order:
    if (order := format_order(shape, strides, memory_format)) is None:
        fail(RuntimeError, "a tensor with {} dims cannot have its channels last", len(shape))
    return order


def converted(x: Tensor, dtype: DType, order: Order | None = None) -> Tensor:
    """A copy with this dtype and layout."""
    return compute(x.shape, lambda *indices: cast(x.at(*indices), dtype), order)


@op("aten::clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor")
def clone(x: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    return converted(x, x.dtype, order_for(x.shape, x.strides, memory_format))


op("aten::lift_fresh_copy(Tensor self) -> Tensor")(clone)


@op(
    "aten::contiguous(Tensor(a) self, *, MemoryFormat memory_format=contiguous_format) -> Tensor(a)"
)
def contiguous(x: Tensor, memory_format: MemoryFormat) -> Tensor:
    require(memory_format is not MemoryFormat.PRESERVE_FORMAT, "it is given no layout")
    order = order_for(x.shape, x.strides, memory_format)
    already = lies_in_order(x.shape, x.strides, order)
    if (known := decided(already)) is not None:
        return x if known else converted(x, x.dtype, order)
    # A size that depends on data may be 0 or 1, and only then is the result `x` itself.
    kept = replace(x, strides=dense_strides(x.shape, order))
    return view_or_copy(already, kept, lambda: converted(x, x.dtype, order))


@op(f"aten::to.dtype(Tensor(a) self, ScalarType? dtype=None, {_FLAGS}) -> Tensor(a)")
def to(
    x: Tensor,
    dtype: DType | None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    if dtype is x.dtype and not copy:
        if memory_format in (None, MemoryFormat.PRESERVE_FORMAT):
            return x
        if order_for(x.shape, x.strides, memory_format) == suggested_order(x.shape, x.strides):
            return x
    return converted(x, dtype, order_for(x.shape, x.strides, memory_format))


@op(
    f"aten::to.device(Tensor(a) self, Device? device, ScalarType? dtype=None, {_FLAGS})"
    " -> Tensor(a)"
)
def to_device(x: Tensor, device: Device | None, dtype: DType | None, *flags: Any) -> Tensor:
    require_cpu(device)
    require(device is None or device.index is None, "it names a CPU by number")
    return to(x, dtype, *flags)


@op(f"aten::to.other(Tensor(a) self, Tensor other, {_FLAGS}) -> Tensor(a)")
@op("aten::type_as(Tensor(a) self, Tensor other) -> Tensor(a)")
def to_other(x: Tensor, other: Tensor, *flags: Any) -> Tensor:
    return to(x, other.dtype, *flags)


@op(f"aten::to.dtype_layout(Tensor(a) self, *, {_PLACE}, {_FLAGS}) -> Tensor(a)")
def to_place(
    x: Tensor, dtype: DType | None, layout: Layout, device: Device, pinned: object, *flags: object
) -> Tensor:
    require_cpu(device, layout, pinned)
    return to_device(x, device, dtype, *flags)


@op(
    f"aten::_to_copy(Tensor self, *, {_PLACE}, bool non_blocking=False,"
    " MemoryFormat? memory_format=None) -> Tensor"
)
def to_copy(x: Tensor, *options: Any) -> Tensor:
    dtype, layout, device, pinned, non_blocking, memory_format = options
    return to_place(x, dtype, layout, device, pinned, non_blocking, True, memory_format)


@op("aten::cpu(Tensor(a) self, *, MemoryFormat? memory_format=None) -> Tensor(a)")
def cpu(x: Tensor, memory_format: MemoryFormat | None) -> Tensor:
    return to(x, None, memory_format=memory_format)


@op(
    "aten::resolve_conj(Tensor(a) self) -> Tensor(a)",
    *(f"aten::{name}" for name in ("resolve_neg", "conj", "conj_physical", "real", "lift_fresh")),
)
def unchanged(x: Tensor) -> Tensor:
    """A complex tensor has forms of its own, and no native one has a pending negation."""
    return x


def _same_view(a: Tensor, b: Tensor) -> bool:
    numbers = [
        (x.is_paired, x.is_conjugate, x.rank, x.offset, *x.shape, *x.strides) for x in (a, b)
    ]
    return a.buffer is b.buffer and all(map(same, *numbers))


@op_with_functional(
    "aten::copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)"
)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    # `x[i] += y` ends by copying a view onto itself.
    if not _same_view(target, source):
        values = broadcast_to(source, target.shape)
        check_writable(target, source)
        store(target, values)
    return target


def fill_with(target: Tensor, value: Expr) -> None:
    """Set every element. Unlike other writes, this one may go to an expanded tensor."""
    dims = zip(target.shape, target.strides, strict=True)
    shape = [least(size, 1) if same(stride, 0) else size for size, stride in dims]
    store(target.restride(shape, target.strides), compute(shape, lambda *_: value))


@op_with_functional("aten::fill_(Tensor(a!) self, Operand value) -> Tensor(a!)")
def fill_(target: Tensor, value: Tensor | Scalar) -> Tensor:
    if isinstance(value, Tensor):
        check(value.rank == 0, RuntimeError, "a fill value cannot have dims")
        check_writable(target)
        fill_with(target, cast(value.at(), target.dtype))
    else:
        fill_with(target, element_of(value, target.dtype))
    return target


@op_with_functional("aten::zero_(Tensor(a!) self) -> Tensor(a!)")
def zero_(target: Tensor) -> Tensor:
    return fill_(target, 0)


@derivatives.pullback("zero fill")
def _fill_pullback(g: Cotangents, y: object, x: Tensor, *_: object) -> Tensor:
    return derivatives.zeros(x.shape, x.dtype)


derivatives.declare("_to_copy clone contiguous copy fill lift_fresh_copy zero")
derivatives.declare("to type_as", by_first_only=True)
