"""What a call runs: its kernels, what stayed in the interpreter and why, its memory and time."""

from __future__ import annotations

from contextvars import copy_context
from typing import Any

import numpy as np

from lampwork.dispatch.executor import Executor, observed
from lampwork.explanation.report import Report
from lampwork.ir.graph import Graph
from lampwork.ir.kinds import PRINTERS, Kind
from lampwork.ops.symbolic.host_objects import NeedsProfile
from lampwork.runtime.snapshot import undoing_changes
from lampwork.runtime.variants import Variant, observe, timing

_TIMED_RUNS = 3


def explain(function: object, /, *args: object, **kwargs: object) -> Report:
    """Report on a call of something compiled. Its state and the arguments are left as they were."""
    if not hasattr(function, "executor_for"):
        raise TypeError("explain takes what lampwork's script, trace, load, freeze or compile gave")
    original, arguments = function.executor_for(args, kwargs)
    return copy_context().run(_run, original.afresh(), arguments)


def _run(executor: Executor, arguments: list[Any]) -> Report:
    variants: list[Variant] = []
    observed.set(variants)
    timing.set(True)
    best: dict[Graph | None, np.ndarray] = {}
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
    return Report(variants, best, executor.weights)


def _has_visible_calls(variant: Variant) -> bool:
    return any(call.culprit.kind in (Kind.PYTHON_OP, *PRINTERS) for call in variant.calls)
