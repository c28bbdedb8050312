"""Shortens a reduction or a cached row whose terms are all the same from some position on, as
those of a causal softmax are. The rest of the terms are worked out once."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.expr import (
    FALSE,
    TRUE,
    Binder,
    Expr,
    Op,
    Reduce,
    Reduction,
    Row,
    apply,
    cast,
    maximum,
    minimum,
    neutral,
    post_order,
    reduce,
    rewrite,
    row,
    row_element,
    select,
)
from lampwork.ir.expr.buffers import loads_in
from lampwork.ir.loops.program import Kernel, Program, Statement
from lampwork.loops.analysis.affine import constant_step
from lampwork.loops.analysis.cost import points
from lampwork.loops.cpu.simplify import as_index
from lampwork.loops.kernels import replace_kernels

# In a shorter loop, a masked tail costs more than the skipped steps save.
_FEWEST_STEPS = 96
_SHORTENED = (Reduction.SUM, Reduction.MAX, Reduction.MIN)


@dataclass(frozen=True, slots=True)
class _Cut:
    """A loop's terms are `first` before `stop`, and `rest` from there on."""

    stop: Expr
    first: Expr
    rest: Expr


def skip_masked_terms(program: Program) -> None:
    program.body = replace_kernels(program.body, _shortened)


def _shortened(kernel: Kernel) -> list[Statement]:
    if not kernel.ordered:
        kernel.stores = kernel.with_roots(rewrite(kernel.roots(), _rewritten))
    return [kernel]


def _rewritten(x: Expr) -> Expr:
    if x.op is Op.ELEMENT and isinstance(cache := x.args[0], Row) and (cut := _cut(cache)):
        shorter = row(cut.first, cache.axes[0], cut.stop, cache.capacity)
        return select(x.args[1] < cut.stop, row_element(shorter, x.args[1]), cut.rest)
    if not (isinstance(x, Reduce) and x.kind in _SHORTENED and (cut := _cut(x))):
        return x
    skipped, op = x.extents[0] - cut.stop, x.kind.combines
    rest = cut.rest * cast(skipped, x.dtype) if x.kind is Reduction.SUM else cut.rest
    rest = select(skipped > 0, rest, neutral(op, x.dtype))
    return apply(op, reduce(x.kind, cut.first, x.axes, [cut.stop]), rest)


def _cut(x: Binder) -> _Cut | None:
    k = x.axes[0]
    if len(x.axes) > 1 or not x.is_whole or points([k]) < _FEWEST_STEPS:
        return None
    # A length that varies by row keeps the vectors on this axis.
    if any(constant_step(read.address, k) not in (0, 1) for read in loads_in(x.body)):
        return None
    for test in post_order([x.body], lambda y: y.args if k in y.free else ()):
        if test.op not in (Op.LT, Op.LE) or k not in test.free:
            continue
        low, high = map(as_index, test.args)
        if low is None or high is None:
            continue
        # The test holds where this is positive.
        excess = high - low + int(test.op is Op.LE)
        step = constant_step(excess, k)
        if step not in (1, -1):
            continue
        early, late = (FALSE, TRUE) if step == 1 else (TRUE, FALSE)
        if k not in (rest := _given(x.body, test, late)).free:
            stop = k + 1 - excess if step == 1 else k + excess
            return _Cut(minimum(maximum(stop, 0), k.extent), _given(x.body, test, early), rest)
    return None


def _given(body: Expr, test: Expr, outcome: Expr) -> Expr:
    return rewrite([body], lambda y: outcome if y is test else y)[0]
