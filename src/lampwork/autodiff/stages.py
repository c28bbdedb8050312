"""The stages from a program that needs gradients to native code, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count

from lampwork.autodiff import ASKS, Autograd, Differentiated, Joint, View
from lampwork.autodiff.activity import active_values, own_leaves
from lampwork.autodiff.calls import expand_grad
from lampwork.autodiff.dependence import entangled, peel_last_step, root
from lampwork.autodiff.draws import keep_draws
from lampwork.autodiff.functional import remove_writes
from lampwork.autodiff.histories import Histories
from lampwork.autodiff.split import Split
from lampwork.autodiff.steps import aliases, operands_of
from lampwork.autodiff.tapes import is_counted
from lampwork.autodiff.taping import Setting, Taping
from lampwork.autodiff.writer import MARKS, PRIVATE, UNREACHED, UNTRACKED, Writer, refuse_unless
from lampwork.errors import NotNative
from lampwork.ir.expr import Expr, const
from lampwork.ir.expr.buffers import Origin, Role
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Exit, TensorResult, walk
from lampwork.ir.types import ANY, TensorType
from lampwork.ops.symbolic.host_objects import NeedsProfile, NeedsTorch
from lampwork.ops.symbolic.scalars import same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, Caller, leaves
from lampwork.passes.specialising import Fragment, Specialised, specialise
from lampwork.specialise.state import Choices, Restart, State

# Steps taken off the ends of loops, over a whole program. Each makes a copy of a body.
_MOST_PEELED = 16


def differentiate(
    fragment: Fragment,
    args: Sequence[Abstract],
    caller: Caller,
    branches: bool,
    autograd: Autograd | None,
) -> Specialised:
    """Raises NeedsTorch if it is the gradients that cannot be native."""
    if autograd is not None:
        autograd.guard_outside_inference()
    choices = Choices(branches, has_gradients=autograd is not None, pieces=True)
    if autograd is not None and autograd.is_whole:
        calling = Choices(branches, pieces=True, calls=True)
        try:
            return _differentiate(fragment, args, caller, calling, autograd)
        except NotNative as error:
            # What a host call is in the way of may be native between cuts.
            may_differ = calling.made_calls or calling.made_pieces or calling.guarded_pieces
            if isinstance(error, NeedsProfile) or not may_differ:
                raise
    try:
        return _differentiate(fragment, args, caller, choices, autograd)
    except NotNative:
        if not (choices.made_pieces or choices.guarded_pieces):
            raise
    # A piece that a loop picks has a derivative only if the pieces were left uncounted.
    pieces = not choices.made_pieces
    choices = Choices(branches, has_gradients=autograd is not None, pieces=pieces)
    choices.guards_pieces = False
    return _differentiate(fragment, args, caller, choices, autograd)


def _differentiate(
    fragment: Fragment,
    args: Sequence[Abstract],
    caller: Caller,
    choices: Choices,
    autograd: Autograd | None,
) -> Specialised:
    setting = Setting(autograd is not None)
    while True:
        with suppress(Restart):
            run = _Run(caller, setting, autograd)
            first = run.evaluate(fragment, args, choices)
            if autograd is not None and not autograd.is_whole:
                _check_asks_in_part(first)
            try:
                return run.differentiate(first)
            except NeedsTorch:
                raise
            except NotNative as error:
                refusal = NeedsTorch(f"gradients are computed by torch's operators, since {error}")
                refusal.blame(error.culprit, error.source)
                raise refusal from error


class _Run:
    def __init__(self, caller: Caller, setting: Setting, autograd: Autograd | None) -> None:
        self.caller, self.setting, self.autograd = caller, setting, autograd
        self.guards: list[list[Expr]] = []

    def evaluate(self, fragment: Fragment, args: Sequence[Abstract], choices: Choices) -> Taping:
        while True:
            state = State(self.caller, choices, fragment.name)
            pairs = zip(fragment.inputs, args, strict=True)
            env = {value: state.recorder.adopt(arg, value.name) for value, arg in pairs}
            with suppress(Restart):
                taping = Taping(state, self.setting)
                taping.run_fragment(fragment.nodes, fragment.outputs, env)
                self.guards.append(state.trace.program.guards)
                return taping

    def again(self, taping: Taping) -> Taping:
        recorder = taping.recorder
        choices = Choices(branches=True, has_gradients=False, is_specialised=True)
        return self.evaluate(Fragment.of(recorder.graph), recorder.inputs, choices)

    def differentiate(self, taping: Taping) -> Specialised:
        graph = taping.recorder.graph
        if self.autograd and any(node.kind in ASKS for node in graph.walk()):
            self.autograd.guard_distinct()
        flagged = _flagged(taping) if self.autograd else []
        tracked = [graph.inputs.index(x) for x in (*taping.tracked_inputs(), *flagged)]
        flags = tracked[len(tracked) - len(flagged) :]
        has_history = self.autograd and (tracked or _public_leaves(graph))
        replay = _with_escaping_outputs(taping) if has_history else None
        tangled = set() if replay is None else _tangled(taping)
        drawn = [] if replay is None else keep_draws(graph, replay, taping.steps)
        buffers = [x.buffer if isinstance(x, Tensor) else None for x in taping.recorder.inputs]
        is_changed = any(step.written for step in taping.steps.values())
        first = remove_writes(graph, taping.steps, taping.state.trace.program) if is_changed else {}
        if replay is not None:
            _add_output(graph, [*(first.get(value, value) for value in graph.inputs), *drawn])
        taping = self.again(taping) if is_changed or drawn else taping
        while self._expand_first_grad(taping):
            taping = self.again(taping)
        if replay is None:
            return self._lower(taping)
        taping = self._disentangled(taping, tracked)
        graph, (varied, results) = taping.recorder.graph, _results(taping, tracked)
        if not results and not flags:
            graph.set_outputs(graph.outputs[:-2])
            return self._lower(taping)
        tangled = {place for place, n in enumerate(results) if n in tangled}
        replay.set_outputs([replay.outputs[n] for n in results])
        assert self.autograd is not None
        with taping.state.trace.active():
            parts = _split(taping, varied, list(results.values()), self.autograd)
        done = self._lower(taping)
        # The node is given each tensor as native code returns it, before any is conjugated.
        held = leaves([outcome.value[-1] for outcome in done.outcomes if outcome.value])
        has_conjugate = any(isinstance(x, Tensor) and x.is_conjugate for x in held)
        refuse_unless(not has_conjugate, graph.tail, "it returns or saves a lazy conjugate")
        _detach_sole_views(done, parts)
        return Differentiated(
            done.graph, done.program, done.outcomes, parts, replay, tangled, tracked, flags, buffers
        )

    def _disentangled(self, taping: Taping, tracked: list[int]) -> Taping:
        """With each result that another is computed from made outside any branch or loop."""
        for peeled in count():
            results = set(_results(taping, tracked)[1].values())
            node = entangled(taping.recorder.graph, taping.steps, results, taping.is_entered)
            if node is None:
                break
            can_peel = node.kind == Kind.LOOP and is_counted(node) and taping.is_entered(node)
            reason = "one result is computed from another inside it"
            refuse_unless(can_peel and peeled < _MOST_PEELED, node, reason)
            peel_last_step(node)
            taping = self.again(taping)
        return taping

    def _expand_first_grad(self, taping: Taping) -> bool:
        graph, autograd = taping.recorder.graph, self.autograd
        tracked = taping.tracked_values()
        for node in graph.walk():
            is_hidden = node.kind == UNTRACKED and node.inputs[0] in tracked
            refuse_unless(not is_hidden, node, "it changes a tensor that requires grad")
            is_passed = node.kind == Kind.HOST_CALL and not tracked.isdisjoint(node.outputs)
            refuse_unless(not is_passed, node, "it has no native derivative")
            refuse_unless(node.kind != UNREACHED, node, "data decide whether a gradient is None")
        call = next((node for node in graph.walk() if node.kind == "aten::grad"), None)
        if call is not None:
            with taping.state.trace.active():
                expand_grad(
                    call, taping, tracked, autograd.are_leaves if autograd else lambda: True
                )
        return call is not None

    def _lower(self, taping: Taping) -> Specialised:
        fragment = Fragment.of(_plain(taping.recorder.graph))
        done = specialise(fragment, taping.recorder.inputs, self.caller, True, has_gradients=False)
        done.program.guards += [guard for guards in self.guards for guard in guards]
        return done


def _check_asks_in_part(taping: Taping) -> None:
    """Between nodes that are not native, a gradient is compiled if all of its way lies here.

    Cut into pieces it could be slower than eager's, so then torch takes it. But a leaf that has not
    been used yet may be left to the interpreter, and its whole way may lie in a later part.
    """
    graph = taping.recorder.graph
    if not (asks := [node for node in graph.walk() if node.kind in ASKS]):
        return
    reason = "part of the call is not native"
    refuse_unless(not any(PRIVATE in node.attributes for node in asks), asks[0], reason)
    if not any(node.kind == "aten::grad" for node in asks):
        leaves = own_leaves(graph)
        refuse_unless(active_values(graph, taping.steps, leaves) == {*leaves}, asks[0], reason)
        error = NotNative("the gradient by this tensor is taken after a node that is not native")
        error.blame(asks[0], asks[0].source)
        error.node = taping.first_ask
        raise error


def _flagged(taping: Taping) -> list[Value]:
    """The caller's tensors that the program makes require grad."""
    graph, tracked = taping.recorder.graph, taping.tracked_inputs()
    asked = [node.inputs[0] for node in graph.nodes() if node.kind == "aten::requires_grad_"]
    flagged = [value for value in asked if value.node is graph.head and value not in tracked]
    for value in flagged:
        ((first, _), *_) = value.uses
        refuse_unless(len(value.uses) == 1, first, "it uses a tensor that later requires grad")
    return flagged


