"""The traces of one way of calling a program. A call that none of them holds for makes another."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from lampwork.dispatch.executor import Executor, observed
from lampwork.errors import GuardFailed, NotNative
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import COMPILING
from lampwork.hosts.torch.tracing import is_autocast_on
from lampwork.hosts.torch.values import holds_array, to_numpy, to_operand
from lampwork.ir.graph import Graph
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY
from lampwork.runtime.snapshot import undoing_changes
from lampwork.runtime.variants import Variant
from lampwork.runtime.weights.ownership import PrivateWeights
from lampwork.tracer import record
from lampwork.tracer.assemble import Trace, assemble
from lampwork.tracer.tape import SCRIPT_IT, Memory

# Each new trace is compiled, so a program that never settles must stop being traced.
MOST_TRACES = 16
UNTRACED = "no call with these arguments has been traced"


class Variants:
    """Stands where an `Executor` does. Its graph takes the program, and then all the arguments."""

    def __init__(
        self,
        program: Any,
        method: str,
        count: int,
        keywords: Sequence[str],
        weights: PrivateWeights | None,
    ) -> None:
        self.program, self.method, self.weights = program, method, weights
        self.count, self.keywords = count, tuple(keywords)
        self.names = [*_positional_names(program, method, count), *keywords]
        self.varying: Mapping[int, Sequence[int]] = {}
        self._traces: list[Trace] = []
        self._memory, self._attempts = Memory(), 0
        self._use(_untraced(self.names))

    def _use(self, graph: Graph) -> None:
        self.graph, self._executor = graph, Executor(graph, self.weights)
        self._is_random = any(trace.is_random for trace in self._traces)
        self._needs_autocast_off = any(trace.needs_autocast_off for trace in self._traces)

    def take_traces_of(self, other: Variants) -> None:
        self._traces, self.varying = list(other._traces), other.varying
        self._use(other.graph.copy())

    def afresh(self) -> Variants:
        other = copy.copy(self)
        other._use(self.graph.copy())
        other._executor.learn_from(self._executor)
        return other

    def call(self, *args: Any) -> Any:
        if self._is_random or self._needs_autocast_off:
            return self.dispatch(*args)
        try:
            return self._executor.call(*args)
        except GuardFailed as failure:
            reason = str(failure)
        return self._trace_again(args, reason)

    def __call__(self, _: object, /, *args: Any) -> Any:
        """For a compiled caller, whose first argument is the program too."""
        return self.call(self.program, *args)

    def dispatch(self, *args: Any) -> Any:
        if self._needs_autocast_off and is_autocast_on():
            return self._run_in_python(args[1:], "it turns autocast off for a part")
        holds, outcome = self._try(args)
        return outcome if holds else self._trace_again(args, outcome)

    def graph_for(self, *args: Any) -> Graph:
        with undoing_changes(args):
            self.dispatch(*args)
        return self._executor.graph_for(*args)

    def _try(self, args: Sequence[Any]) -> tuple[bool, Any]:
        """True and the result, or False and the guard that failed."""
        random_state = torch.get_rng_state() if self._is_random else None
        explained = observed.get()
        seen = len(explained or ())
        run = self._executor.call if explained is None else self._executor.dispatch
        try:
            return True, run(*args)
        except GuardFailed as failure:
            if random_state is not None:
                torch.set_rng_state(random_state)
            if explained:
                del explained[seen:]
            return False, str(failure)

    def _trace_again(self, args: Sequence[Any], reason: str) -> Any:
        if self._attempts < MOST_TRACES:
            self.trace(args[1:])
            holds, outcome = self._try(args)
            if holds:
                return outcome
            reason = outcome
        elif self._attempts == MOST_TRACES:
            self._attempts += 1
            message = f"after {MOST_TRACES} traces, calls that fit none run in Python: {reason}"
            warnings.warn(f"{message}\n{SCRIPT_IT}", RuntimeWarning, stacklevel=4)
        return self._run_in_python(args[1:], reason)

    def trace(self, args: Sequence[Any]) -> None:
        with COMPILING, torch.set_grad_enabled(torch.is_grad_enabled() and not holds_array(args)):
            new = record(self.program, self.method, self.names, *self._split(args), self._memory)
            self._attempts += 1
            # One that differs anywhere but at a guard has been overtaken by what this one learnt.
            self._traces = [*filter(new.parts_at_a_guard_from, self._traces), new]
            outdated = self.graph
            self._use(assemble(self._traces, self.varying))
            outdated.tail.touch()

    def trace_other_sizes(self, args: Sequence[Any]) -> None:
        """Programs often treat a size of 1 apart, so see each varying dim at 1 and beyond it."""
        dims = sorted({dim for dims in self.varying.values() for dim in dims})
        for single in (None, *dims) if dims else ():
            resized = list(args)
            for position, varying in self.varying.items():
                for dim in varying:
                    resized[position - 1] = _resized(resized[position - 1], dim, dim == single)
            # The program need not take such a size. If it is ever given one, it will say so then.
            with suppress(Exception):
                self.trace(resized)
                self._attempts -= 1

    def _split(self, args: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        args = list(map(to_operand, args))
        return args[: self.count], dict(zip(self.keywords, args[self.count :], strict=True))

    def _run_in_python(self, args: Sequence[Any], reason: str) -> Any:
        if (variants := observed.get()) is not None:
            refusal = NotNative(f"no trace holds for it: {reason}")
            variants.append(Variant(lambda miss: miss, refusal))
        if self.weights:
            self.weights.hand_out(self.program)
        positional, named = self._split(args)
        result = getattr(self.program, self.method)(*positional, **named)
        return to_numpy(result) if holds_array(args) else result


def _resized(tensor: Any, dim: int, to_one: bool) -> Any:
    if to_one:
        return tensor.narrow(dim, 0, 1).clone()
    return torch.cat([tensor, tensor], dim) if tensor.size(dim) == 1 else tensor


def _untraced(names: Sequence[str]) -> Graph:
    builder = Builder(Graph("untraced"))
    for name in ("self", *names):
        builder.graph.add_input(ANY, name)
    message = builder.constant(UNTRACED)
    builder.node(Kind.RAISE, message, builder.constant(GuardFailed))
    return builder.graph


def _positional_names(program: Any, method: str, count: int) -> list[str]:
    is_forward = method == "__call__" and isinstance(program, torch.nn.Module)
    names = []
    with suppress(TypeError, ValueError):  # Functions written in C have no signature.
        function = program.forward if is_forward else program
        signature = inspect.signature(
            function if method == "__call__" else getattr(program, method)
        )
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names[:count], *(f"argument_{n}" for n in range(len(names), count))]
