"""Makes a variant with the compiler, which is imported only from here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lampwork.autodiff import Differentiated, specialise_with_gradients
from lampwork.compiler.autograd.setting import autograd_of
from lampwork.compiler.driver import compile_native, exposed_buffers, written_parameters
from lampwork.compiler.exits import exits_of
from lampwork.errors import located
from lampwork.ir.fragment import Fragment
from lampwork.ir.loops.program import Program, Update, walk
from lampwork.ops.symbolic.host_objects import HostObject
from lampwork.ops.symbolic.values import parts
from lampwork.runtime.cache.variants import Transcript
from lampwork.runtime.guards.arguments import Parameter
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.variants import Variant, native_variant


def build_variant(
    fragment: Fragment,
    shown: Sequence[Any],
    inputs: Inputs,
    transcript: Transcript | None,
    branches: bool,
    is_public: bool,
    region_of: Callable[[Fragment], Any],
) -> Variant | None:
    """None if `inputs` has turned out stale. Raises NotNative."""
    caller: Any = transcript or inputs
    autograd = autograd_of(inputs, is_public)
    done = specialise_with_gradients(fragment, shown, caller, branches, autograd)
    written = written_parameters(done.program, inputs)
    caller.guard_written_tensors([*map(inputs.parameters.index, written)])
    values = [(outcome.value, [*outcome.made.values()]) for outcome in done.outcomes]
    assigned = [(o.stored, [*o.made.values()]) for o in done.outcomes if o.stored]
    caller.let_out(_outsiders(values), is_public)
    caller.let_out([*exposed_buffers(done.program, inputs), *_outsiders(assigned)], True)
    caller.pin(inputs.geometry.fixed_by(done.program.guards))
    caller.conclude()
    if inputs.is_stale:
        if transcript and not isinstance(done, Differentiated):
            transcript.keep(None)
        return None
    _check_writable(done.program, written)
    routine, native = compile_native(done.program, inputs)
    if isinstance(done, Differentiated):
        from lampwork.compiler.autograd.nodes import attached

        native = attached(native, done, region_of)
    exits = exits_of(done.outcomes, inputs.host, is_public)
    if transcript and not isinstance(done, Differentiated):  # Backward graphs cannot be stored.
        transcript.keep((routine, exits))
    variant = native_variant(inputs, len(shown), native.call, routine.written, exits)
    if transcript is None:
        variant.graph, variant.native = done.graph, native
    return variant


def _outsiders(values: list[Any]) -> list[HostObject]:
    return list(dict.fromkeys(part for part in parts(values) if isinstance(part, HostObject)))


def _check_writable(program: Program, written: Sequence[Parameter]) -> None:
    for parameter in written:
        if isinstance(parameter.value, np.ndarray) and not parameter.value.flags.writeable:
            writes = [s for s in walk(program.body) if isinstance(s, Update)]
            source = min(writes, key=lambda write: write.buffer is not parameter.symbol).source
            raise ValueError(located("this writes to a NumPy array that is read-only", source))
