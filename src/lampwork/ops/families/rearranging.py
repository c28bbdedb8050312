"""Copies with the elements moved, repeated or blanked by their position."""

from __future__ import annotations

import operator

from lampwork.ir.expr import Expr, const, select
from lampwork.ops import derivatives
from lampwork.ops.families.factories import filled
from lampwork.ops.families.joining import cat
from lampwork.ops.families.reshaping import copied_as
from lampwork.ops.families.views import diagonal, in_order, transpose, window
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.layout import Sizes, dense_strides, preserved_order, suggested_order
from lampwork.ops.symbolic.primitives import compute, store
from lampwork.ops.symbolic.scalars import MAX_SIZE, Scalar, Size, all_of, greatest, least
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dim, wrap_dims
from lampwork.ops.toolkit.arguments import checked_shape, larger
from lampwork.ops.toolkit.mutation import clone, op_with_in_place
from lampwork.ops.toolkit.promotion import broadcast_to


@op("aten::flip(Tensor self, int[] dims) -> Tensor")
def flip(x: Tensor, dims: Sizes) -> Tensor:
    flipped = wrap_dims(dims, x.rank)

    def element(*point: Expr) -> Expr:
        return x.at(
            *(-1 - i + x.shape[dim] if dim in flipped else i for dim, i in enumerate(point))
        )

    return compute(x.shape, element, preserved_order(x.shape, x.strides))


@op("aten::flipud(Tensor self) -> Tensor")
def flipud(x: Tensor) -> Tensor:
    check(x.rank >= 1, RuntimeError, "flipud takes a tensor with at least 1 dim")
    return flip(x, [0])


@op("aten::fliplr(Tensor self) -> Tensor")
def fliplr(x: Tensor) -> Tensor:
    check(x.rank >= 2, RuntimeError, "fliplr takes a tensor with at least 2 dims")
    return flip(x, [1])


@op("aten::rot90(Tensor self, int k=1, int[] dims=[0,1]) -> Tensor")
def rot90(x: Tensor, turns: Size, dims: Sizes) -> Tensor:
    plane = len(dims) == 2 and x.rank >= 2 and all(-x.rank <= dim < x.rank for dim in dims)
    check(plane, RuntimeError, "dims {} are no plane of a tensor with {} dims", dims, x.rank)
    a, b = wrap_dims(dims, x.rank)
    match operator.index(turns % 4):
        case 0:
            return compute(x.shape, x.at)
        case 2:
            return flip(x, dims)
        case odd:
            return transpose(flip(x, [b if odd == 1 else a]), a, b)


@op("aten::roll(Tensor self, int[1] shifts, int[1] dims=[]) -> Tensor")
def roll(x: Tensor, shifts: Sizes, dims: Sizes) -> Tensor:
    if len(shifts) == 1 and not dims:
        return roll(copied_as(x, (x.count,)), shifts, [0]).restride(x.shape, dense_strides(x.shape))
    message = "shifts {} do not match dims {}"
    check(len(shifts) == len(dims) > 0, RuntimeError, message, shifts, dims)
    if decided(x.count == 0):
        return clone(x)
    for shift, dim in zip(shifts, dims, strict=True):
        size, dim = x.size(dim), wrap_dim(dim, x.rank)
        moved = shift % greatest(size, 1)
        stays = larger(size - moved, 0)
        x = cat([window(x, dim, stays, moved), window(x, dim, 0, stays)], dim)
    return x


