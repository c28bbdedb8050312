"""Eager's logical strides: which order of dims a result takes.

Strides are compared by their typical values. That is sound because their order is pinned wherever
a symbolic stride arises: by a guard at the entry, and by agreement at a join.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from lampwork.ir.dtypes import MemoryFormat
from lampwork.ir.expr import as_expr, terms
from lampwork.ir.hints import hint, is_guardable
from lampwork.ops.symbolic.emission import proven, require
from lampwork.ops.symbolic.scalars import Size, all_of, same

Order = tuple[int, ...]  # Dims, from the outermost in memory to the innermost.
Sizes = Sequence[Size]


def typical(size: Size) -> int:
    return size if isinstance(size, int) else hint(as_expr(size))


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Sizes, order: Order | None = None) -> tuple[Size, ...]:
    strides: list[Size] = [1] * len(shape)
    stride: Size = 1
    for dim in reversed(order or row_major(len(shape))):
        strides[dim] = stride
        stride = stride * (1 if same(shape[dim], 0) else shape[dim])
    return tuple(strides)


def stride_order(strides: Sizes) -> Order:
    def rank(dim: int) -> tuple[int, int]:
        # Where a size happens to be 1, the stride that has it as a factor is still the outer one.
        factors = max(map(len, terms(as_expr(strides[dim]))), default=0)
        return -abs(typical(strides[dim])), -factors

    return tuple(sorted(range(len(strides)), key=rank))


def is_dense(shape: Sizes, strides: Sizes, order: Order | None = None) -> bool:
    """Whether the elements are sure to fill their span, in `order` if one is given."""
    wanted = dense_strides(shape, stride_order(strides) if order is None else order)
    return any(same(size, 0) for size in shape) or all(
        same(size, 1) or same(a, b) for size, a, b in zip(shape, strides, wanted, strict=True)
    )


def lies_in_order(shape: Sizes, strides: Sizes, order: Order) -> Any:
    """Whether the elements fill their span in `order`, without deciding it: `is_contiguous`."""
    if is_dense(shape, strides, order):
        return True
    dims = zip(shape, strides, dense_strides(shape, order), strict=True)
    return all_of((size == 1) | (a == b) for size, a, b in dims) | (prod(shape) == 0)


def result_order(shape: Sizes, operands: Sequence[tuple[Sizes, Sizes]]) -> Order:
    """The layout of an elementwise result, given each operand's shape and strides.

    Earlier operands take precedence, and a broadcast dim has no say.
    """
    rank = len(shape)
    if all(len(own) == rank and all(map(same, own, shape)) for own, _ in operands):
        for order in (row_major(rank), *([channels_last(rank)] if rank == 4 else [])):
            if all(is_dense(own, strides, order) for own, strides in operands):
                return order
    steps = [_steps(shape, *operand, _is_broadcast) for operand in operands]
    order = _sorted_by(shape, steps)
    for n, operand in enumerate(operands):
        if (fewer := _steps(shape, *operand, _may_be_broadcast)) != steps[n]:
            steps[n] = fewer  # Then the say passes to the operands after it.
            other = _sorted_by(shape, steps)
            first, second = ([d for d in dims if not same(shape[d], 1)] for dims in (order, other))
            require(first == second, "its result's layout depends on a size that depends on data")
    return order


def _steps(
    shape: Sizes, own: Sizes, strides: Sizes, is_silent: Callable[[Size, Size], bool]
) -> list[int]:
    added = len(shape) - len(own)
    aligned = zip(own, strides, shape[added:], strict=True)
    return [0] * added + [0 if is_silent(n, m) else abs(typical(s)) for n, s, m in aligned]


def _sorted_by(shape: Sizes, steps: Sequence[list[int]]) -> Order:
    rank = len(shape)

    def compare(inner: int, outer: int) -> int:
        for step in steps:
            if step[inner] and step[outer]:
                if step[inner] != step[outer]:
                    return step[inner] - step[outer]
                if _usual(shape[inner]) > _usual(shape[outer]):
                    return 1
        return 0

    # The comparison is not transitive, so the result depends on this being an insertion sort.
    dims = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for before in reversed(range(start)):
            verdict = compare(dims[before], dims[moving])
            if verdict > 0:
                dims[before], dims[moving] = dims[moving], dims[before]
                moving = before
            elif verdict < 0:
                break
    return tuple(reversed(dims))


def _usual(size: Size) -> int:
    """A size that data decide, and that is 0 or 1, has a layout to get right only when it is 1."""
    return typical(size) if is_guardable(as_expr(size)) or not proven(size <= 1) else 1


def _is_broadcast(own: Size, size: Size) -> bool:
    """Broadcasting has already guarded a symbolic size that is 1."""
    is_one = own == 1 if isinstance(own, int) else proven(own == 1)
    return is_one and not same(size, 1) and not same(size, own)


def _may_be_broadcast(own: Size, size: Size) -> bool:
    if isinstance(own, int) or is_guardable(as_expr(own)) or same(own, size):
        return _is_broadcast(own, size)
    return not (proven(own == size) or proven(own != 1))


def preserved_order(shape: Sizes, strides: Sizes) -> Order:
    """The layout of a clone, or of `empty_like`."""
    has_unit = any(same(size, 1) for size in shape) and not any(same(size, 0) for size in shape)
    if not has_unit and is_dense(shape, strides, row_major(len(shape))):
        return row_major(len(shape))
    if is_dense(shape, strides):
        # Of two dims with one stride, that of size 1 is the inner.
        order = stride_order(strides)
        return tuple(sorted(order, key=lambda d: (-abs(typical(strides[d])), same(shape[d], 1))))
    return result_order(shape, [(shape, strides)])


def suggested_order(shape: Sizes, strides: Sizes) -> Order:
    """Channels last if the strides look like it, else row major: what convolutions keep to."""
    rank = len(shape)
    if rank not in (4, 5) or typical(strides[1]) == 0:
        return row_major(rank)
    floor = typical(strides[1])
    for dim in reversed(channels_last(rank)):
        size, stride = _least_telling(shape[dim]), typical(strides[dim])
        if size == 0 or stride < floor or (dim == 0 and floor == typical(strides[1])):
            return row_major(rank)
        floor = stride * size
    return channels_last(rank)


def _least_telling(size: Size) -> int:
    """The typical value of a size that data decide may be more than its stride has room for."""
    if is_guardable(as_expr(size)):
        return typical(size)
    return 1 if proven(size <= 1) else 2


def format_order(shape: Sizes, strides: Sizes, memory_format: MemoryFormat | None) -> Order | None:
    """The layout that a `memory_format` argument asks for; None if the rank does not suit it."""
    rank = len(shape)
    if memory_format in (None, MemoryFormat.PRESERVE_FORMAT):
        return preserved_order(shape, strides)
    if memory_format is MemoryFormat.CONTIGUOUS_FORMAT:
        return row_major(rank)
    suits = rank == (4 if memory_format is MemoryFormat.CHANNELS_LAST else 5)
    return channels_last(rank) if suits else None
