"""The traces of one way of calling a program. A call that none of them holds for makes another."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Self

import torch

from lampwork.dispatch.executor import Executor, observed
from lampwork.errors import CompileError, GuardFailed, NotNative
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import COMPILING
from lampwork.hosts.torch.tensors import handles_functions_itself
from lampwork.hosts.torch.tracing import is_autocast_on
from lampwork.hosts.torch.values import holds_array, to_numpy, to_operand
from lampwork.ir.containers import parts
from lampwork.ir.graph import Graph
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY
from lampwork.runtime import turns
from lampwork.runtime.snapshot import undoing_changes
from lampwork.runtime.variants import Variant
from lampwork.runtime.weights.ownership import PrivateWeights
from lampwork.tracer import Call, record
from lampwork.tracer.assemble import Trace, assemble
from lampwork.tracer.guards import AFTER_A_DRAW, guard_preconditions
from lampwork.tracer.preconditions import Preconditions
from lampwork.tracer.randomness import take_back_draws
from lampwork.tracer.tape import SCRIPT_IT, Memory, RunFailed, Untraceable

# Each new trace is compiled, so a program that never settles must stop being traced.
MOST_TRACES = 16
UNTRACED = "no call with these arguments has been traced"
_RAISED = "an operator raised an error, which the program may catch"
# A trace costs some tens of eager calls, so with this much between attempts they do not show.
_GROWTH_OF_WAIT = 32


@dataclass
class _Setback:
    """Calls of some sort could not be traced. The cause may pass, so they are tried ever less."""

    cause: Untraceable
    wait: int = 0  # How many run in Python between attempts.
    calls: int = 0


class _OfTraces(Executor):
    def dispatch(self, *args: object) -> object:
        """A trace holds operators, and not the Python functions that such a class must see."""
        if any(map(handles_functions_itself, parts(args[1:]))):
            raise GuardFailed("an argument's class has a `__torch_function__` of its own")
        return super().dispatch(*args)


class Variants:
    """Stands where an `Executor` does. Its graph takes the program, and then all the arguments."""

    def __init__(
        self,
        program: object,
        method: str,
        count: int,
        keywords: Sequence[str],
        weights: PrivateWeights | None,
    ) -> None:
        self.program, self.method, self.weights = program, method, weights
        self.count, self.keywords = count, tuple(keywords)
        self.names = [*_positional_names(program, method, count), *keywords]
        self.varying: Mapping[int, Sequence[int]] = {}
        self.obstacle: Untraceable | None = None  # Why it has no trace, if it has been tried.
        self._refused: Sequence[object] | None = None  # The arguments that met that obstacle.
        self._traces: dict[Trace, Preconditions] = {}  # Those not in use too, which may hold again.
        self._executors: dict[tuple[Trace, ...], Executor] = {}
        self._setbacks: dict[Hashable, _Setback] = {}
        self._memory, self._attempts = Memory(), 0
        self._assigns = False  # Whether any trace so far has set an attribute.
        self._use(())

    def _use(self, traces: tuple[Trace, ...], graph: Graph | None = None) -> None:
        if traces not in self._executors or not traces:
            graph = graph or (assemble(traces, self.varying) if traces else self._without_traces())
            guard_preconditions(graph, self._preconditions_of(traces))
            self._executors[traces] = _OfTraces(graph, self.weights)
        self._in_use, self._executor = traces, self._executors[traces]
        self.graph = self._executor.graph
        self._is_random = any(trace.is_random for trace in traces)
        self._depends_on_autocast = any(trace.depends_on_autocast for trace in traces)
        self._assigns |= any(node.kind == Kind.SET_ATTR for node in self.graph.walk())
        needs_care = self._is_random or self._depends_on_autocast or self._assigns
        self._is_plain = bool(traces) and not needs_care

    def _preconditions_of(self, traces: Sequence[Trace]) -> Preconditions:
        """Freezing fixes all of a library but its settings, so a call need not look at the rest."""
        everything = (each for trace in traces for each in trace.preconditions)
        is_frozen = self.weights is not None
        return Preconditions(
            each
            for each in everything
            if not (is_frozen and each.is_librarys and each.is_about_code)
        )

    def _use_those_that_hold(self) -> bool:
        """Says whether they are others than were in use."""
        with COMPILING:
            chosen: list[Trace] = []
            for trace in (trace for trace, assumed in self._traces.items() if assumed.hold):
                # One that differs anywhere but at a guard has been overtaken by a later one.
                chosen = [*filter(trace.parts_at_a_guard_from, chosen), trace]
            if is_new := tuple(chosen) != self._in_use:
                self._use(tuple(chosen))
            return is_new

    def has_traces(self) -> bool:
        """Whether any of them holds for the process as it is now."""
        self._use_those_that_hold()
        return bool(self._in_use)

    def require_traces(self) -> None:
        """Before its graph is taken for the whole program."""
        if not self.has_traces() and self._traces:
            message = (
                f"cannot save this trace: {self._what_changed()} has changed since it was made"
            )
            raise CompileError(message, remedy="Call it once more, and then save it.")
        if cause := self.obstacle:
            message = f"cannot save a trace that runs in Python: {cause.reason}"
            raise CompileError(message, cause.source, cause.remedy)

    def _what_changed(self) -> str:
        latest = next(reversed(self._traces.values())).members
        return next((each.what for each in latest if not each.holds()), "something")

    def take_traces_of(self, other: Variants) -> None:
        self._traces = {trace: self._preconditions_of([trace]) for trace in other._traces}
        self.varying, self.obstacle = other.varying, other.obstacle
        self._use(other._in_use, other.graph.copy() if other._in_use else None)
        # torchao's weights cannot be traced, but those that `freeze` makes of them can.
        if other._refused is not None and self.weights and self.weights.encodings:
            self.trace(other._refused)

    def afresh(self) -> Self:
        other = copy.copy(self)
        other._traces, other._executors, other._setbacks = dict(self._traces), {}, {}
        other._use(self._in_use, self.graph.copy())
        other._executor.learn_from(self._executor)
        return other

    def call(self, *args: object) -> object:
        if not self._is_plain:
            return self.dispatch(*args)
        try:
            return self._executor.call(*args)
        except Exception as error:
            if (reason := self._reason_to_go_on(error)) is None:
                raise
        return self._trace_again(args, reason)

    def __call__(self, _: object, /, *args: object) -> object:
        """For a compiled caller, whose first argument is the program too."""
        return self.call(self.program, *args)

    def dispatch(self, *args: object) -> object:
        if not self._assigns:
            return self._dispatch(args)
        # A graph assigns last of all, and Python may run in its place, so the call is one turn.
        turn = [get_ident()]
        try:
            turns.take(turn, self.program)
            return self._dispatch(args)
        finally:
            turns.end(turn)

    def _dispatch(self, args: Sequence[object]) -> object:
        if self._depends_on_autocast and is_autocast_on():
            return self._run_in_python(args, Untraceable("it asks about autocast", None))
        holds, outcome = self._try(args)
        return outcome if holds else self._trace_again(args, str(outcome))

    def compile(self, *args: object) -> Variant:
        return self._executor.compile(*args)

    def graph_for(self, *args: object) -> Graph:
        with undoing_changes(args):
            self.dispatch(*args)
        return self._executor.graph_for(*args)

    def _try(self, args: Sequence[object]) -> tuple[bool, object]:
        """True and the result, or False and the guard that failed."""
        if not self._in_use:
            return False, UNTRACED
        random_state = torch.get_rng_state() if self._is_random else None
        explained = observed.get()
        seen = len(explained or ())
        run = self._executor.call if explained is None else self._executor.dispatch
        try:
            return True, run(*args)
        except Exception as error:
            if (reason := self._reason_to_go_on(error)) is None:
                raise
        if random_state is not None and (AFTER_A_DRAW in reason or reason == _RAISED):
            take_back_draws(random_state, lambda: self._rehearse(args))
        if explained:
            del explained[seen:]
        return False, reason

    def _rehearse(self, args: Sequence[object]) -> None:
        with undoing_changes(args, with_draws=False), suppress(Exception):
            self._executor.dispatch(*args)

    def _reason_to_go_on(self, error: Exception) -> str | None:
        """None if eager code would raise this error too, or if the call cannot be made again."""
        if isinstance(error, GuardFailed):
            return str(error)
        if any(trace.has_written_early for trace in self._in_use):
            return None
        if isinstance(error, AttributeError):  # The program may have asked `hasattr`.
            return str(error)
        return _RAISED if any(trace.may_catch for trace in self._in_use) else None

    def _trace_again(self, args: Sequence[object], reason: str) -> object:
        if reason == _RAISED:
            return self._run_in_python(args, Untraceable(reason, None))
        if self._traces and self._use_those_that_hold():
            return self.dispatch(*args)
        sort = reason, getattr(self.program, "training", None) is True, torch.is_grad_enabled()
        if (setback := self._setbacks.get(sort)) and setback.calls < setback.wait:
            setback.calls += 1
            return self._run_in_python(args, setback.cause)
        if self._attempts >= MOST_TRACES:
            return self._run_in_python(args, self._stop_tracing(reason))
        if (cause := self.trace(args[1:])) is None:
            holds, outcome = self._try(args)
            if holds:
                return outcome
            cause = Untraceable(str(outcome), None)
        wait = max(setback.wait, 1) * _GROWTH_OF_WAIT if setback else 0
        result = self._run_in_python(args, cause)
        self._setbacks[sort] = _Setback(cause, wait)  # A call that raises says nothing of others.
        return result

    def _stop_tracing(self, reason: str) -> Untraceable:
        if not self._in_use and self._traces:
            reason = f"{self._what_changed()} keeps changing"
        if self._attempts == MOST_TRACES:
            self._attempts += 1
            message = f"after {MOST_TRACES} traces, calls that fit none run in Python: {reason}"
            warnings.warn(f"{message}\n{SCRIPT_IT}", RuntimeWarning, stacklevel=5)
        return Untraceable(reason, None)

    def trace(self, args: Sequence[object]) -> Untraceable | None:
        """Add a trace of this call, or say why there can be none."""
        with COMPILING, torch.set_grad_enabled(torch.is_grad_enabled() and not holds_array(args)):
            outdated, cause = self.graph, None
            try:
                new = record(self._call_with(args), self._memory)
            except Untraceable as error:
                cause = error.with_traceback(None)
                if (self._traces and isinstance(cause, RunFailed)) or self._in_use:
                    return cause
                self.obstacle, self._refused = cause, args
                self._use(())
            else:
                self._attempts += 1
                self._traces[new], self._executors = self._preconditions_of([new]), {}
                self.obstacle = self._refused = None
                self._use_those_that_hold()
            outdated.tail.touch()
            return cause

    def trace_example(self, args: Sequence[object]) -> None:
        if isinstance(self.trace(args), RunFailed):
            with undoing_changes([self.program, args]):
                self._call_with(args).run()  # If the error is the program's own, this raises it.

    def trace_other_sizes(self, args: Sequence[object]) -> None:
        """Programs often treat a size of 1 apart, so see each varying dim at 1 and beyond it."""
        dims = sorted({dim for dims in self.varying.values() for dim in dims})
        for single in (None, *dims) if dims else ():
            resized = list(args)
            for position, varying in self.varying.items():
                for dim in varying:
                    resized[position - 1] = _resized(resized[position - 1], dim, dim == single)
            # The program need not take such a size. If it is ever given one, it will say so then.
            with suppress(CompileError):
                is_traced = self.trace(resized) is None
                self._attempts -= is_traced

    def _call_with(self, args: Sequence[object]) -> Call:
        args = list(map(to_operand, args))
        named = dict(zip(self.keywords, args[self.count :], strict=True))
        return Call(self.program, self.method, self.names, args[: self.count], named)

    def _run_in_python(self, args: Sequence[object], cause: Untraceable) -> object:
        if (variants := observed.get()) is not None:
            refusal = NotNative(f"no trace holds for it: {cause.reason}")
            refusal.source = cause.source
            variants.append(Variant(lambda miss: miss, refusal))
        # One bad call must not cost a frozen module its constant weights.
        may_only_raise = isinstance(cause, RunFailed) and not self._memory.last_run_wrote
        if self.weights and not may_only_raise:
            self._hand_out_weights(self.weights)
        if holds_array(args):
            result = to_numpy(self._call_with(args[1:]).run())
        else:
            named = dict(zip(self.keywords, args[self.count + 1 :], strict=True))
            result = getattr(self.program, self.method)(*args[1 : self.count + 1], **named)
        if self.weights:
            self._hand_out_weights(self.weights)
        return result

    def _hand_out_weights(self, weights: PrivateWeights) -> None:
        if weights.holds(self.program):
            weights.hand_out(self.program)

    def _without_traces(self) -> Graph:
        builder = Builder(graph := Graph("untraced"))
        inputs = [graph.add_input(ANY, name) for name in ("self", *self.names)]
        if self.obstacle:
            builder.source = self.obstacle.source
            graph.set_outputs([builder.emit(Kind.PYTHON_OP, *inputs, function=self)])
        else:
            builder.node(Kind.RAISE, builder.constant(UNTRACED), builder.constant(GuardFailed))
        return graph


def _resized(tensor: torch.Tensor, dim: int, to_one: bool) -> torch.Tensor:
    if to_one:
        return tensor.narrow(dim, 0, 1).clone()
    return torch.cat([tensor, tensor], dim) if tensor.size(dim) == 1 else tensor


def function_called(program: Any, method: str) -> Any:
    if method != "__call__":
        return getattr(program, method)
    return program.forward if isinstance(program, torch.nn.Module) else program


def _positional_names(program: Any, method: str, count: int) -> list[str]:
    names = []
    with suppress(TypeError, ValueError):  # Functions written in C have no signature.
        signature = inspect.signature(function_called(program, method))
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names[:count], *(f"argument_{n}" for n in range(len(names), count))]
