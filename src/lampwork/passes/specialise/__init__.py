"""Specialises part of a graph for the arguments of one call.

One partial evaluator inlines, folds, types and prunes, and the facts that it consults become the
guards. It writes both a typed graph and a loop program. The passes improve the graph, and the
evaluator then runs again on that, so no type that a pass wrote is ever trusted.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.program import Program
from lampwork.ops.trace import emit, require
from lampwork.passes.pipeline import optimise
from lampwork.passes.specialise.evaluate import Evaluator
from lampwork.passes.specialise.state import Choices, Diverged, Restart, State
from lampwork.passes.specialise.survey import refusals
from lampwork.passes.specialise.values import Caller, NeedsTorch, Outcome

__all__ = ["Fragment", "Specialised", "refusals", "specialise"]


@dataclass(frozen=True)
class Fragment:
    """Consecutive nodes of one block, the values that they need, and those needed of them."""

    name: str
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]

    @staticmethod
    def of(graph: Graph) -> Fragment:
        return Fragment(graph.name, graph.inputs, graph.nodes(), graph.outputs)


@dataclass
class Specialised:
    graph: Graph
    program: Program
    outcomes: list[Outcome]  # By exit code. A return's value is a tuple of the outputs.


def specialise(
    fragment: Fragment, args: Sequence[Any], caller: Caller, branches: bool
) -> Specialised:
    """Raises NotNative, whose `node` is the one of the fragment's that is in the way."""
    choices = Choices(branches)
    try:
        first = _evaluate(fragment, args, caller, choices)
    except NotNative as error:
        if isinstance(error, NeedsTorch) or not choices.made_any:
            raise
        choices = Choices(branches=False, lists=False)
        first = _evaluate(fragment, args, caller, choices)
    graph, state = first.recorder.graph, first
    if optimise(graph):
        # What a pass made of it may not be native, though the original is.
        with suppress(NotNative):
            again = Choices(branches=True, has_gradients=False)
            state = _evaluate(Fragment.of(graph), first.recorder.inputs, caller, again)
            state.trace.program.guards += first.trace.program.guards
    return Specialised(graph, state.trace.program, state.outcomes)


def _evaluate(fragment: Fragment, args: Sequence[Any], caller: Caller, choices: Choices) -> State:
    while True:
        state = State(caller, choices, fragment.name)
        try:
            with state.trace.active(), suppress(Diverged):
                _run(fragment, args, state)
            return state
        except Restart:
            continue
        except RecursionError:
            error = NotNative("it nests too deeply to compile")
            error.node = state.top_node
            raise error from None
        except NotNative as error:
            error.node = state.top_node
            raise


def _run(fragment: Fragment, args: Sequence[Any], state: State) -> None:
    evaluator, recorder = Evaluator(state), state.recorder
    env = {
        value: recorder.adopt(arg, value.name)
        for value, arg in zip(fragment.inputs, args, strict=True)
    }
    for node in fragment.nodes:
        state.top_node = node
        evaluator.run_node(node, env)
    state.top_node = None
    results = tuple(env[value] for value in fragment.outputs)
    if state.choices.has_gradients and state.grad_mode is not None:
        require(state.grad_mode == state.caller.grad_enabled(), "it changes the grad mode")
    state.publish(results)
    made: dict[int, Value] = {}
    recorder.graph.set_outputs([recorder.value(result, made) for result in results])
    emit(state.exit(results))