def _add_output(graph: Graph, values: Sequence[Value]) -> None:
    together = Writer(graph.tail).emit(Kind.TUPLE_CONSTRUCT, *values, type=ANY)
    graph.set_outputs([*graph.outputs, together])


def _public_leaves(graph: Graph) -> list[Value]:
    return [x for x in own_leaves(graph) if PRIVATE not in x.node.attributes]


def _with_escaping_outputs(taping: Taping) -> Graph:
    """Add an output of all that escapes, and give a copy of the graph that has only that.

    A tensor of which several views escape counts too, since it is what has their history.
    """
    graph = taping.recorder.graph
    for node in graph.walk():
        refuse_unless(node.kind != Kind.EARLY_RETURN, node, "its results differ in type by path")
    escaping, parents = _escaping(graph), aliases(graph, taping.steps, with_detached=False)
    bases = Counter(root(y, parents) for y in escaping)
    escaping += [x for x, views in bases.items() if views > 1 and x not in escaping]
    copy = graph.copy()
    copies = dict(zip(_values(graph), _values(copy), strict=True))
    copy.set_outputs(copies[value] for value in escaping)
    _add_output(graph, escaping)
    return copy


def _tangled(taping: Taping) -> set[int]:
    """The escaping tensors whose memory is written in place, or comes out of a branch or loop."""
    graph, steps = taping.recorder.graph, taping.steps
    written = {step.tensors[n].buffer for step in steps.values() for n in step.written}
    # A write through a reference may reach any tensor.
    is_known = all(buffer.origin is not Origin.REFERENCE for buffer in written)
    plain = {
        y
        for step in steps.values()
        for y, x in zip(step.outputs, step.results, strict=True)
        if is_known and x.buffer not in written and x.buffer.origin is not Origin.REFERENCE
    }
    return {n for n, y in enumerate(graph.outputs[-1].node.inputs) if y not in plain}


