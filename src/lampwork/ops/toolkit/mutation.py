"""In-place operators: eager's rules for what may be written, and the forms derived from others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.expr import as_expr
from lampwork.ir.expr.buffers import Origin, address_of
from lampwork.ir.schema import Schema, parse_schema
from lampwork.ops.symbolic.emission import check, current, decided, require
from lampwork.ops.symbolic.joins import may_be_one
from lampwork.ops.symbolic.layout import lies_in_order, preserved_order, stride_order
from lampwork.ops.symbolic.primitives import compute, store
from lampwork.ops.symbolic.scalars import all_of, negate, same, wrap
from lampwork.ops.symbolic.table import Definition, Operator, register
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.promotion import category


def check_writable(target: Tensor, *sources: object) -> None:
    """Raise, as eager does, if `target` overlaps itself or partly overlaps a source tensor."""
    for size, stride in zip(target.shape, target.strides, strict=True):
        distinct = (stride != 0) | (size <= 1) | (target.count == 0)
        message = "more than one element of the tensor being written is at one place in memory"
        check(distinct, RuntimeError, message + "; clone it first")
    for source in sources:
        if isinstance(source, Tensor) and source is not target and may_share(target, source):
            is_plain = not (source.is_conjugate or target.is_conjugate)
            require(is_plain, "whether eager sees a conjugate's overlap depends on the operator")
            message = "the tensor being written partly overlaps one being read; clone that first"
            meet, coincide = _overlap(target, source)
            check(negate(meet) | coincide, RuntimeError, message)


def check_apart(target: Tensor, *sources: object) -> None:
    """Like `check_writable`, for the operators that refuse even a source that is `target`."""
    check_writable(target)
    for source in sources:
        if (
            isinstance(source, Tensor)
            and source is not target
            and _is_identity_hidden(target, source)
        ):
            raise NotNative("the tensor being written may be the very one that is read")
        if isinstance(source, Tensor) and may_share(target, source):
            meet = source is target or _overlap(target, source)[0]
            message = "the tensor being written overlaps one being read; clone that first"
            check(negate(meet), RuntimeError, message)


def _is_identity_hidden(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors may be one object, though no test of their memory would show it."""
    if may_be_one(a, b):
        may_be_spaced = _is_dense(a) is not True and _is_dense(b) is not True
        return may_be_spaced or bool(decided((a.count == 0) & (b.count == 0)))
    are_given = a.buffer.origin is b.buffer.origin is Origin.ARGUMENT and a.dtype is b.dtype
    return are_given and same(a.count, 0) and same(b.count, 0)


def may_share(a: Tensor, b: Tensor) -> bool:
    pairs = current().program.overlapping
    if Origin.REFERENCE in (a.buffer.origin, b.buffer.origin):
        # A reference to one argument also reaches those that overlap it.
        return all(x.buffer.shared or any(x.buffer in pair for pair in pairs) for x in (a, b))
    return a.buffer is b.buffer or (a.buffer, b.buffer) in pairs or (b.buffer, a.buffer) in pairs


def _is_dense(x: Tensor) -> Any:
    return lies_in_order(x.shape, x.strides, stride_order(x.strides))


def _overlap(a: Tensor, b: Tensor) -> tuple[Any, Any]:
    """Whether two tensors share memory, and whether they do so element for element."""
    # Eager notices only between dense tensors. Otherwise we read everything before writing.
    are_dense = all_of(map(_is_dense, (a, b)))
    if are_dense is False:
        return False, False
    gap = address_of(b.buffer) - address_of(a.buffer)
    start = wrap(gap + as_expr(b.offset * b.dtype.itemsize - a.offset * a.dtype.itemsize))
    a_bytes, b_bytes = a.count * a.dtype.itemsize, b.count * b.dtype.itemsize
    meet = are_dense & (a_bytes > 0) & (b_bytes > 0) & (start < a_bytes) & (-start < b_bytes)
    # The stride of a dim of size 1 is not kept across a join.
    dims = zip(a.shape, b.shape, a.strides, b.strides, strict=False)
    alike = a.rank == b.rank and all_of((s == t) | ((m == 1) & (n == 1)) for m, n, s, t in dims)
    return meet, (start == 0) & (a_bytes == b_bytes) & alike


def write_result(target: Tensor, result: Tensor, *sources: object) -> Tensor:
    """Finish an in-place operator whose functional twin gave `result`."""
    fits = result.rank == target.rank and all_of(
        a == b for a, b in zip(result.shape, target.shape, strict=True)
    )
    message = "a result of shape {} cannot be written into a tensor of shape {}"
    check(fits, RuntimeError, message, list(result.shape), list(target.shape))
    castable = category(result.dtype) <= category(target.dtype)
    message = "a result of type {} cannot be written into a tensor of type {}"
    check(castable, RuntimeError, message, result.dtype, target.dtype)
    check_writable(target, *sources)
    store(target, result)
    return target


def clone(x: Tensor) -> Tensor:
    return compute(x.shape, x.at, preserved_order(x.shape, x.strides))


def _with_first(schema: Schema, name: str, written: bool) -> Schema:
    marks: dict[str, Any] = {"type": "Tensor", "alias": "a" if written else "", "written": written}
    parameters = (replace(schema.parameters[0], **marks), *schema.parameters[1:])
    return Schema(name, schema.overload, parameters, (replace(schema.results[0], **marks),))


def register_with_in_place(operator: Operator, aliases: tuple[str, ...]) -> None:
    def in_place(target: Tensor, *others: object) -> Tensor:
        return write_result(target, operator.define(target, *others), *others)

    names = (operator.schema.name, *aliases)
    first, *rest = (n.replace("::__", "::__i") if "::__" in n else f"{n}_" for n in names)
    register(operator, aliases)
    register(Operator(_with_first(operator.schema, first, True), in_place), rest)


def op_with_in_place(signature: str, *aliases: str) -> Callable[[Definition], Definition]:
    """Define `name`, and derive `name_`, which writes the result into the first argument."""

    def define(function: Definition) -> Definition:
        register_with_in_place(Operator(parse_schema(signature), function), aliases)
        return function

    return define


def op_with_functional(signature: str) -> Callable[[Definition], Definition]:
    """Define `name_`, and derive `name`, which does the same to a clone of the first argument."""

    def define(function: Definition) -> Definition:
        schema = parse_schema(signature)
        twin = _with_first(schema, schema.name.removesuffix("_"), False)
        register(Operator(schema, function))
        register(Operator(twin, lambda x, *others: function(clone(x), *others)))
        return function

    return define
