"""What a region needs to compile a program with gradients, short of importing torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lampwork.autodiff import Autograd, EagerSaves
from lampwork.errors import CompileError, NotNative
from lampwork.hosts.torch.loaded import load_torch, with_gradients
from lampwork.hosts.torch.values import to_numpy, to_operand
from lampwork.ir.graph import Graph
from lampwork.runtime.fallback.interpreter import Interpreter
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.native.binding import Host

if TYPE_CHECKING:
    from lampwork.autodiff.steps import Step


def autograd_of(inputs: Inputs, caller: Inputs, is_whole: bool) -> Autograd | None:
    """None for a call with NumPy arrays, which nothing watches. `caller` is asked for `inputs`."""

    def are_leaves() -> bool:
        return caller.are_leaves(len(inputs.parameters))

    def guard_distinct() -> None:
        caller.guard_distinct(len(inputs.parameters))

    def saves(step: Step, tracked: Sequence[int]) -> EagerSaves | None:
        from lampwork.autograd.eager_saves import saved_by_eager

        return saved_by_eager(step, tracked)

    is_watched = inputs.host is Host.TORCH
    guards = are_leaves, guard_distinct, caller.guard_outside_inference
    return Autograd(*guards, is_whole, saves) if is_watched else None


def call_with_autograd(
    walker: Interpreter, graph: Graph, args: Sequence[object], refusal: NotNative
) -> Any:
    """Run a program that takes gradients on torch, though its caller passes NumPy arrays."""
    if not load_torch():
        remedy = "Install torch to run it."
        raise CompileError(f"this cannot run natively: {refusal}", refusal.source, remedy)
    with with_gradients():
        return to_numpy(walker.call(graph, to_operand(list(args))))
