"""Graph to graph. Each pass edits in place, and returns whether anything changed."""

from lampwork.passes.analysis import Analysis
from lampwork.passes.compilable import is_graph_compilable
from lampwork.passes.concatenation import optimize_cat
from lampwork.passes.constants import propagate_constants
from lampwork.passes.dead_code import eliminate_dead_code
from lampwork.passes.inlining import inline
from lampwork.passes.interface import (
    remove_graph_output,
    remove_unused_self_argument,
    replace_list_output_with_tuple,
    trim_graph,
)
from lampwork.passes.invariants import hoist_loop_invariants
from lampwork.passes.mutation import remove_mutation
from lampwork.passes.no_ops import eliminate_no_ops
from lampwork.passes.peepholes import peephole
from lampwork.passes.pipeline import PASSES, run_pass
from lampwork.passes.shapes import (
    annotate_input_shapes,
    fixup_missing_shape_info,
    make_shapes_symbolic,
    propagate_shapes,
)
from lampwork.passes.subexpressions import eliminate_common_subexpressions
from lampwork.passes.unrolling import unroll_loops

__all__ = [
    "PASSES",
    "Analysis",
    "annotate_input_shapes",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "eliminate_no_ops",
    "fixup_missing_shape_info",
    "hoist_loop_invariants",
    "inline",
    "is_graph_compilable",
    "make_shapes_symbolic",
    "optimize_cat",
    "peephole",
    "propagate_constants",
    "propagate_shapes",
    "remove_graph_output",
    "remove_mutation",
    "remove_unused_self_argument",
    "replace_list_output_with_tuple",
    "run_pass",
    "trim_graph",
    "unroll_loops",
]
