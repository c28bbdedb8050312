"""What each kind of reduction keeps, how it takes in an element, and how two lanes merge."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from lampwork.codegen import widening_dots
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    Expr,
    Op,
    Reduce,
    Reduction,
    WideningDot,
    apply,
    cast,
    const,
    minimum,
    neutral,
    select,
)
from lampwork.ir.expr.buffers import loads_in
from lampwork.loops.cpu.simplify import MOST_NARROW_POSITION

State = tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Combiner:
    start: State
    step: Callable[[State], State]
    merge: Callable[[State, State], State]
    finish: Callable[[State], Expr] = lambda state: state[0]
    # A search for a position finds the value there too.
    extreme: Callable[[State], Expr] = lambda state: state[0]


def combiner(x: Reduce) -> Combiner:
    op, body = x.kind.combines, x.body
    if x.kind.finds_position:
        return _position(op, body, x.axes[0])
    if op in (Op.MAX, Op.MIN) and body.dtype.is_floating:
        return _extreme(op, body)
    if body.dtype is BOOL:
        return _truth(op in (Op.MIN, Op.MUL), body)

    def step(state: State) -> State:
        fused = x.contracts and body.dtype.is_floating
        return (_multiply_add(body, state[0]) if fused else apply(op, state[0], body),)

    return Combiner((neutral(op, body.dtype),), step, lambda a, b: (apply(op, a[0], b[0]),))


def total_type(x: Reduce) -> DType:
    """That of the total into which a long float sum or product is carried, a block at a time."""
    return DType.FLOAT64 if x.kind is Reduction.SUM else x.dtype


def carried(x: Reduce, state: State) -> State:
    """The total and the running sum, after a block.

    A float64 sum has no wider type, so it keeps what the addition lost, as in Kahan's method.
    """
    total, running = state
    new = total + cast(running, total.dtype)
    if x.kind is Reduction.SUM and x.dtype is DType.FLOAT64:
        return new, select(abs(new) < math.inf, running - (new - total), 0)
    return new, const(0, running.dtype)


def settled(state: State) -> State:
    """After the last block, the running sum holds the whole."""
    total, running = state
    return total, cast(total, running.dtype)


def _multiply_add(terms: Expr, total: Expr) -> Expr:
    if isinstance(terms, WideningDot):
        terms = widening_dots.formula(terms)
    if terms.op is Op.ADD:
        return _multiply_add(terms.args[1], _multiply_add(terms.args[0], total))
    return apply(Op.FMA, *terms.args, total) if terms.op is Op.MUL else total + terms


def _truth(every: bool, body: Expr) -> Combiner:
    """Kept as a mask as wide as what was compared, since packing it to bits is slow."""
    size = max((read.dtype.itemsize for read in loads_in(body)), default=4)
    mask = {1: DType.INT8, 2: DType.INT16, 4: DType.INT32, 8: DType.INT64}[size]
    found = select(~body if every else body, const(-1, mask), 0)
    return Combiner(
        (const(0, mask),),
        lambda state: (state[0] | found,),
        lambda a, b: (a[0] | b[0],),
        lambda state: state[0].eq(0) if every else state[0].ne(0),
    )


def _extreme(op: Op, body: Expr) -> Combiner:
    """NaN is tracked apart, so that the chain from step to step is one instruction long."""
    flag = DType.INT32 if body.dtype is DType.FLOAT32 else DType.INT64

    def merge(a: State, b: State) -> State:
        return select(b[0] > a[0] if op is Op.MAX else b[0] < a[0], b[0], a[0]), a[1] | b[1]

    return Combiner(
        (neutral(op, body.dtype), const(0, flag)),
        lambda state: merge(state, (body, select(body.eq(body), 0, const(-1, flag)))),
        merge,
        lambda state: select(state[1].eq(0), state[0], math.nan),
    )


def _position(op: Op, body: Expr, index: Expr) -> Combiner:
    """The state is the extreme and its position, then for floats the position of the first NaN."""
    index = cast(index, DType.INT32 if index.high < MOST_NARROW_POSITION else DType.INT64)
    nowhere = const(index.dtype.limits[1], index.dtype)
    no_nan = (nowhere,) if body.dtype.is_floating else ()

    def beats(new: Expr, old: Expr) -> Expr:
        return new > old if op is Op.MAX else new < old

    def step(state: State) -> State:
        best, place, *nan = state
        take = beats(body, best)
        first_nan = (select(body.eq(body), x, minimum(x, index)) for x in nan)
        return select(take, body, best), select(take, index, place), *first_nan

    def merge(a: State, b: State) -> State:
        take = beats(b[0], a[0]) | (b[0].eq(a[0]) & (b[1] < a[1]))
        return select(take, b[0], a[0]), select(take, b[1], a[1]), *map(minimum, a[2:], b[2:])

    def finish(state: State) -> Expr:
        place = select(state[2].eq(nowhere), state[1], state[2]) if no_nan else state[1]
        return cast(place, DType.INT64)

    def extreme(state: State) -> Expr:
        return select(state[2].eq(nowhere), state[0], math.nan) if no_nan else state[0]

    start = neutral(op, body.dtype), const(0, index.dtype), *no_nan
    return Combiner(start, step, merge, finish, extreme)
