"""torchvision's deformable convolution: sample the input at shifted places, then multiply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lampwork.extend import (
    DType,
    Expr,
    Reduction,
    Size,
    Tensor,
    check,
    check_shape,
    checked_shape,
    compute,
    concatenate,
    floor,
    operator,
    reduce_over,
    require,
    select,
    shared_type,
    to_element,
    to_index,
    zeros,
)


class Side(NamedTuple):
    """The convolution's geometry, down or across the image."""

    size: Size
    kernel: Size
    stride: Size
    padding: Size
    dilation: Size

    def checked_steps(self) -> Size:
        """The size of the result."""
        is_valid = (self.kernel > 0) & (self.stride > 0) & (self.dilation > 0) & (self.padding >= 0)
        message = "kernel sizes, strides and dilations must be positive, and padding not negative"
        check(is_valid, RuntimeError, message)
        room = self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1
        require(room >= 0, "its kernel is larger than its padded input")
        return checked_shape([room // self.stride + 1])[0]

    def place(self, step: Expr, tap: Expr, shift: Expr) -> Expr:
        start = step * self.stride - self.padding + tap * self.dilation
        return to_element(start, shift.dtype) + shift

    def misses(self, place: Expr) -> Expr:
        return (place <= -1) | (place >= self.size)

    def neighbour(self, place: Expr, is_next: Expr) -> tuple[Expr, Expr]:
        """The row or column on one side of a sample, or a negative number, and its weight."""
        # At exactly -1 the sample is zero, but has the slope of the first pixel.
        is_near = (place >= -1) & (place < self.size)
        position = to_index(floor(select(is_near, place, -2))) + is_next
        fraction = place - floor(place)
        weight = select(is_next.eq(1), fraction, 1 - fraction)
        return select(position < self.size, position, -1), weight


def _place(offset: Tensor, sides: Sequence[Side], *point: Expr) -> tuple[Expr, Expr]:
    """Where tap (i, j) of the kernel samples the image, for element (p, q) of the result."""
    n, group, i, j, p, q = point
    y, x = (offset.at(n, group, i, j, side, p, q) for side in range(2))
    return sides[0].place(p, i, y), sides[1].place(q, j, x)


def _corners(offset: Tensor, down: Side, across: Side) -> tuple[Tensor, Tensor]:
    """The pixels round each sample, and their weights. One off the image is the one past its last.

    The dims are the image, the offset group, the kernel's two, the corner's two and the result's.
    """
    batch, groups, kernel_rows, kernel_columns, _, rows, columns = offset.shape

    def corner(n: Expr, group: Expr, *place: Expr) -> tuple[Expr, Expr]:
        i, j, low, right, p, q = place
        y, x = _place(offset, (down, across), n, group, i, j, p, q)
        row, row_weight = down.neighbour(y, low)
        column, column_weight = across.neighbour(x, right)
        is_inside = (row >= 0) & (column >= 0)
        pixel = select(is_inside, row * across.size + column, down.size * across.size)
        return pixel, row_weight * column_weight

    shape = batch, groups, kernel_rows, kernel_columns, 2, 2, rows, columns
    return compute(shape, lambda *at: corner(*at)[0]), compute(shape, lambda *at: corner(*at)[1])


def _samples(x: Tensor, offset: Tensor, mask: Tensor | None, sides: Sequence[Side]) -> Tensor:
    """What each tap of the kernel reads: by image, place in the result, tap and channel."""
    batch, channels = x.shape[:2]
    _, groups, kernel_rows, kernel_columns, _, rows, columns = offset.shape
    group_size = channels // groups
    pixels, weights = _corners(offset, *sides)

    def misses(*point: Expr) -> Expr:
        down, across = _place(offset, sides, *point)
        return sides[0].misses(down) | sides[1].misses(across)

    is_off = compute((batch, groups, kernel_rows, kernel_columns, rows, columns), misses)
    # With its channels last, a pixel is read as whole vectors. One more, of zeros, is the padding.
    images = concatenate([x.flatten(2).transpose(1, 2), zeros((batch, 1, channels), x.dtype)], 1)

    def sample(n: Expr, p: Expr, q: Expr, i: Expr, j: Expr, group: Expr, channel: Expr) -> Expr:
        def term(low: Expr, right: Expr) -> Expr:
            corner = n, group, i, j, low, right, p, q
            pixel = images.at(n, to_index(pixels.at(*corner)), group * group_size + channel)
            return weights.at(*corner) * pixel

        value = reduce_over(Reduction.SUM, (2, 2), term)
        # Off the image the sum is zero, unless an infinity or a NaN took part in it.
        value = select(is_off.at(n, group, i, j, p, q) & value.ne(value), 0, value)
        return value if mask is None else mask.at(n, group, i, j, p, q) * value

    samples = compute(
        (batch, rows, columns, kernel_rows, kernel_columns, groups, group_size), sample
    )
    shape = batch, rows * columns, kernel_rows * kernel_columns, channels
    flat: Tensor = samples.reshape(shape)
    return flat


@operator(
    "torchvision::deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask,"
    " Tensor bias, int stride_h, int stride_w, int pad_h, int pad_w, int dilation_h,"
    " int dilation_w, int groups, int offset_groups, bool use_mask) -> Tensor",
    differentiable_by="input weight offset mask bias",
)
def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Size
) -> Tensor:
    *geometry, groups, offset_groups, has_mask = options
    tensors = [x, weight, offset, *([mask] if has_mask else [])]
    check(all(t.rank == 4 for t in tensors), RuntimeError, "its tensors must have 4 dims")
    require(shared_type(*tensors) in (DType.FLOAT32, DType.FLOAT64), f"its input is {x.dtype}")
    (batch, channels, *image), (filters, depth, *kernel) = x.shape, weight.shape
    require(bias.dtype is x.dtype and bias.rank == 1, "its bias is of another dtype or rank")
    check_shape("the bias", bias.shape, [filters])
    check((groups > 0) & (offset_groups > 0), RuntimeError, "it needs at least one group")
    fits = (depth * groups == channels) & (filters % groups == 0) & (channels % offset_groups == 0)
    message = "{} channels and a weight of shape {} do not divide into its groups"
    check(fits, RuntimeError, message, channels, list(weight.shape))
    sides = [Side(image[k], kernel[k], *geometry[k::2]) for k in range(2)]
    steps, taps = [side.checked_steps() for side in sides], kernel[0] * kernel[1]
    check_shape("the offset", offset.shape, (batch, offset_groups * taps * 2, *steps))
    offset = offset.reshape((batch, offset_groups, *kernel, 2, *steps))
    if has_mask:
        check_shape("the mask", mask.shape, (batch, offset_groups * taps, *steps))
        mask = mask.reshape((batch, offset_groups, *kernel, *steps))
    samples = _samples(x, offset, mask if has_mask else None, sides)
    by_tap: Tensor = weight.flatten(2)
    group_size = filters // groups

    def product(n: Expr, group: Expr, k: Expr, place: Expr) -> Expr:
        def term(tap: Expr, c: Expr) -> Expr:
            return by_tap.at(own, c, tap) * samples.at(n, place, tap, group * depth + c)

        own = group * group_size + k
        return reduce_over(Reduction.DOT, (taps, depth), term) + bias.at(own)

    products = compute((batch, groups, group_size, samples.shape[1]), product)
    result: Tensor = products.reshape((batch, filters, *steps))
    return result
