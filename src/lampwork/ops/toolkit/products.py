"""The sums of a matrix product and of a convolution, whatever the types of their operands.

Each is one `dot` reduction, which `loops/` tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO, Expr, Op, Reduction, apply, cast
from lampwork.ops.symbolic.emission import check
from lampwork.ops.symbolic.layout import (
    Order,
    Sizes,
    channels_last,
    preserved_order,
    row_major,
    typical,
)
from lampwork.ops.symbolic.primitives import compute, prefer_layout, reduce_over
from lampwork.ops.symbolic.scalars import Size, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to, check_shape
from lampwork.ops.toolkit.windows import Window, patches

# Makes an element of the result from its sum, followed by its indices.
Epilogue = Callable[..., Expr]

# A multiple of `_WHOLE` channels fills the vectors of a tile on any processor.
FEWEST_CHANNELS, _WHOLE, _LONG_ROW = 8, 32, 64


def _as_it_is(total: Expr, *_: Expr) -> Expr:
    return total


def in_bfloat16(x: Tensor) -> Tensor:
    """For a product, whose instructions take a subnormal number for zero in any case."""
    if x.dtype is DType.BFLOAT16:
        return x

    def element(*i: Expr) -> Expr:
        return cast(apply(Op.FLUSHABLE, cast(x.at(*i), DType.FLOAT32)), DType.BFLOAT16)

    return compute(x.shape, element, preserved_order(x.shape, x.strides))


def product_shape(a: Tensor, b: Tensor) -> Sizes:
    message = "tensors of shapes {} and {} cannot be multiplied"
    fits = a.rank > 0 and b.rank > 0 and a.shape[-1] == b.shape[-min(b.rank, 2)]
    check(fits, RuntimeError, message, list(a.shape), list(b.shape))
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))


def matrix_sums(a: Tensor, b: Tensor, working: DType, epilogue: Epilogue = _as_it_is) -> Tensor:
    """`a @ b`, with each element widened to `working` as it is read."""
    shape = product_shape(a, b)
    batch = shape[: len(shape) - (a.rank > 1) - (b.rank > 1)]
    split = len(batch) + (a.rank > 1)
    a, b = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))

    def element(*i: Expr) -> Expr:
        def term(k: Expr) -> Expr:
            left, right = a.at(*i[:split], k), b.at(*i[: len(batch)], k, *i[split:])
            return cast(left, working) * cast(right, working)

        return epilogue(reduce_over(Reduction.DOT, a.shape[-1:], term), *i)

    return compute(shape, element)


def grouped(x: Tensor, dim: int, groups: Size) -> Tensor:
    message = "{} channels cannot be split into {} groups"
    check(x.shape[dim] % groups == 0, RuntimeError, message, x.shape[dim], groups)
    view: Tensor = x.unflatten(dim, [groups, x.shape[dim] // groups])
    return view


def groups_last(rank: int) -> Order:
    """Channels last, where they are split into groups."""
    return (0, *range(3, rank), 1, 2)


def unpadded(windows: Sequence[Window]) -> list[Window]:
    return [replace(window, before=0, after=0) for window in windows]


def convolution_sums(
    x: Tensor,
    weight: Tensor,
    windows: Sequence[Window],
    groups: Size,
    working: DType,
    epilogue: Epilogue = _as_it_is,
    order: Order | None = None,
) -> Tensor:
    """Likewise for a convolution, whose `epilogue` is given one index: the output channel."""
    check_shape("the input's channels", x.shape[1:2], [weight.shape[1] * groups])
    order = order or row_major(x.rank)
    positions = [window.positions(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    # Vectors go along the channels, unless those are few and rows of positions serve better.
    along_rows = windows[-1].stride == 1 and typical(positions[-1]) >= _LONG_ROW
    channels = typical(weight.shape[0])
    by_channel = channels >= (_LONG_ROW if along_rows and channels % _WHOLE else FEWEST_CHANNELS)
    if by_channel and same(groups, 1) and not all(same(w.before, 0) for w in windows):
        x = prefer_layout(compute(x.shape, x.at), channels_last(x.rank))  # Padding copies anyway.
    inputs, filters = grouped(patches(x, windows, 0), 1, groups), grouped(weight, 0, groups)

    def element(n: Expr, group: Expr, channel: Expr, *position: Expr) -> Expr:
        def term(source: Expr, *tap: Expr) -> Expr:
            value = cast(inputs.at(n, group, source, *position, *tap), working)
            return value * cast(filters.at(group, channel, source, *tap), working)

        total = reduce_over(Reduction.DOT, weight.shape[1:], term)
        return epilogue(total, group * filters.shape[1] + channel)

    if same(groups, 1):
        shape = (x.shape[0], weight.shape[0], *positions)
        result = compute(shape, lambda n, *rest: element(n, ZERO, *rest), order)
        return prefer_layout(result, channels_last(x.rank) if by_channel else ())
    split = tuple(new for dim in order for new in {0: [0], 1: [1, 2]}.get(dim, [dim + 1]))
    result = compute((x.shape[0], *filters.shape[:2], *positions), element, split)
    prefer_layout(result, groups_last(result.rank) if by_channel else ())
    result = converted(result.flatten(1, 2), result.dtype, order)
    return prefer_layout(result, channels_last(x.rank) if by_channel else ())
