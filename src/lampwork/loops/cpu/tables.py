"""Computes once, into a table, what a kernel's inner loop would compute again for every row."""

from __future__ import annotations

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, ONE, Expr, Op, cast, post_order
from lampwork.ir.expr.buffers import Buffer, Origin, load
from lampwork.ir.loops.program import Define, Kernel, Program, Statement, Store
from lampwork.loops.analysis.affine import axes_of
from lampwork.loops.analysis.cost import binders, points, straight_cost
from lampwork.loops.cpu.packing import LEAST_REUSE
from lampwork.loops.kernels import replace_kernels, replace_parts

# Cheaper formulas are as quick to repeat as to look up.
_LEAST_COST = 5


def tabulate(program: Program) -> None:
    program.body = replace_kernels(program.body, lambda kernel: [*_tables(kernel), kernel])


def _tables(kernel: Kernel) -> list[Statement]:
    """Statements to run first. Fusion leaves such work only inside one operator's own formula, as
    the source columns and weights of a resize are."""
    if kernel.is_precomputed or kernel.ordered:
        return []
    if len(kernel.axes) < 2 or points(kernel.axes[:-1]) < LEAST_REUSE:
        return []
    last = kernel.axes[-1]

    def is_column(x: Expr) -> bool:
        return axes_of(x) == [last] and x.op not in (Op.POLYNOMIAL, Op.BELOW)

    parts = post_order(kernel.roots(), lambda x: () if is_column(x) else x.args)
    columns = [
        x for x in parts if is_column(x) and straight_cost([x]) >= _LEAST_COST and not binders([x])
    ]
    if not columns:
        return []
    table = Kernel((last,), [], (), list(kernel.sources), "every row of the next kernel needs it")
    found = {}
    for x in columns:
        buffer = Buffer(
            Origin.TEMPORARY, DType.INT64 if x.dtype is INDEX else x.dtype, (last.extent,), (ONE,)
        )
        table.stores.append(Store(buffer, last, cast(x, buffer.dtype)))
        found[x] = cast(load(buffer, last), x.dtype)
    replace_parts(kernel, found)
    return [*(Define(store.buffer, []) for store in table.stores), table]
