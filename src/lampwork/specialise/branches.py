"""Branches: folded where their course is known, and kept where it is not."""

from __future__ import annotations

from lampwork.ir.expr import BOOL, as_expr
from lampwork.ir.graph import Node
from lampwork.ir.hints import is_guardable
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import If
from lampwork.ops.symbolic.emission import decided, emit
from lampwork.ops.symbolic.joins import Join, Mismatch
from lampwork.ops.symbolic.scalars import Sym, choose, is_scalar, scalar_dtype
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
from lampwork.specialise.state import Path, State


def branch(
    state: State, node: Node, condition: Abstract, run: Run, finish: Finish | None
) -> list[Abstract]:
    """Sides that give values of different types must not meet. The condition then becomes a guard
    if it can, and otherwise one side goes on to the end through its own copy of what follows."""
    if isinstance(condition, Sym):
        test = state.trace.simplify(as_expr(condition, BOOL))
        if not test.is_const and (state.choices.branches or decided(test) is None):
            state.choices.made_any |= is_guardable(test)
            outcome = _keep_or_part(state, node, condition, run, finish)
            if isinstance(outcome, list):
                return outcome
            condition = outcome
    return run(node.blocks[0 if condition else 1], ())


def _keep_or_part(
    state: State, node: Node, condition: Sym, run: Run, finish: Finish | None
) -> list[Abstract] | bool:
    try:
        with state.attempt():
            return _keep(state, node, condition, run, None)
    except Mismatch as error:
        if error.culprit is not None:  # It arose further in, and not where these sides meet.
            raise
        if (known := decided(condition)) is not None:
            return known
        if finish is None or not state.take_split():
            raise
    return _keep(state, node, condition, run, finish)


def _keep(
    state: State, node: Node, condition: Sym, run: Run, finish: Finish | None
) -> list[Abstract] | bool:
    """The outputs; or, if only one side gets past the branch and is still to be run, which."""
    recorder, test = state.recorder, as_expr(condition, BOOL)
    kept = recorder.add(Kind.IF, [condition])
    blocks, tests = (kept.add_block(), kept.add_block()), (test, ~test)

    def follow(side: int) -> Path:
        with state.path(blocks[side], tests[side]) as path:
            values = run(node.blocks[side], ())
            path.values = finish(values) if finish else values
        return path

    # Where one side leaves, the branch is a check, and the other side is straight-line code.
    side = int(any(inner.kind == Kind.RAISE for inner in node.blocks[1].nodes()))
    first = follow(side)
    if first.values is None:
        leave_if(state, tests[side], first)
        return bool(side)
    second = follow(1 - side)
    if second.values is None:
        leave_if(state, tests[1 - side], second)
        state.trace.block.extend(first.statements)
        recorder.splice(first.block, first.names)
        state.attributes = first.attributes
        return first.values
    return _merge(state, kept, condition, (second, first) if side else (first, second))


def _merge(state: State, kept: Node, condition: Sym, paths: tuple[Path, Path]) -> list[Abstract]:
    keys = changed_attributes(state.attributes, *paths)
    start = min(path.first_serial for path in paths)
    a, b = (
        [*(path.values or ()), *(value_on(state, path.attributes, key, start) for key in keys)]
        for path in paths
    )
    are_numbers = all(
        x is y or (is_scalar(x) and is_scalar(y) and scalar_dtype(x) is scalar_dtype(y))
        for x, y in zip(a, b, strict=True)
    )
    if are_numbers and not any(path.statements for path in paths):
        # A formula, and so something that can still be guarded: `a and b` is the usual case.
        merged = [x if x is y else choose(condition, x, y) for x, y in zip(a, b, strict=True)]
    else:
        join = Join(since=start)
        merged = join.merge_all(a, b)
        for path, values in zip(paths, (a, b), strict=True):
            path.statements.append(matched(join, merged, values))
        emit(If(as_expr(condition, BOOL), paths[0].statements, paths[1].statements))
    recorder = state.recorder
    rows = unnamed(state, merged, a, b)
    for column, path in enumerate(paths, 1):
        with recorder.inside(path.block, path.names):
            path.block.set_outputs([recorder.value(row[column]) for row in rows])
    for row in rows:
        recorder.add_result(kept, row[0])
    return take_attributes(state, keys, merged)
