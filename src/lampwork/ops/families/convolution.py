"""Convolutions in one to three dims, and the moves between images and columns of patches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from lampwork.ir.expr import TRUE, Expr, Reduction, cast, maximum, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.families.matmul import product_type, wide_at
from lampwork.ops.families.reduced_precision import reduced_convolution
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import Order, Sizes, channels_last, row_major, typical
from lampwork.ops.symbolic.primitives import compute, prefer_layout, reduce_over
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import checked_shape
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.products import FEWEST_CHANNELS, convolution_sums, grouped, groups_last
from lampwork.ops.toolkit.promotion import check_shape, floating_type, working_type
from lampwork.ops.toolkit.windows import Window, image_order, patches, per_dim, windows_of


def _result_order(x: Tensor, weight: Tensor) -> Order:
    if x.rank == 3:
        return image_order(weight)
    if all(image_order(t) == row_major(x.rank) for t in (x, weight)):
        return row_major(x.rank)
    require(x.rank == 4, "the layout of eager's result depends on the library that it picks")
    return channels_last(4)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: Size
) -> Tensor:
    check_shape("the input's channels", x.shape[1:2], [weight.shape[1] * groups])
    order = _result_order(x, weight)

    def finished(total: Expr, channel: Expr) -> Expr:
        return cast(total if bias is None else total + wide_at(bias, channel), x.dtype)

    working = working_type(x.dtype)
    if (sums := reduced_convolution(x, weight, windows, groups)) is not None:
        return compute(sums.shape, lambda *i: finished(cast(sums.at(*i), working), i[1]), order)
    return convolution_sums(x, weight, windows, groups, working, finished, order)


def _overlap_and_add(columns: Tensor, windows: Sequence[Window], sizes: Sizes) -> Tensor:
    """The transpose of `patches`: each element is the sum of the taps that land on it."""
    lead = columns.rank - 2 * len(windows)
    counts = columns.shape[lead : lead + len(windows)]

    def element(*i: Expr) -> Expr:
        def term(*earlier: Expr) -> Expr:
            lands, positions, taps = TRUE, [], []
            for window, count, index, back in zip(windows, counts, i[lead:], earlier, strict=True):
                position = (index + window.before) // window.stride - back
                offset = (index + window.before) % window.stride + back * window.stride
                lands &= (position >= 0) & (position < count) & (offset < window.span)
                lands &= (offset % window.dilation).eq(0)
                positions.append(minimum(maximum(position, 0), count - 1))
                taps.append(minimum(offset // window.dilation, window.taps - 1))
            return select(lands, wide_at(columns, *i[:lead], *positions, *taps), 0)

        return reduce_over(Reduction.SUM, [(w.span - 1) // w.stride + 1 for w in windows], term)

    return compute(checked_shape([*columns.shape[:lead], *sizes]), element)


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    windows: Sequence[Window],
    groups: Size,
    extra: Sizes,
) -> Tensor:
    check_shape("the input's channels", x.shape[1:2], weight.shape[:1])
    rank, sizes = len(windows), []
    for window, size, more in zip(windows, x.shape[2:], extra, strict=True):
        fits = (more < window.stride) | (more < window.dilation)
        require(fits, "its output padding is not less than its stride or its dilation")
        sizes.append((size - 1) * window.stride + window.span - 2 * window.before + more)
        require(sizes[-1] > 0, "its padding leaves no output")
    inputs, filters = grouped(x, 1, groups), grouped(weight, 0, groups)

    def contribution(n: Expr, group: Expr, channel: Expr, *rest: Expr) -> Expr:
        def term(source: Expr) -> Expr:
            value = wide_at(inputs, n, group, source, *rest[:rank])
            return value * wide_at(filters, group, source, channel, *rest[rank:])

        return reduce_over(Reduction.DOT, inputs.shape[2:3], term)

    shape = (x.shape[0], groups, weight.shape[1], *x.shape[2:], *weight.shape[2:])
    columns, by_channel = compute(shape, contribution), typical(weight.shape[1]) >= FEWEST_CHANNELS
    prefer_layout(columns, groups_last(columns.rank) if by_channel else ())
    result = _overlap_and_add(columns, windows, sizes)
    result = prefer_layout(result, groups_last(result.rank) if by_channel else ()).flatten(1, 2)
    if bias is not None:
        result = result + bias.view([-1, *[1] * rank])
    return converted(result, x.dtype, _result_order(x, weight))


def windows_for(
    weight: Tensor, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[Window]:
    margins = [0] if isinstance(padding, str) else padding
    windows = windows_of(weight.rank - 2, weight.shape[2:], stride, margins, dilation)
    if padding == "same":
        check(all(w.stride == 1 for w in windows), RuntimeError, "padding='same' needs stride 1")
        windows = [replace(w, before=(w.span - 1) // 2, after=w.span // 2) for w in windows]
    elif isinstance(padding, str):
        check(padding == "valid", RuntimeError, "there is no padding {!r}", padding)
    return windows


_GENERAL = (
    "Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,"
    " bool transposed, int[] output_padding, int groups"
)


@op(f"aten::convolution({_GENERAL}) -> Tensor")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
) -> Tensor:
    if x.dtype is not weight.dtype:
        require(x.count != 0 and weight.count != 0, "eager takes mixed dtypes if one is empty")
    (floating_type if transposed else product_type)(x, weight)
    require(bias is None or bias.dtype is x.dtype, "its bias has another dtype")
    message = "an input of shape {} cannot be convolved with a weight of shape {}"
    check(3 <= x.rank == weight.rank <= 5, RuntimeError, message, [*x.shape], [*weight.shape])
    check(groups > 0, RuntimeError, "groups must be positive, but is {}", groups)
    require(x.shape[1] * weight.count != 0, "it has no channels or no taps")
    has_extent = (prod(x.shape[2:]) != 0) | (x.shape[0] == 0)
    check(has_extent, RuntimeError, "an input of shape {} is empty", list(x.shape))
    if bias is not None:
        channels = weight.shape[1] * groups if transposed else weight.shape[0]
        check_shape("the bias", bias.shape, [channels])
    windows = windows_for(weight, stride, padding, dilation)
    require(x.dtype.is_floating or all(w.dilation == 1 for w in windows), "it dilates integers")
    if transposed:
        extra = per_dim("output_padding", output_padding, len(windows), 0)
        return convolve_transposed(x, weight, bias, windows, groups, extra)
    return convolve(x, weight, bias, windows, groups)


@op(
    f"aten::_convolution({_GENERAL}, bool benchmark, bool deterministic, bool cudnn_enabled,"
    " bool allow_tf32=True) -> Tensor"
)
def convolution_with_gpu_options(*arguments: Any) -> Tensor:
    return convolution(*arguments[:-4])


def _with_optional_batch(rank: int, transposed: bool, x: Tensor, *arguments: object) -> Tensor:
    rest = in_general_form(transposed, *arguments)
    message = "a convolution in {} dims cannot take an input of shape {}"
    check(x.rank - rank in (1, 2), RuntimeError, message, rank, list(x.shape))
    return (
        convolution(x, *rest)
        if x.rank == rank + 2
        else convolution(x.unsqueeze(0), *rest).squeeze(0)
    )


def in_general_form(transposed: bool, *arguments: object) -> list[Any]:
    """The arguments of `conv2d` or `conv_transpose2d`, as `convolution` takes them."""
    if not transposed:
        return [*arguments[:-1], False, [0], arguments[-1]]
    *leading, output_padding, groups, dilation = arguments
    return [*leading, dilation, True, output_padding, groups]


for _rank in (1, 2, 3):
    _start = f"{_rank}d(Tensor input, Tensor weight, Tensor? bias=None, int[{_rank}] stride=1"
    for _padding in (f"int[{_rank}] padding=0", "str padding"):
        op(f"aten::conv{_start}, {_padding}, int[{_rank}] dilation=1, int groups=1) -> Tensor")(
            partial(_with_optional_batch, _rank, False)
        )
    op(
        f"aten::conv_transpose{_start}, int[{_rank}] padding=0, int[{_rank}] output_padding=0,"
        f" int groups=1, int[{_rank}] dilation=1) -> Tensor"
    )(partial(_with_optional_batch, _rank, True))

_PATCHES = "int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor"


@op(f"aten::im2col(Tensor self, {_PATCHES}")
def im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    require(x.rank in (3, 4) and prod(x.shape[-3:]) != 0, "its input is not an image")
    dtype, windows = floating_type(x), windows_of(2, kernel, stride, padding, dilation)
    columns = patches(x, windows, 0).movedim([-2, -1], [-4, -3])
    return converted(columns.flatten(-2).flatten(-4, -2), dtype)


@op(f"aten::col2im(Tensor self, int[2] output_size, {_PATCHES}")
def col2im(
    x: Tensor, sizes: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    require(x.rank in (2, 3) and prod(x.shape[-2:]) != 0, "its input is not columns")
    dtype, windows = floating_type(x), windows_of(2, kernel, stride, padding, dilation)
    sizes = per_dim("output_size", sizes, 2, 0)
    counts = [window.positions(size) for window, size in zip(windows, sizes, strict=True)]
    columns = x.unflatten(-1, counts).unflatten(-3, [-1, *(window.taps for window in windows)])
    return converted(_overlap_and_add(columns.movedim([-2, -1], [-4, -3]), windows, sizes), dtype)


derivatives.declare("""
_convolution col2im conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
convolution im2col
""")
