"""Where autograd's nodes find what they need among the results of a native call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lampwork.autodiff import Differentiated
from lampwork.autograd.nodes import Layout
from lampwork.ir.kinds import Kind
from lampwork.ops.symbolic.values import leaf_key, leaves


def take_layout(done: Differentiated, written: Mapping[int, int], is_repeatable: bool) -> Layout:
    """Takes the last result off the program's outcome, since the caller is not to see it."""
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
