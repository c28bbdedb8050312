"""Runs one builtin or tensor operator, and writes its node into the specialised graph."""

from __future__ import annotations

from collections.abc import Mapping

from lampwork.ir.graph import Node
from lampwork.ir.loops.program import Exit, walk
from lampwork.ops.symbolic.emission import Failure, emit
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.containers import (
    NOT_BUILTIN,
    run_builtin,
)
from lampwork.specialise.errors import check_uncaught
from lampwork.specialise.heap import opened
from lampwork.specialise.numpy_scalars import for_operator
from lampwork.specialise.operators import run_operator
from lampwork.specialise.state import Diverged, State


def run_and_record(
    state: State, node: Node, args: list[Abstract], kwargs: Mapping[str, Abstract]
) -> Abstract:
    """It gets a node only if it does or makes anything."""
    trace = state.trace
    start, reliance = len(trace.block), trace.reliance
    failure, result = None, None
    try:
        result, args = run_builtin(state, node, args, kwargs)
        if result is NOT_BUILTIN:
            args = [opened(state, arg, deep=True) for arg in args]
            kwargs = {name: opened(state, arg, deep=True) for name, arg in kwargs.items()}
            args, kwargs = for_operator(state, node.kind, args, kwargs)
            result = run_operator(state, node.kind, args, kwargs)
    except Failure as certain:
        is_alone = len(trace.block) == start  # Or else an earlier check may fail first.
        check_uncaught(state.catchers, certain.error, trace.block if is_alone else None)
        failure, result = certain, None
    written = trace.block[start:]
    is_argument = any(result is arg for arg in args)
    if failure or written or (not is_argument and state.recorder.is_new(result)):
        kept = state.recorder.add(node.kind, args, kwargs)
        may_exit = failure or any(isinstance(s, Exit) for s in walk(written))
        # What is safe only behind an earlier check must not be hoisted in front of it.
        kept.infallible = not may_exit and trace.reliance == reliance
        names = [value.name for value in node.outputs] or [""]
        is_spread = len(names) > 1 and isinstance(result, (list, tuple))
        for part, name in zip((result or ()) if is_spread else [result], names, strict=False):
            state.recorder.add_result(kept, part, name)
    if failure:
        emit(state.exit_for(failure))
        raise Diverged
    return result
