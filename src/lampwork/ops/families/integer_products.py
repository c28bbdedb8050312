"""Products and convolutions of int8 and uint8 tensors, summed exactly in int32.

A *zero* is the integer that stands for 0.0. It is never subtracted from an operand, which would
widen that: the sums are corrected afterwards, so that `loops/` sees a product of bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, as_expr, cast
from lampwork.ops.families.joining import joined
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import channels_last
from lampwork.ops.symbolic.primitives import compute, prefer_layout
from lampwork.ops.symbolic.scalars import Size, same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced
from lampwork.ops.toolkit.elementwise import as_type
from lampwork.ops.toolkit.products import convolution_sums, matrix_sums, unpadded
from lampwork.ops.toolkit.promotion import broadcast_to
from lampwork.ops.toolkit.windows import Window

INT32 = DType.INT32
Zero = Tensor | Size


def _is_absent(zero: Zero) -> bool:
    return not isinstance(zero, Tensor) and same(zero, 0)


def _wide(zero: Zero) -> Tensor:
    if isinstance(zero, Tensor):
        return as_type(zero, INT32)
    return compute((), lambda: cast(as_expr(zero), INT32))


def _sum(x: Tensor, dims: Sequence[int]) -> Tensor:
    total: Tensor = x.sum(list(dims), True, dtype=INT32)
    return total


def integer_matmul(a: Tensor, b: Tensor, a_zero: Zero = 0, b_zero: Zero = 0) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32, for matrices or batches of them.

    `a_zero` may differ by row, with a last dim of 1, and `b_zero` by column.
    """
    total = matrix_sums(a, b, INT32)
    if not _is_absent(a_zero):
        columns = _sum(b, [-2])
        if not _is_absent(b_zero):
            columns = columns - _wide(b_zero) * a.shape[-1]
        total = total - _wide(a_zero) * columns
    return total if _is_absent(b_zero) else total - _sum(a, [-1]) * _wide(b_zero)


def integer_convolution(
    x: Tensor,
    weight: Tensor,
    windows: Sequence[Window],
    groups: Size,
    x_zero: Zero = 0,
    weight_zero: Zero = 0,
) -> Tensor:
    """The convolution of `x - x_zero`, padded with zeros, by `weight - weight_zero`, in int32.

    `x_zero` may differ by sample, with its other dims 1, and `weight_zero` by output channel.
    """
    x, windows = _padded(x, windows, _wide(x_zero)), unpadded(windows)
    by_channel = [-1, *[1] * len(windows)]
    total = convolution_sums(x, weight, windows, groups, INT32)
    if not _is_absent(x_zero):
        filters = _sum(weight, range(1, weight.rank)).view(by_channel)
        if not _is_absent(weight_zero):
            filters = filters - _wide(weight_zero).reshape(by_channel) * prod(weight.shape[1:])
        total = total - _wide(x_zero) * filters
    if not _is_absent(weight_zero):
        ones = compute((groups, *weight.shape[1:]), lambda *_: as_expr(1, DType.INT8))
        patches = convolution_sums(x, ones, windows, groups, INT32)
        if not same(groups, 1):
            patches = patches.repeat_interleave(weight.shape[0] // groups, 1)
        total = total - patches * _wide(weight_zero).reshape(by_channel)
    return total


def _padded(x: Tensor, windows: Sequence[Window], zero: Tensor) -> Tensor:
    """Channels last, which puts side by side the bytes that one instruction multiplies."""
    zeros = broadcast_to(zero, (x.shape[0], *[1] * (x.rank - 1)))

    def border(n: Expr, *_: Expr) -> Expr:
        return cast(zeros.at(n, *[0] * (x.rank - 1)), x.dtype)

    for dim, window in reversed(list(enumerate(windows, 2))):
        if not (same(window.before, 0) and same(window.after, 0)):
            widths = window.before, window.after
            first, last = (compute(replaced(x.shape, dim, n), border) for n in widths)
            x = prefer_layout(joined([first, x, last], dim), channels_last(x.rank))
    return prefer_layout(compute(x.shape, x.at), channels_last(x.rank))


@op("aten::_int_mm(Tensor self, Tensor mat2) -> Tensor")
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    check(a.rank == b.rank == 2, RuntimeError, "expected two matrices")
    require(a.dtype in (DType.INT8, DType.UINT8) and b.dtype is DType.INT8, "they are not int8")
    return integer_matmul(a, b)
