"""Saves a convolution's images with their channels last, which is how it reads and writes them.

A result of native code has fixed strides. With eager's, the forward would transpose each image that
it saves, and the backward would transpose it back.
"""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.autodiff.steps import Steps, operands_of
from lampwork.autodiff.writer import LAY_OUT, Writer
from lampwork.ir.graph import Value
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.layout import Order, channels_last, is_dense, row_major, typical
from lampwork.ops.symbolic.primitives import compute, prefer_layout
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.products import FEWEST_CHANNELS

_CONVOLUTIONS = {f"aten::{name}" for name in ("conv1d", "conv2d", "conv3d", "convolution")}
# The backward may run one of these again, and what it gives depends on its operand's strides.
_BY_STRIDES = ("aten::as_strided", "aten::view_as_complex")


def images_of(steps: Steps) -> dict[Value, int]:
    """The row-major inputs and results of convolutions with many channels, and their ranks."""
    if any(step.kind.startswith(_BY_STRIDES) for step in steps.values()):
        return {}
    found = {}
    for node, step in steps.items():
        if step.kind in _CONVOLUTIONS and len(step.args) > 1 and not step.is_complex:
            image, weight, *_ = step.tensors.values()
            if image.rank == weight.rank:
                found[operands_of(node.inputs)[0]] = image
                found[step.outputs[0]] = step.results[0]
    return {
        value: x.rank
        for value, x in found.items()
        if typical(x.shape[1]) >= FEWEST_CHANNELS
        and is_dense(x.shape, x.strides, row_major(x.rank))
    }


def with_channels_last(image: Value, rank: int) -> Value:
    """A copy to save. The forward reads it too, by eager's strides, so only it is stored."""
    uses, writer = list(image.uses), Writer(image.node.next, image.node.source)
    (saved,) = writer.call(Closure(LAY_OUT, _copied, (channels_last(rank),)), [image])
    (usual,) = writer.call(Closure(LAY_OUT, _copied, (row_major(rank),)), [saved])
    for user, position in uses:
        user.set_input(position, usual)
    return saved


def _copied(tensors: Sequence[Tensor], _: object, order: Order) -> list[Tensor]:
    (x,) = tensors
    return [prefer_layout(compute(x.shape, x.at, order), channels_last(x.rank))]
