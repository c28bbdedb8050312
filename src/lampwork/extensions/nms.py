"""torchvision's greedy non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lampwork.extend import (
    DType,
    Expr,
    Reduction,
    Scalar,
    Size,
    Tensor,
    accumulate,
    blank,
    check,
    compute,
    operator,
    read_size,
    reduce_over,
    require,
    select,
    to_element,
    to_index,
    update,
)

# A box is described by its left, top, right and bottom edges, and its area.
_FIELDS = 5


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Intersection over union. Where that is NaN it suppresses nothing, so it becomes -inf."""

    def shared_length(start: int, end: int) -> Expr:
        # A NaN edge makes the area NaN, so these need not pass it on as `minimum` would.
        low = select(a[start] < b[start], b[start], a[start])
        high = select(b[end] < a[end], b[end], a[end])
        return select(high - low > 0, high - low, 0)

    intersection = shared_length(0, 2) * shared_length(1, 3)
    ratio = intersection / (a[-1] + b[-1] - intersection)
    return select(ratio > -math.inf, ratio, -math.inf)


@operator("torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
def nms(boxes: Tensor, scores: Tensor, threshold: Scalar) -> Tensor:
    check(boxes.rank == 2 and boxes.shape[1] == 4, RuntimeError, "boxes must have shape [N, 4]")
    check(scores.rank == 1, RuntimeError, "scores must have 1 dim, not {}", scores.rank)
    count = boxes.shape[0]
    message = "there are {} boxes but {} scores"
    check(count == scores.count, RuntimeError, message, count, scores.count)
    require(boxes.dtype in (DType.FLOAT32, DType.FLOAT64), f"its boxes are {boxes.dtype}")
    require(boxes.dtype is scores.dtype, "its boxes and scores differ in dtype")
    order = scores.argsort(descending=True, stable=True)

    def field(i: Expr, which: Expr) -> Expr:
        left, top, right, bottom = (boxes.at(to_index(order.at(i)), k) for k in range(4))
        value = (right - left) * (bottom - top)
        for k, edge in enumerate((left, top, right, bottom)):
            value = select(which.eq(k), edge, value)
        return value

    candidates = compute((count, _FIELDS), field)
    # The boxes kept so far lie side by side, so a candidate meets them a vector at a time.
    kept, positions = blank((_FIELDS, count), boxes.dtype), blank((count,), DType.INT64)

    def consider(i: Size, total: Size) -> Size:
        def overlap(j: Expr) -> Expr:
            fields = range(_FIELDS)
            return _overlap([kept.at(k, j) for k in fields], [candidates.at(i, k) for k in fields])

        # The threshold stays a float64, and float32's 0.3 is greater than that 0.3.
        most = to_element(reduce_over(Reduction.MAX, [total], overlap), DType.FLOAT64)
        survives = read_size(to_index(~(most > threshold)))
        # A suppressed box is written too, and the next candidate takes its place.
        update(kept, [_FIELDS], lambda k: ((k, total), candidates.at(i, k)))
        update(positions, [], lambda: ((total,), order.at(i)))
        return total + survives

    return compute((accumulate(count, consider),), positions.at)
