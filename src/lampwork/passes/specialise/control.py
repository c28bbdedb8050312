"""Branches and loops: folded where their course is known, and kept where it is not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir import types
from lampwork.ir.expr import BOOL, INDEX, Var, as_expr
from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.program import Assign, If, While
from lampwork.ops.joins import UNDEFINED, Join, Mismatch
from lampwork.ops.scalars import Sym, choose, is_scalar, scalar_dtype, wrap
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import NeedsConstant, decided, emit, is_guardable
from lampwork.passes.specialise.state import Attribute, Path, State
from lampwork.passes.specialise.values import NeedsTorch, leaf_key

Run = Callable[[Block, Sequence[Any]], list[Any]]

# A loop this short is always unrolled, which lets its steps fuse. A longer one only if it must be.
_SHORT_LOOP = 4
_MOST_UNROLLED = 1024
_MOST_PEELED = 2
# Each round generalises something, and few things have many steps from exact to general.
_MOST_ROUNDS = 12


def branch(state: State, node: Node, condition: Any, run: Run) -> list[Any]:
    if isinstance(condition, Sym):
        test = state.trace.simplify(as_expr(condition, BOOL))
        if not test.is_const and (state.choices.branches or not is_guardable(test)):
            state.choices.made_any |= is_guardable(test)
            return _keep_branch(state, node, condition, run)
        if (known := decided(test)) is None:
            return _keep_branch(state, node, condition, run)
        condition = known
    return run(node.blocks[0 if condition else 1], ())


def _raises(block: Block) -> bool:
    return any(node.kind == "prim::RaiseException" for node in block.nodes())


def _keep_branch(state: State, node: Node, condition: Sym, run: Run) -> list[Any]:
    recorder, test = state.recorder, as_expr(condition, BOOL)
    kept = recorder.add("prim::If", [condition])
    blocks, tests = (kept.add_block(), kept.add_block()), (test, ~test)

    def follow(side: int) -> Path:
        with state.path(blocks[side], tests[side]) as path:
            path.values = run(node.blocks[side], ())
        return path

    # Where one side raises, the branch is a check, and the other side is straight-line code.
    side = int(_raises(node.blocks[1]))
    first = follow(side)
    if first.values is None:
        emit(If(tests[side], first.statements))
        state.trace.learn(tests[1 - side])
        return run(node.blocks[1 - side], ())
    second = follow(1 - side)
    if second.values is None:
        emit(If(tests[1 - side], second.statements))
        state.trace.learn(tests[side])
        state.trace.block.extend(first.statements)
        recorder.splice(first.block, first.names)
        state.attributes = first.attributes
        return first.values
    return _merge_paths(state, kept, condition, (second, first) if side else (first, second))


def _merge_paths(state: State, kept: Node, condition: Sym, paths: tuple[Path, Path]) -> list[Any]:
    keys = _changed(state.attributes, *paths)
    a, b = (
        [*(path.values or ()), *(state.read_attribute(path.attributes, key) for key in keys)]
        for path in paths
    )
    differing = [(x, y) for x, y in zip(a, b, strict=True) if x is not y]
    numbers = all(
        is_scalar(x) and is_scalar(y) and scalar_dtype(x) is scalar_dtype(y) for x, y in differing
    )
    if numbers and not any(path.statements for path in paths):
        # A formula, and so something that can still be guarded: `a and b` is the usual case.
        merged = [x if x is y else choose(condition, x, y) for x, y in zip(a, b, strict=True)]
    else:
        join = Join(since=min(path.first_serial for path in paths))
        merged = join.merge_all(a, b)
        for path, values in zip(paths, (a, b), strict=True):
            path.statements.append(_matched(join, merged, values))
        emit(If(as_expr(condition, BOOL), paths[0].statements, paths[1].statements))
    recorder = state.recorder
    rows = _unnamed(state, merged, a, b)
    for column, path in enumerate(paths, 1):
        with recorder.inside(path.block, path.names):
            path.block.set_outputs([recorder.value(row[column]) for row in rows])
    for row in rows:
        recorder.add_result(kept, row[0])
    return _take_attributes(state, keys, merged)


def _matched(join: Join, merged: Sequence[Any], values: Sequence[Any]) -> Assign:
    if (assignment := join.match(merged, values)) is None:
        raise Mismatch("a tensor is laid out differently on each path")
    return assignment


def _changed(before: dict[Attribute, Any], *paths: Path) -> list[Attribute]:
    changes = (
        key
        for path in paths
        for key, new in path.attributes.items()
        if before.get(key, UNDEFINED) is not new
    )
    return list(dict.fromkeys(changes))


def _take_attributes(state: State, keys: list[Attribute], merged: list[Any]) -> list[Any]:
    count = len(merged) - len(keys)
    state.attributes.update(zip(keys, merged[count:], strict=True))
    return merged[:count]


def _unnamed(state: State, merged: Sequence[Any], *others: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Each tensor or number in `merged` that the graph has no value for, beside its counterparts."""

    def rows(first: Any, *rest: Any) -> Iterator[tuple[Any, ...]]:
        if isinstance(first, tuple):
            columns = [[x] * len(first) if x is UNDEFINED else x for x in rest]
            for row in zip(first, *columns, strict=True):
                yield from rows(*row)
        elif isinstance(first, (Tensor, Sym)) and state.recorder.find(first) is None:
            yield first, *rest

    found: dict[object, tuple[Any, ...]] = {}
    for row in rows(tuple(merged), *map(tuple, others)):
        found.setdefault(leaf_key(row[0]), row)
    return list(found.values())


