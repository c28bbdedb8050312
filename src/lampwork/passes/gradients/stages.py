"""The stages from a program that needs gradients to native code, in order."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.expr import Expr, const
from lampwork.ir.graph import Graph, Value
from lampwork.ir.program import Exit, Origin, Role, TensorResult, walk
from lampwork.ir.types import ANY, TensorType
from lampwork.ops.scalars import same
from lampwork.ops.tensor import Tensor
from lampwork.ops.values import Caller, NeedsTorch, leaves
from lampwork.passes.gradients import ASKS, Autograd, Differentiated
from lampwork.passes.gradients.activity import active_values, derived_values
from lampwork.passes.gradients.calls import expand_grad
from lampwork.passes.gradients.functional import remove_writes
from lampwork.passes.gradients.reverse import Reverse
from lampwork.passes.gradients.split import backward_of
from lampwork.passes.gradients.steps import operands_of
from lampwork.passes.gradients.taping import Setting, Taping
from lampwork.passes.gradients.writer import MARKS, UNTRACKED, Writer, refuse_unless
from lampwork.passes.specialise import Fragment, Specialised, specialise
from lampwork.passes.specialise.state import Choices, Restart, State


def differentiate(
    fragment: Fragment,
    args: Sequence[Any],
    caller: Caller,
    branches: bool,
    autograd: Autograd | None,
) -> Specialised:
    """Raises NeedsTorch if it is the gradients that cannot be native."""
    setting = Setting(autograd is not None)
    while True:
        with suppress(Restart):
            run = _Run(caller, setting, autograd)
            first = run.evaluate(
                fragment, args, Choices(branches, has_gradients=autograd is not None)
            )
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

    def evaluate(self, fragment: Fragment, args: Sequence[Any], choices: Choices) -> Taping:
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
        recorder, choices = taping.recorder, Choices(branches=True, has_gradients=False)
        return self.evaluate(Fragment.of(recorder.graph), recorder.inputs, choices)

    def differentiate(self, taping: Taping) -> Specialised:
        graph = taping.recorder.graph
        if self.autograd and any(node.kind in ASKS for node in graph.walk()):
            self.autograd.guard_distinct()
        flagged = _flagged(taping) if self.autograd else []
        tracked = [graph.inputs.index(x) for x in (*taping.tracked_inputs(), *flagged)]
        flags = tracked[len(tracked) - len(flagged) :]
        replay = _with_escaping_outputs(graph) if tracked else None
        is_changed = any(step.written for step in taping.steps.values())
        first = remove_writes(graph, taping.steps, taping.state.trace.program) if is_changed else {}
        if replay is not None:
            _add_output(graph, [first.get(value, value) for value in graph.inputs])
        taping = self.again(taping) if is_changed else taping
        while self._expand_first_grad(taping):
            taping = self.again(taping)
        if replay is None:
            return self._lower(taping)
        _check_independent(taping, tracked)
        with taping.state.trace.active():
            backward, saved_tensors = _split(taping, tracked, replay)
        done = self._lower(taping)
        _detach_sole_views(done)
        parts = (backward and _plain(backward), saved_tensors, replay, tracked, flags)
        return Differentiated(done.graph, done.program, done.outcomes, *parts)

    def _expand_first_grad(self, taping: Taping) -> bool:
        graph, autograd = taping.recorder.graph, self.autograd
        tracked = active_values(graph, taping.steps, taping.tracked_inputs(), with_leaves=True)
        for node in graph.walk():
            is_hidden = node.kind == UNTRACKED and node.inputs[0] in tracked
            refuse_unless(not is_hidden, node, "it changes a tensor that requires grad")
            is_whole = autograd is None or autograd.is_whole
            refuse_unless(is_whole or node.kind not in ASKS, node, "part of the call is not native")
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
    together = Writer(graph.tail).emit("prim::TupleConstruct", *values, type=ANY)
    graph.set_outputs([*graph.outputs, together])


def _with_escaping_outputs(graph: Graph) -> Graph:
    """Add an output of all that escapes, and give a copy of the graph that has only that."""
    for node in graph.walk():
        refuse_unless(node.kind != "prim::ReturnStmt", node, "its results differ in type by path")
    escaping, copy = _escaping(graph), graph.copy()
    copies = dict(zip(_values(graph), _values(copy), strict=True))
    copy.set_outputs(copies[value] for value in escaping)
    _add_output(graph, escaping)
    return copy


def _check_independent(taping: Taping, tracked: list[int]) -> None:
    """Later code may hook a result or differentiate by it, and would miss what another took."""
    graph = taping.recorder.graph
    varied = active_values(graph, taping.steps, [graph.inputs[n] for n in tracked])
    *_, escaping, _ = graph.outputs
    results = [y for y in escaping.node.inputs if y in varied and y.node is not graph.head]
    derived = derived_values(graph, taping.steps, set(results))
    for y in results:
        refuse_unless(y not in derived, y.node, "one result is computed from another")


def _split(taping: Taping, tracked: list[int], replay: Graph) -> tuple[Graph | None, int]:
    """Make the graph a forward. Give its backward, and how many of the saved values are tensors."""
    graph = taping.recorder.graph
    inputs = [graph.inputs[n] for n in tracked]
    varied = active_values(graph, taping.steps, inputs)
    _check_exits(taping, varied)
    *results, escaping, starts = graph.outputs
    places = [n for n, y in enumerate(escaping.node.inputs) if _needs_backward(y, varied, taping)]
    outputs = [escaping.node.inputs[n] for n in places]
    replay.set_outputs([replay.outputs[n] for n in places])
    reverse = Reverse(graph, taping.steps, varied, is_saved=True)
    backward, saved = backward_of(reverse, outputs, inputs) if outputs else (None, [])
    together = partial(Writer(graph.tail).emit, "prim::TupleConstruct", type=ANY)
    graph.set_outputs([*results, together(together(*outputs), starts, together(*saved))])
    return backward, sum(isinstance(value.type, TensorType) for value in saved)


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
        if n.kind == "prim::SetAttr"
    }
    values = operands_of([*graph.outputs, *last.values()])
    return list(dict.fromkeys(x for x in values if isinstance(x.type, TensorType)))


def _check_exits(taping: Taping, varied: set[Value]) -> None:
    """Whatever requires grad must leave by a way that `_escaping` knows of."""
    graph = taping.recorder.graph
    for node in (*graph.walk(), graph.tail):
        refuse_unless(node.kind != "prim::ReturnStmt", node, "its results differ in type by path")
        if node.kind == "prim::SetAttr" or node is graph.tail:
            for value in varied.intersection(operands_of(node.inputs)):
                is_plain = node.block is graph and isinstance(value.type, TensorType)
                refuse_unless(
                    is_plain, node, "a tensor that requires grad leaves in a list or from a branch"
                )
    refuse_unless(taping.state.outcomes[-1].failure is None, graph.tail, "it always raises")


def _needs_backward(value: Value, varied: set[Value], taping: Taping) -> bool:
    """A view of an argument is made by torch, which gives it its history as it does so."""
    x = taping.samples[value]
    if x.buffer.origin not in (Origin.ARGUMENT, Origin.CONSTANT):
        return value in varied
    if not same(x.role, Role.OWNER) and not same(x.role, Role.DETACHED):
        is_followed = taping.state.caller.requires_grad(x) and taping.state.caller.grad_enabled()
        refuse_unless(
            is_followed == (value in varied),
            value.node,
            "it returns a view made in another grad mode",
        )
    return False


def _detach_sole_views(done: Specialised) -> None:
    """Autograd forbids changing a view that a function returns, so hide any that can be hidden."""
    for statement in walk(done.program.body):
        if isinstance(statement, Exit) and (outcome := done.outcomes[statement.code]).value:
            seen = [
                x
                for x in leaves((outcome.value[:-1], [w[2] for w in outcome.writes]))
                if isinstance(x, Tensor)
            ]
            for n, (x, result) in enumerate(zip(outcome.leaves, statement.results, strict=True)):
                if isinstance(x, Tensor) and any(x is y for y in outcome.value[-1][0]):
                    assert isinstance(result, TensorResult)
                    is_alone = (
                        all(y is x or y.buffer is not x.buffer for y in seen)
                        and not x.buffer.shared
                    )
                    if is_alone and same(x.role, Role.VIEW):
                        statement.results[n] = replace(result, role=const(Role.DETACHED))
