"""Sliding windows over the last dims of a tensor, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import Order, Sizes, suggested_order
from lampwork.ops.symbolic.scalars import Scalar, Size, greatest, same
from lampwork.ops.symbolic.tensor import Tensor

# Below this, no sum or product of a window's arguments overflows.
_MOST_STEP = 1 << 24


@dataclass(frozen=True, slots=True)
class Window:
    """How a window moves along one dim, which is padded `before` and `after`."""

    taps: Size
    stride: Size
    dilation: Size
    before: Size
    after: Size

    @property
    def span(self) -> Size:
        return self.dilation * (self.taps - 1) + 1

    def positions(self, size: Size) -> Size:
        """How many times it fits along a dim of this size."""
        room = size + self.before + self.after - self.span
        message = "a window that spans {} does not fit a padded size of {}"
        check(room >= 0, RuntimeError, message, self.span, room + self.span)
        return greatest(room, 0) // self.stride + 1


def image_order(x: Tensor) -> Order:
    """The layout that eager keeps to for a batch of channels. A row counts as a flat image."""
    if x.rank != 3:
        return suggested_order(x.shape, x.strides)
    image = x.unsqueeze(2)
    return (0, 1, 2) if suggested_order(image.shape, image.strides)[1] == 1 else (0, 2, 1)


def per_dim(name: str, values: Sizes, rank: int, least: int) -> list[Size]:
    """An argument that holds one value for each of `rank` dims, or one for them all."""
    check(len(values) in (1, rank), RuntimeError, "{} needs {} values, not {}", name, rank, values)
    for value in values:
        check(value >= least, RuntimeError, "{} must be at least {}, not {}", name, least, values)
        require(value <= _MOST_STEP, f"{name} is too large")
    return list(values) * (rank // len(values))


def windows_of(
    rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[Window]:
    margins = per_dim("padding", padding, rank, 0)
    steps = (("the kernel size", kernel), ("stride", stride), ("dilation", dilation))
    return list(map(Window, *(per_dim(*step, rank, 1) for step in steps), margins, margins))


def patches(x: Tensor, windows: Sequence[Window], fill: Scalar) -> Tensor:
    """A view of padded `x` in which the last dims are positions, followed by taps."""
    lead = x.rank - len(windows)
    counts = [window.positions(size) for window, size in zip(windows, x.shape[lead:], strict=True)]
    margins = [size for window in reversed(windows) for size in (window.before, window.after)]
    if not all(same(size, 0) for size in margins):
        x = x.constant_pad_nd(margins, fill)
    moves = list(zip(windows, x.strides[lead:], strict=True))
    return x.restride(
        [*x.shape[:lead], *counts, *(window.taps for window in windows)],
        [
            *x.strides[:lead],
            *(stride * window.stride for window, stride in moves),
            *(stride * window.dilation for window, stride in moves),
        ],
    )
