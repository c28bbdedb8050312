"""Makes a graph by running a program on real tensors and recording what it asks of torch.

Sizes are not baked in: the program computes with numbers that record their own arithmetic. Whatever
Python needs the value of (a comparison, a rank, a flag, a tensor's truth) becomes a guard, so a
trace assumes nothing that the program did not ask.

    operators   what it asks of torch
    objects     the attributes, lists and dicts that it reads and writes
    observer    the Python code that runs: globals, closures, classes and callees

A run that depends on anything else, or does anything else, raises `Untraceable`.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from lampwork.errors import CompileError
from lampwork.frontend.lowering.function import COMPILING
from lampwork.hosts.torch import tracing as host
from lampwork.ir.containers import parts
from lampwork.ir.types import ANY
from lampwork.runtime.turns import holding
from lampwork.runtime.weights.ownership import reachable
from lampwork.tracer.assemble import Trace
from lampwork.tracer.numbers import is_number
from lampwork.tracer.observer import NeedsPlainSizes, Observer
from lampwork.tracer.operators import Bypasses
from lampwork.tracer.patches import Patches
from lampwork.tracer.tape import Memory, RunFailed, Tape, Untraceable
from lampwork.tracer.variables import Variables

# The tracer's functions that make the program's own calls.
_PASSING_ON = frozenset(
    {
        "run",
        "_call",
        "_call_plainly",
        "opaque",
        "size",
        "_attribute",
        "method",
        "stand_in",
        "_len",
        "_get",
        "_write",
    }
)
_KEEP_IN_A_MODULE = "Keep such state in an object's attribute, a list, a dict or a tensor."


@dataclass(frozen=True)
class Call:
    program: object
    method: str
    names: Sequence[str]  # Of all the arguments.
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def run(self) -> object:
        return getattr(self.program, self.method)(*self.args, **self.kwargs)


class _LibraryChanged(Exception):
    """The run changed only a library's own state. If it filled a cache, the next one will not."""


def record(call: Call, memory: Memory) -> Trace:
    """Trace one call, and take back what it did."""
    state = call.program, getattr(call.program, "__self__", None), call.args, call.kwargs
    with COMPILING, holding(reachable(state)):
        try:
            return _record_twice(call, memory)
        except CompileError:
            raise
        except (Exception, NeedsPlainSizes):
            pass
        # Some code takes only true ints.
        had_plain_sizes, memory.has_plain_sizes = memory.has_plain_sizes, True
        try:
            return _record_twice(call, memory)
        except BaseException as error:
            memory.has_plain_sizes = had_plain_sizes
            if isinstance(error, CompileError) or not isinstance(error, Exception):
                raise
            stop = RunFailed if _may_be_programs(error) else Untraceable
            raise stop(f"tracing it raised {type(error).__name__}: {error}", None) from None


def _may_be_programs(error: Exception) -> bool:
    """False if it comes from the tracer's own work, and not from a call that it passed on."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_tracers = frame.f_globals.get("__name__", "").startswith("lampwork.tracer")
    return not is_tracers or frame.f_code.co_name in _PASSING_ON


def _record_twice(call: Call, memory: Memory) -> Trace:
    with ExitStack() as library_changes:
        try:
            return _record(call, memory, library_changes)
        except _LibraryChanged:
            trace = _record(call, memory, None)
            library_changes.pop_all()
            return trace


def _record(call: Call, memory: Memory, library_changes: ExitStack | None) -> Trace:
    program, method = call.program, call.method
    tape = Tape(getattr(program, "__name__", "forward") if method == "__call__" else method, memory)
    tape.changes.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    with tape.changes, Patches(tape) as patches:
        objects = patches.objects
        patches.install()
        try:
            with tape.paused():
                call = _shown(call, patches)
            result = _run(call, patches)
            with tape.paused():
                tape.locate()
                _check_effects(tape, library_changes)
                tape.graph.set_outputs([objects.results.value_of(result)])
                objects.keep_writes()
        finally:
            objects.note_unseen_writes()
            changed = list(objects.changed_containers())
            assigned = any(known.written for known in objects.known.values())
            memory.last_run_wrote = tape.has_written or assigned or bool(changed)
            for known in changed:
                objects.take_back(known)
            for precondition in tape.preconditions.values():
                if precondition.restore and not precondition.holds():
                    precondition.restore()
        return Trace(tape)


def _shown(call: Call, patches: Patches) -> Call:
    """The same call, with its arguments tied to the inputs of the graph."""
    tape, objects, program = patches.tape, patches.objects, call.program
    tape.locate()
    this = tape.graph.add_input(ANY, "self")
    inputs = [tape.graph.add_input(ANY, name) for name in call.names]
    if isinstance(program, torch.nn.Module) or not callable(getattr(program, "__get__", None)):
        objects.show(program, this, "self")
    else:
        objects.hold(program, tape.graph.name, is_librarys=False)
    for table in host.global_hook_tables():
        if table:
            objects.pins.pin(table, "the hooks on all modules", is_librarys=True)
        else:
            what = "the number of hooks on all modules"
            tape.require(what, dict.__len__, (table,), is_librarys=True, is_about_code=True)
    given = _without_history([*call.args, *call.kwargs.values()])
    shown = [objects.show_argument(*pair) for pair in zip(given, inputs, strict=True)]
    count = len(call.args)
    named = dict(zip(call.kwargs, shown[count:], strict=True))
    return replace(call, args=shown[:count], kwargs=named)


def _run(call: Call, patches: Patches) -> object:
    tape, observer = patches.tape, Observer(Variables(patches.objects), patches.lifted)
    tape.is_recording = True
    try:
        with Bypasses(tape), patches.operators, observer.watching():
            return call.run()
    finally:
        tape.is_recording = False
        if tape.refusal:
            raise tape.refusal from None


def _check_effects(tape: Tape, library_changes: ExitStack | None) -> None:
    """Give up unless the graph does all that the run did. A library's changes may be set aside."""
    if tape.caught:
        raise tape.caught
    tape.check_borrowed()
    if tape.depends_on_autocast and host.is_autocast_on():
        tape.give_up("it asks about autocast in a way that a trace cannot follow")
    if tape.protected_at and tape.has_written:
        reason = "it changes state, and has an `except` clause for an operator's error"
        raise Untraceable(reason, tape.protected_at)
    broken = [each for each in tape.preconditions.values() if not each.holds()]
    if not broken:
        return
    may_keep = all(each.is_librarys and each.restore for each in broken)
    holds_number = any(map(is_number, parts([each.now() for each in broken])))
    if library_changes is not None and may_keep and not holds_number:
        for restore in filter(None, (each.restore for each in broken)):
            library_changes.callback(restore)
        tape.preconditions.clear()
        raise _LibraryChanged
    raise Untraceable(f"it changes {broken[0].what}", broken[0].source, _KEEP_IN_A_MODULE)


def _without_history(args: Sequence[object]) -> list[object]:
    """A write to a tensor changes its autograd history, and that cannot be taken back."""
    computed = {id(x): x for x in args if isinstance(x, torch.Tensor) and not x.is_leaf}
    with torch.enable_grad():
        copies = {key: x.detach().requires_grad_().clone() for key, x in computed.items()}
    return [copies.get(id(arg), arg) for arg in args]
