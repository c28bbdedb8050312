"""torchvision's RoIAlign: each bin of a region is the mean of a grid of bilinear samples.

A sample reads four pixels, its *taps*. They are tabulated once for each region, and then serve
every channel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lampwork.extend import (
    DType,
    Expr,
    Reduction,
    Scalar,
    Size,
    Tensor,
    accumulate,
    blank,
    ceil,
    check,
    check_each,
    checked_shape,
    choose,
    compute,
    floor,
    maximum,
    minimum,
    operator,
    read_size,
    reduce_over,
    require,
    reread,
    same,
    select,
    shared_type,
    to_element,
    to_index,
    update,
    zeros,
)

_DOWN, _ACROSS = range(2)
_MOST_SAMPLES = 2**31 - 1  # In one region. torchvision counts them in an int32.
# Pooling a bin of 2 by 2 samples where they lie took as long as to copy this many pixels.
_PIXELS_PER_BIN = 8


class Regions(NamedTuple):
    """The arguments, once they are checked."""

    rois: Tensor
    image: tuple[Size, ...]  # The height and the width, as in `bins`.
    bins: tuple[Size, ...]
    scale: Scalar
    ratio: Size
    aligned: Scalar

    def span(self, region: Expr | Size, side: int) -> tuple[Expr, Expr]:
        """Where the region starts along a side, and the length of each of its bins."""
        dtype = self.rois.dtype
        shift = 0.5 if self.aligned else 0.0
        start, end = (self.rois.at(region, k - side) * self.scale - shift for k in (2, 4))
        length = end - start if self.aligned else maximum(end - start, 1)
        return start, length / to_element(self.bins[side], dtype)

    def grid(self, region: Expr | Size, side: int) -> Expr:
        """The number of a bin's samples along a side, as a float."""
        if self.ratio > 0:
            return to_element(self.ratio, self.rois.dtype)
        return ceil(self.span(region, side)[1])


class Taps(NamedTuple):
    image: Size
    # By tap and then by bin.
    pixels: Tensor
    weights: Tensor
    samples: Expr  # What the sum over a bin is divided by.


def _regions(
    x: Tensor, rois: Tensor, scale: Scalar, rows: Size, columns: Size, ratio: Size, aligned: Scalar
) -> Regions:
    check(x.rank == 4, RuntimeError, "the input must have 4 dims, not {}", x.rank)
    check(rois.rank == 2 and rois.shape[1] == 5, RuntimeError, "rois must have shape [K, 5]")
    require(shared_type(x, rois) in (DType.FLOAT32, DType.FLOAT64), f"its input is {x.dtype}")
    count, channels, *bins = checked_shape((rois.shape[0], x.shape[1], rows, columns))
    regions = Regions(rois, x.shape[2:], tuple(bins), scale, ratio, aligned)
    check((x.count > 0) | (count * channels == 0), RuntimeError, "the input has no pixels")

    def is_on_an_image(k: Expr) -> Expr:
        image = to_element(rois.at(k, 0), DType.FLOAT64)
        return (image > -1) & (image < x.shape[0])

    def has_a_grid(k: Expr) -> Expr:
        down, across = (to_element(regions.grid(k, s), DType.FLOAT64) for s in (_DOWN, _ACROSS))
        samples = maximum(abs(down), 1) * maximum(abs(across), 1) * bins[_DOWN] * bins[_ACROSS]
        return (down * across >= 0) & (samples <= _MOST_SAMPLES)

    used = _regions_with_results(regions, channels)
    message = "a region is on an image that is not in the batch of {}"
    check_each([used], is_on_an_image, IndexError, message, x.shape[0])
    check_each([used], has_a_grid, ValueError, "a region's size is negative, NaN or too large")
    return regions


def _regions_with_results(regions: Regions, channels: Size) -> Size:
    is_empty = (channels == 0) | (regions.bins[_DOWN] == 0) | (regions.bins[_ACROSS] == 0)
    count: Size = choose(is_empty, 0, regions.rois.shape[0])
    return count


def _taps_along(regions: Regions, region: Size, side: int) -> tuple[Tensor, Tensor]:
    """The rows or the columns that are read, and their weights: by sample, neighbour and bin.
    A sample that is off the image has the position -1."""
    dtype, size = regions.rois.dtype, regions.image[side]
    start, step = regions.span(region, side)
    grid = regions.grid(region, side)
    count = regions.ratio if regions.ratio > 0 else read_size(to_index(maximum(grid, 0)))

    def tap(sample: Expr, is_next: Expr, bin: Expr) -> tuple[Expr, Expr]:
        within = (to_element(sample, dtype) + 0.5) * step / grid
        place = start + to_element(bin, dtype) * step + within
        is_inside = (place >= -1) & (place <= size)
        place = select(is_inside, minimum(maximum(place, 0), size - 1), 0)
        position = minimum(to_index(place) + is_next, size - 1)
        fraction = place - floor(place)
        return select(is_inside, position, -1), select(is_next.eq(1), fraction, 1 - fraction)

    shape = count, 2, regions.bins[side]
    return compute(shape, lambda *at: tap(*at)[0]), compute(shape, lambda *at: tap(*at)[1])


