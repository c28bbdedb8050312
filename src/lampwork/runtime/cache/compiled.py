"""All that the compiler makes of a fragment, as data, and how that becomes a variant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from lampwork.ir.expr import Var
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.routines import Call, Routine, load_routine
from lampwork.runtime.variants import Exits, Variant, native_variant

if TYPE_CHECKING:
    from lampwork.runtime.call_code import CallCode
    from lampwork.runtime.fallback.host_calls import Resumer

RegionOf = Callable[..., Any]  # Makes the region for a backward's fragment.


class Gradients(Protocol):
    def around(self, call: Call, region_of: RegionOf) -> Call:
        """The native call, with its results given a history."""


class Setting(NamedTuple):
    """What a variant needs from its region."""

    name: str
    arity: int
    resumer: Resumer
    region_of: RegionOf


def start_calls(calls: CallCode | None, inputs: Inputs, setting: Setting, handle: Var) -> list[str]:
    """The lines that come before the native call. This must be done before that is bound."""
    return [calls.start(inputs, setting.arity, setting.resumer, handle)] if calls else []


class Compiled(NamedTuple):
    routine: Routine
    exits: Exits
    calls: CallCode | None
    gradients: Gradients | None

    def load(self, inputs: Inputs, setting: Setting) -> Variant:
        """`inputs` has given the answers that it was compiled for."""
        before = start_calls(self.calls, inputs, setting, Var("calls"))
        return self.variant(inputs, setting, load_routine(self.routine, inputs), before)

    def variant(
        self, inputs: Inputs, setting: Setting, call: Call, before: Sequence[str]
    ) -> Variant:
        name, count, _, region_of = setting
        call = self.gradients.around(call, region_of) if self.gradients else call
        exits = self.exits._replace(before=before)
        variant = native_variant(name, inputs, count, call, self.routine, exits)
        functions = self.calls.functions.values() if self.calls else ()
        variant.calls = [function.site.refusal for function in functions]
        return variant
