"""Multiplies a recurrent loop's inputs by their weights many steps at a time.

A product with one row reads each weight for a single multiplication. If its other operand depends
only on the step's number, the rows of the steps to come can share that read.
"""

from __future__ import annotations

from math import ceil

from lampwork.ir.expr import (
    ONE,
    ZERO,
    Binder,
    Expr,
    Op,
    Var,
    axis,
    maximum,
    minimum,
    substitute,
)
from lampwork.ir.expr.buffers import Buffer, Origin, load, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.mentions import targets_of
from lampwork.ir.loops.program import (
    Assign,
    Define,
    If,
    Kernel,
    Program,
    Statement,
    Store,
    While,
    walk,
)
from lampwork.loops.analysis.affine import coefficient
from lampwork.loops.analysis.aliases import Aliases
from lampwork.loops.analysis.cost import binders, points
from lampwork.loops.analysis.variance import Variance
from lampwork.loops.kernels import precede_loops, replace_parts

# Enough rows for several register tiles, and few enough that their results stay in the cache.
_MOST_STEPS = 24
# With this many rows of its own, a product already runs at most of the peak.
_ENOUGH_ROWS = 4
# Fewer weights than this stay in the first-level cache, where reading them again costs little.
_LEAST_WEIGHTS = 4096


def batch_steps(program: Program) -> None:
    aliases = Aliases(program)

    def blocks_for(loop: While, before: list[Statement]) -> list[Statement]:
        count = _count(loop, before)
        return _CountedLoop(loop, *count, Variance(loop, aliases)).batch() if count else []

    program.body = precede_loops(program.body, blocks_for)


def _count(loop: While, before: list[Statement]) -> tuple[Var, Expr, Expr] | None:
    """The step's number, its first value and its end, if the loop is `for step in range(a, b)`."""
    match *before[-1:], *loop.body[:1], *loop.body[-1:]:
        case (
            Assign([Var() as counter, *_], [Expr() as first, *_]),
            Assign([Var() as step], [copied]),
            Assign([advanced, *_], [following, *_]),
        ) if copied is advanced is counter and following is counter + 1 and first.is_const:
            test = loop.condition.args[0] if loop.condition.op is Op.NOT else None
            if test is not None and test.op is Op.LE and test.args[1] is counter:
                return step, first, test.args[0]
    return None


class _CountedLoop:
    def __init__(self, loop: While, step: Var, first: Expr, end: Expr, variance: Variance) -> None:
        self.loop, self.step, self.first, self.end, self.variance = loop, step, first, end, variance
        self.results: list[Statement] = []

    def batch(self) -> list[Statement]:
        """Returns the definitions that go before the loop."""
        opening, *rest = self.loop.body
        is_counted = all(self.step not in targets_of(statement) for statement in rest)
        is_long = hint(self.end - self.first) >= _ENOUGH_ROWS
        if not (is_counted and is_long and all(v.entry for v in self.end.free)):
            return []
        body, is_in_bounds = [opening], True
        for statement in rest:
            # A later step's load may be in bounds only because this check would have stopped it.
            checks = (s.condition for s in walk([statement]) if isinstance(s, If))
            is_in_bounds &= all(v.entry for check in checks for v in check.free)
            if isinstance(statement, Kernel) and is_in_bounds and not statement.ordered:
                products = [x for x in binders(statement.roots()) if self._gains(x, statement)]
                body += (self._take(x, statement) for x in products)
            body.append(statement)
        self.loop.body = body
        return self.results

    def _gains(self, product: Binder, kernel: Kernel) -> bool:
        if not product.contracts or self.step not in product.free or binders([product.body]):
            return False
        axes, reads = [a for a in kernel.axes if a in product.free], loads_in(product)
        others = product.free.difference(axes, [self.step])
        if not all(v.entry for v in others.union(*(a.extent.free for a in (*axes, *product.axes)))):
            return False
        for read in reads:
            if self.variance.changes(read.buffer) or coefficient(read.address, self.step) is None:
                return False
            if loads_in(read.address):
                return False
        return any(
            points(a for a in (*axes, *product.axes) if a in read.free) >= _LEAST_WEIGHTS
            and points(a for a in axes if a not in read.free) < _ENOUGH_ROWS
            for read in reads
            if self.step not in read.free
        )

    def _take(self, product: Binder, kernel: Kernel) -> Statement:
        """The kernel now reads the product from a block, which the statement returned refills."""
        steps, done = self.end - self.first, self.step - self.first
        size = _MOST_STEPS
        if steps.is_const:
            size = ceil(steps.integer / ceil(steps.integer / size))
        # The last block overlaps the one before it, so that all have the same length.
        rows = axis(maximum(minimum(steps, size), 1))
        start = minimum(done // size * size, steps - rows.extent)
        axes = [a for a in kernel.axes if a in product.free]
        row_size, place = ONE, ZERO
        for variable in axes:
            row_size, place = row_size * variable.extent, place * variable.extent + variable
        block = Buffer(Origin.TEMPORARY, product.dtype, (rows.extent * row_size,), (ONE,))
        self.results.append(Define(block, []))
        replace_parts(kernel, {product: load(block, (done - start) * row_size + place)})
        ahead = substitute(product, {self.step: self.first + start + rows})
        store = Store(block, rows * row_size + place, ahead)
        why = "it is computed for many steps of the loop at once"
        return If((done % size).eq(0), [Kernel((rows, *axes), [store], (), [*kernel.sources], why)])
