"""Traces a scripted program whose Python cannot all be compiled.

Libraries wrap their tensor code in registries, generators and reflection. The tracer runs such
Python and guards what it relied on, so it needs no native form for any of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

from lampwork.api.trace_variants import Variants
from lampwork.dispatch.executor import observed
from lampwork.errors import CompileError, NotNative
from lampwork.runtime.variants import Variant
from lampwork.runtime.weights.ownership import PrivateWeights
from lampwork.tracer.tape import Untraceable

# A program that needs more has loops or branches that its script keeps better.
_MOST_TRACES = 6


class ScriptTraces(Variants):
    """A call that no trace can hold goes to `as_script`, which takes the same arguments."""

    def __init__(
        self,
        program: object,
        method: str,
        count: int,
        keywords: Sequence[str],
        weights: PrivateWeights | None,
    ) -> None:
        super().__init__(program, method, count, keywords, weights)
        self._memory.is_for_script = True
        self.as_script: Callable[[Sequence[object]], Any]
        self.is_worn_out = False  # The script had better take every call from now on.

    def run_first(self, *args: object) -> tuple[Any, list[NotNative]]:
        """The result of the call that has just been traced, and what was not native in it."""
        explained, context = observed.get(), copy_context()
        variants: list[Variant] = []
        context.run(observed.set, variants)
        result = context.run(self.dispatch, self.program, *args)
        if explained is not None:
            explained += variants
        return result, [x for variant in variants for x in (variant.refusal, *variant.calls) if x]

    def trace(self, args: Sequence[object]) -> Untraceable | None:
        if self._attempts >= _MOST_TRACES:
            self.is_worn_out = True
            return Untraceable("it has been traced too often", None)
        try:
            return super().trace(args)
        except CompileError as refusal:  # The user has not asked for a trace.
            return Untraceable(str(refusal), None)

    def _run_in_python(self, args: Sequence[object], cause: Untraceable) -> object:
        return self.as_script(args)
