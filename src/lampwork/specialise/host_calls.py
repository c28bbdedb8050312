"""Makes a node that has no native form into a call from native code to the host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from lampwork.errors import NotNative
from lampwork.ir.expr.buffers import Origin, Role
from lampwork.ir.graph import Node
from lampwork.ir.kinds import PRINTERS, RESHAPERS, Kind
from lampwork.ir.loops.program import Call, Exit, If, TensorResult
from lampwork.ops.builtins.objects import Bound, HasGraph
from lampwork.ops.symbolic.emission import NeedsConstant, emit, require
from lampwork.ops.symbolic.host_calls import (
    ConstantForm,
    OperandForm,
    Prediction,
    Site,
    forms_in,
)
from lampwork.ops.symbolic.host_objects import (
    HostObject,
    Local,
    NeedsProfile,
    NeedsTorch,
    NeverNative,
)
from lampwork.ops.symbolic.joins import Mismatch
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, HostCall, Outcome, leaf_key, leaves, parts
from lampwork.specialise.call_results import Results
from lampwork.specialise.containers import is_tensor_operator
from lampwork.specialise.frames import Frame, Liveness
from lampwork.specialise.heap import opened
from lampwork.specialise.operators import needs_gradients
from lampwork.specialise.predictions import fitting, predict
from lampwork.specialise.sequences import FetchItem, is_sequence_of_callers
from lampwork.specialise.state import Diverged, State, result_of

# These act on a tensor's history, which a tensor that native code has computed does not have.
_NEED_HISTORIES = ("aten::grad", "aten::backward", "aten::retain_grad")
# Each costs about 1 us to make, and leaving native code and entering it again costs that too.
_MOST_VIEWS = 32


def call_host(
    state: State,
    frames: Sequence[Frame],
    liveness: Liveness,
    operands: Sequence[Abstract],
    refusal: NotNative,
) -> Abstract:
    """The result of the innermost frame's node. If it cannot be a call, `refusal` is raised."""
    node = frames[-1].node
    if not _suits_a_call(state, frames, operands, refusal):
        raise refusal
    refusal.blame(node, state.recorder.source)
    # The frames that raised it hold the arguments, which the code must not keep alive.
    refusal.__traceback__ = refusal.__context__ = None
    try:
        with state.attempt():
            if node.kind != Kind.PYTHON_OP and node.kind not in PRINTERS:
                operands = [_as_operand(state, operand) for operand in operands]
            site = _site(state, frames, liveness, operands, refusal)
            live = tuple(
                tuple(frame.env[value] for value in position.live)
                for frame, position in zip(reversed(frames), site.positions, strict=True)
            )
            return emit_call(state, site, tuple(operands), live).value
    except NeedsProfile as request:
        request.blame(node, refusal.source)
        raise
    except NotNative:
        raise refusal from None


def warn_on_leaving(state: State, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]) -> bool:
    """A fixed warning that is sure to be reached needs no call. Says whether this is one."""
    message, details = args[0], [kwargs["category"]] if "category" in kwargs else args[1:2]
    is_fixed = type(message) is str and all(isinstance(x, type | int | None) for x in details)
    if not is_fixed or state.catchers or state.recorder.block is not state.recorder.graph:
        return False
    state.recorder.add("aten::warn", [message, *details])
    state.warnings.append((message, *details))
    return True


def _as_operand(state: State, value: Abstract) -> Abstract:
    """An operator is given the caller's own list if that cannot be spelled out."""
    is_whole = is_sequence_of_callers(state, value) and state.caller.length_varies(value)
    return value if is_whole else opened(state, value, deep=True)


def _suits_a_call(
    state: State, frames: Sequence[Frame], operands: Sequence[Abstract], refusal: NotNative
) -> bool:
    node, choices = frames[-1].node, state.choices
    if isinstance(refusal, (NeedsTorch, Mismatch)) or refusal.culprit is not None:
        return False
    enclosing = [frame.node for frame in frames[:-1]]
    if not all(map(_can_resume_in, enclosing)):
        return False
    if not isinstance(refusal, NeverNative):
        # Unrolling, or guarding what was left open, may yet make it native.
        has_choices = choices.lists and (choices.made_any or choices.made_pieces)
        is_in_loop = any(x.kind == Kind.LOOP for x in enclosing)
        if isinstance(refusal, NeedsConstant) and (has_choices or is_in_loop):
            return False
        if has_choices and any(isinstance(x, NativeList) for x in leaves(operands)):
            return False
    if isinstance(refusal, FetchItem):
        state.caller.sample_items(node, operands[0])
        return True
    if node.kind == Kind.PYTHON_OP or node.kind in PRINTERS:
        return not any(isinstance(x, (Bound, HasGraph)) for x in parts(operands))
    is_excluded = node.kind in RESHAPERS or node.kind in _NEED_HISTORIES or "out" in node.keywords
    positional = operands[: len(operands) - len(node.keywords)]
    is_excluded |= node.kind.startswith("py::")
    return not is_excluded and is_tensor_operator(node.kind, positional)


def _can_resume_in(node: Node) -> bool:
    """Whether the interpreter, having finished the node's block or callee, has finished the node.
    It has not for an operator that an object may decline, a `with`, or a trace and its guards."""
    if node.kind == Kind.CALL_METHOD:
        return node.attributes["name"] not in ("__enter__", "__exit__")
    return node.kind in (Kind.IF, Kind.LOOP, Kind.CALL_FUNCTION, Kind.GET_ATTR, Kind.SET_ATTR)