def _results(taping: Taping, tracked: list[int]) -> tuple[set[Value], dict[int, Value]]:
    """All that requires grad, and those of the escaping tensors that do and are not inputs."""
    graph = taping.recorder.graph
    leaves = [*(graph.inputs[n] for n in tracked), *_public_leaves(graph)]
    varied = active_values(graph, taping.steps, leaves)
    _check_exits(taping, varied)
    results = {}
    for n, y in enumerate(graph.outputs[-2].node.inputs):
        if y in taping.samples:
            _check_view_of_argument(y, varied, taping)
        while y.node.kind == "aten::requires_grad_" and y.node.inputs[0] in varied:
            y = y.node.inputs[0]
        if y in varied and y.node is not graph.head:
            is_leaf = y.node.kind == "aten::requires_grad_"
            refuse_unless(not is_leaf, y.node, "it returns a leaf of its own making")
            results[n] = y
    return varied, results


def _split(
    taping: Taping, varied: set[Value], results: list[Value], autograd: Autograd
) -> list[Joint | View]:
    """Make the graph a forward, and give the nodes of its backward."""
    graph, steps = taping.recorder.graph, taping.steps
    *outputs, escaping, starts = graph.outputs
    split = Split(graph, steps, varied, escaping.node.inputs, results, autograd.saves)
    parts = split.parts()
    for part in parts:
        if isinstance(part, Joint) and part.backward:
            _plain(part.backward)
    has_paths = any(node.blocks and not varied.isdisjoint(node.outputs) for node in graph.nodes())
    flags = [*map(Histories(graph, steps, varied).flag, results)] if has_paths else []
    split.lay_out_saved()
    together = partial(Writer(graph.tail).emit, Kind.TUPLE_CONSTRUCT, type=ANY)
    saved = together(*(together(*values) for values in split.saved))
    graph.set_outputs([*outputs, together(together(*results), together(*flags), starts, saved)])
    return parts


