"""What the entry point holds while it runs: arguments, variables, the arena and counted memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product
from math import prod

from lampwork.codegen import counting, disjoint
from lampwork.codegen.abi import Context, Descriptor, List, Status, Storage
from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    NULL,
    PTR,
    WORD,
    Function,
    Module,
    Operand,
    Value,
    Variable,
)
from lampwork.codegen.evaluator import Evaluator
from lampwork.codegen.scalar import register_type
from lampwork.codegen.target import Target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Var, cast, const
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.loops.program import (
    SMALL_BYTES,
    Define,
    ListEdit,
    ListRef,
    Program,
    Span,
    Word,
    walk,
)

_MOST_STACK_ARENA = 32 * 1024
_MOST_BYTES = 1 << 56
# One in a register needs a phi operand at the exit for every allocation that may fail. With all of
# them there, LLVM took 11 s on a BERT of symbolic length.
_MOST_SLOTS_IN_REGISTERS = 8
# LLVM's time is quadratic in a block's length: it took 13 s to return 300 tensors from one.
_BLOCK_STEPS = 96


@dataclass(frozen=True, slots=True)
class _Slot:
    """Counted memory that the driver holds, and a position in it."""

    storage: Variable
    data: Variable


class Frame:
    """Opens the function, and checks its guards. Whatever it still holds at the end is released."""

    def __init__(
        self,
        module: Module,
        target: Target,
        name: str,
        program: Program,
        constants: Sequence[Buffer],
    ) -> None:
        self.module, self.target, self.plan = module, target, program.plan
        self.f = f = Function(module, name, I32, [PTR] * 4, exported=True)
        self.context, self.constants, self.arguments, self.results = f.parameters
        self.constant_numbers = {buffer: n for n, buffer in enumerate(constants)}
        self.evaluator = Evaluator(f, target, lambda v: self.variable(v).get(), self.pointer)
        self.variables: dict[Var, Variable] = {}
        self.descriptors: dict[Buffer, Value] = {}
        self.slots: dict[Buffer | None, _Slot] = {}  # None is the arena.
        self.vacant: list[Variable] = []  # Words for a storage that nothing uses any more.
        self.lists: dict[ListRef, Value] = {}
        self.spares: dict[Buffer, Value] = {}
        self.status = f.variable(I32)
        self.done, self.exhausted = f.label(), f.label()
        self.steps = 0

        self.enter(program, self.arguments)
        for statement in walk(program.body):
            if isinstance(statement, ListEdit) and statement.items not in self.lists:
                self.lists[statement.items] = f.stack(len(List) * WORD, WORD)
                counting.forget_list(f, self.lists[statement.items])
            if isinstance(statement, Define) and statement.buffer in self.plan.recycled:
                self.spares[statement.buffer] = f.stack(2 * WORD, WORD)
                self.write_words([NULL, NULL], self.spares[statement.buffer])
        if self.plan.arena_bytes <= _MOST_STACK_ARENA:
            self.arena = f.stack(self.plan.arena_bytes)
        else:
            self.arena = self.allocate(None, Context.ALLOCATE, self.plan.arena_bytes)

    def close(self) -> None:
        f = self.f
        f.place(self.exhausted)
        self.status.set(Status.OUT_OF_MEMORY)
        f.place(self.done)
        spares, self.spares = self.spares, {}
        holders = {slot.storage: buffer for buffer, slot in self.slots.items()}
        for held in (*holders.values(), *self.lists):
            self.release(held)
        for pair, n in product(spares.values(), range(2)):
            counting.release(f, self.context, f.load_word(PTR, pair, n))
        f.leave(self.status.get())
        self.module.add(f)

    def enter(self, program: Program, arguments: Value) -> None:
        f, position = self.f, 0
        expected: list[tuple[Expr, int]] = []
        for parameter in program.parameters:
            if isinstance(parameter, Var):
                numbers: Sequence[Expr] = [parameter]
            else:
                self.descriptors[parameter] = f.offset(arguments, position, I64)
                position += Descriptor.SIZES
                _, shape, strides = parameter.owner
                numbers = (*shape, *strides)
            expected += zip(numbers, count(position))
            position += len(numbers)
        # Each test is a branch of its own, since LLVM's time grows faster than a block's length.
        failed, passed = f.label(), f.label()
        require = partial(f.jump_unless, label=failed, likely=True)
        for number, position in sorted(expected, key=lambda pair: not isinstance(pair[0], Var)):
            actual = self.read_word(number.dtype, arguments, position)
            if isinstance(number, Var) and number not in self.variables:
                self.variable(number).set(actual)
                if number.dtype is DType.INDEX:
                    require(f.compare("sge", actual, number.low))
                    require(f.compare("sle", actual, number.high))
            else:
                require(f.compare("eq", actual, self.evaluator.value(number)))
        for guard in program.guards:
            require(self.evaluator.value(guard))
        if program.disjoint:
            require(self.are_disjoint(program.disjoint))
        f.jump(passed)
        f.place(failed)
        f.leave(Status.GUARD_FAILED)
        f.place(passed)

    def are_disjoint(self, spans: Sequence[Span]) -> Value:
        f, spans = self.f, sorted(spans, key=lambda span: not span.is_written)
        size = len(spans) * disjoint.TABLE_WORDS * WORD
        storage = counting.service(f, self.context, Context.ALLOCATE, PTR, size)
        with f.when(f.compare("eq", storage, NULL), rare=True):
            f.leave(Status.OUT_OF_MEMORY)
        table = f.load_word(PTR, storage, Storage.DATA)
        for number, span in enumerate(spans):
            with self.evaluator.scope():  # Addresses kept for later would crowd the registers.
                start, end = self.evaluator.values([span.start, span.end])
            self.write_words([start], table, number)
            self.write_words([end], table, len(spans) + number)
        written = sum(span.is_written for span in spans)
        verdict = f.call(disjoint.disjoint_function(self.module), I1, table, len(spans), written)
        counting.release(f, self.context, storage)
        return verdict

    def step(self) -> None:
        """Count a store or a call, and now and then end the block, by a branch that is never taken
        but that LLVM cannot remove."""
        self.steps += 1
        if self.steps % _BLOCK_STEPS == 0:
            f, top = self.f, self.f.label()
            onward = Variable(f, I1, f.scratch("onward", 1, 1).name, stays_in_memory=True)
            onward.set(1)
            f.place(top)
            f.jump_unless(onward.get(), top, likely=True)

    def variable(self, name: Var) -> Variable:
        if name not in self.variables:
            self.variables[name] = self.f.variable(register_type(name.dtype))
        return self.variables[name]

    def slot(self, buffer: Buffer | None) -> _Slot:
        if buffer not in self.slots:
            is_late = len(self.slots) >= _MOST_SLOTS_IN_REGISTERS
            if self.vacant:
                storage = self.vacant.pop()
            else:
                storage = replace(self.f.variable(PTR), stays_in_memory=is_late)
            self.slots[buffer] = _Slot(storage, self.f.variable(PTR))
        return self.slots[buffer]

    def pointer(self, buffer: Buffer) -> Value:
        if buffer.origin is Origin.ARGUMENT:
            return self.f.load_word(PTR, self.descriptors[buffer], Descriptor.DATA)
        if buffer.origin is Origin.CONSTANT:
            return self.f.load_word(PTR, self.constants, self.constant_numbers[buffer])
        if buffer in self.plan.offsets:
            return self.f.offset(self.arena, self.plan.offsets[buffer])
        return self.slot(buffer).data.get()

    def words(self, words: Iterable[Word], counted: bool = True) -> Iterator[Value]:
        """A place is two words: its storage, on which a count may be taken, and its address."""
        for word in words:
            if isinstance(word, Expr):
                yield self.evaluator.value(word)
                continue
            buffer = word.buffer
            if buffer.origin is Origin.ARGUMENT:
                storage = self.f.load_word(PTR, self.descriptors[buffer], Descriptor.STORAGE)
            else:
                storage = self.slot(buffer).storage.get()
            if counted:
                counting.retain(self.f, storage)
            self.step()
            yield storage
            yield self.f.offset(
                self.pointer(buffer), self.evaluator.value(word.offset * buffer.dtype.itemsize)
            )

    def write_words(self, values: Iterable[Operand], record: Value, start: int = 0) -> int:
        for value in values:
            if isinstance(value, Value) and value.type == I1:
                value = self.f.convert("zext", value, I64)
            self.f.store_word(value, record, start)
            self.step()
            start += 1
        return start

    def read_word(self, dtype: DType, record: Value, position: int) -> Value:
        if dtype is DType.BOOL:
            return self.f.compare("ne", self.f.load_word(I64, record, position), 0)
        return self.f.load_word(register_type(dtype), record, position)

    def assign(self, targets: Iterable[Var | Buffer], values: list[Value]) -> None:
        remaining = iter(values)
        for target in targets:
            if isinstance(target, Var):
                self.variable(target).set(next(remaining))
            else:
                self.release(target)
                self.slot(target).storage.set(next(remaining))
                self.slot(target).data.set(next(remaining))

    def release(self, held: Buffer | ListRef | None) -> None:
        self.step()
        if isinstance(held, ListRef):
            counting.clear_list(self.f, self.context, self.lists[held], held.width)
        elif held not in self.plan.offsets:
            storage = self.slot(held).storage.get()
            if held in self.spares:
                counting.retire(self.f, self.context, self.spares[held], storage)
            else:
                counting.release(self.f, self.context, storage)
            self.slot(held).storage.set(NULL)

    def finish(self, held: Buffer | ListRef) -> None:
        """Release something for good, so that the frame grows only with what is alive at once."""
        self.release(held)
        slot = self.slots.get(held) if isinstance(held, Buffer) else None
        if slot is not None and slot.storage.stays_in_memory:
            self.vacant.append(slot.storage)

    def allocate(self, buffer: Buffer | None, service: Context, *args: Operand) -> Value:
        f = self.f
        if buffer in self.spares:
            storage = counting.revive(f, self.context, self.spares[buffer], *args)
        else:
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
            dtype, shape, strides = buffer.owner
            geometry = f.scratch("record", 2 * len(shape) * WORD, WORD)
            self.write_words(self.words((*shape, *strides)), geometry)
            self.allocate(buffer, Context.ALLOCATE_RESULT, dtype, len(shape), geometry)
        elif buffer in self.plan.reserves:
            self.slot(buffer).data.set(f.offset(self.arena, self.plan.reserves[buffer]))
            needed = self.evaluator.value(size)
            with f.when(f.compare("sgt", needed, SMALL_BYTES), rare=True):
                self.allocate(buffer, Context.ALLOCATE, needed)
        else:
            self.allocate(buffer, Context.ALLOCATE, self.evaluator.value(size))
