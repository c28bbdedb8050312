"""The entry point: control flow, lists and exits, around calls to kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from lampwork.codegen import counting
from lampwork.codegen.abi import ENTRY, Context, Descriptor, List, Status
from lampwork.codegen.builder import (
    I64,
    NULL,
    PTR,
    VOID,
    WORD,
    Module,
    Value,
)
from lampwork.codegen.compress import emit_compress
from lampwork.codegen.frame import Frame
from lampwork.codegen.host_calls import emit_call, result_record
from lampwork.codegen.kernels import KernelTable, step_counts
from lampwork.codegen.sorted_rows import sort_rows
from lampwork.codegen.target import Target
from lampwork.codegen.twister import emit_draw
from lampwork.ir.expr import FALSE, ONE, Expr, Var, maximum, select
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.program import (
    Assign,
    Call,
    Compress,
    Define,
    Draw,
    Exit,
    If,
    Kernel,
    ListAction,
    ListEdit,
    ListRead,
    Program,
    Release,
    Sort,
    Statement,
    While,
    constants_read,
    walk,
)
from lampwork.loops.analysis.cost import TASK_WORK

# A loop asks whether to stop after about a millisecond's work. An empty step counts for a little.
_POLL_WORK, _STEP_WORK = 100 * TASK_WORK, 50


@dataclass(frozen=True, slots=True)
class Generated:
    text: str
    result_words: int
    kernels: dict[str, Kernel]  # The first that each function runs.


def generate(program: Program, target: Target, timed: bool = False) -> Generated:
    """Timed code takes one more constant: the nanoseconds spent in each of `timed_statements`."""
    kernels = KernelTable(Module(), target)
    result_words = _Driver(kernels, ENTRY, program, constants_read(program), timed).result_words
    return Generated(kernels.module.text(), result_words, kernels.firsts)


def timed_statements(program: Program) -> list[Kernel | Sort]:
    return [s for s in walk(program.body) if isinstance(s, (Kernel, Sort))]


def add_entry(
    kernels: KernelTable, name: str, program: Program, constants: Sequence[Buffer]
) -> int:
    """Add a program to the table's module, and say how many words of results it may write."""
    return _Driver(kernels, name, program, constants).result_words


