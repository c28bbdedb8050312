"""Random numbers as eager makes them: each is a formula on the next words of one generator.

A `formula` names one of the ways in which torch turns words into numbers. Releases differ in some,
so the host is asked whether this torch's is the one that is written here.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO, Expr, Op, Reduction, apply, as_expr, cast, const, minimum, select
from lampwork.ir.loops.program import Draw
from lampwork.ops.symbolic.emission import current, emit
from lampwork.ops.symbolic.host_objects import HostObject
from lampwork.ops.symbolic.layout import Order, Sizes, dense_strides, row_major
from lampwork.ops.symbolic.primitives import (
    accumulate,
    blank,
    compute,
    concatenate,
    read_size,
    reduce_over,
)
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, same, unwrap
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import known_size, pick
from lampwork.ops.toolkit.elementwise import converted

GENERATOR = "Generator? generator=None"  # In a signature, it tells passes that the operator draws.
Generator = HostObject | None

_BLOCK = 16  # Normal samples are made so many at a time, from as many uniform ones.


class Stream:
    """The generator that one call of an operator draws from."""

    def __init__(self, formula: str, generator: Generator) -> None:
        address = current().host.generator(formula, generator)
        if address is None:
            raise NotNative("native code cannot draw what this torch draws")
        self._address = address

    def _draw(self, count: Size, dtype: DType, room: Size | None = None) -> Tensor:
        drawn = blank((count if room is None else room,), dtype)
        emit(Draw(drawn.buffer, as_expr(count), self._address))
        return drawn

    def words(self, count: Size, room: Size | None = None) -> Tensor:
        """As int32. With `room`, there are that many, of which only `count` mean anything."""
        return self._draw(count, DType.INT32, room)

    def pairs(self, count: Size, room: Size | None = None) -> Tensor:
        """Numbers of two words, the first of which is the high half."""
        drawn, half = self._draw(count, DType.INT64, room), const(32, DType.INT64)

        def swapped(i: Expr) -> Expr:
            low = apply(Op.SHR, drawn.at(i), half) & (1 << 32) - 1
            return apply(Op.SHL, drawn.at(i), half) | low

        return compute(drawn.shape, swapped)

    def fractions(self, count: Size, dtype: DType, room: Size | None = None) -> Tensor:
        """The integers that `uniforms` scales."""
        drawn, bits = (
            (self.pairs(count, room), 53) if dtype is FLOAT else (self.words(count, room), 24)
        )
        return compute(drawn.shape, lambda i: drawn.at(i) & (1 << bits) - 1)

    def uniforms(self, count: Size, dtype: DType, room: Size | None = None) -> Tensor:
        """In [0, 1), as float64 if that is `dtype`, and otherwise as float32."""
        fractions = self.fractions(count, dtype, room)
        dtype, scale = (FLOAT, 2.0**-53) if dtype is FLOAT else (DType.FLOAT32, 2.0**-24)
        return compute(fractions.shape, lambda i: cast(fractions.at(i), dtype) * scale)

    def serial_normals(self, count: Size) -> Tensor:
        """Standard normal samples in float64, made two at a time."""
        return self._draw(count, FLOAT)

    def normals(
        self, shape: Sizes, order: Order | None, dtype: DType, mean: Scalar, std: Scalar, flat: bool
    ) -> Tensor:
        """As `normal_` fills a tensor. `flat` is whether that is contiguous."""

        def scaled(sample: Expr) -> Expr:
            factor, shift = (cast(unwrap(x), sample.dtype) for x in (std, mean))
            return cast(sample * factor + shift, dtype)

        count, parts = math.prod(shape), []
        in_blocks = known_size(pick(count >= _BLOCK, count, 0)) if flat else 0
        if not same(in_blocks, 0):
            parts += self._block_normals(in_blocks, dtype)
        if not same(in_blocks, count) or not parts:
            parts.append(self.serial_normals(known_size(count - in_blocks)))
        parts = [mapped(part, part.shape, None, scaled) for part in parts]
        samples = concatenate(parts, 0) if len(parts) > 1 else parts[0]
        return converted(arranged(samples, shape, order), dtype, order)

    def _block_normals(self, count: Size, dtype: DType) -> list[Tensor]:
        """If blocks do not fill the tensor, eager draws one more, which overwrites its end."""
        whole, rest, half = count // _BLOCK, count % _BLOCK, _BLOCK // 2
        blocks = (count + _BLOCK - 1) // _BLOCK
        # It first draws for every element, unless that has no room for a float32.
        first = whole * _BLOCK if dtype.is_half else count
        uniforms = self.uniforms(first + (blocks - whole) * _BLOCK, dtype)

        def uniform(block: Expr, lane: Expr) -> Expr:
            return uniforms.at(select(block < whole, block * _BLOCK, as_expr(first)) + lane)

        radii = compute((blocks, half), lambda b, j: _radius(uniform(b, j)))

        def projected(wave: Op) -> Tensor:
            def element(block: Expr, _: Expr, lane: Expr) -> Expr:
                return radii.at(block, lane) * apply(wave, uniform(block, lane + half) * math.tau)

            return compute((blocks, 1, half), element)

        samples = concatenate([projected(Op.COS), projected(Op.SIN)], 1)
        if same(rest, 0):
            return [samples.restride((count,), (1,))]
        last = pick(count > 0, _BLOCK, 0)
        head = samples.restride((known_size(count - last),), (1,))
        return [head, samples.restride((last,), (1,), blocks * _BLOCK - last)]


def _radius(uniform: Expr) -> Expr:
    return apply(Op.SQRT, apply(Op.LOG, 1 - uniform) * -2)


def count_until_invalid(shape: Sizes, order: Order | None, is_valid: Callable[..., Expr]) -> Size:
    """How many elements lie in memory before the first invalid one. Eager draws for those, and
    only then raises."""
    count, steps = math.prod(shape), dense_strides(shape, order)

    def position(*indices: Expr) -> Expr:
        own = sum((i * step for i, step in zip(indices, steps, strict=True)), ZERO)
        return cast(select(is_valid(*indices), as_expr(count), own), DType.INT64)

    first = reduce_over(Reduction.MIN, shape, position)
    return read_size(minimum(first, cast(as_expr(count), DType.INT64)))


def when(condition: Expr, action: Callable[[], object]) -> None:
    """A run-time branch. Tensors made by `action` do not outlive it."""

    def once(_: Size, total: Size) -> Size:
        action()
        return total

    accumulate(read_size(cast(condition, DType.INT64)), once)


def remainder(word: Expr, divisor: Expr) -> Expr:
    """Of a word without its sign, by an int32. It is exact in float64, which has vectors."""
    number, by = cast(word, FLOAT), cast(cast(divisor, DType.INT32), FLOAT)
    number = select(number < 0, number + 2.0**32, number)
    return cast(cast(number - apply(Op.FLOOR, number / by) * by, DType.INT32), DType.INT64)


def arranged(drawn: Tensor, shape: Sizes, order: Order | None) -> Tensor:
    """Eager gives the numbers to a tensor's elements in the order in which those lie in memory."""
    return drawn.restride(shape, dense_strides(shape, order or row_major(len(shape))))


def mapped(
    drawn: Tensor, shape: Sizes, order: Order | None, formula: Callable[[Expr], Expr]
) -> Tensor:
    """A new tensor that holds `formula` of each number."""
    numbers = arranged(drawn, shape, order)
    return compute(shape, lambda *indices: formula(numbers.at(*indices)), order)


def trials(shape: Sizes, order: Order | None, p: Scalar, generator: Generator) -> Tensor:
    """Bools, each true with probability `p`."""
    fractions = Stream("bernoulli", generator).fractions(math.prod(shape), FLOAT)
    # Most processors have no vector instruction to convert an int64.
    bound = cast(apply(Op.CEIL, cast(unwrap(p), FLOAT) * 2.0**53), DType.INT64)
    return mapped(fractions, shape, order, lambda fraction: fraction < bound)
