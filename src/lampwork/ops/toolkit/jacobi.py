"""Eigenvalues and singular values by Jacobi's rotations, over a batch of matrices.

Step `k` pairs row `i` with row `(k - i) % n` and rotates every pair at once, so that `n` steps
meet each pair. Unlike QR iteration this has no branch, and so the batch can share vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    INDEX,
    Expr,
    Op,
    Reduction,
    apply,
    as_expr,
    bitcast,
    cast,
    maximum,
    minimum,
    select,
)
from lampwork.ops.symbolic.primitives import Element, compute, reduce_over
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.matrices import Matrix, Sweep, identity, transposed

# Convergence is quadratic, and takes about ten. The limit is for data that are not finite.
_MOST_SWEEPS = 40


class Spectrum(NamedTuple):
    values: Tensor
    vectors: Sequence[Element]  # Row `i` of each of these goes with value `i`.


def epsilon(dtype: DType) -> float:
    return float(np.finfo(dtype.numpy.name).eps)


def _scaled(a: Tensor) -> tuple[Element, Element]:
    """The matrices with their greatest entries between 1 and 2, and the power of two taken out."""
    bits = DType.INT64 if a.dtype is DType.FLOAT64 else DType.INT32
    limits = np.finfo(a.dtype.numpy.name)

    def unit(*b: Expr) -> Expr:
        peak = reduce_over(Reduction.MAX, a.shape[-2:], lambda i, j: abs(a.at(*b, i, j)))
        exponent = bitcast(maximum(peak, float(limits.tiny)), bits) & -(1 << limits.nmant)
        return bitcast(exponent, a.dtype)

    scale = compute(a.shape[:-2], unit).at
    return (lambda *point: a.at(*point) / scale(*point[:-2])), scale


class _Rotation:
    """One step's rotations, from what the two rows of each pair make of a symmetric matrix."""

    def __init__(self, sweep: Sweep, k: Expr) -> None:
        self.sweep, self.k = sweep, k

    def partner(self, i: Expr) -> Expr:
        gap = self.k - i
        return select(gap < 0, gap + as_expr(self.sweep.height), gap)

    def choose(self, diagonal: Element, cross: Element) -> None:
        """`cross` is zero for a pair that is to be left alone."""

        def tangent(*point: Expr) -> Expr:
            *b, i = point
            half_gap = (diagonal(*b, self.partner(i)) - diagonal(*point)) * 0.5
            is_lower = (half_gap > 0) | (half_gap.eq(0) & (i < self.partner(i)))
            size = cross(*point) / (abs(half_gap) + apply(Op.HYPOT, half_gap, cross(*point)))
            return select(cross(*point).eq(0), 0, select(is_lower, size, -size))

        n = [self.sweep.height]
        self.tangent = t = self.sweep.hold(n, tangent)
        self.cosine = self.sweep.hold(n, lambda *p: 1 / apply(Op.SQRT, 1 + t(*p) * t(*p)))

    def of_rows(self, x: Element) -> Element:
        def element(*point: Expr) -> Expr:
            *b, i, j = point
            mixed = x(*point) - self.tangent(*b, i) * x(*b, self.partner(i), j)
            return self.cosine(*b, i) * mixed

        return element

    def held(self, matrix: Matrix) -> Element:
        return self.sweep.hold([self.sweep.height, matrix[1]], self.of_rows(matrix[0]))


def _no_pair(sweep: Sweep, is_due: Element) -> Expr:
    n = sweep.height
    return reduce_over(Reduction.MIN, [n, n, *sweep.batch], lambda i, j, *b: ~is_due(*b, i, j))


def _ranked(sweep: Sweep, keys: Element) -> Element:
    """For each place in ascending order, the row that belongs there."""
    n = sweep.height

    def rank(*point: Expr) -> Expr:
        *b, i = point

        def precedes(j: Expr) -> Expr:
            other, own = keys(*b, j), keys(*point)
            return cast((other < own) | (other.eq(own) & (j < i)), DType.INT32)

        return reduce_over(Reduction.SUM, [n], precedes)

    ranks = sweep.hold([n], rank)

    def row(*point: Expr) -> Expr:
        *b, place = point

        def candidate(i: Expr) -> Expr:
            return select(ranks(*b, i).eq(cast(place, DType.INT32)), cast(i, DType.INT32), 0)

        return reduce_over(Reduction.MAX, [n], candidate)

    rows = sweep.hold([n], row)
    return lambda *point: cast(rows(*point), INDEX)


