"""The executor of a program that was scripted from Python, and when it turns to the tracer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from lampwork.dispatch.executor import Executor
from lampwork.errors import NotNative
from lampwork.ir.graph import Graph
from lampwork.ir.kinds import PRINTERS, Kind
from lampwork.ops.builtins.table import builtin_named
from lampwork.ops.symbolic.host_objects import NeedsProfile, NeedsTorch
from lampwork.runtime.variants import Variant

if TYPE_CHECKING:
    from lampwork.api.script_traces import ScriptTraces

_ON_OBJECTS = (
    Kind.PYTHON_OP, Kind.CALL_METHOD, Kind.GET_ATTR, Kind.SET_ATTR, Kind.LIST_UNPACK,
    Kind.TUPLE_UNPACK,
)  # fmt: skip


class ScriptExecutor(Executor):
    """The tracer gets one chance, at the first call that meets Python with no native form."""

    # Gives None if the script no longer stands for its Python. It is None once it has been used.
    new_traces: Callable[[], ScriptTraces | None] | None = None
    traces: ScriptTraces | None = None
    # Of the call that ran as a script and met the obstacle. The next call tries them.
    untried: ScriptTraces | None = None
    obstacle: NotNative | None = None  # What the script has met, and a trace may get past.
    _receiver: object = None  # The first argument of every call.

    def afresh(self) -> ScriptExecutor:
        other = super().afresh()
        other._receiver = self._receiver
        other.new_traces, other.obstacle = self.new_traces, self.obstacle
        if self.traces is not None:
            other._use(self.traces.afresh())
        return other

    def _forget_regions(self) -> None:
        super()._forget_regions()
        self.traces = self.untried = None  # The script has been edited.

    def dispatch(self, *args: object) -> Any:
        if (traces := self.traces) is not None and not traces.is_worn_out:
            return traces.dispatch(traces.program, *args[1:])
        self.traces = None
        if self.obstacle and (traces := self._traced(args)):
            return self._run_first(traces, args)
        result = super().dispatch(*args)
        if self.obstacle and self.new_traces:  # A saved file must hold this call too.
            self.untried = _trace_with(self.new_traces, args)
        return result

    def _ran_natively(self, variant: Variant) -> None:
        if not variant.calls:
            self.new_traces = None
        elif self._find_obstacle(x for x in variant.calls if not x.is_in_branch):
            self.call = self.dispatch

    def _run_refused(self, variant: Variant, args: tuple[object, ...]) -> Any:
        refusal = variant.refusal
        assert refusal is not None
        # Python in a branch may never run, and as a host call it leaves the script whole.
        may_be_harmless = isinstance(refusal, NeedsProfile) and refusal.is_in_branch
        if (
            not may_be_harmless
            and self._find_obstacle([refusal])
            and (traces := self._traced(args))
        ):
            return self._run_first(traces, args)
        return super()._run_refused(variant, args)

    def _find_obstacle(self, refusals: Iterable[NotNative]) -> bool:
        if self.new_traces is None:
            return False
        self.obstacle = next(filter(_is_about_python, refusals), None)
        return self.obstacle is not None

    def _traced(self, args: Sequence[object]) -> ScriptTraces | None:
        new_traces, self.new_traces = self.new_traces, None
        untried, self.untried = self.untried, None
        return untried or (_trace_with(new_traces, args) if new_traces else None)

    def _run_first(self, traces: ScriptTraces, args: Sequence[object]) -> Any:
        traces.as_script, self._receiver = self._run_as_script, args[0]
        result, refusals = traces.run_first(*args[1:])
        if all(map(_is_about_an_operator, refusals)):
            self._use(traces)
        return result

    def _use(self, traces: ScriptTraces) -> None:
        def call(*args: object) -> Any:
            return (self.dispatch if traces.is_worn_out else traces)(*args)

        traces.as_script = self._run_as_script
        self.traces, self.call = traces, call

    def _run_as_script(self, args: Sequence[object]) -> Any:
        try:
            return super().dispatch(self._receiver, *args[1:])
        finally:
            if self.traces is not None:  # The next call may be one that a trace holds for.
                self._use(self.traces)

    def graph_for(self, *args: object) -> Graph:
        if (traces := self.traces) is not None:
            return traces.graph_for(traces.program, *args[1:])
        return super().graph_for(*args)


def _trace_with(
    new_traces: Callable[[], ScriptTraces | None], args: Sequence[object]
) -> ScriptTraces | None:
    traces = new_traces()
    return traces if traces and traces.trace(args[1:]) is None else None


def _is_about_python(refusal: NotNative) -> bool:
    """Whether a trace may get past it. It would not pass an operator, a loop or a mode."""
    node = refusal.culprit
    if node is None or isinstance(refusal, NeedsTorch) or node.kind in PRINTERS:
        return False
    if node.kind == Kind.PYTHON_OP:
        from lampwork.frontend.python.calls import is_marked_by_user

        callee = node.attributes.get("function")  # The disk cache may have kept only its line.
        return not (callee is None or "traced" in node.attributes or is_marked_by_user(callee))
    return node.kind in _ON_OBJECTS or builtin_named(node.kind) is not None


def _is_about_an_operator(refusal: NotNative) -> bool:
    """Whether it is one that the script would have too, and a trace can call as cheaply."""
    kind = refusal.culprit.kind if refusal.culprit else "prim::"
    is_operator = not kind.startswith(("prim::", "py::")) and builtin_named(kind) is None
    return is_operator and not isinstance(refusal, NeedsTorch)
