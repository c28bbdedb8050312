"""Linear layers whose scales change from one group of input channels to the next.

The input is rounded to int8 in groups of 32 channels, so an outlier coarsens only its own group.
A group's integer sum is written out in full, as the term of one float `dot` over the groups. The
layer is therefore tiled, packed and fused as any other product is.

Operands are read as int32 words. Byte `b` of a group's word `j` holds channel `8 * b + j`, which
needs no shuffle to write. Weights of 4 bits have word `j` in the low nibbles and `j + 4` above.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce as fold
from operator import add, or_
from typing import NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    Expr,
    Op,
    Reduction,
    apply,
    bitcast,
    cast,
    const,
    maximum,
    widening_dot,
)
from lampwork.ops.symbolic.encoded import GROUP, INT4_ZERO
from lampwork.ops.symbolic.primitives import compute, reduce_over
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.tensor import Tensor

FLOAT32, INT32 = DType.FLOAT32, DType.INT32

_WORD_BITS, _BYTE_BITS, _NIBBLE_BITS = 32, 8, 4
_WORDS = GROUP * _BYTE_BITS // _WORD_BITS  # Of bytes, in a group.
_EACH_BYTE = 0x01010101
_MOST_BYTE = 127
# Adding this rounds a float32 to a whole number, which is then in its lowest bits.
ROUNDER = 1.5 * 2**23
LEAST_STEP = 1e-36

# The unsigned number that stands for a weight, from its row and its column.
Code = Callable[[Expr, Expr], Expr]


class _Rounded(NamedTuple):
    """An input in int8. After its rows, each has a dim for the groups."""

    words: Tensor
    steps: Tensor


def _word(fields: Sequence[Expr]) -> Expr:
    """The low bits of each, side by side with the first lowest."""
    bits = _WORD_BITS // len(fields)
    masked = (cast(field, INT32) & (1 << bits) - 1 for field in fields)
    return fold(or_, (x << bits * n if n else x for n, x in enumerate(masked)))


def _channels(group: Expr, word: Expr) -> list[Expr]:
    return [group * GROUP + start + word for start in range(0, GROUP, _WORDS)]


def _rounded(x: Tensor, count: Size) -> _Rounded:
    """A NaN or an infinity reaches its group's step, and so every result of its row."""
    groups = (*x.shape[:-1], count)

    def step(*i: Expr) -> Expr:
        def size(k: Expr) -> Expr:
            """Sizes are ordered as their bits are, with NaN last, and integers compare faster."""
            return bitcast(abs(cast(x.at(*i[:-1], i[-1] * GROUP + k), FLOAT32)), INT32)

        largest = bitcast(reduce_over(Reduction.MAX, [GROUP], size), FLOAT32)
        return maximum(largest * (1 / _MOST_BYTE), LEAST_STEP)

    steps = compute(groups, step)
    factors = compute(groups, lambda *i: 1 / steps.at(*i))

    def word(*i: Expr) -> Expr:
        values = (cast(x.at(*i[:-2], k), FLOAT32) for k in _channels(*i[-2:]))
        rounded = (apply(Op.FMA, value, factors.at(*i[:-1]), ROUNDER) for value in values)
        return _word([bitcast(value, INT32) for value in rounded])

    return _Rounded(compute((*groups, _WORDS), word), steps)


def _grouped_sums(
    x: Tensor,
    rows: Size,
    groups: Size,
    zero: int,
    words: Callable[[Expr, Expr], Sequence[Expr]],
    scales: Tensor | None = None,
) -> Tensor:
    """`words(row, group)` are a group's weights as unsigned bytes, each `zero` too large."""
    rounded = _rounded(x, groups)

    def excess(*i: Expr) -> Expr:
        def term(word: Expr) -> Expr:
            return widening_dot(DType.UINT8, const(_EACH_BYTE, INT32), rounded.words.at(*i, word))

        return reduce_over(Reduction.DOT, [_WORDS], term) * -zero

    starts = compute(rounded.steps.shape, excess)

    def element(*i: Expr) -> Expr:
        def term(group: Expr) -> Expr:
            here = (*i[:-1], group)
            total, step = starts.at(*here), rounded.steps.at(*here)
            for n, word in enumerate(words(i[-1], group)):
                total = total + widening_dot(DType.UINT8, word, rounded.words.at(*here, n))
            scale = step if scales is None else step * cast(scales.at(i[-1], group), FLOAT32)
            return cast(total, FLOAT32) * scale

        return reduce_over(Reduction.DOT, [groups], term)

    return compute((*x.shape[:-1], rows), element)


def byte_linear(x: Tensor, values: Tensor) -> Tensor:
    """`x @ values.T` in float32, for int8 values. The channels must be whole groups."""
    rows, groups, zero = values.shape[0], values.shape[1] // GROUP, _MOST_BYTE + 1

    def word(row: Expr, group: Expr, n: Expr) -> Expr:
        return _word([cast(values.at(row, k), INT32) + zero for k in _channels(group, n)])

    packed = compute((rows, groups, _WORDS), word)
    return _grouped_sums(
        x, rows, groups, zero, lambda *i: [packed.at(*i, n) for n in range(_WORDS)]
    )


def nibble_linear(x: Tensor, code: Code, scales: Tensor) -> Tensor:
    """`x @ weight.T` in float32, where a weight is `(code - 8) * scale`.

    `scales` has one for each row and each group.
    """
    half, mask = _WORDS // 2, 0x0F * _EACH_BYTE

    def word(row: Expr, group: Expr, n: Expr) -> Expr:
        pairs = zip(_channels(group, n), _channels(group, n + half), strict=True)
        return _word([code(row, k) for pair in pairs for k in pair])

    packed = compute((*scales.shape, half), word)

    def words(row: Expr, group: Expr) -> list[Expr]:
        both = [packed.at(row, group, n) for n in range(half)]
        return [*(word & mask for word in both), *(word >> _NIBBLE_BITS & mask for word in both)]

    return _grouped_sums(x, scales.shape[0], scales.shape[1], INT4_ZERO, words, scales)


def dequantised_linear(x: Tensor, code: Code, scales: Tensor, offsets: Tensor) -> Tensor:
    """`x @ weight.T` in float32, where a weight is `code * scale + offset` for a code of 4 bits.

    The input is not rounded. `scales` and `offsets` have one for each row and each group, and a
    group may be any multiple of 8 channels.
    """
    count = _WORD_BITS // _NIBBLE_BITS
    rows, groups = scales.shape
    per_group = x.shape[-1] // groups // count

    def channels(group: Expr, word: Expr) -> list[Expr]:
        return [(group * per_group + word) * count + n for n in range(count)]

    packed = compute(
        (rows, groups, per_group), lambda row, *i: _word([code(row, k) for k in channels(*i)])
    )

    def element(*i: Expr) -> Expr:
        def term(group: Expr, word: Expr) -> Expr:
            scale, offset = (cast(part.at(i[-1], group), FLOAT32) for part in (scales, offsets))
            codes = (packed.at(i[-1], group, word) >> _NIBBLE_BITS * n & 0x0F for n in range(count))
            weights = (apply(Op.FMA, cast(n, FLOAT32), scale, offset) for n in codes)
            values = (cast(x.at(*i[:-1], k), FLOAT32) for k in channels(group, word))
            return fold(add, (a * b for a, b in zip(values, weights, strict=True)))

        return reduce_over(Reduction.DOT, [groups, per_group], term)

    return compute((*x.shape[:-1], rows), element)
