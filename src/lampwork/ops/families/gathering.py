"""Reading the elements that an index tensor or a mask picks."""

from __future__ import annotations

from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Reduction, cast, const, maximum, minimum
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.joining import stack
from lampwork.ops.families.reduced_precision import reduced_table
from lampwork.ops.families.reshaping import at_least, copied_as
from lampwork.ops.families.selection import where
from lampwork.ops.families.views import t
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.primitives import Element, check_each, compute, read_scalar, reduce_over
from lampwork.ops.symbolic.scalars import MAX_SIZE, Size, all_of
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, check_has_dim, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import checked_shape, is_empty, pick, without
from lampwork.ops.toolkit.positions import (
    INDEX_TYPES,
    checked_positions,
    mark_starts,
    position_at,
    scan,
    total_length,
    true_positions,
    unravel,
)
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to


def check_index_type(index: Tensor, types: tuple[DType, ...] = INDEX_TYPES) -> None:
    check(index.dtype in types, RuntimeError, "an index cannot be of type {}", index.dtype)


@op("aten::index_select(Tensor self, int dim, Tensor index) -> Tensor")
def index_select(x: Tensor, dim: Size, index: Tensor) -> Tensor:
    dim = wrap_dim(dim, x.rank)
    check(index.rank <= 1, IndexError, "the index must have 1 dim, not {}", index.rank)
    check_index_type(index)
    if x.rank == 0:
        check(index.count == 1, RuntimeError, "a tensor with no dims takes exactly one index")
        checked_positions(index, 1, IndexError)
        return compute((), x.at)
    size, index = x.shape[dim], at_least(index, 1)
    # Eager has a kernel of its own for dim 1 and for empty matrices, with another error.
    is_apart = x.rank > 1 and (dim == 1 or decided(x.count == 0))
    if is_apart is None:
        checked_positions(index, size, RuntimeError, unused=x.count > 0)
    positions = checked_positions(index, size, RuntimeError if is_apart else IndexError)
    read: Element = reduced_table(x) if x.rank == 2 else x.at
    return compute(
        replaced(x.shape, dim, index.count),
        lambda *point: read(*replaced(point, dim, position_at(positions, point[dim]))),
    )


@op(
    "aten::embedding(Tensor weight, Tensor indices, int padding_idx=-1,"
    " bool scale_grad_by_freq=False, bool sparse=False) -> Tensor"
)
def embedding(weight: Tensor, indices: Tensor, *gradient_options: object) -> Tensor:
    check(weight.rank == 2, RuntimeError, "an embedding table has 2 dims, not {}", weight.rank)
    rows = index_select(weight, 0, copied_as(indices, (indices.count,)))
    shaped: Tensor = rows.view((*indices.shape, weight.shape[1]))
    return shaped


@derivatives.pullback("embedding")
def _embedding_pullback(
    g: Cotangents, y: object, weight: Tensor, indices: Tensor, *options: object
) -> Any:
    padding, by_frequency, sparse = options
    require(not (by_frequency or sparse), "its gradient is sparse or scaled by frequency")
    rows = indices.reshape([indices.count])
    cotangent = g[0].reshape([indices.count, weight.shape[1]])
    if padding != -1:
        cotangent = where(rows.eq(padding).unsqueeze(1), 0, cotangent)
    return derivatives.zeros(weight.shape, weight.dtype).index_add(0, rows, cotangent)


def check_index_within(index: Tensor, x: Tensor, *free_dims: int) -> None:
    """An index for gather or scatter has the rank of `x`, and is larger only along `free_dims`."""
    sizes = (without(at_least(tensor, 1).shape, *free_dims) for tensor in (index, x))
    fits = max(index.rank, 1) == max(x.rank, 1) and all_of(
        a <= b for a, b in zip(*sizes, strict=True)
    )
    message = "an index of shape {} does not suit a tensor of shape {}"
    check(fits | is_empty(index.shape), RuntimeError, message, list(index.shape), list(x.shape))


@op("aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor")
def gather(x: Tensor, dim: Size, index: Tensor, sparse_grad: bool = False) -> Tensor:
    dim = wrap_dim(dim, x.rank)
    if decided(index.count == 0):
        return compute(index.shape, lambda *_: const(0, x.dtype))
    check_index_type(index)
    require(max(index.rank, 1) == max(x.rank, 1) or index.count > 0, "its index may be empty")
    check_index_within(index, x, dim)
    source = at_least(x, 1)
    positions = checked_positions(index, source.shape[dim], RuntimeError)
    return compute(
        index.shape, lambda *point: source.at(*replaced(point, dim, position_at(positions, *point)))
    )


@derivatives.pullback("gather")
def _gather_pullback(*arguments: object) -> Any:
    require(not arguments[-1], "its gradient is sparse")
    return NotImplemented


@op("aten::take(Tensor self, Tensor index) -> Tensor")
def take(x: Tensor, index: Tensor) -> Tensor:
    check_index_type(index, (DType.INT64,))
    positions = checked_positions(index, x.count, IndexError, from_end=True)
    flat = copied_as(x, (x.count,))
    return compute(index.shape, lambda *point: flat.at(position_at(positions, *point)))


