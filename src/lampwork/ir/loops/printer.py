"""The loop program as text, which `parser.py` reads back. docs/loop-ir.md has the grammar."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence

from lampwork.ir.dtypes import CPU
from lampwork.ir.expr import INDEX, Expr, Var
from lampwork.ir.expr.buffers import Buffer, Origin, row_major_strides
from lampwork.ir.expr.printer import ExpressionPrinter, number_text
from lampwork.ir.expr.typing_rules import name_of
from lampwork.ir.loops.program import (
    Assign,
    Call,
    Compress,
    Define,
    Draw,
    Exit,
    If,
    Kernel,
    ListEdit,
    ListRead,
    ListRef,
    ListResult,
    MemoryPlan,
    Place,
    Program,
    Release,
    Result,
    Sort,
    Statement,
    Store,
    TensorResult,
    Update,
    While,
)
from lampwork.ir.loops.schedule import CpuSchedule


def print_program(program: Program) -> str:
    return "".join(f"{line}\n" for line in _Printer(program.plan).program(program))


def print_block(block: list[Statement]) -> str:
    """Statements alone, without the declarations that parsing them would need."""
    return "\n".join(_Printer(MemoryPlan()).block(block))


def summary_of(statement: Kernel | Sort) -> str:
    """One line on a statement's loops, with the names that `print_block` gives them."""
    printer = _Printer(MemoryPlan())
    lines = list(printer.block([statement]))
    if isinstance(statement, Sort):
        return lines[-1]
    loops = printer.header(statement.axes)[1:-1] or "one point"
    schedule, name = statement.schedule or CpuSchedule(), printer.name
    notes = [f"{count} lanes of {name(variable)}" for variable, count in schedule.lanes.items()]
    if schedule.parallel:
        notes.append(f"threads share {printer.names_of(statement.axes[: schedule.parallel])}")
    return f"for {loops}; {', '.join(notes)}" if notes else f"for {loops}"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _flags(**flags: bool) -> str:
    return "".join(f" {word}" for word, is_set in flags.items() if is_set)


