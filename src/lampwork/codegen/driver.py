"""The entry point: guards, control flow, memory and lists, around calls to kernels."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from lampwork.codegen import counting, sort
from lampwork.codegen.abi import ENTRY, Context, Descriptor, List, Status, Storage, Tag
from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    NULL,
    PTR,
    VOID,
    WORD,
    Function,
    Module,
    Operand,
    Value,
    Variable,
    constant,
)
from lampwork.codegen.evaluator import Evaluator
from lampwork.codegen.kernels import KernelTable, step_counts
from lampwork.codegen.scalar import register_type
from lampwork.codegen.selection import selection_task
from lampwork.codegen.target import Target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ONE, Expr, Var, cast, const, maximum, select
from lampwork.ir.program import (
    Assign,
    Buffer,
    Define,
    Exit,
    If,
    Kernel,
    ListEdit,
    ListRead,
    ListRef,
    Origin,
    Place,
    Release,
    Sort,
    Statement,
    Target as Destination,
    TensorResult,
    While,
    Word,
    walk,
)
from lampwork.loops.cost import TASK_WORK
from lampwork.loops.lower import Lowered

_MOST_STACK_ARENA = 32 * 1024
_MOST_BYTES = 1 << 56
# A loop asks whether to stop after about a millisecond's work. An empty step counts for a little.
_POLL_WORK, _STEP_WORK = 100 * TASK_WORK, 50


@dataclass(frozen=True, slots=True)
class Generated:
    text: str
    result_words: int


def generate(lowered: Lowered, target: Target, timed: bool = False) -> Generated:
    """Timed code takes one more constant: the nanoseconds spent in each of `timed_statements`."""
    kernels = KernelTable(Module(), target)
    result_words = _Driver(kernels, ENTRY, lowered, timed).result_words
    return Generated(kernels.module.text(), result_words)


def timed_statements(lowered: Lowered) -> list[Kernel | Sort]:
    return [s for s in walk(lowered.program.body) if isinstance(s, (Kernel, Sort))]


def add_entry(kernels: KernelTable, name: str, lowered: Lowered) -> int:
    """Add a program to the table's module, and say how many words of results it may write."""
    return _Driver(kernels, name, lowered).result_words


@dataclass(frozen=True, slots=True)
class _Slot:
    """Counted memory that the driver holds, and a position in it."""

    storage: Variable
    data: Variable