class _Driver(Frame):
    def __init__(
        self,
        kernels: KernelTable,
        name: str,
        program: Program,
        constants: Sequence[Buffer],
        timed: bool = False,
    ) -> None:
        super().__init__(kernels.module, kernels.target, name, program, constants)
        self.kernels = kernels
        self.timers: dict[Statement, int] = {
            s: n for n, s in enumerate(timed_statements(program) * timed)
        }
        self.result_words, self.loop_depth = 1, 0
        self.spent = self.f.variable(I64)
        self.block(program.body)
        self.close()

    def block(self, block: list[Statement]) -> None:
        with self.evaluator.scope():
            for statement in block:
                start = self.kernels.target.system.now(self.f) if statement in self.timers else None
                self.statement(statement)
                if start is not None:
                    f, number = self.f, self.timers[statement]
                    totals = f.load_word(PTR, self.constants, len(self.constant_numbers))
                    spent = f.sub(self.kernels.target.system.now(self.f), start)
                    f.store_word(f.add(f.load_word(I64, totals, number), spent), totals, number)

    def statement(self, s: Statement) -> None:
        f = self.f
        match s:
            case Kernel():
                self.launch(s)
            case Define() if s.buffer not in self.plan.offsets:
                self.define(s.buffer)
            case Release():
                self.finish(s.held)
            case Assign():
                self.assign(s.targets, list(self.words(s.words)))
            case If():
                condition, end = self.evaluator.value(s.condition), f.label()
                with f.when(condition, rare=any(isinstance(last, Exit) for last in s.then[-1:])):
                    self.block(s.then)
                    f.jump(end)
                self.block(s.otherwise)
                f.place(end)
            case While():
                self.loop(s)
            case Sort():
                sort_rows(self, s, self.share)
            case Compress():
                emit_compress(self, s)
            case Draw():
                emit_draw(self, s)
            case ListEdit():
                self.edit_list(s)
            case ListRead():
                self.read_list(s)
            case Call():
                emit_call(self, s)
            case Exit():
                self.exit(s)

    def launch(self, kernel: Kernel) -> None:
        f, emitted = self.f, self.kernels.emit(kernel)
        operands = [
            self.pointer(x) if isinstance(x, Buffer) else self.evaluator.value(x)
            for x in emitted.operands
        ]
        if self.loop_depth:
            self.spent.set(f.add(self.spent.get(), self.evaluator.value(kernel.scheduled.work)))
        if emitted.task is None:
            f.call(emitted.name, VOID, *operands)
            return
        steps, end = prod(step_counts(kernel), start=ONE), f.label()
        if (is_small := kernel.scheduled.work < 2 * TASK_WORK) is not FALSE:
            with f.when(self.evaluator.value(is_small)), self.evaluator.scope():
                f.call(emitted.name, VOID, 0, self.evaluator.value(steps), *operands)
                f.jump(end)
        with self.evaluator.scope():
            self.share(emitted.task, operands, steps, kernel.scheduled.work)
        f.place(end)

    def loop(self, loop: While) -> None:
        f = self.f
        self.loop_depth += 1
        with f.forever() as end, self.evaluator.scope():
            f.jump_unless(self.evaluator.value(loop.condition), end)
            self.block(loop.body)
            self.spent.set(f.add(self.spent.get(), _STEP_WORK))
            if loop.is_interruptible:
                self.poll(loop.stopped, end)
        self.loop_depth -= 1

    def poll(self, stopped: Var | None, end: str) -> None:
        f = self.f
        with f.when(f.compare("sgt", self.spent.get(), _POLL_WORK), rare=True):
            self.spent.set(0)
            with f.when(f.compare("ne", counting.service(f, self.context, Context.POLL, I64), 0)):
                if stopped is not None:
                    self.variable(stopped).set(1)
                self.status.set(Status.INTERRUPTED)
                f.jump(self.done if stopped is None else end)

    def share(self, task: Value, operands: list[Value], steps: Expr, work: Expr) -> None:
        grain = select(work < 2 * TASK_WORK, steps, steps * TASK_WORK // maximum(work, 1))
        record = self.f.scratch("record", len(operands) * WORD, WORD)
        self.write_words(operands, record)
        count, least = self.evaluator.values([steps, maximum(grain, 1)])
        counting.service(self.f, self.context, Context.PARALLEL, VOID, task, record, count, least)

    def edit_list(self, edit: ListEdit) -> None:
        f, items, width = self.f, self.lists[edit.items], edit.items.width
        if edit.action is ListAction.NEW:
            return  # It is empty from the start, and again once released.
        index = self.evaluator.value(edit.index)
        if edit.action is ListAction.INSERT:
            record = counting.open_gap(f, self.context, items, index, width)
            f.jump_unless(f.compare("ne", record, NULL), self.exhausted, likely=True)
            self.write_words(self.words(edit.words), record)
            return
        record = counting.element(f, items, index, width)
        old = f.load_word(PTR, record, Descriptor.STORAGE)
        self.write_words(self.words(edit.words), record)
        if counting.holds_tensors(width):
            counting.release(f, self.context, old)
        if edit.action is ListAction.DELETE:
            counting.close_gap(f, items, index, width)

    def read_list(self, read: ListRead) -> None:
        f, items = self.f, self.lists[read.items]
        if read.index is None:
            self.assign(read.targets, [f.load_word(I64, items, List.LENGTH)])
            return
        record = counting.element(f, items, self.evaluator.value(read.index), read.items.width)
        values: list[Value] = []
        for target in read.targets:
            if isinstance(target, Var):
                values.append(self.read_word(target.dtype, record, len(values)))
            else:
                values += [
                    f.load_word(PTR, record, n) for n in (Descriptor.STORAGE, Descriptor.DATA)
                ]
                counting.retain(f, values[0])
        self.assign(read.targets, values)

    def exit(self, exit: Exit) -> None:
        values = result_record(self, exit.results, counted=True)
        self.result_words = max(self.result_words, self.write_words(values, self.results))
        self.status.set(exit.code)
        self.f.jump(self.done)
