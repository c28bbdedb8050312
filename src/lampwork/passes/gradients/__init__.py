"""Reverse-mode differentiation of specialised graphs.

A program that needs gradients is specialised, its writes are made functional, and each `aten::grad`
in it is replaced by a reverse sweep. The graph is specialised again after each of these, so a sweep
is differentiated like any other code. Last, if the caller's autograd is watching, one more sweep
becomes a backward graph of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.graph import Graph
from lampwork.ops.values import Caller, NeedsTorch
from lampwork.passes.specialise import Fragment, Specialised, specialise

ASKS = ("aten::grad", "aten::requires_grad_")


class NeedsAutograd(NeedsTorch):
    """The program asks for gradients itself, so even a call with NumPy arrays needs grad mode."""


@dataclass(frozen=True)
class Autograd:
    """The caller's autograd. `are_leaves` guards that no tensor that it tracks has a past."""

    are_leaves: Callable[[], bool]
    guard_distinct: Callable[[], None]  # That tensors which are different objects now always are.
    is_whole: bool  # Whether this is a whole call, so that no later code can ask for a gradient.


@dataclass
class Differentiated(Specialised):
    """The program's last result is a tuple of three: the outputs that need a backward, the inputs
    of `replay`, and the values to save."""

    backward: Graph | None
    saved_tensors: int  # How many of the saved values are tensors. Numbers follow them.
    replay: Graph  # Gives those outputs by torch's operators.
    tracked: list[int]  # Among its inputs, those that the backward gives gradients for.
    flagged: list[int]  # Those on which the program calls `requires_grad_`.


def specialise_with_gradients(
    fragment: Fragment,
    args: Sequence[Any],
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
    from lampwork.passes.gradients.stages import differentiate

    try:
        return differentiate(fragment, args, caller, branches, autograd)
    except NotNative as error:
        if not asks or autograd is not None:
            raise
        refusal = NeedsAutograd(str(error))
        refusal.blame(error.culprit, error.source)
        raise refusal from error
