"""Tensors made from nothing but sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.dtypes import Device, DType, MemoryFormat
from lampwork.ir.expr import INDEX, Expr, Op, apply, as_expr, cast, fits, select
from lampwork.ops import derivatives
from lampwork.ops.families.conversion import order_for, to
from lampwork.ops.symbolic.emission import check, default_dtype, require
from lampwork.ops.symbolic.layout import Order, Sizes, dense_strides, stride_order
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.primitives import accumulate, blank, compute, concatenate, update
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, is_scalar, scalar_dtype, unwrap, wrap
from lampwork.ops.symbolic.table import Definition, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import (
    checked_shape,
    element_of,
    equal_shapes,
    larger,
    pick,
    require_cpu,
)
from lampwork.ops.toolkit.promotion import promote_types, result_type

# A literal's elements are chosen by a chain of selects this long, and the chains are joined.
_CHAIN = 16
_MOST_LITERALS = 4096
_DEEPEST_LITERAL = 64


def factory(
    head: str, formats: bool = False, keywords: str = ""
) -> Callable[[Definition], Definition]:
    """Define an operator that ends with torch's options for a new tensor. Of those, the definition
    gets any `keywords`, the dtype, and the memory format if the operator `formats`."""
    signature = (
        f"aten::{head}, *, {keywords}ScalarType? dtype=None, Layout? layout=None,"
        " Device? device=None, bool? pin_memory=None,"
        f" {'MemoryFormat? memory_format=None, ' * formats}bool requires_grad=False) -> Tensor"
    )

    def define(function: Definition) -> Definition:
        def with_options(*arguments: Any) -> Any:
            dtype, layout, device, pinned, *memory_format, needs_grad = arguments[-5 - formats :]
            require_cpu(device, layout, pinned)
            require(not needs_grad, "it makes a tensor that requires grad")
            return function(*arguments[: -5 - formats], dtype, *memory_format)

        op(signature)(with_options)
        return function

    return define


def _or(dtype: DType | None, default: DType) -> DType:
    return default if dtype is None else dtype


def _or_default(dtype: DType | None) -> DType:
    return default_dtype() if dtype is None else dtype


def _number(value: Tensor | Scalar) -> Any:
    """Python takes a tensor with no dims for a number, as in `arange(lengths.max())`."""
    if not isinstance(value, Tensor):
        return value
    check(value.rank == 0, TypeError, "a tensor with dims cannot stand for a number")
    return value.item()


def filled(shape: Sizes, value: Scalar, dtype: DType, order: Order | None = None) -> Tensor:
    element = element_of(value, dtype)
    return compute(shape, lambda *_: element, order)


@factory("full(int[] size, Operand fill_value")
def full(shape: Sizes, value: Scalar, dtype: DType | None) -> Tensor:
    value = _number(value)
    return filled(checked_shape(shape), value, result_type(value) if dtype is None else dtype)


@factory("new_full(Tensor self, int[] size, Operand fill_value")
def new_full(x: Tensor, shape: Sizes, value: Scalar, dtype: DType | None) -> Tensor:
    return full(shape, value, _or(dtype, x.dtype))


@factory("full_like(Tensor self, Operand fill_value", formats=True)
def full_like(x: Tensor, value: Scalar, dtype: DType | None, layout: MemoryFormat | None) -> Tensor:
    order = order_for(x.shape, x.strides, layout)
    return filled(x.shape, _number(value), _or(dtype, x.dtype), order)


def _define_filled(name: str, value: int) -> None:
    @factory(f"{name}(int[] size", formats=name == "empty")
    def of_shape(shape: Sizes, dtype: DType | None, layout: MemoryFormat | None = None) -> Tensor:
        require(layout is not MemoryFormat.PRESERVE_FORMAT, "it has no layout to preserve")
        shape = checked_shape(shape)
        order = None if layout is None else order_for(shape, (), layout)
        return filled(shape, value, _or_default(dtype), order)

    @factory(f"new_{name}(Tensor self, int[] size")
    def of_type(x: Tensor, shape: Sizes, dtype: DType | None) -> Tensor:
        return new_full(x, shape, value, dtype)

    @factory(f"{name}_like(Tensor self", formats=True)
    def like(x: Tensor, dtype: DType | None, layout: MemoryFormat | None) -> Tensor:
        return full_like(x, value, dtype, layout)


_define_filled("zeros", 0)
_define_filled("ones", 1)
_define_filled("empty", 0)  # Memory that was never written could show an earlier call's data.


@factory("empty_permuted(int[] size, int[] physical_layout")
def empty_permuted(shape: Sizes, order: Sequence[int], dtype: DType | None) -> Tensor:
    message = "{} is not an order of the dims of a tensor of shape {}"
    check(sorted(order) == list(range(len(shape))), RuntimeError, message, order, shape)
    return filled(checked_shape(shape), 0, _or_default(dtype), tuple(map(int, order)))


@factory("empty_strided(int[] size, int[] stride")
def empty_strided(shape: Sizes, strides: Sizes, dtype: DType | None) -> Tensor:
    message = "strides {} do not suit the shape {}"
    check(len(shape) == len(strides), RuntimeError, message, strides, shape)
    shape, order = checked_shape(shape), stride_order(strides)
    require(equal_shapes(strides, dense_strides(shape, order)), "its result would not be dense")
    return filled(shape, 0, _or_default(dtype), order)


@factory("scalar_tensor(Scalar s")
def scalar_tensor(value: Scalar, dtype: DType | None) -> Tensor:
    return filled((), value, _or_default(dtype))


@op("prim::NumToTensor(Scalar a) -> Tensor")
def number_to_tensor(value: Scalar) -> Tensor:
    return compute((), lambda: unwrap(value))


@factory("eye.m(int n, int m")
def eye(rows: Size, columns: Size, dtype: DType | None) -> Tensor:
    return compute(checked_shape((rows, columns)), lambda i, j: cast(i.eq(j), _or_default(dtype)))


factory("eye(int n")(lambda size, dtype: eye(size, size, dtype))


def _real(value: Scalar) -> Expr:
    return cast(unwrap(value), FLOAT)


@factory("arange.start_step(Operand start, Operand end, Operand step")
def arange(start: Any, end: Any, step: Any, dtype: DType | None) -> Tensor:
    start, end, step = map(_number, (start, end, step))
    whole = FLOAT not in map(scalar_dtype, (start, end, step))
    dtype = (DType.INT64 if whole else default_dtype()) if dtype is None else dtype
    require(dtype.is_floating or (whole and dtype.is_integer), f"it counts in {dtype}")
    message = "there is no range from {} to {} in steps of {}"
    heads_there = ((step > 0) & (end >= start)) | ((step < 0) & (end <= start))
    check(heads_there, RuntimeError, message, start, end, step)
    if not whole:
        steps = wrap(apply(Op.CEIL, _real((1.0 * end - start) / step)))
        check((abs(step) < math.inf) & (steps < 2.0**62), RuntimeError, message, start, end, step)
        count = wrap(cast(unwrap(steps), INDEX)) if not isinstance(steps, float) else int(steps)
        return compute(
            checked_shape([count]),
            lambda i: cast(_real(start) + _real(step) * cast(i, FLOAT), dtype),
        )
    if not fits(as_expr(end) - start):
        check(abs(1.0 * end - start) < 2.0**62, RuntimeError, message, start, end, step)
    count = larger((end - start - pick(step > 0, 1, -1)) // step + 1, 0)
    return compute(checked_shape([count]), lambda i: cast(i * step + start, dtype))


factory("arange.start(Operand start, Operand end")(lambda a, b, dtype: arange(a, b, 1, dtype))
factory("arange(Operand end")(lambda end, dtype: arange(0, end, 1, dtype))


def _evenly_spaced(start: Any, end: Any, steps: Size, dtype: DType) -> Callable[[Expr], Expr]:
    """Each half is measured from its own end, so that both ends are exact."""
    require(dtype.is_floating and not dtype.is_half, f"it has no native form for {dtype}")
    check(steps >= 0, RuntimeError, "the number of steps cannot be {}", steps)
    for bound in (start, end):
        check(is_scalar(bound) or bound.rank == 0, RuntimeError, "a bound cannot have dims")
    first, last = (
        cast(bound.at(), dtype) if isinstance(bound, Tensor) else element_of(bound, dtype)
        for bound in (start, end)
    )
    step = (last - first) / cast(as_expr(steps - 1), dtype)

    def element(i: Expr) -> Expr:
        rising, falling = first + step * cast(i, dtype), last - step * cast(-1 - i + steps, dtype)
        return select(as_expr(steps).eq(1), first, select(i < steps // 2, rising, falling))

    return element


@factory("linspace(Operand start, Operand end, int steps")
def linspace(
    start: Tensor | Scalar, end: Tensor | Scalar, steps: Size, dtype: DType | None
) -> Tensor:
    element = _evenly_spaced(start, end, steps, _or_default(dtype))
    return compute(checked_shape([steps]), element)


@factory("logspace(Operand start, Operand end, int steps, float base=10.0")
def logspace(
    start: Tensor | Scalar, end: Tensor | Scalar, steps: Size, base: Scalar, dtype: DType | None
) -> Tensor:
    dtype = _or_default(dtype)
    require(dtype.is_floating and not dtype.is_half, f"it has no native form for {dtype}")
    exponent = _evenly_spaced(start, end, steps, FLOAT)
    shape = checked_shape([steps])
    return compute(shape, lambda i: cast(apply(Op.POW, _real(base), exponent(i)), dtype))


def _flatten_literal(data: Any) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their items in order."""
    shape: list[int] = []
    items = [data]
    while items and isinstance(items[0], (list, tuple, range)):
        length = len(items[0])
        require(all(isinstance(row, (list, tuple, range)) for row in items), "its data is ragged")
        require(len(shape) < _DEEPEST_LITERAL, "its data is nested too deeply")
        require(len(items) * length <= _MOST_LITERALS, f"it lists over {_MOST_LITERALS} elements")
        for row in items:
            message = "rows of lengths {} and {} cannot form one tensor"
            check(len(row) == length, ValueError, message, length, len(row))
        shape.append(length)
        items = [item for row in items for item in row]
    others = (x for x in items if not is_scalar(x) and not isinstance(x, complex))
    if not all(isinstance(x, Tensor) and x.rank == 0 for x in others):
        raise NotNative("its data is not nested lists of numbers")
    return shape, items