def _spectrum(
    sweep: Sweep, values: Element, scale: Element, vectors: Sequence[Element], order: Element
) -> Spectrum:
    def value(*point: Expr) -> Expr:
        return values(*point[:-1], order(*point)) * scale(*point[:-1])

    def in_order(x: Element) -> Element:
        return lambda *point: x(*point[:-2], order(*point[:-1]), point[-1])

    return Spectrum(compute((*sweep.batch, sweep.height), value), [*map(in_order, vectors)])


def diagonalise(a: Tensor, with_vectors: bool) -> Spectrum:
    """The eigenvalues of symmetric matrices in ascending order, and if asked their vectors."""
    n, eps = a.shape[-1], epsilon(a.dtype)
    sweep, (start, scale) = Sweep(a.shape[:-2], n, may_unroll=False), _scaled(a)

    def coupling(x: Element, *point: Expr) -> Expr:
        """The entry between two rows, or zero if it is too small to matter."""
        *b, i, j = point
        entry = x(*b, minimum(i, j), maximum(i, j))
        least = eps * apply(Op.SQRT, abs(x(*b, i, i) * x(*b, j, j))) + eps**3
        return select(i.ne(j) & (abs(entry) > least), entry, 0)

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        x, *vectors = current
        rotation = _Rotation(sweep, k)
        cross = sweep.hold([n], lambda *p: coupling(x, *p, rotation.partner(p[-1])))
        rotation.choose(lambda *p: x(*p, p[-1]), cross)
        both_sides = rotation.of_rows(transposed(rotation.held((x, n))))

        def rotated(*point: Expr) -> Expr:
            # The four entries of a pair are known more exactly than the products give them.
            *b, i, j = point
            diagonal = x(*point) - rotation.tangent(*b, i) * cross(*b, i)
            others = select(j.eq(rotation.partner(i)), 0, both_sides(*point))
            return select(i.eq(j), diagonal, others)

        return [rotated, *(rotation.held((v, n)) for v in vectors)]

    def is_over(current: Sequence[Element]) -> Expr:
        return _no_pair(sweep, lambda *point: coupling(current[0], *point).ne(0))

    basis = [(identity(a.dtype), n)] if with_vectors else []
    x, *vectors = sweep.run_until(is_over, _MOST_SWEEPS, step, (start, n), *basis)
    values = sweep.hold([n], lambda *point: x(*point, point[-1]))
    return _spectrum(sweep, values, scale, vectors, _ranked(sweep, values))


def orthogonalise(a: Tensor, with_vectors: bool) -> Spectrum:
    """The singular values of wide matrices in descending order. If asked, also the right vectors,
    each of a length in proportion to its value, and the left ones."""
    (n, width), eps = a.shape[-2:], epsilon(a.dtype)
    sweep, (start, scale) = Sweep(a.shape[:-2], n, may_unroll=False), _scaled(a)
    # A dot product of rows that are as good as orthogonal is left with this much rounding.
    noise = eps * apply(Op.SQRT, cast(as_expr(width), a.dtype))

    def product(x: Element, *point: Expr) -> Expr:
        *b, i, j = point
        return reduce_over(Reduction.DOT, [width], lambda c: x(*b, i, c) * x(*b, j, c))

    def squares(x: Element) -> Element:
        return sweep.hold([n], lambda *point: product(x, *point, point[-1]))

    def coupling(x: Element, square: Element, margin: int, *point: Expr) -> Expr:
        *b, i, j = point
        entry = product(x, *point)
        lengths = apply(Op.SQRT, square(*b, i)) * apply(Op.SQRT, square(*b, j))
        is_large = (abs(entry) > margin * noise * lengths) & (lengths > eps**4)
        return select(i.ne(j) & is_large, entry, 0)

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        x, *vectors = current
        rotation, square = _Rotation(sweep, k), squares(x)
        cross = sweep.hold([n], lambda *p: coupling(x, square, 1, *p, rotation.partner(p[-1])))
        rotation.choose(square, cross)
        return [rotation.held((x, width)), *(rotation.held((v, n)) for v in vectors)]

    def is_over(current: Sequence[Element]) -> Expr:
        # The margin is for these sums being rounded otherwise than a step's.
        square = squares(current[0])
        return _no_pair(sweep, lambda *point: coupling(current[0], square, 2, *point).ne(0))

    basis = [(identity(a.dtype), n)] if with_vectors else []
    rows = sweep.run_until(is_over, _MOST_SWEEPS, step, (start, width), *basis)
    square = squares(rows[0])
    order = _ranked(sweep, lambda *point: -square(*point))
    vectors = rows if with_vectors else []
    return _spectrum(sweep, lambda *p: apply(Op.SQRT, square(*p)), scale, vectors, order)