class _Printer(ExpressionPrinter):
    def __init__(self, plan: MemoryPlan) -> None:
        super().__init__()
        self.plan = plan

    def program(self, program: Program) -> Iterator[str]:
        entry = list(self.entry(program))
        if program.preparation:
            entry += ["prepare {", *_indented(self.block(program.preparation)), "}"]
        body = list(self.block(program.body))
        # Only now is it known what there is to declare. Buffers name more variables still.
        declared = (Origin.CONSTANT, Origin.REFERENCE)
        things: list[str] = []
        for thing, name in sorted(self.names.items(), key=_in_natural_order):
            if isinstance(thing, Buffer) and thing.origin in declared:
                self.start_statement()
                things += self.line(f"{thing.origin.name.lower()} {self.buffer(thing)}")
            elif isinstance(thing, ListRef):
                things.append(f"list {name} width {thing.width}")
        yield "program"
        for thing, _ in sorted(self.names.items(), key=_in_natural_order):
            if isinstance(thing, Var) and thing not in self.axes:
                yield self.variable(thing)
        yield from (*things, *entry, *body)

    def entry(self, program: Program) -> Iterator[str]:
        for parameter in program.parameters:
            self.start_statement()
            if isinstance(parameter, Var):
                yield f"scalar {self.name(parameter)}"
            else:
                yield from self.line(f"argument {self.buffer(parameter)}")
        for pair in program.overlapping:
            yield f"overlap ({self.names_of(pair)})"
        for guard in program.guards:
            self.start_statement()
            yield from self.line(f"guard {self.expression(guard)}")
        for span in program.disjoint:
            self.start_statement()
            ends = f"{self.expression(span.start)} to {self.expression(span.end)}"
            yield from self.line(f"disjoint {ends}{_flags(written=span.is_written)}")
        if program.plan.arena_bytes:
            yield f"arena {program.plan.arena_bytes}"

    def line(self, text: str) -> list[str]:
        """The line, after the declarations that it needs."""
        return [*self.take_lines(), text]

    def names_of(self, things: Iterable[Var | Buffer]) -> str:
        return ", ".join(map(self.name, things))

    def values(self, values: Iterable[Result | Place]) -> str:
        return ", ".join(map(self.value, values))

    def value(self, value: Result | Place) -> str:
        match value:
            case Place():
                return f"&{self.name(value.buffer)}[{self.expression(value.offset)}]"
            case TensorResult():
                where = self.values([value.place, value.role])
                layout = self.geometry(value.shape, value.strides) + _flags(paired=value.is_paired)
                return f"tensor({where}, {layout})"
            case ListResult():
                rank = "" if value.rank is None else f", {value.rank}"
                return f"list({self.name(value.items)}, {name_of(value.dtype)}{rank})"
        return self.expression(value)

    def geometry(self, shape: Sequence[Expr], strides: Sequence[Expr]) -> str:
        text = f"[{self.values(shape)}]"
        is_usual = tuple(strides) == row_major_strides(shape)
        return text if is_usual else f"{text} strides [{self.values(strides)}]"

    def variable(self, x: Var) -> str:
        text = f"var {self.name(x)}: {name_of(x.dtype)}"
        if (x.low, x.high) != INDEX.limits:
            text += f" in [{x.low}, {x.high}]"
        if x.hint:
            text += f" hint {number_text(x.hint, x.dtype)}"
        return text + _flags(entry=x.entry)

    def buffer(self, x: Buffer) -> str:
        text = f"{self.name(x)}: {name_of(x.dtype)}{self.geometry(x.shape, x.strides)}"
        device = "" if x.device == CPU else f" on {x.device}"
        flags = _flags(shared=x.shared, precomputed=x.is_precomputed, paired=x.is_paired)
        return text + device + flags + _flags(kept=x.is_kept, lowered=x.is_lowered)

    def header(self, axes: Sequence[Var], ordered: Sequence[Var] = ()) -> str:
        text = f"({', '.join(self.range_of(variable, axes) for variable in axes)})"
        return f"{text} ordered ({self.names_of(ordered)})" if ordered else text

    def block(self, block: Iterable[Statement]) -> Iterator[str]:
        for statement in block:
            self.start_statement()
            yield from self.statement(statement)

    def statement(self, s: Statement) -> list[str]:
        match s:
            case Define():
                return self.define(s)
            case Kernel():
                return self.kernel(s)
            case Update():
                head = f"update {self.header(s.axes, s.ordered)}{_flags(unshared=s.unshared)} {{"
                lines = self.line(head)
                return [*lines, *self.stores([Store(s.buffer, s.address, s.value)]), "}"]
            case If():
                lines = self.line(f"if {self.expression(s.condition)} {{")
                lines += _indented(self.block(s.then))
                if s.otherwise:
                    lines += ["} else {", *_indented(self.block(s.otherwise))]
                return [*lines, "}"]
            case While():
                head = self.expression(s.condition) + _flags(interruptible=s.is_interruptible)
                head += "" if s.stopped is None else f" stops {self.name(s.stopped)}"
                return [*self.line(f"while {head} {{"), *_indented(self.block(s.body)), "}"]
        return self.line(self.simple(s))

    def simple(
        self, s: Sort | Compress | Draw | Assign | ListEdit | ListRead | Exit | Call | Release
    ) -> str:
        match s:
            case Sort():
                sizes = f"rows {self.expression(s.rows)} length {self.expression(s.length)}"
                count = "" if s.count is None else f" count {self.expression(s.count)}"
                return f"sort {self.name(s.keys)} into {self.name(s.order)} {sizes}{count}"
            case Compress():
                length = self.expression(s.length)
                return f"compress {self.name(s.mask)} into {self.name(s.positions)} length {length}"
            case Draw():
                source = "" if s.generator.is_const else f" from {self.expression(s.generator)}"
                return f"draw {self.name(s.buffer)} count {self.expression(s.count)}{source}"
            case Assign():
                pairs = zip(s.targets, s.words, strict=True)
                return f"set ({', '.join(f'{self.name(a)} = {self.value(b)}' for a, b in pairs)})"
            case ListEdit():
                element = f"{self.name(s.items)}[{self.expression(s.index)}]"
                return f"edit {s.action} {element} ({self.values(s.words)})"
            case ListRead():
                part = " length" if s.index is None else f"[{self.expression(s.index)}]"
                return f"read {self.name(s.items)}{part} into ({self.names_of(s.targets)})"
            case Exit():
                return f"exit {s.code} ({self.values(s.results)})"
            case Call():
                text = f"call {s.code} of {self.expression(s.handle)}"
                text += f" with ({self.values(s.operands)}) into ({self.names_of(s.targets)})"
                text += _flags(writes=s.writes, opaque=s.is_opaque)
                return f"{text} watching ({self.values(s.watched)})" if s.watched else text
        return f"release {self.name(s.held)}"

    def define(self, s: Define) -> list[str]:
        text, buffer, plan = f"define {self.buffer(s.buffer)}", s.buffer, self.plan
        if (s.shape, s.strides) != (buffer.shape, buffer.strides):
            text += f" as {self.geometry(s.shape, s.strides)}"
        if s.dim:
            text += f" along {s.dim}"
        if s.preferred:
            text += f" prefer {list(s.preferred)}"
        for word, offsets in (("at", plan.offsets), ("reserving", plan.reserves)):
            text += f" {word} {offsets[buffer]}" if buffer in offsets else ""
        text += _flags(recycled=buffer in plan.recycled, result=buffer in plan.results)
        lines = self.line(text)
        for piece in s.pieces:
            lines += _indented(self.line(f"for {self.header(piece.axes)} {{"))
            body = self.line(self.expression(piece.body))
            if len(body) == 1:
                lines[-1] += f" {body[0]} }}"
            else:
                lines += _indented([*_indented(body), "}"])
        return lines

    def stores(self, stores: Iterable[Store]) -> list[str]:
        lines = []
        for store in stores:
            element = f"{self.name(store.buffer)}[{self.expression(store.address)}]"
            lines += self.line(f"{element} = {self.expression(store.value)}")
        return _indented(lines)

    def kernel(self, s: Kernel) -> list[str]:
        lines = self.line(
            f"kernel {self.header(s.axes, s.ordered)}{_flags(packing=s.is_packing)} {{"
        )
        lines += self.stores(s.stores)
        if s.unfused:
            lines.append(f"  unfused {json.dumps(s.unfused)}")
        if s.schedule is not None:
            lines += _indented(self.line(self.schedule(s.schedule)))
        return [*lines, "}"]

    def schedule(self, s: CpuSchedule) -> str:
        text = "schedule cpu"
        if s.lanes:
            text += f" lanes ({', '.join(f'{self.declared(a)}: {n}' for a, n in s.lanes.items())})"
        if s.parallel:
            text += f" parallel {s.parallel}"
        if s.tile_start is not None:
            text += f" tile {self.declared(s.tile_start)}"
        if s.prefetches:
            text += f" prefetch ({self.values(s.prefetches)})"
        return f"{text} work {self.expression(s.work)}"


def _in_natural_order(item: tuple[object, str]) -> tuple[str, int, str]:
    name = item[1]
    return name.rstrip("0123456789"), len(name), name
