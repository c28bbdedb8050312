"""Calls to the host in a program that needs gradients, for operators that none passes through.

The interpreter cannot go on from such a call, since native code's values have no history. After a
surprise it starts the program again instead, and takes the results that calls have given so far.
So a call must come before anything that the caller could see being done twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lampwork.errors import NotNative
from lampwork.ir.expr.buffers import Origin
from lampwork.ir.graph import Node
from lampwork.ir.loops.program import Draw, Update, walk
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.host_calls import ContainerForm, Position, Site, TensorForm, forms_in
from lampwork.ops.symbolic.host_objects import NeedsProfile, NeedsTorch
from lampwork.ops.symbolic.layout import is_dense
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, leaves
from lampwork.specialise.heap import opened
from lampwork.specialise.host_calls import emit_call
from lampwork.specialise.predictions import fitting, predict
from lampwork.specialise.state import State


def call_operator(
    state: State,
    node: Node,
    operands: Sequence[Abstract],
    refusal: NotNative,
    is_tracked: Callable[[Tensor], bool],
) -> Abstract:
    """The node's result. If it cannot be a call, `refusal` is raised."""
    if not _suits_a_call(state, node, refusal):
        raise refusal
    refusal.blame(node, state.recorder.source)
    refusal.__traceback__ = refusal.__context__ = None  # Its frames hold the arguments.
    try:
        with state.attempt():
            operands = tuple(opened(state, x, deep=True) for x in operands)
            site = _site(state, node, operands, refusal, is_tracked)
            results = emit_call(state, site, operands, ())
            tensors = (x for x in results.leaves if isinstance(x, Tensor))
            require(all(is_dense(x.shape, x.strides) for x in tensors), "a copy would differ")
            return results.value
    except NeedsProfile as request:
        request.blame(node, refusal.source)
        raise
    except NotNative:
        raise refusal from None


def _suits_a_call(state: State, node: Node, refusal: NotNative) -> bool:
    if isinstance(refusal, NeedsTorch) or refusal.culprit is not None:
        return False
    # A backward runs parts of a branch or a loop again. And a node that is native for other
    # operands could not be told from this call when the program starts again.
    if state.recorder.block is not state.recorder.graph or table.overloads(node.kind):
        return False
    from lampwork.hosts.torch.schemas import is_functional

    return is_functional(node.kind, node.keywords) and not any(
        isinstance(s, Draw) or (isinstance(s, Update) and s.buffer.origin is not Origin.TEMPORARY)
        for s in walk(state.trace.block)
    )


def _site(
    state: State,
    node: Node,
    operands: Sequence[Abstract],
    refusal: NotNative,
    is_tracked: Callable[[Tensor], bool],
) -> Site:
    if (seen := state.caller.results_seen(node)) is None:
        raise refusal
    is_enabled = state.grad_enabled()
    tensors = (x for x in leaves(operands) if isinstance(x, Tensor))
    tracked = [*filter(is_tracked, tensors)] if is_enabled else []
    samples = fitting([s for s in seen if s.grad_enabled == is_enabled], operands, tracked)
    if not samples and state.caller.wants_profile(node, True):
        raise NeedsProfile(*refusal.args)
    if not samples or (prediction := predict(samples, operands)) is None:
        raise refusal
    results = [form for form in forms_in(prediction.form) if not isinstance(form, ContainerForm)]
    for form in results:
        is_new = isinstance(form, TensorForm) and not (tracked and form.dtype.is_inexact)
        require(is_new, "a result is not a new tensor without a gradient")
    require(results, "it gives nothing")
    return Site(
        refusal,
        [Position(node, node, (), (), ())],
        prediction,
        is_used=True,
        grad_mode=state.grad_mode if is_enabled else False,
        is_opaque=False,
        may_resize=False,
        restarts=True,
    )
