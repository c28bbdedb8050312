"""Finds the lower-precision form of a weight, if `freeze` has given it one."""

from __future__ import annotations

from typing import Any, NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, cast
from lampwork.ops.symbolic.emission import current
from lampwork.ops.symbolic.scalars import same
from lampwork.ops.symbolic.tensor import Tensor, replaced

# As in `runtime/weights/encodings.py`, but symbolic.
Parts = dict[str, Tensor]

# The channels that share a scale in int4, and the code that stands for zero there.
GROUP, INT4_ZERO = 32, 8
NIBBLES_IN_WORD = 8
# The names of the part that holds a `Rounding`, by how much of the input shares one step.
BY_ROW, BY_TENSOR = ROUNDINGS = "input_row_rounding", "input_tensor_rounding"


class Rounding(NamedTuple):
    """How a layer that was quantized elsewhere rounds its input: to `(code - zero) * step`."""

    low: Any  # The least code.
    high: Any
    is_symmetric: Any
    least_step: Any
    step: Any  # If this is 0, it and the zero are chosen to span each input.
    zero: Any


def nibble(values: Tensor, row: Expr, column: Expr) -> Expr:
    """A byte holds two, the first in its low half."""
    pair = cast(values.at(row, column // 2), DType.INT32)
    return pair >> cast(column % 2 * 4, DType.INT32) & 0x0F


class EncodedRows(NamedTuple):
    precision: str
    parts: Parts


def encoded(rows: Tensor) -> EncodedRows | None:
    """For a view of neighbouring output channels of such a weight, with the channels first.

    Any other view reads the weight's own memory, which holds the same numbers as floats. So does
    a derivative.
    """
    if not rows.buffer.is_encoded or current().substitutes is not None:
        return None
    if (found := current().host.encoding(rows.buffer)) is None:
        return None
    precision, dim, parts = found
    whole = Tensor.of(rows.buffer)
    shape, strides = ((x[dim], *replaced(x, dim)) for x in (whole.shape, whole.strides))
    if not all(isinstance(x, int) for x in (*rows.shape, *rows.strides, rows.offset)):
        return None
    if rows.shape[1:] != shape[1:] or not rows.count:
        return None
    steps = zip(rows.shape, rows.strides, strides, strict=True)
    first, rest = divmod(int(rows.offset), int(strides[0]))
    if rest or first + rows.shape[0] > shape[0]:
        return None
    if not all(same(size, 1) or same(a, b) for size, a, b in steps):
        return None
    for name, part in (parts := dict(parts)).items():
        if not name.startswith("input_"):
            sizes = rows.shape[0], *part.shape[1:]
            parts[name] = part.restride(sizes, part.strides, first * part.strides[0])
    return EncodedRows(precision, parts)
