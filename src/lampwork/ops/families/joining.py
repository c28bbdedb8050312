"""`cat`, `stack` and their relatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from lampwork.ops import derivatives
from lampwork.ops.families.conversion import to
from lampwork.ops.families.factories import filled
from lampwork.ops.families.reshaping import at_least
from lampwork.ops.families.views import unsqueeze, window
from lampwork.ops.symbolic.emission import check, decided, default_dtype, fail, require
from lampwork.ops.symbolic.joins import UNDEFINED
from lampwork.ops.symbolic.layout import Order, row_major, suggested_order
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.primitives import accumulate, blank, concatenate, store
from lampwork.ops.symbolic.scalars import MAX_SIZE, Size, same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import checked_shape, equal_shapes, without
from lampwork.ops.toolkit.promotion import promote_types

Tensors = Sequence[Tensor] | NativeList
_NOTHING = "an empty list of tensors cannot be joined"


def joined(parts: Sequence[Tensor], dim: int, order: Order | None = None) -> Tensor:
    """`concatenate`, less the parts that are known to add nothing."""
    return concatenate([x for x in parts if not same(x.shape[dim], 0)] or parts[:1], dim, order)


def _common_order(tensors: Sequence[Tensor]) -> Order:
    orders = {suggested_order(x.shape, x.strides) for x in tensors}
    return orders.pop() if len(orders) == 1 else row_major(max(x.rank for x in tensors))


def _promoted(tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype = reduce(promote_types, (x.dtype for x in tensors))
    return [to(x, dtype) for x in tensors]


def _check_fits(first: Tensor, other: Tensor, dim: int) -> None:
    shapes = (without(x.shape, dim) for x in (first, other))
    message = "tensors of shapes {} and {} cannot be joined along dim {}"
    fits = first.rank == other.rank and equal_shapes(*shapes)
    check(fits, RuntimeError, message, list(first.shape), list(other.shape), dim)


def _check_stacks(first: Tensor, other: Tensor) -> None:
    message = "tensors of shapes {} and {} cannot be stacked"
    alike = equal_shapes(first.shape, other.shape)
    check(alike, RuntimeError, message, list(first.shape), list(other.shape))


def _first_of(items: NativeList, error: type[Exception]) -> tuple[Tensor, Size]:
    """A list's first tensor, and its length."""
    count = items.length()
    check(count > 0, error, _NOTHING)
    if items.element is UNDEFINED:
        fail(error, _NOTHING)
    return items.read(0), count


def _fill_from(result: Tensor, dim: int, count: Size, part_at: Callable[[Size], Tensor]) -> Tensor:
    def write(position: Size, start: Size) -> Size:
        part = part_at(position)
        store(window(result, dim, start, part.shape[dim]), part)
        end: Size = start + part.shape[dim]
        return end

    accumulate(count, write)
    return result


def _cat_list(items: NativeList, dim: Size) -> Tensor:
    first, count = _first_of(items, ValueError)
    check(first.rank > 0, RuntimeError, "tensors with no dims cannot be joined; use stack")
    along = wrap_dim(dim, first.rank)

    def measure(position: Size, total: Size) -> Size:
        part = items.read(position)
        _check_fits(first, part, along)
        end: Size = total + part.shape[along]
        check(end <= MAX_SIZE, RuntimeError, "the joined tensor is too large")
        return end

    shape = replaced(first.shape, along, accumulate(count, measure))
    return _fill_from(blank(shape, first.dtype, _common_order([first])), along, count, items.read)


@op("aten::cat(Tensor[] tensors, int dim=0) -> Tensor", "aten::concat", "aten::concatenate")
def cat(tensors: Tensors, dim: Size) -> Tensor:
    if isinstance(tensors, NativeList):
        return _cat_list(tensors, dim)
    check(len(tensors) > 0, ValueError, _NOTHING)
    check(all(x.rank for x in tensors), RuntimeError, "tensors with no dims cannot be joined")
    order, parts = _common_order(tensors), _promoted(tensors)
    # A tensor of shape [0] may be joined to any other, along any dim.
    first = max(parts, key=lambda x: x.rank)
    if first.rank == 1 and not (dim == 0 or dim == -1) and all(x.count == 0 for x in parts):
        return joined(parts, 0)
    parts = [x for x in parts if not (x.rank == 1 < first.rank and decided(x.count == 0))]
    if not -parts[0].rank <= dim < parts[0].rank and (
        parts[0].rank > 1 or decided(parts[0].count > 0)
    ):
        wrap_dim(dim, parts[0].rank)  # Eager raises this before it compares ranks.
    dim = wrap_dim(dim, first.rank)
    for part in parts:
        if part.rank == 1 < first.rank:
            check(part.count == 0, RuntimeError, "tensors of different ranks cannot be joined")
        else:
            _check_fits(first, part, dim)
    parts = [x for x in parts if x.rank == first.rank]
    checked_shape(replaced(first.shape, dim, sum(x.shape[dim] for x in parts)))
    return joined(parts, dim, order)


