"""Makes a graph by running a program on real tensors and recording what it asks of torch.

Sizes are not baked in: the program computes with numbers that record their own arithmetic. Whatever
Python needs the value of (a comparison, a rank, a flag, a tensor's truth) becomes a guard, so a
trace assumes nothing that the program did not ask.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lampwork.errors import CompileError
from lampwork.frontend.lowering.function import COMPILING
from lampwork.ir.types import ANY
from lampwork.tracer.assemble import Trace
from lampwork.tracer.operators import Bypasses
from lampwork.tracer.patches import Patches
from lampwork.tracer.tape import Memory, Tape


def record(
    program: Any,
    method: str,
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    memory: Memory,
) -> Trace:
    """Trace one call, and take back what it did. `names` are those of all its arguments."""
    with COMPILING:
        try:
            return _record(program, method, names, args, kwargs, memory)
        except CompileError:
            raise
        except Exception:
            if memory.has_plain_sizes:
                raise
        # Some code takes only true ints. If these do not help either, the error is the program's.
        memory.has_plain_sizes = True
        try:
            return _record(program, method, names, args, kwargs, memory)
        except BaseException:
            memory.has_plain_sizes = False
            raise


def _record(
    program: Any,
    method: str,
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    memory: Memory,
) -> Trace:
    is_module = isinstance(program, torch.nn.Module)
    label = getattr(program, "__name__", "forward") if method == "__call__" else method
    tape, random_state = Tape(label, memory), torch.get_rng_state()
    tape.changes.callback(torch.set_rng_state, random_state)
    tape.changes.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    with tape.changes, Patches(tape) as patches:
        objects = patches.objects
        patches.install()
        tape.locate()
        this = tape.graph.add_input(ANY, "self")
        inputs = [tape.graph.add_input(ANY, name) for name in names]
        if is_module or not callable(getattr(program, "__get__", None)):
            objects.show(program, this, "self")
        objects.follow_function(program)
        given = _without_history([*args, *kwargs.values()])
        shown = [
            objects.show(arg, value, value.name, varies=True)
            for arg, value in zip(given, inputs, strict=True)
        ]
        named = dict(zip(kwargs, shown[len(args) :], strict=True))
        try:
            result = _run(patches, lambda: getattr(program, method)(*shown[: len(args)], **named))
            tape.locate()
            output = objects.value_of(result)
            objects.keep_writes()
        finally:
            for known in objects.changed_containers():
                objects.take_back(known)
        tape.graph.set_outputs([output])
        is_random = not torch.equal(random_state, torch.get_rng_state())
        return Trace(tape.graph, is_random, tape.needs_autocast_off)


def _run(patches: Patches, call: Callable[[], Any]) -> Any:
    tape = patches.tape
    with Bypasses(tape), patches.operators:
        tape.is_recording = True
        try:
            return call()
        finally:
            tape.is_recording = False
            if tape.refusal:
                raise tape.refusal from None


def _without_history(args: Sequence[Any]) -> list[Any]:
    """A write to a tensor changes its autograd history, and that cannot be taken back."""
    computed = {id(x): x for x in args if isinstance(x, torch.Tensor) and not x.is_leaf}
    with torch.enable_grad():
        copies = {key: x.detach().requires_grad_().clone() for key, x in computed.items()}
    return [copies.get(id(arg), arg) for arg in args]
