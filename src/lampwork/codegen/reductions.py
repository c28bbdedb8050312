"""The inner loops of a kernel: reductions, and rows computed into a cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from lampwork.codegen import access, widening_dots
from lampwork.codegen.builder import Value, Variable, lanes_of
from lampwork.codegen.combiners import Combiner, State, carried, combiner, settled, total_type
from lampwork.codegen.evaluator import ROW_PADDING, Evaluator
from lampwork.codegen.scalar import constant_value
from lampwork.ir.expr import (
    TRUE,
    Binder,
    Expr,
    Reduce,
    Reduction,
    Row,
    Var,
    WideningDot,
    const,
    minimum,
    substitute_all,
)

# A running sum is carried into its total after this many steps. A product then rounds about as
# eager's BLAS does, for 2% of its speed. At a depth of 4,096 its error would otherwise be tenfold.
_BLOCK_STEPS = {Reduction.SUM: 32, Reduction.DOT: 384}

Values = Sequence[Value]


def run_loops(lanes: Mapping[Var, int], evaluator: Evaluator, binders: list[Binder]) -> list[Value]:
    """The values of reductions, or of rows, that share their loops."""
    own = lanes.get(binders[0].axes[-1])
    if rows := [x for x in binders if isinstance(x, Row)]:
        return _fill_rows(evaluator, rows, own or 1)
    wanted = _reductions(binders)
    searches = {(x.kind.combines, x.body): x for x in wanted if x.kind.finds_position}
    sources = [searches.get((x.kind.combines, x.body), x) for x in wanted]
    group = list(dict.fromkeys(sources))
    states = dict(zip(group, _final_states(evaluator, group, own), strict=True))
    values = []
    for x, source in zip(wanted, sources, strict=True):
        rule = combiner(source)
        finish = rule.finish if x is source else rule.extreme
        values.append(evaluator.value(finish(_named(evaluator, rule.start, states[source]))))
    return values


def _final_states(evaluator: Evaluator, group: list[Reduce], own: int | None) -> list[Values]:
    outer = evaluator.lanes if evaluator.is_vector(group[0]) else None
    if outer is None or own is None:
        with _earlier_tiles_aside(evaluator) if outer else nullcontext():
            states = _Loops(evaluator, group, own or 1, outer.count if outer else 1).run()
        return [
            _merged(evaluator, x, [state], outer.count if outer else 1)
            for x, state in zip(group, states, strict=True)
        ]
    # Each lane of the kernel's vectors gets a reduction of its own, vectorised along its own axis.
    first = Var("first", bounds=(0, outer.axis.high))
    evaluator.bind(first, outer.first)
    copies = []
    for lane in range(outer.count):
        index = minimum(first + lane, outer.axis.extent - 1) if outer.mask else first + lane
        copies += _reductions(substitute_all(group, {outer.axis: index}))
    states = _Loops(evaluator, copies, own, 1).run()
    return [
        _merged(evaluator, x, states[n :: len(group)], outer.count) for n, x in enumerate(group)
    ]


def _reductions(group: Sequence[Expr]) -> list[Reduce]:
    return [x for x in group if isinstance(x, Reduce)]


@contextmanager
def _earlier_tiles_aside(evaluator: Evaluator) -> Iterator[None]:
    """Keep finished products in memory, or LLVM may spill a running sum to make room for them."""
    function, known = evaluator.function, evaluator.known
    products = [x for x in evaluator.known_in_scope() if isinstance(x, Reduce) and x.contracts]
    aside = {x: replace(function.variable(known[x]), stays_in_memory=True) for x in products}
    yield
    known.update((x, variable.get()) for x, variable in aside.items())


def _apply(
    evaluator: Evaluator, formula: Callable[..., State], like: State, *states: Values
) -> Values:
    """A formula over states, applied to ones that are already emitted."""
    return evaluator.values(formula(*(_named(evaluator, like, values) for values in states)))


def _named(evaluator: Evaluator, like: State, values: Values) -> State:
    variables = tuple(Var("state", part.dtype) for part in like)
    evaluator.known.update(zip(variables, values, strict=True))
    return variables


def _halve(
    evaluator: Evaluator, rule: Combiner, state: Values, interleaved: bool = False
) -> Values:
    count = lanes_of(state[0].type)
    lanes = range(count)
    picks = (lanes[::2], lanes[1::2]) if interleaved else (lanes[: count // 2], lanes[count // 2 :])
    halves = [[evaluator.function.shuffle(value, pick) for value in state] for pick in picks]
    return _apply(evaluator, rule.merge, rule.start, *halves)


def _merged(evaluator: Evaluator, x: Reduce, states: Sequence[Values], count: int) -> Values:
    """Merge lanes until `count` are left: one for each state, if there are several."""
    function, rule, state = evaluator.function, combiner(x), states[0]
    if len(states) > 1:
        join = access.concatenate if lanes_of(state[0].type) > 1 else access.assemble
        state = [join(function, parts) for parts in zip(*states, strict=True)]
    while lanes_of(state[0].type) > count:
        state = _halve(evaluator, rule, state, interleaved=len(states) > 1)
    return state


class _Loops:
    """A nest of reduction loops: `own` lanes on its last axis, or `outer` on the kernel's."""

    def __init__(self, evaluator: Evaluator, group: list[Reduce], own: int, outer: int) -> None:
        self.evaluator, self.function, self.group = evaluator, evaluator.function, group
        self.axes = group[0].axes
        self.extents = group[0].extents
        self.counts = [1] * (len(self.axes) - 1) + [own]
        self.outer = outer
        self.rules = [combiner(x) for x in group]
        widths = [outer] if outer > 1 else evaluator.lane_counts(self.extents[-1], own)
        # The tail is narrower than a whole step, so it accumulates apart.
        self.running = {
            width: [[self._variable(part, width) for part in rule.start] for rule in self.rules]
            for width in widths
        }
        self.sums = [
            n for n, x in enumerate(group) if x.kind in _BLOCK_STEPS and x.dtype.is_floating
        ]
        self.blocked, self.block = self._choose_block()
        self.is_long = self._is_long()
        self.totals = {
            (width, n): replace(
                self._variable(const(0, total_type(group[n])), width), stays_in_memory=True
            )
            for width in self.running
            for n in (self.sums if self.block else ())
        }

    def _variable(self, start: Expr, width: int) -> Variable:
        return self.function.variable(self.function.splat(constant_value(start), width))

    def _choose_block(self) -> tuple[int, int]:
        """Which axis is run in blocks, and how long they are."""
        budget = min((_BLOCK_STEPS[self.group[n].kind] for n in self.sums), default=0)
        for depth in reversed(range(len(self.axes) if budget else 0)):
            steps = -(-self.extents[depth].high // self.counts[depth])
            if steps > budget:
                return depth, budget * self.counts[depth]
            budget = max(budget // max(steps, 1), 1)
        return -1, 0

    def run(self) -> list[Values]:
        self._nest(0)
        with self._when_long():
            for (width, n), total in self.totals.items():
                self._update(settled, n, total, *self.running[width][n])
        states = []
        for n, rule in enumerate(self.rules):
            merged: Values = []
            for width, running in self.running.items():
                state: Values = [variable.get() for variable in running[n]]
                while merged and lanes_of(merged[0].type) > width:
                    merged = _halve(self.evaluator, rule, merged)
                merged = (
                    _apply(self.evaluator, rule.merge, rule.start, merged, state)
                    if merged
                    else state
                )
            states.append(merged)
        return states

    def _nest(self, depth: int) -> None:
        evaluator, function = self.evaluator, self.function
        if depth == len(self.axes):
            self._step()
            return
        evaluator.hoist(x.body for x in self.group)
        extent = self.extents[depth]
        loop = partial(
            evaluator.loop,
            self.axes[depth],
            extent,
            self.counts[depth],
            partial(self._nest, depth + 1),
        )
        if depth != self.blocked:
            loop()
            return
        stop = evaluator.value(extent)
        with function.loop(0, stop, self.block) as begin:
            loop((begin, function.intrinsic("smin", function.add(begin, self.block), stop)))
            with self._when_long():
                for (width, n), total in self.totals.items():
                    self._update(partial(carried, self.group[n]), n, total, *self.running[width][n])

    def _update(self, formula: Callable[[State], State], n: int, *variables: Variable) -> None:
        """Apply a formula to the total and the running sum of one of the sums."""
        like = const(0, total_type(self.group[n])), *self.rules[n].start
        values = _apply(self.evaluator, formula, like, [variable.get() for variable in variables])
        for variable, value in zip(variables, values, strict=True):
            variable.set(self.function.splat(value, lanes_of(variable.type)))

    def _is_long(self) -> Value | None:
        """Whether there is more than one block, which needs the totals; None if that is sure."""
        is_long = self.extents[self.blocked] > self.block if self.block else TRUE
        for extent in self.extents[: max(self.blocked, 0)]:
            is_long = is_long | (extent > 1)
        return None if is_long is TRUE else self.evaluator.value(is_long)

    def _when_long(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_long is None else self.function.when(self.is_long, True)

    def _instruction(self, x: Reduce) -> widening_dots.Instruction | None:
        if not (x.contracts and isinstance(x.body, WideningDot)):
            return None
        return widening_dots.instruction_for(x.body, self.evaluator.target)

    def _step(self) -> None:
        evaluator, lanes = self.evaluator, self.evaluator.lanes
        own = lanes if lanes is not None and lanes.axis is self.axes[-1] else None
        width = own.count if own else self.outer
        for x, rule, variables in zip(self.group, self.rules, self.running[width], strict=True):
            old = [variable.get() for variable in variables]
            new: Values
            if width >= widening_dots.FEWEST_LANES and (dot := self._instruction(x)):
                a, b = evaluator.values(x.body.args)
                new = [widening_dots.accumulate(self.function, evaluator.target, dot, old[0], a, b)]
            else:
                new = _apply(evaluator, rule.step, rule.start, old)
            for variable, before, after in zip(variables, old, new, strict=True):
                after = self.function.splat(after, width)
                variable.set(
                    self.function.select(own.mask, after, before) if own and own.mask else after
                )


def _padded_bytes(row: Row) -> int:
    return -(-row.capacity // ROW_PADDING) * ROW_PADDING * row.dtype.itemsize


def _fill_rows(evaluator: Evaluator, rows: list[Row], count: int) -> list[Value]:
    function, (along,), extent = evaluator.function, rows[0].axes, rows[0].extents[0]
    caches = [function.scratch(row, _padded_bytes(row)) for row in rows]

    def fill() -> None:
        evaluator.values([row.body for row in rows])
        with evaluator.whole_vectors(along):
            for row, cache in zip(rows, caches, strict=True):
                evaluator.store_all(cache, row.dtype, [(along, row.body)])

    evaluator.hoist(row.body for row in rows)
    with evaluator.scope():
        evaluator.lanes = None
        evaluator.loop(along, extent, count, fill)
    return caches