def loop(state: State, node: Node, arguments: Sequence[Any], run: Run) -> list[Any]:
    """Keep the loop if the types that it carries settle. Otherwise peel steps off its front."""
    trips, go_on, *carried = arguments
    failures = 0
    for step in range(_MOST_UNROLLED + 1):
        running = wrap(state.trace.simplify(as_expr(go_on, BOOL) & as_expr(step < trips, BOOL)))
        if running is False:
            return carried
        unrolling = running is True and (_is_short(trips) or failures > _MOST_PEELED)
        if not unrolling:
            try:
                return _keep_loop(state, node, step, trips, [go_on, *carried], run)
            except NotNative as error:
                failures += 1
                hopeless = failures > _MOST_PEELED and not isinstance(error, NeedsConstant)
                too_long = isinstance(trips, int) and _MOST_UNROLLED < trips < INDEX.limits[1]
                if isinstance(error, NeedsTorch) or (too_long and failures > _MOST_PEELED):
                    raise
                if (known := decided(running)) is None or (hopeless and running is not True):
                    raise
                if not known:
                    return carried
        go_on, *carried = run(node.blocks[0], [step, *carried])
    raise NotNative(f"the loop would have to be unrolled more than {_MOST_UNROLLED} times")


def _is_short(trips: Any) -> bool:
    return isinstance(trips, int) and trips <= _SHORT_LOOP


def _keep_loop(
    state: State, node: Node, start: int, trips: Any, initial: list[Any], run: Run
) -> list[Any]:
    """`initial` is the condition, then the carried values. Attributes that change join them."""
    recorder, guards, count = state.recorder, state.trace.program.guards, len(initial)
    join, merged = Join(), list(initial)
    keys: list[Attribute] = []
    limit = as_expr(trips)
    counter = Var("step", hint=TYPICAL_SIZE, bounds=(0, INDEX.limits[1]))
    index = Var(
        "step", hint=TYPICAL_SIZE, bounds=(start, max(min(limit.high, INDEX.limits[1]) - 1, start))
    )
    for _ in range(_MOST_ROUNDS):
        guarded, stale = len(guards), _stale_reads(state)
        kept = recorder.add("prim::Loop", [trips, initial[0]])
        rows = _unnamed(state, merged[1:], initial[1:])
        body = kept.add_block()
        try:
            with state.path(body, index < limit) as path:
                state.fewest_trips = min(
                    state.fewest_trips, trips if isinstance(trips, int) else _MOST_UNROLLED + 1
                )
                _name_step(state, body, index, start)
                for leaf, _ in rows:
                    recorder.name(leaf, body.add_input(recorder.type_of(leaf)))
                state.attributes.update(zip(keys, merged[count:], strict=True))
                path.values = run(node.blocks[0], [Sym(index), *merged[1:count]])
        except NotNative:
            kept.remove()
            del guards[guarded:]
            raise
        following = merged
        if path.values is not None:
            for key in _changed(
                state.attributes | dict(zip(keys, merged[count:], strict=True)), path
            ):
                if key not in keys:
                    keys.append(key)
                    initial.append(state.read_attribute(state.attributes, key))
                    merged.append(initial[-1])
            following = [*path.values, *(path.attributes[key] for key in keys)]
        again = join.match(merged, following)
        if again is not None and stale == _stale_reads(state):
            break
        kept.remove()
        del guards[guarded:]
        merged = join.merge_all(merged, following)
    else:
        raise Mismatch("what the loop carries has no one type")
    entry = _matched(join, merged, initial)
    emit(Assign([counter, *entry.targets], [as_expr(start), *entry.words]))
    onward = Assign([counter, *again.targets], [counter + 1, *again.words])
    condition = as_expr(merged[0], BOOL) & (counter < limit)
    emit(While(condition, [Assign([index], [counter]), *path.statements, onward]))
    rows = _unnamed(state, merged[1:], initial[1:], following[1:])
    with recorder.inside(body, path.names):
        ends = (
            [following[0], *(row[2] for row in rows)]
            if path.values
            else [False, *(row[0] for row in rows)]
        )
        body.set_outputs([recorder.value(end) for end in ends])
    inputs = [
        _steps_left(state, trips, start),
        kept.inputs[1],
        *(recorder.value(row[1]) for row in rows),
    ]
    recorder.block.append(kept).set_inputs(inputs)
    for row in rows:
        recorder.add_result(kept, row[0])
    return _take_attributes(state, keys, merged)[1:]


def _stale_reads(state: State) -> int:
    return sum(items.stale_reads for items in state.lists)


def _name_step(state: State, body: Block, index: Var, start: int) -> None:
    """The kept loop counts from zero, after the `start` steps that were peeled off."""
    recorder, step = state.recorder, body.add_input(types.INT)
    if start:
        step = body.append(Node("aten::add", [step, recorder.value(start)], [types.INT])).output
    recorder.name(Sym(index), step)


def _steps_left(state: State, trips: Any, start: int) -> Value:
    recorder = state.recorder
    if not start or isinstance(trips, int):
        return recorder.value(trips - start)
    return recorder.add("aten::sub", [trips, start]).add_output(types.INT)
