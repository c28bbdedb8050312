"""Tests that no written span of memory meets another, in the time that sorting them takes."""

from __future__ import annotations

from lampwork.codegen import sort
from lampwork.codegen.builder import I1, I64, PTR, VOID, Module

# For each span: its start, its end, its place in the order, and the sort's own scratch.
TABLE_WORDS = 3 + sort.SCRATCH_WORDS

_NAME = "are_disjoint"


def disjoint_function(module: Module) -> str:
    """The name of `i1 (ptr table, i64 count, i64 written)`. The table begins with `count` starts
    and as many ends, and the first `written` spans are the written ones."""
    if _NAME not in module.functions:
        callee = sort.sort_function(module)
        with module.define(_NAME, I1, PTR, I64, I64) as f:
            starts, count, written = f.parameters
            ends, order, scratch = (f.offset(starts, f.mul(count, n), I64) for n in (1, 2, 3))
            f.call(callee, VOID, order, starts, scratch, count)
            # How far the spans that start earlier reach: all of them, and the written ones.
            reach, written_reach = f.variable(0), f.variable(0)
            with f.loop(0, count) as place:
                span = f.load_word(I64, order, place)
                start, end = (f.load_word(I64, column, span) for column in (starts, ends))
                is_written = f.compare("slt", span, written)
                limit = f.select(is_written, reach.get(), written_reach.get())
                with f.when(f.compare("slt", start, limit)):
                    f.leave(0)
                reach.set(f.intrinsic("smax", reach.get(), end))
                own = f.select(is_written, end, 0)
                written_reach.set(f.intrinsic("smax", written_reach.get(), own))
            f.leave(1)
    return _NAME
