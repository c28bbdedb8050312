"""Reads a loop program's text, as `printer.py` writes it. docs/loop-ir.md has the grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial

from lampwork.ir.dtypes import CPU, Device
from lampwork.ir.expr import INDEX, Const, Expr, Var
from lampwork.ir.expr.buffers import Buffer, Load, Origin, row_major_strides
from lampwork.ir.loops.expression_parser import ExpressionParser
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
    ListRef,
    ListResult,
    Piece,
    Place,
    Program,
    Release,
    Result,
    Sort,
    Span,
    Statement,
    Store,
    Target,
    TensorResult,
    Update,
    While,
    Word,
)
from lampwork.ir.loops.schedule import CpuSchedule
from lampwork.ir.loops.verify import InvalidProgram, verify
from lampwork.ir.scanner import Scanner

Geometry = tuple[tuple[Expr, ...], tuple[Expr, ...]]

_DEVICE = re.compile(r"[a-z_]+(?::[0-9]{1,9})?")
_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
_ACTIONS = {str(action): action for action in ListAction}
_MOST_DIMS = 64


def is_loop_text(text: str) -> bool:
    """Whether the text begins as a loop program does, and not as a graph."""
    return Scanner(text, "").sees("program")


def parse_program(text: str, file: str = "<loop program>") -> Program:
    """The program, verified. Raises ParseError, which names the line."""
    parser = _Parser(text, file)
    parser.run()
    try:
        verify(parser.program)
    except InvalidProgram as error:
        parser.fail(error.reason, parser.starts.get(error.culprit, parser.consumed))
    return parser.program


class _Parser(ExpressionParser):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.program = Program()
        self.starts: dict[object, int] = {}  # Where each statement and guard is written.
        self.headings: dict[str, Callable[[], object]] = {
            "var": self.variable,
            "list": self.list_declaration,
            "constant": partial(self.buffer, Origin.CONSTANT),
            "reference": partial(self.buffer, Origin.REFERENCE),
            "argument": lambda: self.program.parameters.append(self.buffer(Origin.ARGUMENT)),
            "scalar": lambda: self.program.parameters.append(self.named(Var, "a variable")),
            "overlap": self.overlap,
            "guard": self.guard,
            "disjoint": self.span,
            "arena": self.arena,
            "prepare": self.preparation,
        }
        self.statements: dict[str, Callable[[], Statement]] = {
            "define": self.define,
            "update": self.update,
            "kernel": self.kernel,
            "sort": self.sort,
            "compress": self.compress,
            "draw": self.draw,
            "set": self.assign,
            "if": self.branch,
            "while": self.loop,
            "edit": self.edit_list,
            "read": self.read_list,
            "call": self.call,
            "exit": lambda: Exit(self.natural(), self.listed(self.result)),
            "release": lambda: Release(self.held()),
        }

    def run(self) -> None:
        self.expect_keyword("program")
        self.declarations()
        while self.next_word() in self.headings:
            self.one_of(self.headings, "a declaration")()
            self.declarations()
        while self.position < len(self.text):
            self.program.body.append(self.statement())

    def variable(self) -> None:
        name = self.new_name()
        self.expect(":")
        dtype = self.dtype()
        variable = Var(name, dtype, bounds=self.bounds() or INDEX.limits)
        if self.keyword("hint"):
            start, hint = self.position, self.expression(dtype)
            if not isinstance(hint, Const) or hint.dtype is not dtype:
                self.fail("a hint is a constant of the variable's dtype", start)
            variable.hint = hint.value
        variable.entry = self.keyword("entry")
        self.names[name] = variable

    def list_declaration(self) -> None:
        name = self.new_name()
        self.expect_keyword("width")
        self.names[name] = ListRef(self.natural(), name)

    def buffer(self, origin: Origin) -> Buffer:
        name = self.new_name()
        self.expect(":")
        start, dtype = self.position, self.dtype()
        if dtype is INDEX:
            self.fail("a buffer cannot hold indices: use int64", start)
        buffer = self.names[name] = Buffer(origin, dtype, *self.geometry(), name=name)
        if origin is Origin.CONSTANT and not all(x.is_const for x in buffer.shape):
            self.fail("a constant has constant sizes", start)
        buffer.device = Device.parse(self.read(_DEVICE, "a device")) if self.keyword("on") else CPU
        buffer.shared, buffer.is_precomputed = self.keyword("shared"), self.keyword("precomputed")
        buffer.is_paired, buffer.is_kept = self.keyword("paired"), self.keyword("kept")
        buffer.is_lowered = self.keyword("lowered")
        return buffer

    def geometry(self) -> Geometry:
        start, shape = self.position, tuple(self.listed(self.index, "[]"))
        if len(shape) > _MOST_DIMS or any(size.high < 0 for size in shape):
            self.fail(f"a shape has at most {_MOST_DIMS} sizes, and none is negative", start)
        if not self.keyword("strides"):
            return shape, row_major_strides(shape)
        if len(strides := tuple(self.listed(self.index, "[]"))) != len(shape):
            self.fail("there must be a stride for each size", start)
        return shape, strides

    def overlap(self) -> None:
        start, pair = self.position, self.listed(partial(self.named, Buffer, "a buffer"))
        if len(pair) != 2:
            self.fail("an overlap is of two buffers", start)
        self.program.overlapping.append((pair[0], pair[1]))

    def guard(self) -> None:
        start, guard = self.position, self.expression()
        self.starts.setdefault(guard, start)
        self.program.guards.append(guard)

    def span(self) -> None:
        start = self.index()
        self.expect_keyword("to")
        self.program.disjoint.append(Span(start, self.index(), self.keyword("written")))

    def arena(self) -> None:
        self.program.plan.arena_bytes = self.natural()

    def preparation(self) -> None:
        for statement in self.block():
            if not isinstance(statement, Kernel):
                self.fail("`prepare` holds only kernels", self.starts[statement])
            self.program.preparation.append(statement)

    def block(self) -> list[Statement]:
        block = []
        self.expect("{")
        with self.nested():
            while not self.accept("}"):
                block.append(self.statement())
        return block

    def statement(self) -> Statement:
        self.declarations()
        start, statement = self.position, self.one_of(self.statements, "a statement")()
        self.starts[statement] = start
        return statement

    def define(self) -> Define:
        define, plan = Define(buffer := self.buffer(Origin.TEMPORARY), []), self.program.plan
        if self.keyword("as"):
            define.shape, define.strides = self.geometry()
        if self.keyword("along"):
            define.dim = self.natural()
        if self.keyword("prefer"):
            define.preferred = self.listed(self.natural, "[]")
        for word, offsets in (("at", plan.offsets), ("reserving", plan.reserves)):
            if self.keyword(word):
                offsets[buffer] = self.natural()
        for word, buffers in (("recycled", plan.recycled), ("result", plan.results)):
            if self.keyword(word):
                buffers.add(buffer)
        self.declarations()
        while self.keyword("for"):
            axes = tuple(self.listed(self.axis))
            self.expect("{")
            self.declarations()
            define.pieces.append(Piece(axes, self.expression(buffer.dtype)))
            self.expect("}")
            self.declarations()
        return define

    def header(self) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
        axes = tuple(self.listed(self.axis))
        is_ordered = self.keyword("ordered")
        return axes, tuple(self.listed(partial(self.named, Var, "an axis")) if is_ordered else ())

    def store(self) -> Store:
        self.declarations()
        place = self.place()
        self.expect("=")
        return Store(place.buffer, place.offset, self.expression(place.buffer.dtype))

    def update(self) -> Update:
        (axes, ordered), unshared = self.header(), self.keyword("unshared")
        self.expect("{")
        store = self.store()
        self.expect("}")
        return Update(store.buffer, axes, store.address, store.value, ordered, None, unshared)

    def kernel(self) -> Kernel:
        axes, ordered = self.header()
        kernel = Kernel(axes, [], ordered, is_packing=self.keyword("packing"))
        self.expect("{")
        while not self.accept("}"):
            self.declarations()
            if self.next_word() in self.names:
                kernel.stores.append(self.store())
            elif self.keyword("unfused"):
                kernel.unfused = json.loads(self.read(_STRING, "a reason in double quotes"))
            elif self.keyword("schedule"):
                kernel.schedule = self.schedule()
            else:
                kernel.stores.append(self.store())
        return kernel

    def schedule(self) -> CpuSchedule:
        def lanes() -> tuple[Var, int]:
            variable = self.named(Var, "an axis")
            self.expect(":")
            return variable, self.natural()

        def prefetch() -> Load:
            start, read = self.position, self.expression()
            if not isinstance(read, Load):
                self.fail("only an element of a buffer can be prefetched", start)
            return read

        self.expect_keyword("cpu")
        schedule = CpuSchedule(dict(self.listed(lanes)) if self.keyword("lanes") else {})
        if self.keyword("parallel"):
            schedule.parallel = self.natural()
        if self.keyword("tile"):
            schedule.tile_start = self.named(Var, "an axis")
        if self.keyword("prefetch"):
            schedule.prefetches = self.listed(prefetch)
        self.expect_keyword("work")
        schedule.work = self.index()
        return schedule

    def sort(self) -> Sort:
        keys = self.named(Buffer, "a buffer")
        self.expect_keyword("into")
        order = self.named(Buffer, "a buffer")
        self.expect_keyword("rows")
        rows = self.index()
        self.expect_keyword("length")
        return Sort(
            order, keys, rows, self.index(), self.index() if self.keyword("count") else None
        )

    def compress(self) -> Compress:
        mask = self.named(Buffer, "a buffer")
        self.expect_keyword("into")
        positions = self.named(Buffer, "a buffer")
        self.expect_keyword("length")
        return Compress(positions, mask, self.index())

    def draw(self) -> Draw:
        buffer = self.named(Buffer, "a buffer")
        self.expect_keyword("count")
        draw = Draw(buffer, self.index())
        if self.keyword("from"):
            draw.generator = self.index()
        return draw

    def assign(self) -> Assign:
        def pair() -> tuple[Target, Word]:
            target = self.target()
            self.expect("=")
            return target, self.place() if self.accept("&") else self.expression(target.dtype)

        pairs = self.listed(pair)
        return Assign([target for target, _ in pairs], [word for _, word in pairs])

    def branch(self) -> If:
        return If(self.expression(), self.block(), self.block() if self.keyword("else") else [])

    def loop(self) -> While:
        condition, is_interruptible = self.expression(), self.keyword("interruptible")
        stopped = self.named(Var, "a variable") if self.keyword("stops") else None
        return While(condition, self.block(), is_interruptible, stopped)

    def edit_list(self) -> ListEdit:
        action = self.one_of(_ACTIONS, ", ".join(_ACTIONS))
        items, index = self.named(ListRef, "a list"), self.subscript()
        words = self.listed(lambda: self.place() if self.accept("&") else self.expression())
        return ListEdit(action, items, index, words)

    def read_list(self) -> ListRead:
        items = self.named(ListRef, "a list")
        index = None if self.keyword("length") else self.subscript()
        self.expect_keyword("into")
        return ListRead(items, index, self.listed(self.target))

    def call(self) -> Call:
        code = self.natural()
        self.expect_keyword("of")
        handle = self.index()
        self.expect_keyword("with")
        operands = self.listed(self.result)
        self.expect_keyword("into")
        call = Call(code, handle, operands, self.listed(self.target))
        call.writes, call.is_opaque = self.keyword("writes"), self.keyword("opaque")
        if self.keyword("watching"):
            call.watched = self.listed(self.tensor)
        return call

    def target(self) -> Target:
        is_buffer = isinstance(self.names.get(self.next_word()), Buffer)
        return self.named(Buffer, "a reference") if is_buffer else self.named(Var, "a variable")

    def held(self) -> Buffer | ListRef:
        is_list = isinstance(self.names.get(self.next_word()), ListRef)
        return self.named(ListRef, "a list") if is_list else self.named(Buffer, "a buffer")

    def subscript(self) -> Expr:
        self.expect("[")
        index = self.index()
        self.expect("]")
        return index

    def place(self) -> Place:
        return Place(self.named(Buffer, "a buffer"), self.subscript())

    def tensor(self) -> TensorResult:
        self.expect("tensor(")
        self.expect("&")
        place = self.place()
        self.expect(",")
        role = self.index()
        self.expect(",")
        tensor = TensorResult(place, role, *self.geometry(), self.keyword("paired"))
        self.expect(")")
        return tensor

    def result(self) -> Result:
        if self.sees("tensor("):
            return self.tensor()
        if not self.accept("list("):
            return self.expression()
        items = self.named(ListRef, "a list")
        self.expect(",")
        result = ListResult(items, self.dtype(), self.natural() if self.accept(",") else None)
        self.expect(")")
        return result
