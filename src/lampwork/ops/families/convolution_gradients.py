"""The derivatives of a convolution, as convolutions again: the derived ones would scatter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from lampwork.ir.expr import Expr, Reduction
from lampwork.ops import derivatives
from lampwork.ops.families.convolution import (
    convolve,
    convolve_transposed,
    in_general_form,
    windows_for,
)
from lampwork.ops.families.matmul import wide_at
from lampwork.ops.families.views import window
from lampwork.ops.symbolic.emission import decided
from lampwork.ops.symbolic.layout import Sizes, channels_last, typical
from lampwork.ops.symbolic.primitives import compute, prefer_layout, reduce_over
from lampwork.ops.symbolic.scalars import Size, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import widened
from lampwork.ops.toolkit.products import grouped
from lampwork.ops.toolkit.windows import Window, patches

# An image of this many positions is summed on its own, so that its operands stay in the cache.
_MANY_POSITIONS = 256


def _by_weight(image: Tensor, result: Tensor, windows: Sequence[Window], groups: Size) -> Tensor:
    """The cotangent of the weight, given that of the `result` of convolving `image`."""
    image, result = (
        prefer_layout(compute(x.shape, x.at), channels_last(x.rank)) for x in (image, result)
    )
    inputs, outputs = grouped(patches(image, windows, 0), 1, groups), grouped(result, 1, groups)
    batch, positions, taps = result.shape[0], result.shape[2:], [w.taps for w in windows]
    is_apart = typical(prod(positions)) >= _MANY_POSITIONS

    def element(first: Expr, group: Expr, channel: Expr, source: Expr, *tap: Expr) -> Expr:
        def term(n: Expr, *position: Expr) -> Expr:
            value = wide_at(inputs, first + n, group, source, *position, *tap)
            return value * wide_at(outputs, first + n, group, channel, *position)

        return reduce_over(Reduction.DOT, [1 if is_apart else batch, *positions], term)

    shape = (batch if is_apart else 1, groups, outputs.shape[2], inputs.shape[2], *taps)
    parts = compute(shape, element, (0, *range(4, len(shape)), 1, 3, 2))
    total: Tensor = parts.sum([0]).flatten(0, 1)
    return total


def _by_image(
    result: Tensor, weight: Tensor, windows: Sequence[Window], groups: Size, sizes: Sizes
) -> Tensor:
    if all(same(w.stride, 1) and decided(w.before < w.span) for w in windows):
        full = [
            replace(w, before=w.span - 1 - w.before, after=w.span - 1 - w.after) for w in windows
        ]
        turned = grouped(weight, 0, groups).transpose(1, 2).flatten(0, 1)
        return convolve(result, turned.flip(list(range(2, weight.rank))), None, full, groups)
    left_over = [
        size + 2 * w.before - w.span - (count - 1) * w.stride
        for w, size, count in zip(windows, sizes, result.shape[2:], strict=True)
    ]
    return convolve_transposed(result, weight, None, windows, groups, left_over)


@derivatives.pullback("convolution")
def _pullback(
    cotangents: Sequence[Tensor],
    _: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
) -> Any:
    if x.rank != weight.rank or decided(x.shape[0] != 0) is not True:
        return NotImplemented
    (g,) = cotangents
    windows = windows_for(weight, stride, padding, dilation)
    if transposed:
        by_input, by_weight = (
            convolve(g, weight, None, windows, groups),
            _by_weight(g, x, windows, groups),
        )
        for dim in range(2, x.rank):
            by_input = window(by_input, dim, 0, x.shape[dim])
    else:
        by_input = _by_image(g, weight, windows, groups, x.shape[2:])
        by_weight = _by_weight(x, g, windows, groups)
    return {"input": by_input, "weight": by_weight, "bias": widened(g).sum([0, *range(2, g.rank)])}


derivatives.pullback("conv1d conv2d conv3d")(
    lambda *arguments: _pullback(*in_general_form(False, *arguments))
)
derivatives.pullback("conv_transpose1d conv_transpose2d conv_transpose3d")(
    lambda *arguments: _pullback(*in_general_form(True, *arguments))
)
