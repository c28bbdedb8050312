"""Checks the rules of the loop program that every pass relies on and must keep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from lampwork.ir.dtypes import CPU, DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    TRUE,
    ZERO,
    Binder,
    Expr,
    Op,
    Polynomial,
    Reduce,
    Row,
    Running,
    Var,
    post_order,
)
from lampwork.ir.expr.buffers import Access, Buffer, Load, Origin
from lampwork.ir.expr.typing_rules import name_of, operand_fault
from lampwork.ir.loops.mentions import Mention, inputs_of, targets_of
from lampwork.ir.loops.printer import print_block
from lampwork.ir.loops.program import (
    MOST_KERNEL_ROW_BYTES,
    Assign,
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
    Place,
    Program,
    Release,
    Sort,
    Statement,
    Store,
    Update,
    While,
    nested_blocks,
)
from lampwork.ir.loops.schedule import CpuSchedule


class InvalidProgram(Exception):
    """A loop program breaks a rule. `culprit` is the statement or the guard that does, if any."""

    def __init__(self, reason: str, culprit: Statement | Expr | None = None) -> None:
        super().__init__(reason)
        self.reason, self.culprit = reason, culprit

    def __str__(self) -> str:
        if self.culprit is None:
            return self.reason
        text = repr(self.culprit) if isinstance(self.culprit, Expr) else print_block([self.culprit])
        return f"{self.reason}, in\n{text}"


def verify(program: Program) -> None:
    """Raise InvalidProgram unless the program is well formed."""
    _Verifier(program).run()


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise InvalidProgram(reason)


class _Parts(NamedTuple):
    accesses: list[Access]
    binders: list[Binder]
    scans: list[Running]


# Most statements come through a pass unchanged, so what was found in them is kept.
@lru_cache(maxsize=4096)
def _checked_parts(roots: tuple[Expr, ...]) -> _Parts:
    parts = _Parts([], [], [])
    _require(not any(isinstance(x, Row) for x in roots), "a row is read only by `element`")
    for x in post_order(roots):
        if x.args and (fault := operand_fault(x.op, x.args)):
            raise InvalidProgram(fault)
        if isinstance(x, Access):
            parts.accesses.append(x)
        elif isinstance(x, Running):
            parts.scans.append(x)
        elif isinstance(x, Binder):
            parts.binders.append(x)
            _require(len(set(x.axes)) == len(x.extents), "a reduction has an axis twice")
            finds_position = isinstance(x, Reduce) and x.kind.finds_position
            _require(len(x.axes) == 1 or not finds_position, "a position is along one axis")
        elif x.op is Op.BITCAST:
            _require(x.dtype.itemsize == x.args[0].dtype.itemsize, "a bitcast changes the size")
    return parts


class _Verifier:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.set: set[Var] = set()  # Given a value somewhere earlier in the text.
        self.live: set[Buffer | ListRef] = set()
        self.defined: set[Buffer] = set()
        self.arena: dict[Buffer, range] = {}  # The bytes of the temporaries that are alive.
        self.is_preparing = False

    def run(self) -> None:
        program = self.program
        for parameter in program.parameters:
            if isinstance(parameter, Var):
                self.set.add(parameter)
            else:
                _require(parameter.origin is Origin.ARGUMENT, "a parameter is not an argument")
                self.live.add(parameter)
                numbers = (*parameter.shape, *parameter.strides)
                self.set.update(x for x in numbers if isinstance(x, Var))
        for parameter in program.parameters:
            if isinstance(parameter, Buffer):
                self.scalars([*parameter.shape, *parameter.strides])
        self.scalars(x for span in program.disjoint for x in (span.start, span.end))
        self.each(program.guards)
        self.is_preparing = True
        self.each(program.preparation)
        self.is_preparing = False
        self.block(program.body)
        _require(_leaves(program.body), "the program can reach its end without an `exit`")

    def each(self, things: Iterable[Statement | Expr]) -> None:
        for thing in things:
            try:
                if isinstance(thing, Expr):
                    self.condition(thing)
                else:
                    self.statement(thing)
            except InvalidProgram as error:
                culprit = thing if error.culprit is None else error.culprit
                raise InvalidProgram(error.reason, culprit) from None

    def block(self, block: list[Statement]) -> None:
        self.each(block)
        for buffer in (s.buffer for s in block if isinstance(s, Define)):
            self.forget(buffer)

    def forget(self, held: Buffer | ListRef) -> None:
        self.live.discard(held)
        if isinstance(held, Buffer):
            self.arena.pop(held, None)

    def statement(self, s: Statement) -> None:
        if isinstance(s, ListEdit) and s.action is ListAction.NEW:
            self.live.add(s.items)
        if isinstance(s, While):  # It is false until a signal comes.
            self.set.update(x for x in targets_of(s) if isinstance(x, Var))
        self.scalars(inputs_of(s), may_load=isinstance(s, Assign))
        match s:
            case Define():
                self.define(s)
            case Update():
                self.nest(s.axes, [Store(s.buffer, s.address, s.value)], s.ordered)
            case Kernel():
                self.kernel(s)
            case Sort():
                are_words = s.order.dtype is s.keys.dtype is DType.INT64
                _require(are_words, "a sort's keys and order are int64")
            case Compress():
                fits = s.positions.dtype is DType.INT64 and s.mask.dtype is DType.BOOL
                _require(fits, "a mask of bool is compressed into positions of int64")
            case Draw():
                is_drawn = s.buffer.dtype in (DType.INT32, DType.INT64, DType.FLOAT64)
                _require(is_drawn, "a draw fills a buffer of int32, int64 or float64")
            case Assign():
                _check_assignment(s)
            case If() | While():
                self.condition(s.condition)
            case ListEdit() | ListRead():
                _require(s.index is None or s.index.dtype is INDEX, "a list takes an index")
            case Release():
                is_own = isinstance(s.held, ListRef) or s.held.origin not in _BORROWED
                _require(is_own, "an argument or a constant is released")
                self.forget(s.held)
        for target in targets_of(s):
            if isinstance(target, Var):
                _require(target.extent is ZERO, f"the axis `{target.name}` is assigned")
                self.set.add(target)
            else:
                _require(target.origin is Origin.REFERENCE, "only a reference can be set")
                self.live.add(target)
        for nested in nested_blocks(s):
            self.block(nested)

    def condition(self, x: Expr) -> None:
        _require(x.dtype is BOOL, f"a condition is a bool, not {name_of(x.dtype)}")
        self.scalars([x])

    def scalars(self, inputs: Iterable[Mention], may_load: bool = False) -> None:
        """What is evaluated outside any loop nest."""
        inputs = list(inputs)
        for held in inputs:
            if not isinstance(held, Expr):
                self.use(held)
        parts = self.expressions([x for x in inputs if isinstance(x, Expr)], ())
        _require(not parts.binders and not parts.scans, "a reduction lies outside a loop nest")
        loads = any(isinstance(x, Load) for x in parts.accesses)
        _require(may_load or not loads, "outside a loop nest, only `set` may read memory")

    def use(self, held: Buffer | ListRef) -> None:
        is_constant = isinstance(held, Buffer) and held.origin is Origin.CONSTANT
        if not is_constant and held not in self.live:
            what = f"`{held.name}`" if held.name else "a buffer or a list"
            raise InvalidProgram(f"{what} is used before it is made, or after its end")

    def expressions(self, roots: Sequence[Expr], axes: Iterable[Var]) -> _Parts:
        parts = _checked_parts(tuple(roots))
        free = {variable for x in roots for variable in x.free}
        for variable in free.difference(self.set).difference(axes):
            where = "before it is set" if variable.extent is ZERO else "outside its loop"
            raise InvalidProgram(f"`{variable.name}` is used {where}")
        for access in parts.accesses:
            self.use(access.buffer)
        return parts

    def define(self, define: Define) -> None:
        buffer, rank = define.buffer, len(define.shape)
        _require(buffer.origin is Origin.TEMPORARY, "only a temporary can be defined")
        _require(buffer not in self.defined, "a temporary is defined twice")
        _require(len(define.strides) == rank, "it needs a stride for each dim")
        _require(0 <= define.dim < max(rank, 1), f"it has no dim {define.dim}")
        _require(sorted(define.preferred) in ([], [*range(rank)]), "`prefer` lists each dim once")
        for piece in define.pieces:
            _require(len(piece.axes) == rank, "a piece needs an axis for each dim")
            _check_value(buffer, piece.body)
            self.loops(piece.axes, [piece.body], [buffer], ())
        for dim, size in enumerate(define.shape if define.pieces else ()):
            extents = [piece.axes[dim].extent for piece in define.pieces]
            for length in [sum(extents, ZERO)] if dim == define.dim else extents:
                differs = length.high < size.low or size.high < length.low
                _require(not differs, f"its pieces do not fill dim {dim}")
        self.defined.add(buffer)
        self.live.add(buffer)
        self.place(buffer)

    def place(self, buffer: Buffer) -> None:
        plan = self.program.plan
        if (own := plan.bytes_of(buffer)) is not None:
            _require(own.stop <= plan.arena_bytes, "it lies past the end of the arena")
            for other in self.arena.values():
                is_apart = min(own.stop, other.stop) <= max(own.start, other.start)
                _require(is_apart, "its place in the arena is still in use")
            self.arena[buffer] = own

    def loops(
        self,
        axes: Sequence[Var],
        roots: Sequence[Expr],
        written: Sequence[Buffer],
        ordered: Sequence[Var],
        given: Sequence[Var] = (),
    ) -> _Parts:
        """A loop nest. The schedule supplies the variables that are `given`."""
        _require(len(set(axes)) == len(axes), "it has an axis twice")
        _require(set(ordered) <= set(axes), "an ordered axis is not one of its own")
        for depth, variable in enumerate(axes):
            self.expressions([variable.extent], axes[:depth])
        parts = self.expressions(roots, (*axes, *given))
        for scan in parts.scans:
            _require(scan.args[1] in ordered, "a running total needs an ordered axis")
        for binder in parts.binders:
            _require(set(binder.axes).isdisjoint(axes), "a reduction reuses an axis of its nest")
        devices = {buffer.device for buffer in (*written, *(x.buffer for x in parts.accesses))}
        _require(len(devices) <= 1, "its buffers are on different devices")
        shortened = {a for x in parts.binders if not x.is_whole for a in x.axes}
        if all(variable.extent.high > 0 for variable in axes):
            for read in parts.accesses:
                if isinstance(read, Load) and shortened.isdisjoint(read.free):
                    count = read.dtype.itemsize // read.buffer.dtype.itemsize  # In a word.
                    for place in {0, count - 1}:
                        _check_address(read.buffer, read.address * count + place, "reads")
        return parts

    def nest(
        self,
        axes: Sequence[Var],
        stores: Sequence[Store],
        ordered: Sequence[Var],
        given: Sequence[Var] = (),
    ) -> _Parts:
        _require(stores, "it stores nothing")
        roots = [x for store in stores for x in (store.address, store.value)]
        parts = self.loops(axes, roots, [store.buffer for store in stores], ordered, given)
        for store in stores:
            self.use(store.buffer)
            is_constant = store.buffer.origin is Origin.CONSTANT
            _require(is_constant == self.is_preparing, "constants, and only they, are prepared")
            _require(store.address.dtype is INDEX, "an address is an index")
            _check_value(store.buffer, store.value)
            if all(variable.extent.high > 0 for variable in axes):
                _check_address(store.buffer, store.address, "writes")
                for variable in set(axes).difference(store.address.free, ordered):
                    is_race = variable.extent.low > 1 and variable in store.value.free
                    _require(not is_race, f"steps of `{variable.name}` write the same element")
        return parts

    def kernel(self, kernel: Kernel) -> None:
        _require(all(a.extent is not ZERO for a in kernel.axes), "a kernel has an empty axis")
        schedule = kernel.schedule
        given = [] if schedule is None or schedule.tile_start is None else [schedule.tile_start]
        parts = self.nest(kernel.axes, kernel.stores, kernel.ordered, given)
        if schedule is not None:
            self.scalars([schedule.work])
            inner = (variable for x in parts.binders for variable in x.axes)
            self.expressions(schedule.prefetches, (*kernel.axes, *given, *inner))
            _check_schedule(kernel, schedule, parts.binders)


_BORROWED = (Origin.ARGUMENT, Origin.CONSTANT)


def _leaves(block: list[Statement]) -> bool:
    """Whether no path gets to the end of the block."""
    return any(
        isinstance(s, Exit)
        or (isinstance(s, If) and _leaves(s.otherwise) and _leaves(s.then))
        or (isinstance(s, While) and s.condition is TRUE)
        for s in reversed(block)
    )


def _check_value(buffer: Buffer, value: Expr) -> None:
    if value.dtype is not buffer.dtype:
        raise InvalidProgram(f"it stores {name_of(value.dtype)} in {name_of(buffer.dtype)}")


def _check_assignment(assign: Assign) -> None:
    _require(len(assign.targets) == len(assign.words), "it needs a value for each target")
    for target, word in zip(assign.targets, assign.words, strict=True):
        given = word.buffer if isinstance(word, Place) else word
        is_alike = isinstance(target, Buffer) == isinstance(given, Buffer)
        _require(is_alike and target.dtype is given.dtype, "a target and its value differ in type")


def _check_address(buffer: Buffer, address: Expr, verb: str) -> None:
    """An address that is linear in axes of constant extent reaches both ends of its range."""
    summands = address.summands if isinstance(address, Polynomial) else [((address,), 1)]
    is_exact = address.is_const or all(
        len(monomial) <= 1 and all(_is_fixed_axis(atom) for atom in monomial)
        for monomial, _ in summands
    )
    numbers = (*buffer.shape, *buffer.strides)
    if not is_exact or buffer.origin is Origin.REFERENCE or not all(x.is_const for x in numbers):
        return
    reaches = [(n.low - 1) * step.low for n, step in zip(buffer.shape, buffer.strides, strict=True)]
    first, last = (sum(extreme(reach, 0) for reach in reaches) for extreme in (min, max))
    # An empty tensor is touched only behind a check that fails.
    if ZERO not in buffer.shape and not first <= address.low <= address.high <= last:
        span = f"{address.low} to {address.high}"
        raise InvalidProgram(f"it {verb} elements {span} of a buffer that has {first} to {last}")


def _is_fixed_axis(x: Expr) -> bool:
    return isinstance(x, Var) and x.extent.is_const and x.high == x.extent.low - 1


def _check_schedule(kernel: Kernel, schedule: CpuSchedule, binders: Sequence[Binder]) -> None:
    _require(kernel.stores[0].buffer.device == CPU, "a CPU schedule is for the CPU's buffers")
    vectors = [variable for variable in kernel.axes if variable in schedule.lanes]
    _require(len(vectors) <= 1, "only one axis of a kernel can have lanes")
    are_powers = all(count > 0 and count.bit_count() == 1 for count in schedule.lanes.values())
    _require(are_powers, "a number of lanes is a power of two")
    _require(0 <= schedule.parallel <= len(kernel.axes), "threads share axes that it lacks")
    shared = (*vectors, *kernel.axes[: schedule.parallel])
    _require(set(shared).isdisjoint(kernel.ordered), "an ordered axis has lanes or threads")
    _require(vectors or schedule.tile_start is None, "a tile needs a vector axis")
    rows = [x for x in binders if isinstance(x, Row)]
    serial = {v for x in (*rows, *(e for x in binders for e in x.extents)) for v in x.free}
    _require(serial.isdisjoint(vectors), "a row or a loop's length differs from lane to lane")
    fits = sum(x.bytes for x in rows) <= MOST_KERNEL_ROW_BYTES
    _require(fits, "its cached rows take too much of the stack")
