"""Taking a tensor apart along one dim, into views."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.views import select, slice_dim, view_op, window
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import Sizes
from lampwork.ops.symbolic.primitives import concatenate
from lampwork.ops.symbolic.scalars import Size, greatest
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dim
from lampwork.ops.toolkit.arguments import known_size

# Taking a tensor apart into more pieces than this is left to torch: each piece costs code.
_MOST_PIECES = 1024


def _split_dim(x: Tensor, dim: Size) -> int:
    check(x.rank > 0, RuntimeError, "a tensor with no dims cannot be split")
    return wrap_dim(dim, x.rank)


def _piece_count(count: Size) -> int:
    require(count <= _MOST_PIECES, f"it makes more than {_MOST_PIECES} tensors")
    return operator.index(count)


def _pieces(x: Tensor, dim: int, lengths: Sizes) -> tuple[Tensor, ...]:
    pieces: list[Tensor] = []
    start: Size = 0
    for length in lengths:
        pieces.append(window(x, dim, start, known_size(length)))
        start = start + length
    return tuple(pieces)


@view_op("aten::unbind(Tensor(a) self, int dim=0) -> Tensor(a)[]")
def unbind(x: Tensor, dim: Size) -> tuple[Tensor, ...]:
    return tuple(select(x, dim, index) for index in range(_piece_count(x.size(dim))))


@derivatives.pullback("unbind")
def _unbind_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size) -> Tensor:
    lifted = [None if own is None else own.unsqueeze(dim) for own in g]
    return _split_pullback(lifted, [part.unsqueeze(dim) for part in y], x, None, dim)


@view_op(
    "aten::split(Tensor(a) self, int split_size, int dim=0) -> Tensor(a)[]", "aten::unsafe_split"
)
def split(x: Tensor, length: Size, dim: Size) -> tuple[Tensor, ...]:
    dim = _split_dim(x, dim)
    size = x.shape[dim]
    message = "a dim of size {} cannot be split into pieces of size {}"
    check((length > 0) | ((length == 0) & (size == 0)), RuntimeError, message, size, length)
    whole = _piece_count(greatest((size - 1) // greatest(length, 1), 0))
    return _pieces(x, dim, [*[length] * whole, size - whole * length])


@op("aten::split.sizes(Tensor(a) self, int[] split_size, int dim=0) -> Tensor(a)[]")
@view_op(
    "aten::split_with_sizes(Tensor(a) self, int[] split_sizes, int dim=0) -> Tensor(a)[]",
    "aten::unsafe_split_with_sizes",
)
def split_with_sizes(x: Tensor, lengths: Sizes, dim: Size) -> tuple[Tensor, ...]:
    dim = _split_dim(x, dim)
    size = x.shape[dim]
    _piece_count(len(lengths))
    message = "a dim of size {} cannot be split into pieces of sizes {}"
    for length in lengths:
        check((length >= 0) & (length <= size), RuntimeError, message, size, lengths)
    check(sum(lengths) == size, RuntimeError, message, size, lengths)
    return _pieces(x, dim, lengths)


@op("aten::chunk(Tensor(a) self, int chunks, int dim=0) -> Tensor(a)[]", "aten::unsafe_chunk")
def chunk(x: Tensor, chunks: Size, dim: Size) -> tuple[Tensor, ...]:
    dim = _split_dim(x, dim)
    check(chunks > 0, RuntimeError, "a tensor cannot be split into {} chunks", chunks)
    size = x.shape[dim]
    if size == 0:
        return _pieces(x, dim, [0] * _piece_count(chunks))
    return split(x, (size - 1) // chunks + 1, dim)


@derivatives.pullback("chunk unsafe_chunk split unsafe_split split_with_sizes")
def _split_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, _: object, dim: Size) -> Tensor:
    pairs = zip(g, y, strict=True)
    parts = [derivatives.zeros(part.shape, x.dtype) if own is None else own for own, part in pairs]
    return concatenate(parts, wrap_dim(dim, x.rank))


@op("aten::tensor_split(Tensor(a) self, int sections, int dim=0) -> Tensor(a)[]")
def split_evenly(x: Tensor, sections: Size, dim: Size) -> tuple[Tensor, ...]:
    dim = _split_dim(x, dim)
    check(sections > 0, RuntimeError, "a tensor cannot be split into {} sections", sections)
    size, count = x.shape[dim], _piece_count(sections)
    return _pieces(x, dim, [(size + count - 1 - piece) // count for piece in range(count)])


@op("aten::tensor_split.indices(Tensor(a) self, int[] indices, int dim=0) -> Tensor(a)[]")
def split_at(x: Tensor, indices: Sizes, dim: Size) -> tuple[Tensor, ...]:
    dim = _split_dim(x, dim)
    _piece_count(len(indices))
    bounds = zip((None, *indices), (*indices, None), strict=True)
    return tuple(slice_dim(x, dim, start, end, 1) for start, end in bounds)


@op(
    "aten::tensor_split.tensor_indices_or_sections(Tensor(a) self,"
    " Tensor tensor_indices_or_sections, int dim=0) -> Tensor(a)[]"
)
def split_at_tensor(x: Tensor, indices: Tensor, dim: Size) -> tuple[Tensor, ...]:
    require(indices.rank == 1, "the number of its results depends on data")
    require(indices.dtype.is_integer and indices.dtype.itemsize == 8, "its indices are not int64")
    return split_at(x, [index.item() for index in unbind(indices, 0)], dim)


def _define_split(name: str, dim: int, least_rank: int) -> None:
    def dim_of(x: Tensor) -> int:
        message = "{} takes a tensor with at least {} dims, not {}"
        check(x.rank >= least_rank, RuntimeError, message, name, least_rank, x.rank)
        return min(dim, x.rank - 1)

    @op(f"aten::{name}(Tensor(a) self, int sections) -> Tensor(a)[]")
    def into_sections(x: Tensor, sections: Size) -> tuple[Tensor, ...]:
        size = x.shape[dim_of(x)]
        message = "a dim of size {} cannot be split into {} equal sections"
        check(size % greatest(sections, 1) == 0, RuntimeError, message, size, sections)
        return split_evenly(x, sections, dim_of(x))

    @op(f"aten::{name}.array(Tensor(a) self, int[] indices) -> Tensor(a)[]")
    def at_indices(x: Tensor, indices: Sizes) -> tuple[Tensor, ...]:
        return split_at(x, indices, dim_of(x))


_define_split("vsplit", 0, 2)
_define_split("hsplit", 1, 1)
_define_split("dsplit", 2, 3)


derivatives.declare("""
chunk dsplit hsplit split split_copy split_with_sizes split_with_sizes_copy tensor_split unbind
unbind_copy unsafe_chunk unsafe_split unsafe_split_with_sizes vsplit
""")
