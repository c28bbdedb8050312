"""Views that reorder, add, drop or shorten dims. Each is only a change of sizes and strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lampwork.ir.expr import as_expr
from lampwork.ir.expr.buffers import Origin
from lampwork.ir.kinds import Kind
from lampwork.ir.schema import parse_schema
from lampwork.ops import derivatives
from lampwork.ops.symbolic.emission import check, proven, require
from lampwork.ops.symbolic.layout import Sizes, is_dense
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import (
    Size,
    all_of,
    check_no_overflow,
    choose,
    greatest,
    least,
    same,
)
from lampwork.ops.symbolic.table import Definition, op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim, wrap_dims
from lampwork.ops.toolkit.arguments import (
    checked_position,
    checked_shape,
    clamped_bound,
    is_empty,
    known_size,
    larger,
    pick,
    smaller,
    without,
)
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to


def view_op(signature: str, *aliases: str) -> Callable[[Definition], Definition]:
    """Define a view, and derive `name_copy`, which gives the same elements in new memory."""
    name = parse_schema(signature).name

    def define(function: Definition) -> Definition:
        def copying(*arguments: object) -> Any:
            result = function(*arguments)
            if isinstance(result, Tensor):
                return compute(result.shape, result.at)
            return tuple(compute(part.shape, part.at) for part in result)

        op(signature.replace(name, f"{name}_copy").replace("(a)", ""))(copying)
        return op(signature, *aliases)(function)

    return define


def window(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    """A stretch of one dim, which the caller knows to be in range."""
    return x.restride(replaced(x.shape, dim, length), x.strides, start * x.strides[dim])


def in_order(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The view that has just these dims of `x`."""
    return x.restride((x.shape[dim] for dim in dims), (x.strides[dim] for dim in dims))


@view_op("aten::alias(Tensor(a) self) -> Tensor(a)")
def alias(x: Tensor) -> Tensor:
    return x.restride(x.shape, x.strides)


@view_op("aten::detach(Tensor(a) self) -> Tensor(a)", Kind.DATA)
def detach(x: Tensor) -> Tensor:
    return x.restride(x.shape, x.strides, detach=True)


@view_op(
    "aten::as_strided(Tensor(a) self, int[] size, int[] stride, int? storage_offset=None)"
    " -> Tensor(a)"
)
def as_strided(x: Tensor, sizes: Sizes, strides: Sizes, offset: Size | None) -> Tensor:
    """Of the caller's storage, only the part that an argument covers is known."""
    check(len(sizes) == len(strides), RuntimeError, "each size needs one stride")
    buffer, shape = x.buffer, checked_shape(sizes)
    whole = Tensor.of(buffer)
    is_known = buffer.origin is not Origin.REFERENCE and is_dense(whole.shape, whole.strides)
    require(is_known, "it may reach memory that the tensor does not cover")
    require(offset is None, "where its storage begins is not known")
    check(all_of(step >= 0 for step in strides), RuntimeError, "strides cannot be negative")
    reach: Any = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    check_no_overflow(as_expr(x.offset + reach))
    is_inside = (x.offset + reach < whole.count) | is_empty(shape)
    require(is_inside, "it reaches memory that the tensor does not cover")
    return x.restride(shape, map(known_size, strides))


@view_op("aten::permute(Tensor(a) self, int[] dims) -> Tensor(a)")
def permute(x: Tensor, dims: Sizes) -> Tensor:
    message = "{} is not an order of the dims of a tensor of shape {}"
    check(len(dims) == x.rank, RuntimeError, message, dims, list(x.shape))
    return in_order(x, wrap_dims(dims, x.rank))


@op("aten::swapaxes(Tensor(a) self, int axis0, int axis1) -> Tensor(a)")
@view_op("aten::transpose(Tensor(a) self, int dim0, int dim1) -> Tensor(a)", "aten::swapdims")
def transpose(x: Tensor, dim0: Size, dim1: Size) -> Tensor:
    a, b = wrap_dim(dim0, x.rank), wrap_dim(dim1, x.rank)
    return in_order(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.rank)])


@view_op("aten::t(Tensor(a) self) -> Tensor(a)")
def t(x: Tensor) -> Tensor:
    check(x.rank <= 2, RuntimeError, "t() takes at most 2 dims, not {}", x.rank)
    return reverse_dims(x)


