"""Rough costs, in operations on single elements, for choosing between schedules."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from lampwork.ir.expr import INDEX, Binder, Expr, Op, Var, post_order
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import TINY

# Waking another core and joining it again costs about a microsecond. This much work takes ten.
TASK_WORK = 100_000
LINE_BYTES = 64
# Rows this far apart fall on so few sets of the cache that they push each other out.
FAR_BYTES = 2048
# Data up to this size stays in the second-level cache, and is not worth prefetching.
RESIDENT_BYTES = 256 * 1024

_FREE = frozenset({
    Op.CONST, Op.VAR, Op.POLYNOMIAL, Op.BITCAST, Op.BELOW, Op.FLUSHABLE, Op.REDUCE, Op.ROW,
})  # fmt: skip
_SINGLE = frozenset({
    Op.LOAD, Op.ELEMENT, Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.AND, Op.OR,
    Op.XOR, Op.NOT, Op.SHL, Op.SHR, Op.LT, Op.LE, Op.EQ, Op.SELECT, Op.CAST, Op.FMA, Op.COPYSIGN,
    Op.RUNNING, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND,
})  # fmt: skip
# A widening dot counts as its formula: four halves are picked out, multiplied and added.
_COSTS = {Op.DIV: 4, Op.SQRT: 4, Op.WIDENING_DOT: 7}
_FUNCTION = 20


def operation_cost(x: Expr) -> int:
    if x.op in _FREE or (x.dtype is INDEX and x.op in _SINGLE):
        return 0
    return 1 if x.op in _SINGLE else _COSTS.get(x.op, _FUNCTION)


def straight_cost(roots: Iterable[Expr]) -> int:
    """The cost of every operation once, whatever loop it is in."""
    return sum(map(operation_cost, post_order(roots)))


def binders(roots: Iterable[Expr]) -> list[Binder]:
    """Every reduction and cached row, inner ones first."""
    parts = post_order(roots, lambda x: x.args if x.has_binder else ())
    return [x for x in parts if isinstance(x, Binder)]


def points(axes: Iterable[Var]) -> int:
    return prod(hint(variable.extent) for variable in axes)


def is_tiny(variable: Var) -> bool:
    return variable.extent.is_const and variable.extent.integer <= TINY


class Trips:
    """How often each loop body of a kernel runs, given that tiny axes are unrolled."""

    def __init__(self, axes: Iterable[Var]) -> None:
        self.of: dict[Var, int] = {}
        self.tiny: dict[Var, int] = {}
        total = 1
        for variable in axes:
            if is_tiny(variable):
                self.tiny[variable] = variable.extent.integer
            else:
                self.of[variable] = total = total * hint(variable.extent)

    def note_binders(self, roots: Iterable[Expr]) -> None:
        for binder in reversed(binders(roots)):
            total = self._rolled(binder.free)
            for variable in binder.axes:
                total *= hint(variable.extent)
                self.of[variable] = max(total, self.of.get(variable, 0))

    def _rolled(self, free: Iterable[Var]) -> int:
        return max((self.of.get(variable, 1) for variable in free), default=1)

    def evaluations(self, free: frozenset[Var]) -> int:
        """How often an expression with these free variables is evaluated."""
        return self._rolled(free) * prod(self.tiny.get(variable, 1) for variable in free)