def _literal_element(item: Any, dtype: DType) -> Expr:
    if isinstance(item, Tensor):
        return cast(item.at(), dtype)
    return element_of(item, dtype) if dtype.is_integer else cast(unwrap(item), dtype)


def _chain(elements: Sequence[Expr]) -> Tensor:
    def element(i: Expr) -> Expr:
        chosen = elements[0]
        for position, candidate in enumerate(elements[1:], 1):
            chosen = select(i.eq(position), candidate, chosen)
        return chosen

    return compute((len(elements),), element)


def _from_native_list(items: NativeList, dtype: DType | None) -> Tensor:
    require(items.kind != "Any[]" and is_scalar(items.element), "its data is not a list of numbers")
    count = items.length()
    if dtype is None:
        dtype = result_type(items.element)
        # Python makes an empty list a float tensor, whatever it would have held.
        require(dtype.is_floating or count > 0, "its dtype depends on whether a list is empty")
    result = blank((count,), dtype)

    def write(position: Size, total: Size) -> Size:
        value = _literal_element(items.read(position), result.dtype)
        update(result, (), lambda: ((position,), value))
        return total

    accumulate(count, write)
    return result


def from_data(data: object, dtype: DType | None = None) -> Tensor:
    """A new tensor from a number or nested lists, which may hold run-time numbers."""
    if isinstance(data, NativeList):
        return _from_native_list(data, dtype)
    shape, items = _flatten_literal(data)
    if not items:
        return filled(shape, 0, _or_default(dtype))
    if dtype is None:
        dtype = reduce(promote_types, map(result_type, items))
    elements = [_literal_element(item, dtype) for item in items]
    chains = [_chain(elements[start : start + _CHAIN]) for start in range(0, len(items), _CHAIN)]
    flat = concatenate(chains, 0) if len(chains) > 1 else chains[0]
    return flat.restride(shape, dense_strides(shape))