@op("aten::take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor")
def take_along_dim(x: Tensor, index: Tensor, dim: Size | None) -> Tensor:
    check_index_type(index, (DType.INT64,))
    if dim is None:
        return gather(x.view(-1), 0, index.view(-1))
    check(x.rank == index.rank, RuntimeError, "the index must have as many dims as the tensor")
    dim = wrap_dim(dim, x.rank)
    check_has_dim(x, dim)
    shape = broadcast_shapes(replaced(tensor.shape, dim, 1) for tensor in (x, index))
    x, index = (broadcast_to(y, replaced(shape, dim, y.shape[dim])) for y in (x, index))
    return gather(x, dim, index.remainder(x.shape[dim]))


@op("aten::masked_select(Tensor self, Tensor mask) -> Tensor")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    check(mask.dtype is BOOL, RuntimeError, "a mask cannot be of type {}", mask.dtype)
    shape = checked_shape(broadcast_shapes((x.shape, mask.shape)))
    source, found = broadcast_to(x, shape), true_positions(broadcast_to(mask, shape))
    return compute(found.shape, lambda i: source.at(*unravel(position_at(found, i), shape)))


@op("aten::nonzero(Tensor self) -> Tensor", "aten::argwhere")
def nonzero(x: Tensor) -> Tensor:
    found = true_positions(x)
    if x.rank == 0:
        return compute((found.count, 0), lambda *_: const(0))
    columns = [
        compute(found.shape, lambda i, dim=dim: unravel(position_at(found, i), x.shape)[dim])
        for dim in range(x.rank)
    ]
    return t(stack(columns, 0))


@op("aten::where(Tensor condition) -> Tensor[]", "aten::nonzero_numpy")
def nonzero_columns(x: Tensor) -> tuple[Tensor, ...]:
    columns: tuple[Tensor, ...] = nonzero(at_least(x, 1)).unbind(1)
    return columns


@op("aten::one_hot(Tensor self, int num_classes=-1) -> Tensor")
def one_hot(x: Tensor, classes: Size) -> Tensor:
    check_index_type(x, (DType.INT64,))
    message = "the number of classes cannot be inferred from an empty tensor"
    check((classes > 0) | (x.count > 0), RuntimeError, message)
    if decided(classes == -1) is not False:
        largest = read_scalar(minimum(reduce_over(Reduction.MAX, x.shape, x.at), MAX_SIZE))
        classes = pick(classes == -1, largest + 1, classes)
    labels = checked_positions(x, classes, RuntimeError)
    return compute(
        checked_shape((*x.shape, classes)),
        lambda *point: cast(position_at(labels, *point[:-1]).eq(point[-1]), DType.INT64),
    )


def repeated_positions(repeats: Tensor, total: Size | None) -> Tensor:
    """Each position, as often as `repeats` says there."""
    check(repeats.rank == 1, RuntimeError, "the repeats must have 1 dim, not {}", repeats.rank)
    check(repeats.dtype in INDEX_TYPES, NotImplementedError, "repeats must be int32 or int64")
    message = "a number of repeats is negative, or their total is too large"
    check_each(repeats.shape, lambda i: repeats.at(i) >= 0, RuntimeError, message)
    rough = reduce_over(Reduction.SUM, repeats.shape, lambda i: cast(repeats.at(i), DType.FLOAT64))
    check(read_scalar(rough) < MAX_SIZE, RuntimeError, message)
    count = total_length(repeats)
    if total is not None:
        message = "the repeats add up to {}, not {}"
        check((count == total) | (repeats.count == 0), RuntimeError, message, count, total)
    # Each position marks its start, the last one there winning, and a running maximum spreads it.
    marks = compute((count + 1,), lambda _: const(0, repeats.dtype))
    mark_starts(marks, repeats)
    return compute((count,), scan(marks, 0, maximum).at)


@op(
    "aten::repeat_interleave.self_int(Tensor self, int repeats, int? dim=None, *,"
    " int? output_size=None) -> Tensor"
)
def repeat_each(x: Tensor, repeats: Size, dim: Size | None, total: Size | None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, wrap_dim(dim, x.rank))
    size = x.size(dim)
    shape = checked_shape(replaced(x.shape, dim, size, repeats))
    length = size * shape[dim + 1]
    if total is not None:
        check(length == total, RuntimeError, "the repeats add up to {}, not {}", length, total)
    spread = x.restride(shape, replaced(x.strides, dim, x.strides[dim], 0))
    return copied_as(spread, replaced(x.shape, dim, length))


@op(
    "aten::repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *,"
    " int? output_size=None) -> Tensor"
)
def repeat_by_tensor(x: Tensor, repeats: Tensor, dim: Size | None, total: Size | None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    check(repeats.rank <= 1, RuntimeError, "the repeats must have at most 1 dim")
    return index_select(x, dim, repeated_positions(broadcast_to(repeats, (x.size(dim),)), total))


# Last, or it would take `x.repeat_interleave(2)` for a printed call with an `output_size`.
op("aten::repeat_interleave.Tensor(Tensor repeats, *, int? output_size=None) -> Tensor")(
    repeated_positions
)


derivatives.declare(
    "embedding gather index_select masked_select repeat_interleave take take_along_dim"
)
