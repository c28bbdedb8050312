"""Where autograd's nodes find what they need among the results of a native call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lampwork.ir.graph import Graph
from lampwork.ir.kinds import Kind
from lampwork.runtime.cache.compiled import RegionOf
from lampwork.runtime.routines import Call

if TYPE_CHECKING:
    from lampwork.autodiff import Differentiated, Joint, View


class Layout(NamedTuple):
    """Each place is in one row: what the native code returns, and then the `folded` values."""

    code: int  # Of the exit that returns.
    width: int  # How many values that exit gives, after its code.
    folded: list[Any]
    results: list[int]
    flags: list[int]
    inputs: list[int]
    saved: list[list[int]]  # For each joint.
    # These five are as in `Differentiated`.
    parts: list[Joint | View]
    replay: Graph
    tangled: set[int]
    tracked: list[int]
    flagged: list[int]
    # The arguments that the call changes, and which input keeps what each held.
    written: Mapping[int, int]
    host_results: list[int]  # How many results each call to the host has.
    is_repeatable: bool

    @property
    def graphs(self) -> list[Graph]:
        backwards = (getattr(part, "backward", None) for part in self.parts)
        return [self.replay, *filter(None, backwards)]

    def around(self, call: Call, region_of: RegionOf) -> Call:
        from lampwork.autograd.nodes import attached

        return attached(call, self, region_of)


def take_layout(done: Differentiated, written: Mapping[int, int], is_repeatable: bool) -> Layout:
    """Takes the last result off the program's outcome, since the caller is not to see it."""
    from lampwork.ops.symbolic.values import leaf_key, leaves

    code, outcome = next((n, o) for n, o in enumerate(done.outcomes) if not (o.failure or o.call))
    *values, (results, flags, inputs, saved) = outcome.value
    outcome.value = tuple(values)
    given = {leaf_key(leaf): n for n, leaf in enumerate(outcome.leaves, 1)}
    folded: list[Any] = []

    def place(x: Any) -> int:
        if leaves(x):
            return given[leaf_key(x)]
        folded.append(x)
        return len(given) + len(folded)

    def places(row: Any) -> list[int]:
        return [*map(place, row)]

    return Layout(
        code,
        len(given),
        folded,
        places(results),
        places(flags),
        places(inputs),
        [*map(places, saved)],
        done.parts,
        done.replay,
        done.tangled,
        done.tracked,
        done.flagged,
        written,
        [len(node.outputs) for node in done.graph.nodes() if node.kind == Kind.HOST_CALL],
        is_repeatable,
    )
