"""Reverse-mode differentiation of specialised graphs.

A program that needs gradients is specialised, its writes are made functional, and each `aten::grad`
in it is replaced by a reverse sweep. The graph is specialised again after each of these, so a sweep
is differentiated like any other code. Last, if the caller's autograd is watching, one more sweep
becomes a backward graph for each node that it is shown.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lampwork.errors import NotNative
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.graph import Graph
from lampwork.ops.symbolic.host_objects import NeedsTorch
from lampwork.ops.symbolic.values import Abstract, Caller
from lampwork.passes.specialising import Fragment, Specialised, specialise

if TYPE_CHECKING:
    from lampwork.autodiff.steps import Step

ASKS = ("aten::grad", "aten::requires_grad_")


@dataclass(frozen=True)
class EagerSaves:
    """What eager saves for the backward of a step. A place is among its operands, then results."""

    is_anything: bool
    places: set[int]  # Those whose memory it keeps.
    held: set[int]  # Those that it keeps as the very tensor, and not as a view.
    keeps_work_on: Callable[[int], bool]  # Whether it keeps another tensor made from this operand.


# It is given the operands that require grad, and gives None if that is not known.
Saves = Callable[["Step", Sequence[int]], EagerSaves | None]


class NeedsAutograd(NeedsTorch):
    """The program asks for gradients itself, so even a call with NumPy arrays needs grad mode."""


@dataclass(frozen=True)
class Autograd:
    """The caller's autograd. `are_leaves` guards that no tensor that it tracks has a past."""

    are_leaves: Callable[[], bool]
    guard_distinct: Callable[[], None]  # That tensors which are different objects now always are.
    guard_outside_inference: Callable[[], None]
    is_whole: bool  # Whether this is a whole call, so that no later code can ask for a gradient.
    saves: Saves


@dataclass(frozen=True)
class Joint:
    """One node of torch's autograd. Its `outputs` are computed from `inputs` and from `results`."""

    outputs: list[int]
    inputs: list[int]
    results: list[int]
    relays: bool  # Whether it also passes its one cotangent on to a joint that is shared.
    backward: Graph | None  # None if no gradient goes anywhere that the caller can see.
    saved_tensors: int  # How many of its saved values are tensors. Numbers follow them.
    # Those to be held by their memory alone: any in a result, and inputs that eager holds so.
    saved_memory: list[int]
    # Those that are inputs which only some outputs need: the input's position, and those outputs.
    saved_for_some: dict[int, tuple[int, list[int]]]
    # Whether eager's backward may read a result, through which a higher order would then pass.
    reads_result: bool
    is_freed: bool  # Whether eager would refuse a second backward, unless the graph is retained.


@dataclass(frozen=True)
class View:
    """A result that is a view of another."""

    result: int
    base: int


@dataclass
class Differentiated(Specialised):
    """The program's last result is a tuple of four: the results that may require grad; whether each
    does, if the path taken matters; the inputs of `replay`; and what each joint saves."""

    parts: list[Joint | View]
    replay: Graph  # Gives those results by torch's operators.
    # Those results that other values of `replay` may stand for: through a write, branch or loop.
    tangled: set[int]
    tracked: list[int]  # Among its inputs, those that require grad.
    flagged: list[int]  # Those on which the program calls `requires_grad_`.
    buffers: list[Buffer | None]  # Of its inputs that are tensors.


def specialise_with_gradients(
    fragment: Fragment,
    args: Sequence[Abstract],
    caller: Caller,
    branches: bool,
    autograd: Autograd | None = None,
) -> Specialised:
    """Like `specialise`, which is all that it does unless the program needs gradients."""
    try:
        return specialise(fragment, args, caller, branches)
    except NotNative as error:
        if not error.culprit or not (isinstance(error, NeedsTorch) or error.culprit.kind in ASKS):
            raise
        asks = error.culprit.kind in ASKS
    from lampwork.autodiff.stages import differentiate

    try:
        return differentiate(fragment, args, caller, branches, autograd)
    except NotNative as error:
        if not asks or autograd is not None:
            raise
        refusal = NeedsAutograd(str(error))
        refusal.blame(error.culprit, error.source)
        raise refusal from error
