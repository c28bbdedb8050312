"""Loops: kept if the types that they carry settle, and otherwise peeled from the front."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from lampwork.errors import NotNative
from lampwork.ir import types
from lampwork.ir.expr import BOOL, FALSE, INDEX, Var, as_expr, next_serial
from lampwork.ir.graph import Node
from lampwork.ir.hints import TYPICAL_SIZE, is_guardable
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Assign, If, While
from lampwork.ops.symbolic.emission import (
    FEW,
    Failure,
    NeedsConstant,
    Text,
    decided,
    emit,
    require_steady,
)
from lampwork.ops.symbolic.host_objects import HostObject, NeverNative
from lampwork.ops.symbolic.joins import UNDEFINED, Join, Mismatch, describe
from lampwork.ops.symbolic.layout import typical
from lampwork.ops.symbolic.scalars import Sym, wrap
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.merging import (
    Finish,
    Run,
    changed_attributes,
    leave_if,
    matched,
    take_attributes,
    unnamed,
    value_on,
)
from lampwork.specialise.state import MOST_UNROLLED, Attribute, Path, State

# A loop this short is unrolled, which lets its steps fuse, unless that makes too many copies
# of a nest. It is the innermost loops of one that gain most.
_SHORT_LOOP, _MOST_SHORT_COPIES, _MOST_SHORT_DEPTH = 4, 64, 3
_MOST_PEELED = 2
# Each loop of a nest that has a step peeled off doubles the copies of the innermost body.
_MOST_NESTED_PEELS = 3
# Each round generalises something, and few things have many steps from exact to general.
_MOST_ROUNDS = 12
_ENDLESS = INDEX.limits[1]


def loop(
    state: State, node: Node, arguments: Sequence[Abstract], run: Run, finish: Finish | None
) -> list[Abstract]:
    trips, go_on, *carried = arguments
    copies, failures = state.copies, 0
    peels, changes_type = state.nested_peels, False
    is_short = isinstance(trips, int) and trips <= min(_SHORT_LOOP, _MOST_SHORT_COPIES // copies)
    is_short = is_short and not _holds_loops(node, _MOST_SHORT_DEPTH)
    is_long = is_guardable(as_expr(trips)) and MOST_UNROLLED < typical(trips) < _ENDLESS
    for step in range(MOST_UNROLLED + 1):
        running = wrap(state.trace.simplify(as_expr(go_on, BOOL) & as_expr(step < trips, BOOL)))
        if running is False:
            return carried
        start = node, step, tuple(map(describe, carried))
        if running is True and start in state.peeled_steps:
            failures, changes_type = failures + 1, True
        elif running is not True or not (is_short or failures > _MOST_PEELED):
            try:
                with state.attempt():
                    results = _KeptLoop(state, node, step, trips, [go_on, *carried]).write(run)
                state.stuck_loops.pop(node, None)
                return results
            except NotNative as error:
                failures += 1
                changes_type = isinstance(error, Mismatch) and error.culprit is None
                if changes_type and not is_long:
                    state.peeled_steps.add(start)
                if (known := decided(running)) is False:
                    return carried
                is_curable = running is True or isinstance(error, NeedsConstant)
                is_stuck = failures > _MOST_PEELED and (is_long or not is_curable)
                if is_stuck or isinstance(error, NeverNative):
                    raise
                if known is None:
                    if not (finish and isinstance(error, Mismatch) and state.take_split()):
                        _check_not_stuck(state, node, error)
                        raise
                    _finish_if_over(state, [step, trips, go_on], partial(finish, carried))
                if step > FEW and isinstance(running, Sym) and is_guardable(running.expr):
                    require_steady(running.expr)
        state.copies = copies * trips if is_short else copies
        state.nested_peels = peels + changes_type
        try:
            if state.nested_peels > _MOST_NESTED_PEELS:
                raise NeverNative("too many nested loops change the type of what they carry")
            go_on, *carried = run(node.blocks[0], [step, *carried])
        finally:
            state.copies, state.nested_peels = copies, peels
    raise NotNative(f"the loop would have to be unrolled more than {MOST_UNROLLED} times")


def _check_not_stuck(state: State, node: Node, error: NotNative) -> None:
    """Each enclosing loop answers a mismatch by peeling a step and trying again."""
    state.stuck_loops[node] += isinstance(error, Mismatch)
    if state.stuck_loops[node] > _MOST_PEELED + 1:
        refusal = NeverNative(*error.args)
        refusal.blame(error.culprit, error.source)
        raise refusal from error


def _finish_if_over(state: State, progress: list[Abstract], finish: Callable[[], object]) -> None:
    """Data decide whether the next step runs, so peeling it takes a way out for if it does not."""
    recorder, (step, trips, go_on) = state.recorder, progress
    more = step < trips
    if recorder.is_new(more):
        recorder.add_result(recorder.add("aten::lt", [step, trips]), more)
    running = more & go_on
    if recorder.is_new(running):
        recorder.add_result(recorder.add("aten::__and__", [more, go_on]), running)
    kept, is_over = recorder.add(Kind.IF, [running]), ~as_expr(running, BOOL)
    kept.add_block()
    with state.path(kept.add_block(), is_over) as path:
        finish()
    leave_if(state, is_over, path)


def _holds_loops(node: Node, depth: int) -> bool:
    """Whether loops nest at least this deep inside `node`."""
    nested = (inner for block in node.blocks for inner in block.nodes() if inner.blocks)
    return not depth or any(_holds_loops(x, depth - (x.kind == Kind.LOOP)) for x in nested)


class _KeptLoop:
    """`initial` is the condition, then the carried values, then the attributes that change.

    The body is run on `merged`, which is made more general until what follows is an instance of it.
    """

    def __init__(
        self, state: State, node: Node, start: int, trips: Abstract, initial: list[Abstract]
    ):
        self.state, self.node, self.start, self.trips = state, node, start, trips
        self.count, self.initial, self.merged = len(initial), initial, list(initial)
        self.keys: list[Attribute] = []
        self.join, self.first_serial = Join(), next_serial()
        last = max(min(as_expr(trips).high, _ENDLESS) - 1, start)
        self.index = Var("step", hint=TYPICAL_SIZE, bounds=(start, last))

    def write(self, run: Run) -> list[Abstract]:
        state = self.state
        self._anticipate()
        for _ in range(_MOST_ROUNDS):
            take_back, widenings = state.checkpoint(), len(state.trace.widened_lists)
            kept = state.recorder.add(Kind.LOOP, [self.trips, self.initial[0]])
            path = self._run_body(kept, run)
            following = self._following(path)
            onward = self.join.match(self.merged, following)
            is_stale = any(s < self.first_serial for s in state.trace.widened_lists[widenings:])
            if onward is not None and not is_stale:
                stopped = self._emit(path, onward)
                self._record(kept, path, following)
                state.settled_loops[self.node] = self.join, self.keys, self.merged
                results = take_attributes(state, self.keys, self.merged)[1:]
                if stopped is not None:
                    emit(If(stopped, [state.exit_for(Failure(KeyboardInterrupt, Text("", ())))]))
                return results
            take_back()
            self.merged = self.join.merge_all(self.merged, following)
        raise Mismatch("what the loop carries has no one type")

    def _anticipate(self) -> None:
        """An inner loop is met again on each round of an outer one. If it began each time from
        exact values, a nest would take time exponential in its depth."""
        state = self.state
        if not state.is_in_kept_loop or self.node not in state.settled_loops:
            return
        join, keys, settled = state.settled_loops[self.node]
        patterns = settled[: self.count]
        for key, pattern in zip(keys, settled[self.count :], strict=True):
            if isinstance(key[0], HostObject) or key in state.attributes:
                self._carry(key)
                patterns.append(pattern)
        with suppress(Mismatch):
            expected = list(map(join.loosened, patterns, self.initial))
            self.merged = self.join.merge_all(self.initial, expected)

    def _carry(self, key: Attribute) -> None:
        self.keys.append(key)
        self.initial.append(value_on(self.state, self.state.attributes, key, self.first_serial))
        self.merged.append(self.initial[-1])

    def _assigned(self) -> dict[Attribute, Abstract]:
        return dict(zip(self.keys, self.merged[self.count :], strict=True))

    def _run_body(self, kept: Node, run: Run) -> Path:
        state, recorder = self.state, self.state.recorder
        rows, body = unnamed(state, self.merged[1:]), kept.add_block()
        with state.path(body, self.index < as_expr(self.trips)) as path:
            trips = self.trips if isinstance(self.trips, int) else _ENDLESS
            state.fewest_trips = min(state.fewest_trips, trips)
            # The kept loop counts from zero, after the steps that were peeled off.
            step = body.add_input(types.INT)
            if self.start:
                operands = [step, recorder.value(self.start)]
                step = body.append(Node("aten::add", operands, [types.INT])).output
            recorder.name(Sym(self.index), step)
            for (leaf,) in rows:
                recorder.name(leaf, body.add_input(recorder.type_of(leaf)))
            state.attributes.update(self._assigned())
            path.values = run(self.node.blocks[0], [Sym(self.index), *self.merged[1 : self.count]])
        return path

    def _following(self, path: Path) -> list[Abstract]:
        """What the next step starts from. A body that always raises leaves nothing to it."""
        if path.values is None:
            return [UNDEFINED] * len(self.merged)
        assigned = self._assigned()
        for key in changed_attributes(self.state.attributes | assigned, path):
            if key not in assigned:
                self._carry(key)
        return [*path.values, *(path.attributes[key] for key in self.keys)]

    def _emit(self, path: Path, onward: Assign) -> Var | None:
        """Where attributes are still to be written, the variable that says a signal has come."""
        state = self.state
        owners = (owner for owner, _ in (*state.attributes, *self.keys))
        has_writes = state.managers or any(isinstance(owner, HostObject) for owner in owners)
        stopped = Var("stopped", BOOL, False) if has_writes else None
        if stopped is not None:
            emit(Assign([stopped], [FALSE]))
            onward = Assign([*onward.targets, stopped], [*onward.words, FALSE])
        counter = Var("step", hint=TYPICAL_SIZE, bounds=(0, _ENDLESS))
        entry = matched(self.join, self.merged, self.initial)
        emit(Assign([counter, *entry.targets], [as_expr(self.start), *entry.words]))
        onward = Assign([counter, *onward.targets], [counter + 1, *onward.words])
        condition = as_expr(self.merged[0], BOOL) & (counter < as_expr(self.trips))
        body = [Assign([self.index], [counter]), *path.statements, onward]
        emit(While(condition, body, is_interruptible=True, stopped=stopped))
        return stopped

    def _record(self, kept: Node, path: Path, following: list[Abstract]) -> None:
        recorder, trips, start = self.state.recorder, self.trips, self.start
        rows = unnamed(self.state, self.merged[1:], self.initial[1:], following[1:])
        with recorder.inside(path.block, path.names):
            go_on = False if path.values is None else following[0]
            path.block.set_outputs([recorder.value(x) for x in (go_on, *(row[2] for row in rows))])
        if start and isinstance(trips, Sym):
            steps_left = recorder.add("aten::sub", [trips, start]).add_output(types.INT)
        else:
            steps_left = recorder.value(trips - start)
        inputs = [steps_left, kept.inputs[1], *(recorder.value(row[1]) for row in rows)]
        recorder.block.append(kept).set_inputs(inputs)
        for row in rows:
            recorder.add_result(kept, row[0])