@op(
    "aten::tensor(Any data, *, ScalarType? dtype=None, Device? device=None,"
    " bool requires_grad=False) -> Tensor"
)
def tensor(data: object, dtype: DType | None, device: Device | None, needs_grad: bool) -> Tensor:
    require_cpu(device)
    require(not needs_grad, "it makes a tensor that requires grad")
    return to(data, dtype, copy=True) if isinstance(data, Tensor) else from_data(data, dtype)


@op(
    "aten::new_tensor(Tensor self, Any data, *, ScalarType? dtype=None, Device? device=None,"
    " bool requires_grad=False) -> Tensor"
)
def new_tensor(x: Tensor, data: Any, dtype: DType | None, *options: Any) -> Tensor:
    return tensor(data, _or(dtype, x.dtype), *options)


@op("aten::as_tensor(Any(a) data, ScalarType? dtype=None, Device? device=None) -> Tensor(a)")
def as_tensor(data: object, dtype: DType | None, device: Device | None) -> Tensor:
    require_cpu(device)
    return to(data, dtype) if isinstance(data, Tensor) else from_data(data, dtype)


derivatives.declare(
    """
empty_like full_like new_empty new_full new_ones new_tensor new_zeros ones_like tensor zeros_like
""",
    is_constant=True,
)
