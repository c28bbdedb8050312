"""The passes by name, and the one ordered list that every compiled program goes through."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable

from lampwork.ir.graph import Graph
from lampwork.ir.verify import InvalidGraph, verify
from lampwork.passes.analysis import Analysis
from lampwork.passes.concatenation import optimize_cat
from lampwork.passes.constants import propagate_constants
from lampwork.passes.dead_code import eliminate_dead_code
from lampwork.passes.inlining import inline
from lampwork.passes.invariants import hoist_loop_invariants
from lampwork.passes.mutation import remove_mutation
from lampwork.passes.no_ops import eliminate_no_ops
from lampwork.passes.peepholes import peephole
from lampwork.passes.shapes import fixup_missing_shape_info, propagate_shapes
from lampwork.passes.subexpressions import eliminate_common_subexpressions
from lampwork.passes.unrolling import unroll_loops
from lampwork.system.debugging import dumped_passes, is_verifying

Pass = Callable[..., bool]

# The specialiser has already inlined, unrolled, folded constants and inferred types.
PIPELINE: tuple[Pass, ...] = (
    eliminate_no_ops,
    remove_mutation,
    peephole,
    eliminate_common_subexpressions,
    hoist_loop_invariants,
    eliminate_dead_code,
    optimize_cat,
)
_SPECIALISERS_WORK: tuple[Pass, ...] = (
    inline,
    unroll_loops,
    propagate_constants,
    propagate_shapes,
    fixup_missing_shape_info,
)
PASSES = {function.__name__: function for function in (*PIPELINE, *_SPECIALISERS_WORK)}
# The usual short names, and TorchScript's.
SYNONYMS = {
    "cse": "eliminate_common_subexpressions",
    "dce": "eliminate_dead_code",
    "licm": "hoist_loop_invariants",
    "constant_propagation": "propagate_constants",
    "loop_unrolling": "unroll_loops",
}


def optimise(graph: Graph) -> bool:
    """Simplify a specialised graph in place, and say whether anything changed."""
    changed = False
    analysis = None
    for function in PIPELINE:
        analysis = analysis or Analysis(graph, specialised=True)
        if _run(function, graph, analysis=analysis):
            changed, analysis = True, None
    return changed


def find_pass(name: str) -> Pass:
    function = PASSES.get(SYNONYMS.get(name, name))
    if function is None:
        raise ValueError(f"there is no pass called {name!r}; try {', '.join(sorted(PASSES))}")
    return function


def run_pass(name: str | Pass, graph: Graph, **options: object) -> bool:
    """Run a pass, given by name or as a function, in place. Say whether anything changed."""
    function = name if callable(name) else find_pass(name)
    if not isinstance(graph, Graph):
        raise TypeError(f"a pass takes a graph, such as `f.graph`, not a {type(graph).__name__}")
    try:
        inspect.signature(function).bind(graph, **options)
    except TypeError as error:
        raise TypeError(f"the pass {_name_of(function)} {error}") from None
    return _run(function, graph, **options)


def _name_of(function: Pass) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _run(function: Pass, graph: Graph, **options: object) -> bool:
    name = _name_of(function)
    dumps = any(SYNONYMS.get(word, word) in (name, "all") for word in dumped_passes())
    if dumps:
        print(f"# Before {name}\n{graph}", file=sys.stderr)
    changed = function(graph, **options)
    if dumps:
        print(f"# After {name}{'' if changed else ' (unchanged)'}\n{graph}", file=sys.stderr)
    if is_verifying():
        try:
            verify(graph)
        except InvalidGraph as error:
            raise InvalidGraph(f"after {name}, {error}") from None
    return changed