@op("aten::numpy_T(Tensor(a) self) -> Tensor(a)")
def reverse_dims(x: Tensor) -> Tensor:
    return in_order(x, range(x.rank)[::-1])


@op("aten::mT(Tensor(a) self) -> Tensor(a)", "aten::mH", "aten::adjoint")
def transpose_matrices(x: Tensor) -> Tensor:
    check(x.rank != 1, RuntimeError, "a tensor with 1 dim holds no matrices to transpose")
    return transpose(x, -2, -1) if x.rank else x


@op("aten::matrix_H(Tensor(a) self) -> Tensor(a)")
def transpose_matrix(x: Tensor) -> Tensor:
    check(x.rank <= 2, RuntimeError, "H takes a matrix, not a tensor with {} dims", x.rank)
    return transpose_matrices(x)


@op(
    "aten::movedim(Tensor(a) self, int[1] source, int[1] destination) -> Tensor(a)",
    "aten::moveaxis",
)
def movedim(x: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    message = "dims {} cannot be moved to {}"
    check(len(source) == len(destination), RuntimeError, message, source, destination)
    moved = dict(zip(wrap_dims(destination, x.rank), wrap_dims(source, x.rank), strict=True))
    rest = (dim for dim in range(x.rank) if dim not in moved.values())
    return in_order(x, [moved[dim] if dim in moved else next(rest) for dim in range(x.rank)])


@view_op("aten::unsqueeze(Tensor(a) self, int dim) -> Tensor(a)")
def unsqueeze(x: Tensor, dim: Size) -> Tensor:
    at = wrap_dim(dim, x.rank + 1)
    stride = x.shape[at] * x.strides[at] if at < x.rank else 1
    return x.restride((*x.shape[:at], 1, *x.shape[at:]), (*x.strides[:at], stride, *x.strides[at:]))


@view_op("aten::squeeze.dims(Tensor(a) self, int[1] dim) -> Tensor(a)")
def squeeze(x: Tensor, dims: Sizes) -> Tensor:
    chosen = wrap_dims(dims, x.rank)
    return in_order(x, [dim for dim in range(x.rank) if not (dim in chosen and x.shape[dim] == 1)])


@view_op("aten::squeeze(Tensor(a) self) -> Tensor(a)")
def squeeze_all(x: Tensor) -> Tensor:
    return squeeze(x, range(x.rank))


@op("aten::broadcast_to(Tensor(a) self, int[] size) -> Tensor(a)")
@view_op("aten::expand(Tensor(a) self, int[] size, *, bool implicit=False) -> Tensor(a)")
def expand(x: Tensor, sizes: Sizes, implicit: bool = False) -> Tensor:
    added = len(sizes) - x.rank
    message = "a tensor of shape {} cannot be expanded to {}"
    check(added >= 0, RuntimeError, message, list(x.shape), sizes)
    kept = [pick(size == -1, own, size) for own, size in zip(x.shape, sizes[added:], strict=True)]
    return broadcast_to(x, checked_shape([*sizes[:added], *kept]))


@op("aten::expand_as(Tensor(a) self, Tensor other) -> Tensor(a)")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return broadcast_to(x, other.shape)


@op("aten::broadcast_tensors(Tensor(a)[] tensors) -> Tensor(a)[]")
def broadcast_tensors(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    shape = broadcast_shapes(x.shape for x in tensors)
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in tensors)


@view_op("aten::select(Tensor(a) self, int dim, int index) -> Tensor(a)")
def select(x: Tensor, dim: Size, index: Size) -> Tensor:
    check(x.rank > 0, IndexError, "a tensor with no dims cannot be indexed")
    dim = wrap_dim(dim, x.rank)
    shift = checked_position(index, x.shape[dim], dim) * x.strides[dim]
    return x.restride(without(x.shape, dim), without(x.strides, dim), shift)


def _checked_step(step: Size, size: Size) -> Size:
    check(step > 0, RuntimeError, "a step must be positive, not {}", step)
    # A step past the end is never taken, but its product with a stride could overflow.
    return step if proven(step <= 1 << 14) else least(greatest(step, 1), greatest(size, 1))


@view_op(
    "aten::slice(Tensor(a) self, int dim=0, int? start=None, int? end=None, int step=1)"
    " -> Tensor(a)"
)
def slice_dim(x: Tensor, dim: Size, start: Size | None, end: Size | None, step: Size) -> Tensor:
    check(x.rank > 0, IndexError, "a tensor with no dims cannot be sliced")
    dim = wrap_dim(dim, x.rank)
    size, stride = x.shape[dim], x.strides[dim]
    step = _checked_step(step, size)
    first = 0 if start is None else clamped_bound(start, size)
    last = size if end is None else clamped_bound(end, size)
    # Unclamped, `x[1:]` and `x[:-1]` have lengths that are seen to be equal.
    skipped = first if start is None or as_expr(start).low < 0 else start
    span = larger(last - skipped, 0)
    length = span if same(step, 1) else (span + step - 1) // step
    shape, strides = replaced(x.shape, dim, length), replaced(x.strides, dim, stride * step)
    return x.restride(shape, strides, first * stride)


@op("aten::narrow(Tensor(a) self, int dim, int start, int length) -> Tensor(a)")
def narrow(x: Tensor, dim: Size, start: Size, length: Size) -> Tensor:
    check(x.rank > 0, RuntimeError, "a tensor with no dims cannot be narrowed")
    check(length >= 0, RuntimeError, "a length cannot be negative, as {} is", length)
    dim = wrap_dim(dim, x.rank)
    size = x.shape[dim]
    message = "{} elements from {} on do not lie within a dim of size {}"
    check((-size <= start) & (start <= size), IndexError, message, length, start, size)
    first = choose(start < 0, start + size, start)
    length = known_size(length)  # Before the check, so that what it proves is about the new size.
    check(length <= size - first, RuntimeError, message, length, start, size)
    return window(x, dim, first, length)


@op("aten::narrow_copy(Tensor self, int dim, int start, int length) -> Tensor")
def narrow_copy(x: Tensor, dim: Size, start: Size, length: Size) -> Tensor:
    message = "dim {} is out of range for a tensor with {} dims"
    check(dim < x.rank, RuntimeError, message, dim, x.rank)
    part = narrow(x, dim, start, length)
    return compute(part.shape, part.at)


@op("aten::narrow.Tensor(Tensor(a) self, int dim, Tensor start, int length) -> Tensor(a)")
def narrow_from_tensor(x: Tensor, dim: Size, start: Tensor, length: Size) -> Tensor:
    is_index = start.rank == 0 and start.dtype.is_integer
    check(is_index, RuntimeError, "the start must be an integer tensor with no dims")
    return narrow(x, dim, start.item(), length)


@op("aten::linalg_diagonal(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)")
@view_op("aten::diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)")
def diagonal(x: Tensor, offset: Size, dim1: Size, dim2: Size) -> Tensor:
    a, b = wrap_dims((dim1, dim2), x.rank)
    rows, columns = x.shape[a], x.shape[b]
    row, column = -larger(least(offset, 0), -rows), smaller(greatest(offset, 0), columns)
    length = known_size(least(rows - row, columns - column))
    shift = choose(length > 0, row * x.strides[a] + column * x.strides[b], 0)
    stride = x.strides[a] + x.strides[b]
    return x.restride((*without(x.shape, a, b), length), (*without(x.strides, a, b), stride), shift)


@view_op("aten::unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)")
def unfold(x: Tensor, dim: Size, size: Size, step: Size) -> Tensor:
    dim = wrap_dim(dim, x.rank)
    length, stride = (x.shape[dim], x.strides[dim]) if x.rank else (1, 1)
    message = "windows of size {} do not fit a dim of size {}"
    check((size >= 0) & (size <= length), RuntimeError, message, size, length)
    step = _checked_step(step, length + 1)
    if x.rank == 0:
        return x.restride((known_size(size),), (1,))
    shape = checked_shape((*replaced(x.shape, dim, (length - size) // step + 1), size))
    return x.restride(shape, (*replaced(x.strides, dim, stride * step), stride))


derivatives.declare("""
adjoint alias alias_copy broadcast_tensors broadcast_to diagonal diagonal_copy expand expand_copy
linalg_diagonal mH mT matrix_H moveaxis movedim narrow narrow_copy numpy_T permute permute_copy
select select_copy slice slice_copy squeeze squeeze_copy swapaxes swapdims t t_copy transpose
transpose_copy unfold unfold_copy unsqueeze unsqueeze_copy
""")
derivatives.declare("expand_as", by_first_only=True)
derivatives.declare("detach detach_copy prim::data", is_constant=True)
