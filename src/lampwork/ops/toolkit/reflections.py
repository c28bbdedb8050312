"""Householder reflections over a batch of matrices, with the signs that LAPACK chooses.

Reflection `k` is `1 - tau * v @ v.T`. Its `v` is 0 above row `k` and 1 there, and the rest of it is
kept below the diagonal of column `k`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO, Expr, Op, Reduction, apply, as_expr, const, select
from lampwork.ops.symbolic.primitives import Element, reduce_over
from lampwork.ops.symbolic.scalars import Size, least
from lampwork.ops.toolkit.matrices import Matrix, Sweep


class Reflections(NamedTuple):
    packed: Element
    tau: Element  # One for each reflection.
    number: Size


def _reflected(sweep: Sweep, v: Element, tau: Element, matrix: Matrix) -> Element:
    x, width = matrix

    def overlap(*point: Expr) -> Expr:
        *b, j = point
        return tau(*b) * reduce_over(
            Reduction.DOT, [sweep.height], lambda i: v(*b, i) * x(*b, i, j)
        )

    taken = sweep.hold([width], overlap)
    return lambda *p: x(*p) - v(*p[:-1]) * taken(*p[:-2], p[-1])


def _length_below(sweep: Sweep, k: Expr, x: Element, *b: Expr) -> Expr:
    """The norm of column `k` below the diagonal, scaled so that no square overflows."""

    def entry(i: Expr) -> Expr:
        return select(i > k, x(*b, i, k), 0)

    peak = reduce_over(Reduction.MAX, [sweep.height], lambda i: abs(entry(i)))

    def square(i: Expr) -> Expr:
        scaled = entry(i) / select(peak.eq(0), 1, peak)
        return scaled * scaled

    return peak * apply(Op.SQRT, reduce_over(Reduction.SUM, [sweep.height], square))


def triangulate(sweep: Sweep, a: Matrix, dtype: DType) -> Reflections:
    """The QR factorisation, as `geqrf` gives it: R lies on and above the diagonal."""
    width = a[1]

    def step(k: Expr, current: Sequence[Element]) -> list[Element]:
        x, taus = current
        rest = sweep.hold([], lambda *b: _length_below(sweep, k, x, *b))

        def new_head(*b: Expr) -> Expr:
            old = x(*b, k, k)
            return select(
                rest(*b).eq(0),
                old,
                apply(Op.HYPOT, old, rest(*b)) * select(old < 0, const(1, old.dtype), -1),
            )

        head = sweep.hold([], new_head)
        tau = sweep.hold([], lambda *b: select(rest(*b).eq(0), 0, 1 - x(*b, k, k) / head(*b)))

        def direction(*point: Expr) -> Expr:
            *b, i = point
            scaled = x(*b, i, k) / select(rest(*b).eq(0), 1, x(*b, k, k) - head(*b))
            return select(i < k, 0, select(i.eq(k), 1, scaled))

        v = sweep.hold([sweep.height], direction)
        reflected = _reflected(sweep, v, tau, (x, width))

        def packed(*point: Expr) -> Expr:
            *b, i, j = point
            own = select(j.eq(k), select(i.eq(k), head(*b), v(*b, i)), reflected(*point))
            return select((i < k) | (j < k), x(*point), own)

        return [packed, lambda *p: select(p[-2].eq(k), tau(*p[:-2]), taus(*p))]

    number = least(sweep.height, width)
    packed, taus = sweep.run(step, a, (lambda *_: const(0, dtype), 1), steps=number)
    return Reflections(packed, lambda *point: taus(*point, ZERO), number)


def reflect(sweep: Sweep, q: Reflections, c: Matrix, transpose: bool = False) -> Element:
    """`Q @ c` or `Q.T @ c`, where Q is the product of the reflections."""
    last = q.number - 1

    def step(turn: Expr, current: Sequence[Element]) -> list[Element]:
        k = turn if transpose else as_expr(last) - turn

        def direction(*point: Expr) -> Expr:
            return select(point[-1] < k, 0, select(point[-1].eq(k), 1, q.packed(*point, k)))

        v = sweep.hold([sweep.height], direction)
        return [_reflected(sweep, v, lambda *b: q.tau(*b, k), (current[0], c[1]))]

    def first_row(turn: Size) -> Size:
        return turn if transpose else last - turn

    return sweep.run(step, c, steps=q.number, first_row=first_row)[0]