def _define_shift(name: str, rounding: int) -> None:
    @op(f"aten::fft_{name}(Tensor self, int[1]? dim=None) -> Tensor")
    def shift(x: Tensor, dims: Sizes | None) -> Tensor:
        dims = range(x.rank) if dims is None else dims
        return roll(x, [(x.size(dim) + rounding) // 2 for dim in dims], list(dims))


_define_shift("fftshift", 0)
_define_shift("ifftshift", 1)


@op("aten::repeat(Tensor self, int[] repeats) -> Tensor")
def repeat(x: Tensor, repeats: Sizes) -> Tensor:
    added = len(repeats) - x.rank
    check(added >= 0, RuntimeError, "repeats {} are too few for {} dims", repeats, x.rank)
    x = broadcast_to(x, (*[1] * added, *x.shape))
    sizes = checked_shape([size for pair in zip(repeats, x.shape, strict=True) for size in pair])
    spread = x.restride(sizes, (step for stride in x.strides for step in (0, stride)))
    return copied_as(spread, [a * b for a, b in zip(sizes[::2], sizes[1::2], strict=True)])


@op("aten::tile(Tensor self, int[] dims) -> Tensor")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    return repeat(x, [*[1] * (x.rank - len(repeats)), *repeats])


def _triangle(x: Tensor, offset: Size, lower: bool) -> Tensor:
    check(x.rank >= 2, RuntimeError, "a tensor with {} dims has no triangle", x.rank)

    def element(*point: Expr) -> Expr:
        above = point[-1] - point[-2]
        kept = above <= offset if lower else above >= offset
        return select(kept, x.at(*point), const(0, x.dtype))

    return compute(x.shape, element)


@op_with_in_place("aten::tril(Tensor self, int diagonal=0) -> Tensor")
def tril(x: Tensor, offset: Size) -> Tensor:
    return _triangle(x, offset, lower=True)


@op_with_in_place("aten::triu(Tensor self, int diagonal=0) -> Tensor")
def triu(x: Tensor, offset: Size) -> Tensor:
    return _triangle(x, offset, lower=False)


@op("aten::diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor")
def diag_embed(x: Tensor, offset: Size, dim1: Size = -2, dim2: Size = -1) -> Tensor:
    dims = wrap_dims((dim1, dim2), x.rank + 1)
    check((offset >= -MAX_SIZE) & (offset <= MAX_SIZE), RuntimeError, "the offset is too large")
    shape = list(x.shape[:-1])
    for dim in sorted(dims):
        shape.insert(dim, x.size(-1) + abs(offset))
    result = filled(checked_shape(shape), 0, x.dtype)
    store(diagonal(result, offset, dim1, dim2), x)
    return result


@op("aten::diag(Tensor self, int diagonal=0) -> Tensor")
def diag(x: Tensor, offset: Size) -> Tensor:
    check(x.rank in (1, 2), RuntimeError, "diag takes 1 or 2 dims, not {}", x.rank)
    return diag_embed(x, offset) if x.rank == 1 else clone(diagonal(x, offset, 0, 1))


@op("aten::fill_diagonal_(Tensor(a!) self, Scalar fill_value, bool wrap=False) -> Tensor(a!)")
def fill_diagonal_(x: Tensor, value: Scalar, wraps: bool) -> Tensor:
    require(not wraps, "it has no native form that wraps")
    fits = x.rank == 2 or (x.rank > 2 and all_of(size == x.shape[0] for size in x.shape))
    check(fits, RuntimeError, "a tensor of shape {} has no main diagonal", list(x.shape))
    x.restride((least(*x.shape[:2]),), (sum(x.strides),)).fill_(value)
    return x


@op("aten::diagflat(Tensor self, int offset=0) -> Tensor")
def diagflat(x: Tensor, offset: Size) -> Tensor:
    return diag_embed(copied_as(x, (x.count,)), offset)


def _regrouped(x: Tensor, split: Sizes, order: tuple[int, ...], merged: Sizes) -> Tensor:
    """Split the last three dims, reorder the parts, and merge them again."""
    batch = x.rank - 3
    parts = copied_as(x, checked_shape((*x.shape[:batch], *split)))
    moved = in_order(parts, (*range(batch), *(batch + dim for dim in order)))
    result = copied_as(moved, (*x.shape[:batch], *merged))
    return compute(result.shape, result.at, suggested_order(x.shape, x.strides))


def _image_shape(x: Tensor, factor: Size) -> tuple[Size, ...]:
    check(x.rank >= 3, RuntimeError, "an image needs at least 3 dims, not {}", x.rank)
    check((factor > 0) & (factor < 1 << 24), RuntimeError, "the factor cannot be {}", factor)
    return x.shape[-3:]


@op("aten::pixel_shuffle(Tensor self, int upscale_factor) -> Tensor")
def pixel_shuffle(x: Tensor, factor: Size) -> Tensor:
    channels, height, width = _image_shape(x, factor)
    area = factor * factor
    check(channels % area == 0, RuntimeError, "{} channels are no multiple of {}", channels, area)
    split = (channels // area, factor, factor, height, width)
    return _regrouped(x, split, (0, 3, 1, 4, 2), (split[0], height * factor, width * factor))


@op("aten::pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor")
def pixel_unshuffle(x: Tensor, factor: Size) -> Tensor:
    channels, height, width = _image_shape(x, factor)
    divides = (height % factor == 0) & (width % factor == 0)
    check(divides, RuntimeError, "{} does not divide an image of {} by {}", factor, height, width)
    require(x.count > 0, "its tensor is empty")
    split = (channels, height // factor, factor, width // factor, factor)
    return _regrouped(x, split, (0, 2, 4, 1, 3), (channels * factor * factor, split[1], split[3]))


@op("aten::channel_shuffle(Tensor self, int groups) -> Tensor")
def channel_shuffle(x: Tensor, groups: Size) -> Tensor:
    check(x.rank > 2, RuntimeError, "channel_shuffle needs at least 3 dims, not {}", x.rank)
    divides = (groups > 0) & (x.shape[1] % greatest(groups, 1) == 0)
    check(divides, RuntimeError, "{} channels do not form {} groups", x.shape[1], groups)
    require(x.count > 0, "its tensor is empty")
    result = copied_as(transpose(x.unflatten(1, (groups, -1)), 1, 2), x.shape)
    return compute(x.shape, result.at, suggested_order(x.shape, x.strides))


derivatives.declare("""
channel_shuffle diag diag_embed diagflat fft_fftshift fft_ifftshift flip fliplr flipud pixel_shuffle
pixel_unshuffle repeat roll rot90 tile tril triu
""")
