"""Keeps a kernel's cached rows, which live on the stack, within `MOST_KERNEL_ROW_BYTES`.

Fusion gives a row of symbolic length the most room that a row may have. Many such rows get equal
shares instead, under a guard. Rows that still do not fit are computed again where they are read.
"""

from __future__ import annotations

from functools import reduce
from operator import and_

from lampwork.ir.expr import Expr, Op, Row, rewrite, row, substitute
from lampwork.ir.loops.program import MOST_KERNEL_ROW_BYTES, Kernel, Program, Statement
from lampwork.loops.analysis.assumptions import assume
from lampwork.loops.analysis.cost import binders
from lampwork.loops.kernels import replace_kernels


def bound_rows(program: Program) -> None:
    program.body = replace_kernels(program.body, _bounded)


def _bounded(kernel: Kernel) -> list[Statement]:
    # Each round changes the rows that read the last ones, so they are found afresh.
    while sum(x.bytes for x in _rows(kernel)) > MOST_KERNEL_ROW_BYTES:
        if not _share_room(kernel):
            _uncache_last(kernel)
    return [kernel]


def _rows(kernel: Kernel) -> list[Row]:
    return [x for x in binders(kernel.roots()) if isinstance(x, Row)]


def _share_room(kernel: Kernel) -> bool:
    fixed = [x for x in _rows(kernel) if x.extents[0].is_const]
    varying = [x for x in _rows(kernel) if not x.extents[0].is_const]
    room = MOST_KERNEL_ROW_BYTES - sum(x.bytes for x in fixed)
    if room <= 0:
        return False
    capacity = room // sum(x.dtype.itemsize for x in varying)
    fits = reduce(and_, (x.extents[0] <= capacity for x in varying))
    if not assume(fits):
        return False

    def shrunk(x: Expr) -> Expr:
        if not isinstance(x, Row) or x.extents[0].is_const:
            return x
        return row(x.body, x.axes[0], x.extents[0], min(x.capacity, capacity))

    kernel.stores = kernel.with_roots(rewrite(kernel.roots(), shrunk))
    return True


def _uncache_last(kernel: Kernel) -> None:
    last = _rows(kernel)[-1]

    def recomputed(x: Expr) -> Expr:
        if x.op is not Op.ELEMENT or x.args[0] is not last:
            return x
        return substitute(last.body, {last.axes[0]: x.args[1]})

    kernel.stores = kernel.with_roots(rewrite(kernel.roots(), recomputed))
