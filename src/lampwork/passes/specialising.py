"""Specialises part of a graph for the arguments of one call.

One partial evaluator inlines, folds, types and prunes, and the facts that it consults become the
guards. It writes both a typed graph and a loop program. The passes improve the graph, and the
evaluator then runs again on that, so no type that a pass wrote is ever trusted.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from lampwork.errors import NotNative
from lampwork.ir.fragment import Fragment
from lampwork.ir.graph import Graph
from lampwork.ir.loops.program import Program
from lampwork.ops.symbolic.host_objects import NeedsProfile, NeedsTorch
from lampwork.ops.symbolic.values import Caller, Outcome
from lampwork.passes.pipeline import optimise
from lampwork.specialise.declared import require_declared_types
from lampwork.specialise.evaluate import Evaluator
from lampwork.specialise.state import Choices, Restart, State
from lampwork.specialise.survey import refusals

__all__ = ["Fragment", "Specialised", "refusals", "specialise"]


@dataclass
class Specialised:
    graph: Graph
    program: Program
    outcomes: list[Outcome]  # By exit code. A return's value is a tuple of the outputs.


def specialise(
    fragment: Fragment,
    args: Sequence[object],
    caller: Caller,
    branches: bool,
    has_gradients: bool = True,
) -> Specialised:
    """Raises NotNative, whose `node` is the one of the fragment's that is in the way."""
    choices = Choices(branches, has_gradients=has_gradients, pieces=True, calls=has_gradients)
    while True:
        choices.is_specialised = not has_gradients
        try:
            first = _evaluate(fragment, args, caller, choices)
            break
        except NotNative as error:
            is_last = not choices.made_pieces and not (choices.made_any and choices.lists)
            if isinstance(error, (NeedsTorch, NeedsProfile)) or is_last:
                raise
            keeps = choices.made_pieces  # Those are given up first, and then the rest.
            choices = Choices(branches and keeps, lists=keeps, has_gradients=has_gradients)
            choices.calls = has_gradients
    graph, state = first.recorder.graph, first
    if optimise(graph):
        # What a pass made of it may not be native, though the original is.
        with suppress(NotNative):
            again = Choices(branches=True, has_gradients=False, repeats=choices.repeats)
            again.is_specialised = True
            state = _evaluate(Fragment.of(graph), first.recorder.inputs, caller, again)
            state.trace.program.guards += first.trace.program.guards
    return Specialised(graph, state.trace.program, state.outcomes)


def _evaluate(
    fragment: Fragment, args: Sequence[object], caller: Caller, choices: Choices
) -> State:
    while True:
        state = State(caller, choices, fragment.name)
        pairs = zip(fragment.inputs, args, strict=True)
        env = {value: state.recorder.adopt(arg, value.name) for value, arg in pairs}
        if fragment.whole is not None:
            with state.trace.active():
                require_declared_types(fragment.whole, list(env.values()))
        with suppress(Restart):
            Evaluator(state).run_fragment(fragment.nodes, fragment.outputs, env)
            return state