class _Driver:
    def __init__(
        self, kernels: KernelTable, name: str, lowered: Lowered, timed: bool = False
    ) -> None:
        self.timers: dict[Statement, int] = {
            s: n for n, s in enumerate(timed_statements(lowered) * timed)
        }
        self.kernels, self.plan = kernels, lowered.plan
        self.module, self.target = kernels.module, kernels.target
        self.f = f = Function(self.module, name, I32, [PTR] * 4, exported=True)
        self.context, self.constants, arguments, self.results = f.parameters
        self.constant_numbers = {buffer: n for n, buffer in enumerate(lowered.constants)}
        self.evaluator = Evaluator(f, self.target, lambda v: self.variable(v).get(), self.pointer)
        self.variables: dict[Var, Variable] = {}
        self.descriptors: dict[Buffer, Value] = {}
        self.slots: dict[Buffer | None, _Slot] = {}
        self.lists: dict[ListRef, Value] = {}
        self.result_words, self.loop_depth = 1, 0
        self.status, self.spent = f.variable(I32), f.variable(I64)
        self.done, self.exhausted = f.label(), f.label()

        program = lowered.program
        self.enter(program.parameters, program.guards, arguments)
        for statement in walk(program.body):
            if isinstance(statement, ListEdit) and statement.items not in self.lists:
                self.lists[statement.items] = f.stack(len(List) * WORD, WORD)
                counting.forget_list(f, self.lists[statement.items])
        if self.plan.arena_bytes <= _MOST_STACK_ARENA:
            self.arena = f.stack(self.plan.arena_bytes)
        else:
            self.arena = self.allocate(None, Context.ALLOCATE, self.plan.arena_bytes)
        self.block(program.body)
        f.place(self.exhausted)
        self.status.set(Status.OUT_OF_MEMORY)
        f.place(self.done)
        for held in (*self.slots, *self.lists):
            self.release(held)
        f.leave(self.status.get())
        self.module.add(f)

    def enter(
        self, parameters: Sequence[Buffer | Var], guards: Iterable[Expr], arguments: Value
    ) -> None:
        f, position = self.f, 0
        expected: list[tuple[Expr, Value]] = []
        for parameter in parameters:
            if isinstance(parameter, Var):
                expected.append((parameter, self.read_word(parameter.dtype, arguments, position)))
                position += 1
                continue
            self.descriptors[parameter] = f.offset(arguments, position, I64)
            position += Descriptor.SIZES
            for number in (*parameter.shape, *parameter.strides):
                expected.append((number, f.load_word(I64, arguments, position)))
                position += 1
        tests = []
        for number, actual in sorted(expected, key=lambda pair: not isinstance(pair[0], Var)):
            if isinstance(number, Var) and number not in self.variables:
                self.variable(number).set(actual)
                if number.dtype is DType.INDEX:
                    tests += [
                        f.compare("sge", actual, number.low),
                        f.compare("sle", actual, number.high),
                    ]
            else:
                tests.append(f.compare("eq", actual, self.evaluator.value(number)))
        verdict = Value(I1, "true")
        for test in (*tests, *self.evaluator.values(list(guards))):
            verdict = f.binary("and", verdict, test)
        with f.when(f.binary("xor", verdict, 1), rare=True):
            f.leave(Status.GUARD_FAILED)

    def variable(self, name: Var) -> Variable:
        if name not in self.variables:
            self.variables[name] = self.f.variable(register_type(name.dtype))
        return self.variables[name]

    def slot(self, buffer: Buffer | None) -> _Slot:
        if buffer not in self.slots:
            self.slots[buffer] = _Slot(self.f.variable(PTR), self.f.variable(PTR))
        return self.slots[buffer]

    def pointer(self, buffer: Buffer) -> Value:
        if buffer.origin is Origin.ARGUMENT:
            return self.f.load_word(PTR, self.descriptors[buffer], Descriptor.DATA)
        if buffer.origin is Origin.CONSTANT:
            return self.f.load_word(PTR, self.constants, self.constant_numbers[buffer])
        if buffer in self.plan.offsets:
            return self.f.offset(self.arena, self.plan.offsets[buffer])
        return self.slot(buffer).data.get()

    def words(self, words: Iterable[Word]) -> Iterator[Value]:
        """A place is two words: its storage, on which a count is taken, and its address."""
        for word in words:
            if isinstance(word, Expr):
                yield self.evaluator.value(word)
                continue
            buffer = word.buffer
            if buffer.origin is Origin.ARGUMENT:
                storage = self.f.load_word(PTR, self.descriptors[buffer], Descriptor.STORAGE)
            else:
                storage = self.slot(buffer).storage.get()
            counting.retain(self.f, storage)
            yield storage
            yield self.f.offset(
                self.pointer(buffer), self.evaluator.value(word.offset * buffer.dtype.itemsize)
            )

    def write_words(self, values: Iterable[Operand], record: Value, start: int = 0) -> int:
        for value in values:
            is_flag = isinstance(value, Value) and value.type == I1
            self.f.store_word(
                self.f.convert("zext", value, I64) if is_flag else value, record, start
            )  # type: ignore[arg-type]
            start += 1
        return start

    def read_word(self, dtype: DType, record: Value, position: int) -> Value:
        if dtype is DType.BOOL:
            return self.f.compare("ne", self.f.load_word(I64, record, position), 0)
        return self.f.load_word(register_type(dtype), record, position)

    def assign(self, targets: Iterable[Destination], values: list[Value]) -> None:
        remaining = iter(values)
        for target in targets:
            if isinstance(target, Var):
                self.variable(target).set(next(remaining))
            else:
                self.release(target)
                self.slot(target).storage.set(next(remaining))
                self.slot(target).data.set(next(remaining))

    def release(self, held: Buffer | ListRef | None) -> None:
        if isinstance(held, ListRef):
            counting.clear_list(self.f, self.context, self.lists[held], held.width)
        elif held not in self.plan.offsets:
            counting.release(self.f, self.context, self.slot(held).storage.get())
            self.slot(held).storage.set(NULL)

    def allocate(self, buffer: Buffer | None, service: Context, *args: Operand) -> Value:
        f = self.f
        storage = counting.service(f, self.context, service, PTR, *args)
        f.jump_unless(f.compare("ne", storage, NULL), self.exhausted, likely=True)
        data = f.load_word(PTR, storage, Storage.DATA)
        self.slot(buffer).storage.set(storage)
        self.slot(buffer).data.set(data)
        return data

    def define(self, buffer: Buffer) -> None:
        f, size = self.f, buffer.size * buffer.dtype.itemsize
        if size.high > _MOST_BYTES:
            # In floating point, where a product of absurd sizes cannot wrap round to a small one.
            estimate = prod(
                (cast(n, DType.FLOAT64) for n in buffer.shape), start=const(1, DType.FLOAT64)
            )
            f.jump_unless(
                self.evaluator.value(estimate <= _MOST_BYTES), self.exhausted, likely=True
            )
        if buffer in self.plan.results:
            geometry = f.stack(2 * len(buffer.shape) * WORD, WORD)
            self.write_words(self.words((*buffer.shape, *buffer.strides)), geometry)
            self.allocate(
                buffer, Context.ALLOCATE_RESULT, buffer.dtype, len(buffer.shape), geometry
            )
        else:
            self.allocate(buffer, Context.ALLOCATE, self.evaluator.value(size))

    def block(self, block: list[Statement]) -> None:
        with self.evaluator.scope():
            for statement in block:
                start = self.clock() if statement in self.timers else None
                self.statement(statement)
                if start is not None:
                    f, number = self.f, self.timers[statement]
                    totals = f.load_word(PTR, self.constants, len(self.constant_numbers))
                    spent = f.sub(self.clock(), start)
                    f.store_word(f.add(f.load_word(I64, totals, number), spent), totals, number)

    def clock(self) -> Value:
        f, now = self.f, self.f.stack(2 * WORD, WORD)
        f.call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), now)
        return f.add(f.mul(f.load_word(I64, now, 0), 10**9), f.load_word(I64, now, 1))

    def statement(self, s: Statement) -> None:
        f = self.f
        match s:
            case Kernel():
                self.launch(s)
            case Define() if s.buffer not in self.plan.offsets:
                self.define(s.buffer)
            case Release():
                self.release(s.held)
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
                self.sort(s)
            case ListEdit():
                self.edit_list(s)
            case ListRead():
                self.read_list(s)
            case Exit():
                self.exit(s)

    def launch(self, kernel: Kernel) -> None:
        f, emitted = self.f, self.kernels.emit(kernel)
        operands = [
            self.pointer(x) if isinstance(x, Buffer) else self.evaluator.value(x)
            for x in emitted.operands
        ]
        if self.loop_depth:
            self.spent.set(f.add(self.spent.get(), self.evaluator.value(kernel.work)))
        if emitted.task is None:
            f.call(emitted.name, VOID, *operands)
            return
        self.share(emitted.task, operands, prod(step_counts(kernel), start=ONE), kernel.work)

    def loop(self, loop: While) -> None:
        f = self.f
        self.loop_depth += 1
        with f.forever() as end, self.evaluator.scope():
            f.jump_unless(self.evaluator.value(loop.condition), end)
            self.block(loop.body)
            self.spent.set(f.add(self.spent.get(), _STEP_WORK))
            with f.when(f.compare("sgt", self.spent.get(), _POLL_WORK), rare=True):
                self.spent.set(0)
                self.status.set(Status.INTERRUPTED)
                verdict = counting.service(f, self.context, Context.POLL, I64)
                f.jump_unless(f.compare("eq", verdict, 0), self.done)
        self.loop_depth -= 1

    def share(self, task: Value, operands: list[Value], steps: Expr, work: Expr) -> None:
        grain = select(work < 2 * TASK_WORK, steps, steps * TASK_WORK // maximum(work, 1))
        record = self.f.stack(len(operands) * WORD, WORD)
        self.write_words(operands, record)
        count, least = self.evaluator.values([steps, maximum(grain, 1)])
        counting.service(self.f, self.context, Context.PARALLEL, VOID, task, record, count, least)

    def sort(self, s: Sort) -> None:
        if s.count is not None:
            operands = [
                self.pointer(s.order),
                self.pointer(s.keys),
                *self.words([s.length, s.count]),
            ]
            self.share(selection_task(self.module), operands, s.rows, s.rows * s.length * 16)
            return
        f, name = self.f, sort.sort_function(self.module, self.target)
        scratch = Buffer(Origin.TEMPORARY, DType.INT64, (s.length * sort.SCRATCH_WORDS,), ())
        self.define(scratch)
        rows, length = self.evaluator.values([s.rows, s.length])
        with f.loop(0, rows) as row:
            order, keys = (
                f.offset(self.pointer(b), f.mul(row, length), I64) for b in (s.order, s.keys)
            )
            f.call(name, VOID, order, keys, self.pointer(scratch), length)
        self.release(scratch)

    def edit_list(self, edit: ListEdit) -> None:
        f, items, width = self.f, self.lists[edit.items], edit.items.width
        if edit.action == "new":
            return  # It is empty from the start, and again once released.
        index = self.evaluator.value(edit.index)
        if edit.action == "insert":
            record = counting.open_gap(f, self.context, items, index, width)
            f.jump_unless(f.compare("ne", record, NULL), self.exhausted, likely=True)
            self.write_words(self.words(edit.words), record)
            return
        record = counting.element(f, items, index, width)
        old = f.load_word(PTR, record, Descriptor.STORAGE)
        self.write_words(self.words(edit.words), record)
        if counting.holds_tensors(width):
            counting.release(f, self.context, old)
        if edit.action == "delete":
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
        values: list[Operand] = [len(exit.results)]
        for result in exit.results:
            if isinstance(result, Expr):
                values += [Tag.SCALAR, result.dtype, *self.words([result])]
            elif isinstance(result, TensorResult):
                place: Place = result.place
                values += [Tag.TENSOR, place.buffer.dtype, len(result.shape)]
                values += self.words([place, result.role, *result.shape, *result.strides])
            else:
                items = self.lists[result.items]
                values += [Tag.LIST, result.dtype, -1 if result.rank is None else result.rank]
                values += [self.f.load_word(I64, items, field) for field in List]
                counting.forget_list(self.f, items)
        self.result_words = max(self.result_words, self.write_words(values, self.results))
        self.status.set(exit.code)
        self.f.jump(self.done)
