"""Positions that come from data: index tensors, running totals, and where a mask is true."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    Expr,
    Op,
    Operand,
    Reduction,
    Var,
    as_expr,
    cast,
    running,
    select,
)
from lampwork.ir.expr.buffers import load
from lampwork.ir.loops.program import COMPRESS_SPARE, Compress
from lampwork.ops.symbolic.emission import emit
from lampwork.ops.symbolic.layout import Sizes, stride_order
from lampwork.ops.symbolic.primitives import (
    blank,
    check_each,
    compute,
    read_size,
    reduce_over,
    update,
)
from lampwork.ops.symbolic.scalars import Size, greatest
from lampwork.ops.symbolic.tensor import Tensor, replaced

Combine = Callable[[Expr, Expr], Expr]
INDEX_TYPES = (DType.INT64, DType.INT32)


def position_at(index: Tensor, *indices: Operand) -> Expr:
    return cast(cast(index.at(*indices), DType.INT64), INDEX)


def checked_positions(
    index: Tensor,
    size: Size,
    error: type[Exception],
    from_end: bool = False,
    unused: Any = False,
) -> Tensor:
    """A private copy of `index`, in which every element is a position along a dim of this size.

    Negative ones count from the end if `from_end`. Nothing is checked when `unused` holds, which
    must mean that they are then never read.
    """

    def inside(*indices: Expr) -> Expr:
        value = position_at(index, *indices)
        return ((value >= (-size if from_end else 0)) & (value < size)) | as_expr(unused, BOOL)

    def position(*indices: Expr) -> Expr:
        value = position_at(index, *indices)
        return select(value < 0, value + size, value) if from_end else value

    check_each(index.shape, inside, error, "an index is out of range for a dim of size {}", size)
    return compute(index.shape, position, stride_order(index.strides))


def reread(target: Tensor, indices: Sequence[Operand], steps: Sequence[Expr]) -> Expr:
    """An element of the tensor being updated, as the ordered `steps` so far have left it."""
    axes = (step for step in steps if isinstance(step, Var))
    return load(target.buffer, target.address(*indices), *axes)


def scan(running: Tensor, dim: int, combine: Combine) -> Tensor:
    """Replace each element of a new tensor by `combine` of the one before it and itself."""

    def step(*point: Expr) -> tuple[Sequence[Expr], Expr]:
        following = replaced(point, dim, point[dim] + 1)
        before, own = (reread(running, at, [point[dim]]) for at in (point, following))
        return following, combine(before, own)

    if running.rank:
        steps = replaced(running.shape, dim, greatest(running.shape[dim] - 1, 0))
        update(running, steps, step, (dim,))
    return running


def total_length(lengths: Tensor) -> Size:
    """The sum of `lengths`, which has one dim. It is known to be a size."""
    return read_size(reduce_over(Reduction.SUM, lengths.shape, partial(_length, lengths)))


def mark_starts(marks: Tensor, lengths: Tensor) -> None:
    """Write each stretch's number where it would start, were they laid end to end. Of those that
    start at one place, the last wins. `marks` has a spare element for empty ones at the end."""

    def step(i: Expr) -> tuple[Sequence[Expr], Expr]:
        length = _length(lengths, i)
        return (cast(running(Op.ADD, length, i) - length, INDEX),), i

    update(marks, lengths.shape, step, (0,))


def _length(lengths: Tensor, i: Expr) -> Expr:
    return cast(lengths.at(i), DType.INT64)


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    truth = compute(mask.shape, lambda *indices: cast(mask.at(*indices), BOOL))
    truth = truth.restride((mask.count,), (1,))
    count = total_length(truth)
    slots = blank((count + COMPRESS_SPARE,), DType.INT64)
    emit(Compress(slots.buffer, truth.buffer, as_expr(mask.count)))
    return slots.restride((count,), (1,))


def unravel(position: Expr, shape: Sizes) -> list[Expr]:
    """The indices of a row-major position, which is in range."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(position % greatest(size, 1))
        position = position // greatest(size, 1)
    return [position, *reversed(indices)] if shape else []
