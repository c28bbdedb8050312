"""Padding. Each mode is a concatenation, so that no index needs a test or a division."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

from lampwork.ir.expr import BOOL, Expr
from lampwork.ops import derivatives
from lampwork.ops.families.joining import joined
from lampwork.ops.families.views import window
from lampwork.ops.symbolic.emission import check, decided, fail, require
from lampwork.ops.symbolic.layout import Sizes, suggested_order
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import MAX_SIZE, Scalar, Size, all_of, same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced
from lampwork.ops.toolkit.arguments import checked_shape, element_of, known_size, larger
from lampwork.ops.toolkit.mutation import clone

# The borders before and after one dim of a tensor, given their widths.
Borders = Callable[[Tensor, int, Size, Size], tuple[Tensor, Tensor]]


def _sides(x: Tensor, pad: Sizes) -> Iterator[tuple[int, Size, Size]]:
    """Each padded dim, with its amounts before and after."""
    message = "a padding of {} does not suit a tensor with {} dims"
    check(len(pad) % 2 == 0 and len(pad) <= 2 * x.rank, RuntimeError, message, pad, x.rank)
    sane = all_of((amount >= -MAX_SIZE) & (amount <= MAX_SIZE) for amount in pad)
    check(sane, RuntimeError, "a padding of {} is too large", pad)
    return zip(range(x.rank)[::-1], pad[::2], pad[1::2], strict=False)


def _cropped(x: Tensor, dim: int, before: Size, after: Size) -> Tensor:
    """`x` less whatever negative amounts take away."""
    start = larger(-before, 0)
    length = x.shape[dim] - start - larger(-after, 0)
    message = "a padding of {} and {} removes more than a dim of size {} holds"
    check(length >= 0, RuntimeError, message, before, after, x.shape[dim])
    return window(x, dim, start, known_size(length))


def _bordered(x: Tensor, dim: int, before: Size, after: Size, borders: Borders) -> Tensor:
    before, after = larger(before, 0), larger(after, 0)
    if same(before, 0) and same(after, 0):
        return x
    checked_shape(replaced(x.shape, dim, before + x.shape[dim] + after))
    first, last = borders(x, dim, before, after)
    return joined([first, x, last], dim)


def _stretch(x: Tensor, dim: int, start: Size, length: Size, step: int) -> Tensor:
    strides = replaced(x.strides, dim, x.strides[dim] * step)
    return x.restride(replaced(x.shape, dim, length), strides, start * x.strides[dim])


@op("aten::constant_pad_nd(Tensor self, int[] pad, Scalar value=0) -> Tensor")
def constant_pad(x: Tensor, pad: Sizes, value: Scalar) -> Tensor:
    order, sides = suggested_order(x.shape, x.strides), list(_sides(x, pad))
    for side in sides:
        x = _cropped(x, *side)
    if decided(all_of(amount <= 0 for amount in pad)):
        return clone(x)
    element: Expr = element_of(value, x.dtype)

    def borders(x: Tensor, dim: int, *widths: Size) -> tuple[Tensor, Tensor]:
        first, last = (compute(replaced(x.shape, dim, n), lambda *_: element) for n in widths)
        return first, last

    for side in sides:
        x = _bordered(x, *side, borders)
    return compute(x.shape, x.at, order)


def _reflected(x: Tensor, dim: int, before: Size, after: Size) -> tuple[Tensor, Tensor]:
    size = x.shape[dim]
    message = "a dim of size {} is too short to reflect {} and {} elements"
    check((before < size) & (after < size), RuntimeError, message, size, before, after)
    return _stretch(x, dim, before, before, -1), _stretch(x, dim, size - 2, after, -1)


def _replicated(x: Tensor, dim: int, before: Size, after: Size) -> tuple[Tensor, Tensor]:
    return _stretch(x, dim, 0, before, 0), _stretch(x, dim, x.shape[dim] - 1, after, 0)


def _wrapped(x: Tensor, dim: int, before: Size, after: Size) -> tuple[Tensor, Tensor]:
    size = x.shape[dim]
    message = "a dim of size {} is too short to wrap {} and {} elements round"
    check((before <= size) & (after <= size), RuntimeError, message, size, before, after)
    return window(x, dim, size - before, before), window(x, dim, 0, after)


def _pad_from_edges(x: Tensor, pad: Sizes, count: int, borders: Borders) -> Tensor:
    message = "a padding of {} does not suit a tensor of shape {}"
    suits = len(pad) == 2 * count and x.rank - count in (1, 2)
    check(suits, RuntimeError, message, pad, list(x.shape))
    has_edges = all_of(size > 0 for size in x.shape[-count - 1 :])
    check(has_edges, RuntimeError, message, pad, list(x.shape))
    require(x.dtype is not BOOL, "it has no native form for torch.bool")
    order = suggested_order(x.shape, x.strides)
    for dim, before, after in _sides(x, pad):
        x = _cropped(_bordered(x, dim, before, after, borders), dim, before, after)
    check(sum(x.shape[-count:]) > 0, RuntimeError, "a padding of {} leaves nothing", pad)
    require(decided(prod(x.shape[-count:]) > 0) is not False, "it leaves an empty dim")
    return compute(x.shape, x.at, order)


def _define_edge_padding(name: str, count: int, borders: Borders) -> None:
    @op(f"aten::{name}_pad{count}d(Tensor self, int[{2 * count}] padding) -> Tensor")
    def pad_from_edges(x: Tensor, pad: Sizes) -> Tensor:
        return _pad_from_edges(x, pad, count, borders)


for _count in (1, 2, 3):
    _define_edge_padding("reflection", _count, _reflected)
    _define_edge_padding("replication", _count, _replicated)


@op("aten::_pad_circular(Tensor self, int[] pad) -> Tensor")
def circular_pad(x: Tensor, pad: Sizes) -> Tensor:
    message = "a padding of {} does not suit a tensor of shape {}"
    check(x.rank - len(pad) // 2 in (1, 2), RuntimeError, message, pad, list(x.shape))
    for side in _sides(x, pad):
        x = _bordered(_cropped(x, *side), *side, _wrapped)
    return compute(x.shape, x.at)


@op('aten::pad(Tensor self, int[] pad, str mode="constant", float? value=None) -> Tensor')
def pad_in_mode(x: Tensor, pad: Sizes, mode: str, value: Scalar | None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, pad, 0 if value is None else 1.0 * value)
    _sides(x, pad)
    check(value is None or value == 0, RuntimeError, "padding mode {!r} takes no value", mode)
    if mode not in ("reflect", "replicate", "circular"):
        fail(NotImplementedError, "there is no padding mode {!r}", mode)
    count = len(pad) // 2
    message = "padding mode {!r} cannot pad {} dims of {}"
    suits = 1 <= count <= 3 and x.rank - count in (1, 2)
    check(suits, NotImplementedError, message, mode, count, x.rank)
    if mode == "circular":
        return circular_pad(x, pad)
    return _pad_from_edges(x, pad, count, _reflected if mode == "reflect" else _replicated)


derivatives.declare("""
_pad_circular constant_pad_nd pad reflection_pad1d reflection_pad2d reflection_pad3d
replication_pad1d replication_pad2d replication_pad3d
""")