def _site(
    state: State,
    frames: Sequence[Frame],
    liveness: Liveness,
    operands: Sequence[Abstract],
    refusal: NotNative,
) -> Site:
    node, caller = frames[-1].node, state.caller
    samples = caller.results_seen(node)
    # The host describes no conjugate, so no sample would ever fit one.
    has_conjugate = any(isinstance(x, Tensor) and x.is_conjugate for x in leaves(operands))
    if samples is None or has_conjugate or needs_gradients(state, operands):
        raise refusal
    prediction: Prediction | None = Prediction(ConstantForm(type(None), None), ())
    if is_used := node.kind not in PRINTERS and any(value.uses for value in node.outputs):
        samples = [sample for sample in samples if sample.grad_enabled == state.grad_enabled()]
        if samples := fitting(samples, operands):
            prediction = predict(samples, operands)
            require(prediction, "its results have no one form")
        elif caller.wants_profile(node, state.recorder.block is state.recorder.graph):
            raise NeedsProfile(*refusal.args)
        else:
            prediction = None
    has_objects = any(isinstance(part, (HostObject, Local)) for part in parts(operands))
    has_tensors = any(isinstance(leaf, Tensor) for leaf in leaves(operands))
    # An operator that neither takes a tensor nor gives anything is there to change some setting.
    is_setter = not (is_used or has_tensors)
    is_opaque = has_objects if node.kind in PRINTERS else node.kind == Kind.PYTHON_OP or is_setter
    # An operator that is given somewhere to put its result may resize that.
    forms = forms_in(prediction.form) if prediction and is_used else ()
    is_in_place = not is_used or any(isinstance(form, OperandForm) for form in forms)
    is_in_place |= _declares_writes(node)
    may_resize = is_opaque or (is_in_place and has_tensors and node.kind not in PRINTERS)
    positions = [liveness.position(frame) for frame in reversed(frames)]
    return Site(refusal, positions, prediction, is_used, state.grad_mode, is_opaque, may_resize)


def _declares_writes(node: Node) -> bool:
    if node.kind == Kind.PYTHON_OP:
        return False
    from lampwork.hosts.torch.schemas import may_write

    return may_write(node.kind, node.keywords)


def emit_call(state: State, site: Site, operands: tuple[Abstract, ...], live: Abstract) -> Results:
    """Write the call, and the exit by which the interpreter takes over if it has to."""
    if site.is_opaque:
        _require_nothing_hidden(state, operands, live)
    state.check_views((operands, live))
    state.let_out((operands, live))
    node = state.recorder.add(Kind.HOST_CALL, [operands, live], to=site.node.kind, site=site)
    lent = state.outcome(operands)
    for leaf in lent.leaves:
        if isinstance(leaf, Tensor):
            leaf.buffer.shared = True
    leaving = state.exit(live, has_changes=not site.restarts)
    outcome = state.outcomes[leaving.code]
    outcome.call = HostCall(site, lent)
    tensors = [x for x in outcome.leaves if isinstance(x, Tensor)]
    if site.may_resize:
        _make_views_first(lent, outcome, leaving)

    results = Results(state, operands, site.prediction)
    writes = site.is_opaque or any(not isinstance(leaf, Sym) for leaf in lent.leaves)
    call = Call(leaving.code, state.call_handle, [*map(result_of, lent.leaves)], results.targets)
    call.writes, call.is_opaque, call.source = writes, site.may_resize, state.recorder.source
    if site.may_resize:
        call.watched = _owners(tensors)
    emit(call)
    if site.prediction is None:
        emit(leaving)
        raise Diverged
    emit(If(~results.is_as_expected, [leaving]))
    state.trace.reliance += 1
    for leaf in results.leaves:
        state.recorder.add_result(node, leaf)
    return results


def _make_views_first(lent: Outcome, outcome: Outcome, leaving: Exit) -> None:
    """The callee may give a tensor other memory, after which its views could not be made from it.
    So those that are still needed go with the operands, and the exit takes them from there."""
    views = {
        leaf_key(x): x
        for x in outcome.leaves
        if isinstance(x, Tensor) and not same(x.role, Role.OWNER)
        if x.buffer.shared or x.buffer.origin is Origin.ARGUMENT
    }
    require(len(views) <= _MOST_VIEWS, "too many views would have to be made before it")
    lent.leaves[:] = ({leaf_key(x): x for x in lent.leaves} | views).values()
    outcome.leaves[:] = [x for x in outcome.leaves if leaf_key(x) not in views]
    leaving.results[:] = map(result_of, outcome.leaves)


def _require_nothing_hidden(state: State, operands: Abstract, live: Abstract) -> None:
    """Python may look at anything and change anything, so none of it may exist only in here."""
    is_pending = any(isinstance(owner, HostObject) for owner, _ in state.attributes)
    require(not is_pending, "it could not see what has been assigned")
    lent = set(map(id, _changeable(state, operands)))
    require(lent.isdisjoint(map(id, _changeable(state, live))), "it may change what it is given")


def _changeable(state: State, value: Abstract) -> Iterator[Abstract]:
    held = [x for attributes in state.reachable(value).values() for x in attributes.values()]
    return (x for x in parts((value, *held)) if isinstance(x, (list, dict, Local, NativeList)))


def _owners(tensors: Sequence[Tensor]) -> list[TensorResult]:
    """The tensors that own the memory of these, but for arguments, which are always watched."""
    temporaries = dict.fromkeys(x.buffer for x in tensors if x.buffer.origin is Origin.TEMPORARY)
    others = [x for x in tensors if x.buffer.origin is Origin.REFERENCE]
    results = map(result_of, [*map(Tensor.of, temporaries), *others])
    return [result for result in results if isinstance(result, TensorResult)]
