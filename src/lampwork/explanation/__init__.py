"""What a call runs: its kernels, what stayed in the interpreter and why, its memory and time."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import copy_context
from typing import Any

import numpy as np

from lampwork.dispatch.executor import Executor, graph_watcher, observed
from lampwork.errors import NotNative
from lampwork.explanation.report import Report
from lampwork.hosts.torch.dynamo import is_compiled_by_dynamo, state_behind
from lampwork.ir.graph import Graph
from lampwork.ir.kinds import PRINTERS, Kind
from lampwork.ops.symbolic.host_objects import NeedsProfile
from lampwork.runtime.snapshot import undoing_changes
from lampwork.runtime.variants import Variant, observe, timing

_TIMED_RUNS = 3


Timings = dict[Graph | None, np.ndarray]  # The nanoseconds in each kernel of each region.


def explain(function: Any, /, *args: object, **kwargs: object) -> Report:
    """Report on a call of something compiled, by lampwork or by `torch.compile` with its backend.
    Its state and the arguments are left as they were."""
    if is_compiled_by_dynamo(function):
        return copy_context().run(_explain_graphs, function, args, kwargs)
    if not hasattr(function, "executor_for"):
        makers = "script, trace, load, freeze, compile or torch.compile"
        raise TypeError(f"explain takes what {makers} gave, and not a {type(function).__name__}")
    executor, arguments = function.executor_for(args, kwargs)
    return Report(*copy_context().run(_run, executor.afresh(), arguments), executor.weights)


def _explain_graphs(function: Any, args: Sequence[object], kwargs: dict[str, object]) -> Report:
    """Make the call once, and explain each graph that Dynamo runs meanwhile."""
    variants: list[Variant] = []
    best: Timings = {}
    copies: dict[Executor, Executor] = {}

    def watch(executor: Executor, arguments: Sequence[object], ending: NotNative | None) -> None:
        copy = copies[executor] = copies.get(executor) or executor.afresh()
        ran, spent = copy_context().run(_run, copy, arguments)
        variants.extend(ran + ([Variant(lambda miss: miss, ending)] if ending else []))
        best.update({graph: best.get(graph, 0) + times for graph, times in spent.items()})

    graph_watcher.set(watch)
    with undoing_changes([state_behind(function), args, kwargs]):
        function(*args, **kwargs)
    if not copies:
        raise ValueError(
            'this call ran no graph on lampwork: it needs torch.compile(backend="lampwork"), and '
            "code that Dynamo can trace"
        )
    return Report(variants, best)


def _run(executor: Executor, arguments: Sequence[Any]) -> tuple[list[Variant], Timings]:
    variants: list[Variant] = []
    observed.set(variants)
    timing.set(True)
    best: Timings = {}
    for run in range(_TIMED_RUNS):
        with undoing_changes(arguments):
            executor.dispatch(*arguments)
        # A call that only finds out what its fallbacks return is not what later calls are like.
        if not run and any(isinstance(variant.refusal, NeedsProfile) for variant in variants):
            variants.clear()
            if not _has_visible_calls(whole := executor.compile(*arguments)):
                continue
            observe(whole)
        for graph, spent in {v.graph: v.native.nanoseconds for v in variants if v.native}.items():
            best[graph] = np.minimum(best.get(graph, spent), spent)
            spent[:] = 0
        # What the interpreter does may be seen, as printing is, so it is done only once.
        if any(variant.refusal for variant in variants):
            break
    return variants, best


def _has_visible_calls(variant: Variant) -> bool:
    return any(call.culprit.kind in (Kind.PYTHON_OP, *PRINTERS) for call in variant.calls)
