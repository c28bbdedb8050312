"""Makes a variant with the compiler, which is imported only from here."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lampwork.autodiff import Differentiated, specialise_with_gradients
from lampwork.autograd.setting import autograd_of
from lampwork.compiler.driver import compile_native, exposed_buffers, written_parameters
from lampwork.compiler.exits import exits_of
from lampwork.errors import NotNative, located
from lampwork.ir.expr import Var
from lampwork.ir.fragment import Fragment
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Call, Draw, Program, Update, While, walk
from lampwork.ir.types import TensorType
from lampwork.ops.symbolic.host_objects import HostObject, TooSmall
from lampwork.ops.symbolic.values import parts
from lampwork.passes.specialising import Specialised
from lampwork.runtime.arrays import Unguardable
from lampwork.runtime.cache.compiled import Compiled, Setting, start_calls
from lampwork.runtime.cache.variants import Transcript
from lampwork.runtime.guards.arguments import Parameter
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.variants import Variant

if TYPE_CHECKING:
    from lampwork.runtime.call_code import CallCode

# A guard takes about 25 ns, and leaving native code and entering it again about 5 us.
_MOST_GUARDS_REPEATED, _USUAL_TRIPS = 2000, 10
# In microseconds: a native call that joins autograd, an eager operator, and storing an element.
_NODE_COST, _OPERATOR_COST, _ELEMENT_COST = 20, 2, 1e-4


def build_variant(
    fragment: Fragment,
    shown: Sequence[object],
    inputs: Inputs,
    transcript: Transcript | None,
    setting: Setting,
    branches: bool,
    is_public: bool,
    may_decline: bool,
) -> Variant | None:
    """None if `inputs` has turned out stale. Raises NotNative. With `may_decline`, the nodes round
    the fragment are interpreted, and so it may be too."""
    caller = cast(Inputs, transcript or inputs)  # A transcript has the same methods.
    autograd = autograd_of(inputs, caller, is_public)
    with _keeping_refusal(transcript):
        done = specialise_with_gradients(fragment, shown, caller, branches, autograd)
        calls = [outcome.call for outcome in done.outcomes if outcome.call]
        may_decline |= bool(calls)
        if may_decline and isinstance(done, Differentiated) and _eager_cost(done) < _NODE_COST:
            raise TooSmall("it does too little to repay a node of autograd's")
    written = written_parameters(done.program, inputs)
    caller.guard_written_tensors([*map(inputs.parameters.index, written)])
    if _checks_too_often(done, inputs):
        return None
    values = [(o.value, [*o.made.values()]) for o in done.outcomes if not o.call]
    assigned = [(o.stored, [*o.made.values()]) for o in done.outcomes if o.stored]
    lent = [(call.operands.value, [*call.operands.made.values()]) for call in calls]
    caller.let_out(_outsiders(values), is_public)
    caller.let_out([*exposed_buffers(done.program, inputs), *_outsiders([assigned, lent])], True)
    live = [(o.value, [*o.made.values()]) for o in done.outcomes if o.call]
    if live:
        caller.let_out(_outsiders(live), False)
    caller.pin(inputs.geometry.fixed_by(done.program.guards))
    caller.conclude()
    if inputs.is_stale:
        if transcript:
            transcript.keep(None)
        return None
    _check_writable(done.program, written)
    call_code, before = _calls_of(done, inputs, setting) if calls else (None, [])
    routine, native = compile_native(done.program, inputs)
    layout = None
    if isinstance(done, Differentiated):
        from lampwork.autograd.layout import take_layout  # It imports torch.

        draws = any(isinstance(s, Draw) for s in walk(done.program.body))
        layout = take_layout(done, _first_contents(done, inputs, written), is_repeatable=not draws)
    compiled = Compiled(routine, exits_of(done.outcomes, inputs.host, is_public), call_code, layout)
    if transcript:
        transcript.keep(compiled, layout.graphs if layout else ())
    variant = compiled.variant(inputs, setting, native.call, before)
    if transcript is None:
        variant.graph, variant.native = done.graph, native
        variant.routine, variant.outcomes = routine, done.outcomes
    return variant


@contextmanager
def _keeping_refusal(transcript: Transcript | None) -> Iterator[None]:
    """Finding that a program is not native may take as long as specialising it."""
    try:
        yield
    except NotNative as refusal:
        if transcript and _is_lasting(refusal):
            transcript.conclude()
            transcript.keep(refusal)
        raise


def _is_lasting(error: BaseException | None) -> bool:
    """Whether the key holds all of its causes. How deep the stack already was is not there."""
    if isinstance(error, RecursionError | Unguardable):
        return False
    return error is None or _is_lasting(error.__context__)


def _first_contents(
    done: Differentiated, inputs: Inputs, written: Sequence[Parameter]
) -> dict[int, int]:
    """For each position in the native call that it writes to, that tensor's among the inputs."""
    places: dict[object, int] = {buffer: n for n, buffer in enumerate(done.buffers)}
    return {inputs.parameters.index(p): places[p.symbol] for p in written}


def _eager_cost(done: Differentiated) -> float:
    """In microseconds, what eager would spend on the forward that native code does not."""
    cost = 0.0
    for node in done.replay.walk():
        if node.kind == Kind.LOOP:
            return math.inf
        for made in (x.type for x in node.outputs if isinstance(x.type, TensorType)):
            sizes = (size if size and size > 0 else TYPICAL_SIZE for size in made.sizes or ())
            cost += _OPERATOR_COST + math.prod(sizes) * _ELEMENT_COST
    return cost


def _checks_too_often(done: Specialised, inputs: Inputs) -> bool:
    """All the guards are run again after each call of Python. Where that would cost more than to
    leave native code at each, those nodes are given up."""
    opaque = {
        n for n, outcome in enumerate(done.outcomes) if outcome.call and outcome.call.site.is_opaque
    }
    loops = (s for s in walk(done.program.body) if isinstance(s, While)) if opaque else ()
    repeated = {s.code for loop in loops for s in walk(loop.body) if isinstance(s, Call)}
    count = len(opaque) + _USUAL_TRIPS * len(opaque & repeated)
    if count <= 2 or count * len(inputs.code.lines) <= _MOST_GUARDS_REPEATED:
        return False
    for outcome in done.outcomes:
        if outcome.call and outcome.call.site.is_opaque and inputs.profile:
            inputs.profile.give_up(outcome.call.site.node)
    return True


def _calls_of(done: Specialised, inputs: Inputs, setting: Setting) -> tuple[CallCode, list[str]]:
    """Give the program its handle on the host. The lines are those that make that."""
    from lampwork.compiler.host_calls import code_of_calls

    handle = next(s.handle for s in walk(done.program.body) if isinstance(s, Call))
    assert isinstance(handle, Var)
    code = code_of_calls(done.outcomes, done.program)
    return code, start_calls(code, inputs, setting, handle)


def _outsiders(values: list[Any]) -> list[HostObject]:
    return list(dict.fromkeys(part for part in parts(values) if isinstance(part, HostObject)))


def _check_writable(program: Program, written: Sequence[Parameter]) -> None:
    for parameter in written:
        if isinstance(parameter.value, np.ndarray) and not parameter.value.flags.writeable:
            writes = [s for s in walk(program.body) if isinstance(s, Update)]
            source = min(writes, key=lambda write: write.buffer is not parameter.symbol).source
            raise ValueError(located("this writes to a NumPy array that is read-only", source))
