"""Expressions that combine many terms: reductions, cached rows, scans and widening dots."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

from lampwork.ir.dtypes import DType
from lampwork.ir.expr.nodes import ZERO, Args, Expr, apply, const, interned, make, pair
from lampwork.ir.expr.operations import Op, Reduction
from lampwork.ir.expr.variables import Var


class Binder(Expr):
    """An expression with loops of its own: `body` for each point of `axes`.

    The operands are the body and an extent for each axis, which may be shorter than the axis's own.
    """

    __slots__ = ("axes",)

    def __init__(self, op: Op, dtype: DType, args: Args, axes: tuple[Var, ...]) -> None:
        super().__init__(op, dtype, args)
        self.axes, self.has_binder = axes, True
        self.free = self.free.difference(axes)

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return (self.axes,)

    @property
    def body(self) -> Expr:
        return self.args[0]

    @property
    def extents(self) -> Args:
        return self.args[1:]

    @property
    def is_whole(self) -> bool:
        """Whether each axis runs to the end of its own extent."""
        return self.extents == tuple(variable.extent for variable in self.axes)

    @property
    def contracts(self) -> bool:
        """Whether it is the sum in a matrix product or a convolution."""
        return False


class Reduce(Binder):
    __slots__ = ("kind",)

    def __init__(
        self, op: Op, dtype: DType, args: Args, axes: tuple[Var, ...], kind: Reduction
    ) -> None:
        super().__init__(op, dtype, args, axes)
        self.kind = kind

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return self.axes, self.kind

    @property
    def contracts(self) -> bool:
        return self.kind is Reduction.DOT


class Row(Binder):
    """The values of `body` along one axis, kept in a cache. Only `row_element` reads it.

    The cache has room for `capacity` elements, which the extent is proved or guarded not to pass.
    """

    __slots__ = ("capacity",)

    def __init__(
        self, op: Op, dtype: DType, args: Args, axes: tuple[Var, ...], capacity: int
    ) -> None:
        super().__init__(op, dtype, args, axes)
        self.capacity = capacity

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return self.axes, self.capacity

    @property
    def bytes(self) -> int:
        return self.capacity * self.dtype.itemsize


class Running(Expr):
    """The first operand, combined over the steps so far of the second, an ordered axis."""

    __slots__ = ("combines",)

    def __init__(self, op: Op, dtype: DType, args: Args, combines: Op) -> None:
        super().__init__(op, dtype, args)
        self.combines = combines

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return (self.combines,)


class WideningDot(Expr):
    """The sum of the products of the narrow numbers that two int32 words hold, in a wider type.

    `narrow` is the type of the first word's numbers. Bytes in the second word are always signed.
    """

    __slots__ = ("narrow",)

    def __init__(self, op: Op, dtype: DType, args: Args, narrow: DType) -> None:
        super().__init__(op, dtype, args)
        self.narrow = narrow

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return (self.narrow,)


# The result of a widening dot, for each type that its words may hold.
WIDENED = {DType.BFLOAT16: DType.FLOAT32, DType.INT8: DType.INT32, DType.UINT8: DType.INT32}


def reduce(kind: Reduction, body: Expr, axes: Iterable[Var], extents: Iterable[Expr] = ()) -> Expr:
    """Combine `body` over `axes`, which `extents` may shorten."""
    axes = tuple(axes)
    extents = tuple(extents) or tuple(variable.extent for variable in axes)
    if body.op is Op.PAIR:
        return pair(*(_summed(kind, part, axes, extents) for part in body.args))
    dtype = DType.INT64 if kind.finds_position else body.dtype
    if ZERO in extents:
        return const(0, dtype) if kind.finds_position else neutral(kind.combines, dtype)
    if kind in (Reduction.MIN, Reduction.MAX) and body is neutral(kind.combines, dtype):
        return body
    return interned(Reduce, Op.REDUCE, dtype, (body, *extents), axes, kind)


def _summed(kind: Reduction, part: Expr, axes: Iterable[Var], extents: Iterable[Expr]) -> Expr:
    """One part of a complex sum. That of a product is made of two real products."""
    assert kind.combines is Op.ADD and not kind.finds_position
    if kind is Reduction.DOT and part.op in (Op.ADD, Op.SUB):
        return apply(part.op, *(reduce(kind, term, axes, extents) for term in part.args))
    return reduce(kind, part, axes, extents)


def neutral(op: Op, dtype: DType) -> Expr:
    """What a reduction by add, mul, min or max starts from."""
    low, high = (-math.inf, math.inf) if dtype.is_floating else dtype.limits
    return const({Op.ADD: 0, Op.MUL: 1, Op.MAX: low, Op.MIN: high}[op], dtype)


def row(body: Expr, along: Var, extent: Expr, capacity: int) -> Row:
    return interned(Row, Op.ROW, body.dtype, (body, extent), (along,), capacity)


def row_element(cached: Expr, position: Expr) -> Expr:
    return make(Op.ELEMENT, cached.dtype, (cached, position))


def running(op: Op, value: Expr, along: Expr) -> Expr:
    """`value` combined by add, mul, min or max over the steps so far of an ordered axis."""
    if isinstance(along, Var):
        return interned(Running, Op.RUNNING, value.dtype, (value, along), op)
    return apply(op, neutral(op, value.dtype), value)


def widening_dot(narrow: DType, a: Expr, b: Expr) -> WideningDot:
    return interned(WideningDot, Op.WIDENING_DOT, WIDENED[narrow], (a, b), narrow)