def _values(graph: Graph) -> list[Value]:
    return [value for node in (graph.head, *graph.nodes()) for value in node.outputs]


def _plain(graph: Graph) -> Graph:
    """Without the nodes that only speak of gradients."""
    for node in graph.walk():
        if node.kind == "aten::requires_grad_":
            node.output.replace_uses(node.inputs[0])
        if node.kind in ("aten::requires_grad_", *MARKS):
            node.remove()
    return graph


def _escaping(graph: Graph) -> list[Value]:
    """The tensors that the program returns or assigns, where it does so at the top level."""
    last = {
        (id(n.inputs[0].node.attributes["value"]), n.attributes["name"]): n.inputs[1]
        for n in graph.nodes()
        if n.kind == Kind.SET_ATTR
    }
    values = operands_of([*graph.outputs, *last.values()])
    return list(dict.fromkeys(x for x in values if isinstance(x.type, TensorType)))


def _check_exits(taping: Taping, varied: set[Value]) -> None:
    """Whatever requires grad must leave by a way that `_escaping` knows of."""
    graph = taping.recorder.graph
    for node in (*graph.walk(), graph.tail):
        refuse_unless(node.kind != Kind.EARLY_RETURN, node, "its results differ in type by path")
        if node.kind == Kind.SET_ATTR or node is graph.tail:
            for value in varied.intersection(operands_of(node.inputs)):
                is_plain = node.block is graph and isinstance(value.type, TensorType)
                refuse_unless(
                    is_plain, node, "a tensor that requires grad leaves in a list or from a branch"
                )
    refuse_unless(taping.state.outcomes[-1].failure is None, graph.tail, "it always raises")


def _check_view_of_argument(value: Value, varied: set[Value], taping: Taping) -> None:
    """Such a view is made by torch, which gives it its history as it does so."""
    x, caller = taping.samples[value], taping.state.caller
    if x.buffer.origin in (Origin.ARGUMENT, Origin.CONSTANT) and not (
        same(x.role, Role.OWNER) or same(x.role, Role.DETACHED)
    ):
        is_followed = caller.requires_grad(x) and caller.grad_enabled()
        reason = "it returns a view made in another grad mode"
        refuse_unless(is_followed == (value in varied), value.node, reason)


def _detach_sole_views(done: Specialised, parts: list[Joint | View]) -> None:
    """Autograd forbids changing a view that a function returns, so hide any that can be hidden."""
    places = [n for part in parts if isinstance(part, Joint) for n in part.outputs]
    has_calls = any(outcome.call for outcome in done.outcomes)
    for statement in walk(done.program.body):
        if isinstance(statement, Exit) and (outcome := done.outcomes[statement.code]).value:
            outputs = {id(outcome.value[-1][0][n]) for n in places}
            for n, (x, result) in enumerate(zip(outcome.leaves, statement.results, strict=True)):
                if id(x) in outputs:
                    assert isinstance(x, Tensor) and isinstance(result, TensorResult)
                    if has_calls and same(x.role, Role.VIEW) and x.buffer.shared:
                        raise NeedsTorch("it returns a view of what a fallback has been given")
                    if same(x.role, Role.VIEW) and not x.buffer.shared:
                        statement.results[n] = replace(result, role=const(Role.DETACHED))