def _taps(regions: Regions, region: Size) -> Taps:
    rows, row_weights = _taps_along(regions, region, _DOWN)
    columns, column_weights = _taps_along(regions, region, _ACROSS)

    def tap(i: Expr, j: Expr, low: Expr, right: Expr, p: Expr, q: Expr) -> tuple[Expr, Expr]:
        row, column = to_index(rows.at(i, low, p)), to_index(columns.at(j, right, q))
        weight = row_weights.at(i, low, p) * column_weights.at(j, right, q)
        # As in torchvision, a sample off the image is zero times the first pixel.
        is_inside = (row >= 0) & (column >= 0)
        pixel = row * regions.image[_ACROSS] + column
        return select(is_inside, pixel, 0), select(is_inside, weight, 0)

    samples, bins = rows.shape[0] * columns.shape[0], regions.bins[_DOWN] * regions.bins[_ACROSS]
    shape = rows.shape[0], columns.shape[0], 2, 2, *regions.bins
    pixels, weights = (
        compute(shape, lambda *at, part=part: tap(*at)[part]).restride(
            (4 * samples, bins), (bins, 1)
        )
        for part in range(2)
    )
    image = read_size(to_index(regions.rois.at(region, 0)))
    return Taps(image, pixels, weights, maximum(to_element(samples, regions.rois.dtype), 1))


def _pool(regions: Regions, images: Tensor, count: Size, result: Tensor) -> None:
    """Fill in the first `count` regions. The dims are the image or region, channel and place."""

    def pool_one(region: Size, _: Size) -> Size:
        taps = _taps(regions, region)

        def mean(channel: Expr, bin: Expr) -> tuple[Sequence[Expr | Size], Expr]:
            def term(tap: Expr) -> Expr:
                pixel = images.at(taps.image, channel, to_index(taps.pixels.at(tap, bin)))
                return taps.weights.at(tap, bin) * pixel

            total = reduce_over(Reduction.SUM, taps.pixels.shape[:1], term)
            return (region, channel, bin), total / taps.samples

        update(result, result.shape[1:], mean)
        return 0

    if not same(count, 0):
        accumulate(count, pool_one)


@operator(
    "torchvision::roi_align(Tensor input, Tensor rois, float spatial_scale, int pooled_height,"
    " int pooled_width, int sampling_ratio, bool aligned) -> Tensor",
    differentiable_by="input",
)
def roi_align(
    x: Tensor, rois: Tensor, scale: Scalar, rows: Size, columns: Size, ratio: Size, aligned: Scalar
) -> Tensor:
    regions = _regions(x, rois, scale, rows, columns, ratio, aligned)
    images, count = x.flatten(2), _regions_with_results(regions, x.shape[1])
    batch, channels, pixels = images.shape
    result = blank((rois.shape[0], channels, *regions.bins), x.dtype)
    by_bin = result.flatten(2)
    # With its channels last, a tap is read as whole vectors. But a few regions of a large image
    # would not repay the copy. Their number often comes from data, so the choice is made late.
    repays = 1.0 * count * by_bin.shape[2] * _PIXELS_PER_BIN > batch * pixels
    copied = choose(repays, batch, 0)
    channels_last = compute((copied, channels, pixels), images.at, order=(0, 2, 1))
    _pool(regions, channels_last, choose(repays, count, 0), by_bin)
    _pool(regions, images, choose(repays, 0, count), by_bin)
    return result


@roi_align.pullback
def _spread(
    gradients: Sequence[Tensor], _: object, x: Tensor, rois: Tensor, *options: Size
) -> dict[str, Tensor]:
    regions = _regions(x, rois, *options)
    batch, channels, height, width = x.shape
    by_bin = gradients[0].flatten(2)
    totals = zeros((batch, height * width, channels), x.dtype)

    def spread_one(region: Size, _: Size) -> Size:
        taps = _taps(regions, region)
        shape = by_bin.shape[2], channels
        shares = compute(shape, lambda bin, c: by_bin.at(region, c, bin) / taps.samples)

        def add(tap: Expr, bin: Expr, channel: Expr) -> tuple[Sequence[Expr | Size], Expr]:
            place = taps.image, to_index(taps.pixels.at(tap, bin)), channel
            share = taps.weights.at(tap, bin) * shares.at(bin, channel)
            return place, reread(totals, place, (tap, bin)) + share

        update(totals, (*taps.pixels.shape, channels), add, ordered=(0, 1))
        return 0

    accumulate(_regions_with_results(regions, channels), spread_one)
    return {"input": compute(x.shape, lambda n, c, i, j: totals.at(n, i * width + j, c))}
