"""`torch.gradient`: the slopes of sampled values, by differences between neighbours."""

from __future__ import annotations

from typing import Any

from lampwork.ops import derivatives
from lampwork.ops.families.joining import cat
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.scalars import Scalar, Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dims


def _by_spacing(y: Any, dim: int, step: Scalar, order: Size) -> list[Tensor]:
    """The slope at the first sample, those between, and the slope at the last."""
    size = y.shape[dim]
    inner = (y.narrow(dim, 2, size - 2) - y.narrow(dim, 0, size - 2)) / step / 2
    head, tail = (
        [y.narrow(dim, n, 1) for n in ns[: order + 1]] for ns in ((0, 1, 2), (-1, -2, -3))
    )
    if order == 1:
        return [(head[1] - head[0]) / step, inner, (tail[0] - tail[1]) / step]
    first = (-1.5 * head[0] + 2 * head[1] - 0.5 * head[2]) / step
    return [first, inner, (0.5 * tail[2] - 2 * tail[1] + 1.5 * tail[0]) / step]


def _by_coordinates(y: Any, dim: int, points: Tensor, order: Size) -> list[Tensor]:
    """Each is the slope of the parabola through three neighbours, or of a line at an edge."""
    size = y.shape[dim]
    check(points.rank == 1, RuntimeError, "coordinates have one dim, not {}", points.rank)
    require(points.count == size, "it lacks a coordinate for each sample")
    steps = points.diff().view([size - 1, *[1] * (y.rank - dim - 1)])

    def parabola(start: Size, count: Size, where: str) -> Any:
        h, k = steps.narrow(0, start, count), steps.narrow(0, start + 1, count)
        tops = {
            "first": (-(2 * h + k), h + k, -h),
            "middle": (-k, k - h, h),
            "last": (k, -(h + k), 2 * k + h),
        }[where]
        bottoms = h * (h + k), h * k, k * (h + k)
        a, b, c = (tops[n] / bottoms[n] * y.narrow(dim, start + n, count) for n in range(3))
        return a + b + c

    if order == 1:
        first, last = (
            y.narrow(dim, n, 2).diff(1, dim) / steps.narrow(0, n, 1) for n in (0, size - 2)
        )
    else:
        first, last = parabola(0, 1, "first"), parabola(size - 3, 1, "last")
    return [first, parabola(0, size - 2, "middle"), last]


@op(
    "aten::gradient(Tensor self, *, Scalar? spacing=None, int[1]? dim=None, int edge_order=1)"
    " -> Tensor[]"
)
@op(
    "aten::gradient.numbers(Tensor self, *, Scalar[] spacing, int[1]? dim=None, int edge_order=1)"
    " -> Tensor[]"
)
@op(
    "aten::gradient.tensors(Tensor self, *, Tensor[] spacing, int[1]? dim=None, int edge_order=1)"
    " -> Tensor[]"
)
def gradient(y: Tensor, spacing: Any, dims: list[Size] | None, order: Size) -> list[Tensor]:
    require(y.dtype.is_floating and y.rank > 0, "its samples are not a row of floats")
    check(order in (1, 2), RuntimeError, "edge_order must be 1 or 2, not {}", order)
    chosen = list(range(y.rank)) if dims is None else wrap_dims(dims, y.rank)
    if not isinstance(spacing, list):
        spacing = [1.0 if spacing is None else spacing] * len(chosen)
    check(len(spacing) == len(chosen), RuntimeError, "each dim needs one spacing")
    slopes = []
    for dim, step in zip(chosen, spacing, strict=True):
        check(y.shape[dim] > order, RuntimeError, "dim {} needs more than {} samples", dim, order)
        pieces = (_by_coordinates if isinstance(step, Tensor) else _by_spacing)(y, dim, step, order)
        slopes.append(cat(pieces, dim))
    return slopes


derivatives.declare("gradient")