@derivatives.substitute("cat concat concatenate")
def _cat_substitute(parts: Sequence[Tensor], *_: object) -> Any:
    is_void = all(part.rank == 1 and same(part.count, 0) for part in parts)
    require(not is_void, "eager gives the gradients of empty vectors no history")
    return NotImplemented


def _stacked_order(tensors: Sequence[Tensor], dim: int) -> Order:
    """Eager joins along an existing dim where there is one, and splits that dim afterwards."""
    if dim == tensors[0].rank:
        return _common_order([unsqueeze(x, dim) for x in tensors])
    order = [old + (old >= dim) for old in _common_order(tensors)]
    order.insert(order.index(dim + 1), dim)
    return tuple(order)


def _stack_list(items: NativeList, dim: Size) -> Tensor:
    first, count = _first_of(items, RuntimeError)
    at = wrap_dim(dim, first.rank + 1)
    shape = (*first.shape[:at], count, *first.shape[at:])

    def part_at(position: Size) -> Tensor:
        part = items.read(position)
        _check_stacks(first, part)
        return unsqueeze(part, at)

    return _fill_from(blank(shape, first.dtype, _stacked_order([first], at)), at, count, part_at)


@op("aten::stack(Tensor[] tensors, int dim=0) -> Tensor")
def stack(tensors: Tensors, dim: Size) -> Tensor:
    if isinstance(tensors, NativeList):
        return _stack_list(tensors, dim)
    check(len(tensors) > 0, RuntimeError, _NOTHING)
    dim = wrap_dim(dim, tensors[0].rank + 1)
    for x in tensors:
        _check_stacks(tensors[0], x)
    parts = [unsqueeze(x, dim) for x in _promoted(tensors)]
    return concatenate(parts, dim, _stacked_order(tensors, dim))


def _with_rank(tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    check(len(tensors) > 0, RuntimeError, _NOTHING)
    return [at_least(x, rank) for x in tensors]


@op("aten::hstack(Tensor[] tensors) -> Tensor")
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = _with_rank(tensors, 1)
    return cat(parts, 0 if parts[0].rank == 1 else 1)


@op("aten::vstack(Tensor[] tensors) -> Tensor", "aten::row_stack")
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(_with_rank(tensors, 2), 0)


@op("aten::dstack(Tensor[] tensors) -> Tensor")
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(_with_rank(tensors, 3), 2)


@op("aten::column_stack(Tensor[] tensors) -> Tensor")
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([unsqueeze(x, 1) if x.rank == 1 else x for x in _with_rank(tensors, 1)], 1)


@op("aten::block_diag(Tensor[] tensors) -> Tensor")
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    check(all(x.rank <= 2 for x in tensors), RuntimeError, "a block cannot have more than 2 dims")
    if not tensors:
        return filled((1, 0), 0, default_dtype())
    blocks = _promoted(_with_rank(tensors, 2))
    width = sum(block.shape[1] for block in blocks)
    rows = []
    before: Size = 0
    for block in blocks:
        height, after = block.shape[0], width - before - block.shape[1]
        left, right = (filled((height, columns), 0, block.dtype) for columns in (before, after))
        rows.append(joined([left, block, right], 1))
        before = before + block.shape[1]
    return joined(rows, 0)


@op("aten::meshgrid(Tensor(a)[] tensors, *, str? indexing=None) -> Tensor(a)[]")
def meshgrid(tensors: Sequence[Tensor], indexing: str | None) -> tuple[Tensor, ...]:
    check(len(tensors) > 0, RuntimeError, "meshgrid takes at least one tensor")
    check(len({x.dtype for x in tensors}) == 1, RuntimeError, "meshgrid takes tensors of one dtype")
    check(all(x.rank <= 1 for x in tensors), RuntimeError, "meshgrid takes at most 1 dim each")
    message = "indexing must be 'ij' or 'xy', not {!r}"
    check(indexing in (None, "ij", "xy"), RuntimeError, message, indexing)
    dims = list(range(len(tensors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    shape = checked_shape([tensors[dim].count for dim in dims])
    return tuple(
        x.restride(shape, replaced([0] * len(dims), dim, at_least(x, 1).strides[0]))
        for x, dim in zip(tensors, dims, strict=True)
    )


@op("aten::cartesian_prod(Tensor(a)[] tensors) -> Tensor(a)")
def cartesian_prod(tensors: Sequence[Tensor]) -> Tensor:
    check(all(x.rank == 1 for x in tensors), RuntimeError, "each factor must have 1 dim")
    if len(tensors) == 1:
        return tensors[0]
    product: Tensor = stack(meshgrid(tensors, "ij"), -1).flatten(0, -2)
    return product


derivatives.declare("""
block_diag cartesian_prod cat column_stack concat concatenate dstack hstack meshgrid row_stack stack
vstack
""")
