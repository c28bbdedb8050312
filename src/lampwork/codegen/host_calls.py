"""Emits a `Call`, and the records of results that it shares with an exit."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.codegen import counting
from lampwork.codegen.abi import Context, Descriptor, List, Status, Tag
from lampwork.codegen.builder import I32, I64, NULL, PTR, WORD, Operand, Value
from lampwork.codegen.frame import Frame
from lampwork.ir.expr import Expr, Var
from lampwork.ir.loops.program import Call, Result, TensorResult, Word


def result_record(frame: Frame, results: Sequence[Result], counted: bool) -> list[Operand]:
    """The words that `abi` lays down for these results. A count is taken if it is `counted`."""
    values: list[Operand] = [len(results)]
    for result in results:
        if isinstance(result, Expr):
            values += [Tag.SCALAR, result.dtype, *frame.words([result])]
        elif isinstance(result, TensorResult):
            words: list[Word] = [result.place, result.role, *result.shape, *result.strides]
            dtype = result.place.buffer.dtype
            values += [Tag.TENSOR, dtype.paired if result.is_paired else dtype, len(result.shape)]
            values += frame.words(words, counted)
        else:
            items = frame.lists[result.items]
            values += [Tag.LIST, result.dtype, -1 if result.rank is None else result.rank]
            values += [frame.f.load_word(I64, items, field) for field in List]
            if counted:
                counting.forget_list(frame.f, items)
    return values


def emit_call(frame: Frame, call: Call) -> None:
    f = frame.f

    def on_stack(purpose: str, values: Sequence[Operand]) -> Value:
        record = f.scratch(purpose, len(values) * WORD, WORD)
        frame.write_words(values, record)
        return record

    # Each target is a word of the results, and a buffer is a descriptor's first three.
    fits, *targets = call.targets
    wanted: list[Operand] = []
    positions, size, layout_left = [], 0, 0
    for target in targets:
        positions.append(size)
        size += 1 if isinstance(target, Var) else Descriptor.SIZES
        if layout_left:
            layout_left -= 1
        elif isinstance(target, Var):
            wanted += [target.dtype, -1]
        else:
            dtype, shape, _ = target.owner
            wanted += [dtype, len(shape)]
            layout_left = 2 * len(shape)
    results = f.scratch("call results", size * WORD, WORD)
    operands = on_stack("call operands", result_record(frame, call.operands, counted=False))
    watched = NULL
    if call.is_opaque:
        watched = on_stack("call watched", result_record(frame, call.watched, counted=False))
    types = on_stack("call types", [len(wanted) // 2, *wanted])
    records = operands, types, results, frame.arguments, watched
    handle = frame.evaluator.value(call.handle)
    verdict = counting.service(f, frame.context, Context.CALL, I32, handle, call.code, *records)
    with f.when(f.compare("slt", verdict, 0), rare=True):
        frame.status.set(Status.INTERRUPTED)
        f.jump(frame.done)
    has_results = f.compare("ne", verdict, 0)
    frame.assign([fits], [has_results])
    with f.when(has_results):
        values: list[Value] = []
        for target, position in zip(targets, positions, strict=True):
            if isinstance(target, Var):
                values.append(frame.read_word(target.dtype, results, position))
            else:
                fields = Descriptor.STORAGE, Descriptor.DATA
                values += [f.load_word(PTR, results, position + field) for field in fields]
        frame.assign(targets, values)
