"""A `Sort` statement: threads share its rows, and each row is sorted whole or in part."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.codegen import selection, sort
from lampwork.codegen.builder import I64, PTR, VOID, WORD, Module, Value
from lampwork.codegen.frame import Frame
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, minimum, select
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.loops.program import Sort
from lampwork.loops.analysis.cost import TASK_WORK

Share = Callable[[Value, list[Value], Expr, Expr], None]

# The rows are cut into this many parts at most, since each part needs scratch memory of its own.
_PARTS = 64
# For rows up to this long, the scratch memory is on the stack.
_SHORT = 512
# The time that a key takes, in a kernel's operations.
_SORT_WORK, _SELECT_WORK = 200, 40


def sort_rows(frame: Frame, s: Sort, share: Share) -> None:
    is_whole = s.count is None
    words = sort.SCRATCH_WORDS if is_whole else selection.SCRATCH_WORDS
    work = s.rows * s.length * (_SORT_WORK if is_whole else _SELECT_WORK)
    parts = minimum(s.rows, select(work < 2 * TASK_WORK, 1, _PARTS))
    scratch = Buffer(Origin.TEMPORARY, DType.INT64, (parts, s.length * words), ())
    with frame.f.when(frame.evaluator.value(s.length > _SHORT)), frame.evaluator.scope():
        frame.define(scratch)
    numbers = (s.rows, parts, s.length, s.length if s.count is None else s.count)
    pointers = map(frame.pointer, (s.order, s.keys, scratch))
    share(_task(frame.module, is_whole, words), [*pointers, *frame.words(numbers)], parts, work)
    frame.finish(scratch)


def _task(module: Module, is_whole: bool, words: int) -> Value:
    name = "sort_rows" if is_whole else "select_in_rows"
    if name not in module.functions:
        callee = sort.sort_function(module) if is_whole else selection.selection_function(module)
        with module.define(name, VOID, PTR, I64, I64) as f:
            record, *steps = f.parameters
            orders, keys, heap = (f.load_word(PTR, record, n) for n in range(3))
            rows, parts, length, count = (f.load_word(I64, record, n) for n in range(3, 7))
            own = f.offset(heap, f.mul(steps[0], f.mul(length, words)), I64)
            scratch = f.select(
                f.compare("sle", length, _SHORT), f.stack(_SHORT * words * WORD), own
            )
            with f.when(f.compare("sgt", f.intrinsic("smin", parts, count), 0)):
                begin, end = (f.binary("udiv", f.mul(step, rows), parts) for step in steps)
                with f.loop(begin, end) as row:
                    order = f.offset(orders, f.mul(row, count), I64)
                    given = f.offset(keys, f.mul(row, length), I64)
                    f.call(callee, VOID, order, given, scratch, length, *[count] * (not is_whole))
            f.leave()
    return Value(PTR, f"@{name}")
