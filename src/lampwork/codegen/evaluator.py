"""Emits expressions: each once, as a scalar or a vector, in the outermost loop that allows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from lampwork.codegen import access, widening_dots
from lampwork.codegen.access import Lanes
from lampwork.codegen.builder import (
    I1,
    I32,
    I64,
    Function,
    Value,
    Variable,
    constant,
    constant_vector,
    lanes_of,
)
from lampwork.codegen.piecewise import by_register, lane_pointers
from lampwork.codegen.scalar import constant_value, emit_operation, memory_type
from lampwork.codegen.target import Target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    ZERO,
    Binder,
    Const,
    Expr,
    Op,
    Polynomial,
    Running,
    Var,
    WideningDot,
    apply,
    post_order,
)
from lampwork.ir.expr.buffers import Access, Buffer, Load, loads_among
from lampwork.ir.loops.program import TINY
from lampwork.loops.analysis.affine import clamped_run, constant_step

LoopRunner = Callable[["Evaluator", list[Binder]], list[Value]]

_MOST_INTERLEAVED = 8
# A cached row has room for a whole multiple of this many elements.
ROW_PADDING = 64


class Evaluator:
    """`variable` and `pointer` give what comes from outside, and `binder` runs reductions."""

    def __init__(
        self,
        function: Function,
        target: Target,
        variable: Callable[[Var], Value],
        pointer: Callable[[Buffer], Value],
        binder: LoopRunner | None = None,
    ) -> None:
        self.function, self.target = function, target
        self._variable, self.pointer, self._binder = variable, pointer, binder
        self.known: dict[Expr, Value] = {}  # Those of the outer scopes first.
        self._outer = 0  # How many are theirs.
        self._hidden: dict[Expr, Value] = {}  # The values that this scope has replaced.
        self.open: frozenset[Var] = frozenset()  # The axes of the enclosing loops.
        self.lanes: Lanes | None = None
        self.prefetches: Sequence[Load] = ()
        self.running: dict[Expr, Variable] = {}
        self._first_lane: dict[Expr, Value] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may not run: what it computes is forgotten afterwards."""
        saved = self._outer, self._hidden, self.open, self.lanes, self._first_lane
        self._outer, self._hidden, self._first_lane = len(self.known), {}, dict(self._first_lane)
        try:
            yield
        finally:
            self.known.update(self._hidden)
            while len(self.known) > self._outer:
                self.known.popitem()
            self._outer, self._hidden, self.open, self.lanes, self._first_lane = saved

    @contextmanager
    def whole_vectors(self, position: Expr) -> Iterator[None]:
        """For an access to a cached row, whose tail needs no mask if `position` is the vector axis.
        A load that follows a masked store would have to wait until that had reached the cache."""
        lanes = self.lanes
        if lanes is not None and position is lanes.axis and lanes.count <= ROW_PADDING:
            self.lanes = Lanes(lanes.axis, lanes.count, lanes.first)
        yield
        self.lanes = lanes

    def known_in_scope(self) -> list[Expr]:
        """What the innermost scope has computed."""
        return list(islice(self.known, self._outer, None))

    def remember(self, x: Expr, value: Value) -> None:
        """Give `x` this value until the end of the scope, even if it had one."""
        if x in self.known:
            self._hidden.setdefault(x, self.known[x])
        self.known[x] = value

    def bind(self, variable: Var, value: Value) -> None:
        self.remember(variable, value)
        self.open |= {variable}

    def is_vector(self, x: Expr) -> bool:
        return self.lanes is not None and self.lanes.axis in x.free

    def value(self, x: Expr) -> Value:
        return self.values([x])[0]

    def values(self, roots: Sequence[Expr]) -> list[Value]:
        self._run_binders(roots)
        parts = [x for x in post_order(roots, self._operands) if x not in self.known]
        neighbours = self._neighbours(parts)
        for x in parts:
            if x in neighbours and x not in self.known:
                run = neighbours[x]
                for read, value in zip(run, self._load_neighbours(run), strict=True):
                    self.remember(read, value)
            if x not in self.known:
                self.known[x] = self._emit(x)
        return [self.known[root] for root in roots]

    def widened(self, x: Expr) -> Value:
        return self.function.splat(self.value(x), self.lanes.count if self.lanes else 1)

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Evaluate whatever part of these needs no axis that is still to be opened."""
        parts = post_order(roots, lambda x: () if x in self.known or self._is_ready(x) else x.args)
        ready = [x for x in parts if x.args and self._is_ready(x)]
        self.values([x for x in ready if not isinstance(x, Polynomial) or not self.is_vector(x)])

    def _is_ready(self, x: Expr) -> bool:
        return all(v.extent is ZERO or v in self.open for v in x.free)

    def _is_narrow_ramp(self, x: Expr) -> bool:
        is_narrow = x.op is Op.CAST and x.dtype is DType.INT32 and x.args[0].dtype is DType.INDEX
        return is_narrow and self.is_vector(x) and 0 < abs(self.step(x.args[0]) or 0) < 2**16

    def _operands(self, x: Expr) -> Sequence[Expr]:
        if x in self.known or isinstance(x, (Binder, Load)) or self._is_narrow_ramp(x):
            return ()
        if x.op is Op.ELEMENT:
            return x.args[:1]
        if self._accumulating_dot(x):
            return x.args[0], *x.args[1].args
        return x.args

    def _accumulating_dot(self, x: Expr) -> widening_dots.Instruction | None:
        """The instruction for `x`, if it is a total plus a vector of widening dots."""
        dot = x.args[1] if x.op is Op.ADD else None
        if not (isinstance(dot, WideningDot) and self.lanes and self.is_vector(dot)):
            return None
        is_wide = self.lanes.count >= widening_dots.FEWEST_LANES
        return widening_dots.instruction_for(dot, self.target) if is_wide else None

    def _run_binders(self, roots: Sequence[Expr]) -> None:
        """Run the loops that `roots` need, so that those over the same axes share one."""
        if self._binder is None:
            return
        depth: dict[Expr, int] = {}
        groups: dict[tuple[object, ...], list[Binder]] = {}
        for x in post_order(roots, lambda x: () if x in self.known else x.args):
            depth[x] = 0 if x in self.known else max((depth[arg] for arg in x.args), default=0)
            if isinstance(x, Binder) and x not in self.known and self._is_ready(x):
                depth[x] += 1
                key = (depth[x], x.op, x.axes, x.extents, self.is_vector(x))
                groups.setdefault(key, []).append(x)
        for _, group in sorted(groups.items(), key=lambda item: depth[item[1][0]]):
            self.known.update(zip(group, self._binder(self, group), strict=True))

    def _emit(self, x: Expr) -> Value:
        function = self.function
        if isinstance(x, Var):
            if self.lanes is None or x is not self.lanes.axis:
                return self._variable(x)
            steps = constant_vector(I64, range(self.lanes.count))
            return function.add(function.splat(self.lanes.first, self.lanes.count), steps)
        match x:
            case Const():
                return constant_value(x)
            case Load():
                return self._load(self.pointer(x.buffer), x.address, x.dtype, self.is_vector(x))
            case Access():
                return function.convert("ptrtoint", self.pointer(x.buffer), I64)
            case Running():
                total, term = self.running[x], x.args[0]
                step = apply(x.combines, Var("a", x.dtype), term)
                operands = [total.get(), self.widened(term)]
                total.set(emit_operation(function, self.target, step, operands))
                return total.get()
            case WideningDot():
                return self.value(widening_dots.formula(x))
        match x.op:
            case Op.ADD if dot := self._accumulating_dot(x):
                words = self.widened(x.args[0]), *self.values(x.args[1].args)
                return widening_dots.accumulate(function, self.target, dot, *words)
            case Op.CAST if self._is_narrow_ramp(x):
                assert self.lanes is not None
                stride, count = self.step(x.args[0]) or 0, self.lanes.count
                first = function.convert("trunc", self._first_offset(x.args[0]), I32)
                ramp = constant_vector(I32, [lane * stride for lane in range(count)])
                return function.add(function.splat(first, count), ramp)
            case Op.BELOW:
                return self.known[x.args[0]]
            case Op.ELEMENT:
                with self.whole_vectors(x.args[1]):
                    return self._load(self.known[x.args[0]], x.args[1], x.dtype, self.is_vector(x))
        operands = [self.known[arg] for arg in x.args]
        count = max(lanes_of(operand.type) for operand in operands)
        if count > 1 and (whole := by_register(self, x, count)) is not None:
            return whole
        return emit_operation(
            function, self.target, x, [function.splat(v, count) for v in operands]
        )

    def step(self, address: Expr) -> int | None:
        """The distance between neighbouring lanes' elements, if it is a constant."""
        return 0 if self.lanes is None else constant_step(address, self.lanes.axis)

    def _first_offset(self, address: Expr) -> Value:
        """Lane 0 of an index with a constant step."""
        if self.lanes is None or not self.is_vector(address):
            return self.value(address)
        if address not in self._first_lane:
            step = self.step(address) or 0
            rest = self.value(address - self.lanes.axis * step)
            along = self.function.mul(self.lanes.first, step) if step != 1 else self.lanes.first
            self._first_lane[address] = self.function.add(rest, along)
        return self._first_lane[address]

    def first_pointer(self, base: Value, address: Expr, dtype: DType) -> Value:
        element, shift = memory_type(dtype), _constant_term(address)
        pointer = self.function.offset(base, self._first_offset(address - shift), element)
        return self.function.offset(pointer, shift, element) if shift else pointer

    def _neighbours(self, parts: Iterable[Expr]) -> dict[Expr, list[Load]]:
        """Strided or gathered loads of a few adjacent elements, each with the whole run."""
        if self.lanes is None or self.lanes.mask is not None:
            return {}
        loads = [x for x in loads_among(parts) if self.step(x.address) not in (-1, 0, 1)]
        left = {(x.buffer, x.address): x for x in loads if not x.after}
        runs: dict[Expr, list[Load]] = {}
        for buffer, address in sorted(left, key=lambda key: _constant_term(key[1])):
            step = self.step(address) or 0
            is_record = 2 < step < _MOST_INTERLEAVED and self._permutes(buffer.dtype)
            for length in (step, 4) if is_record else (8, 4, 2):
                keys = [(buffer, address + n) for n in range(length)]
                if all(key in left for key in keys) and (length > 2 or step == 2):
                    run = [left.pop(key) for key in keys]
                    runs.update(dict.fromkeys(run, run))
        return runs

    def _load_neighbours(self, run: Sequence[Load]) -> list[Value]:
        function, lanes, dtype, address = self.function, self.lanes, run[0].dtype, run[0].address
        assert lanes is not None
        base, register = self.pointer(run[0].buffer), self._register(dtype)
        if self.step(address) == len(run) and self._permutes(dtype):
            first = self.first_pointer(base, address, dtype)
            values = access.load_records(function, first, dtype, lanes.count, len(run), register)
        else:
            starts = lane_pointers(self, base, address, dtype, rereads=True)
            values = access.load_transposed(function, starts, dtype, len(run), register)
        return [access.from_memory(function, value, dtype) for value in values]

    def _register(self, dtype: DType) -> int:
        return self.target.vector_bytes // max(dtype.itemsize, 4)

    def _permutes(self, dtype: DType) -> bool:
        """Whether the lanes fill registers of which one instruction picks any from two."""
        fills = self.lanes is not None and self.lanes.count >= self._register(dtype)
        return fills and self.target.vector_bytes == 64 and dtype.itemsize >= 4

    def _load(self, base: Value, address: Expr, dtype: DType, is_vector: bool) -> Value:
        function, lanes, step = self.function, self.lanes, self.step(address)
        value: Value | None
        if lanes is None or not is_vector or step == 0:
            pointer = self.first_pointer(base, address, dtype)
            value = function.load(memory_type(dtype), pointer)
        elif step == 1:
            value = access.load_run(
                function, self.first_pointer(base, address, dtype), dtype, lanes
            )
        elif step is not None and -1 <= step <= TINY and lanes.mask is None:
            pointer = self.first_pointer(base, address, dtype)
            value = access.load_strided(function, pointer, dtype, lanes.count, step)
        elif (value := self._load_clamped(base, address, dtype, lanes)) is None:
            places = lane_pointers(self, base, address, dtype, rereads=True)
            elements = [function.load(memory_type(dtype), place) for place in places]
            value = access.assemble(function, elements, lanes.count)
        return access.from_memory(function, value, dtype)

    def _load_clamped(self, base: Value, address: Expr, dtype: DType, lanes: Lanes) -> Value | None:
        """Such are the rows of a packed panel, when the last panel is not full."""
        has_masks = self.target.machine.has_masked_loads(dtype)
        if lanes.mask or not has_masks or not (found := clamped_run(address, lanes.axis)):
            return None
        function, (run, stop) = self.function, found
        room = function.sub(self.value(stop), self._first_offset(run))
        last = function.call("llvm.smin.i64", I64, room, constant(I64, lanes.count - 1))
        pointer = self.first_pointer(base, run, dtype)
        return access.load_clamped(function, pointer, dtype, lanes.count, last)

    def store_all(self, base: Value, dtype: DType, stores: Sequence[tuple[Expr, Expr]]) -> None:
        """Store each (address, value) into one buffer. Those that interleave go together."""
        function, lanes = self.function, self.lanes
        values = {address: access.to_memory(function, self.widened(x)) for address, x in stores}
        while values:
            address = next(iter(values))
            step = self.step(address)
            run = [address + n for n in range(step if step and step <= _MOST_INTERLEAVED else 0)]
            if lanes is None:
                function.store(values.pop(address), self.first_pointer(base, address, dtype))
            elif step == 1:
                pointer = self.first_pointer(base, address, dtype)
                access.store_run(function, self.target, values.pop(address), pointer, dtype, lanes)
            elif run and lanes.mask is None and all(x in values for x in run):
                pointer = self.first_pointer(base, address, dtype)
                fields = [values.pop(x) for x in run]
                if len(run).bit_count() == 1 and self._permutes(dtype):
                    access.store_records(function, fields, pointer, self._register(dtype))
                else:
                    access.store_interleaved(function, fields, pointer)
            else:
                value, places = (
                    values.pop(address),
                    lane_pointers(self, base, address, dtype, False),
                )
                # Lanes that are masked off point at the first, which then has to be stored last.
                for lane in range(len(places))[:: 1 if lanes.left is None else -1]:
                    function.store(function.shuffle(value, [lane]), places[lane])

    def _prefetch(self, variable: Var) -> None:
        for read in (x for x in self.prefetches if variable in x.free and self._is_ready(x)):
            pointer = self.first_pointer(self.pointer(read.buffer), read.address, read.dtype)
            access.prefetch(self.function, pointer)

    def lane_counts(self, extent: Expr, count: int) -> list[int]:
        """The widths at which `loop` runs its body: that of whole steps, then that of the tail."""
        widths = [count] if extent.high >= count or count == 1 else []
        if not extent.is_const:
            return [*widths, min(count, self.target.vector_bytes // 4)] if count > 1 else widths
        left = extent.integer % count
        return [*widths, 1 << (left - 1).bit_length()] if left else widths

    def loop(
        self,
        variable: Var,
        extent: Expr,
        count: int,
        body: Callable[[], None],
        part: tuple[Value, Value] | None = None,
        tile_start: Var | None = None,
    ) -> None:
        """Run `body` along an axis, `count` lanes at a time, and then on its masked tail.

        A `part` of the axis starts at a multiple of `count`, and stops at one or at the end.
        """
        function = self.function
        start, stop = part or (constant(I64, 0), self.value(extent))

        def step(lanes: Lanes, tile: Value) -> None:
            with self.scope():
                if tile_start is not None:
                    self.bind(tile_start, tile)
                if lanes.count == 1:
                    self.bind(variable, lanes.first)
                else:
                    self.open |= {variable}
                    self.lanes, self._first_lane = lanes, {}
                self._prefetch(variable)
                body()

        whole = function.binary("and", stop, -count)
        if extent.high >= count:
            with function.loop(start, whole, count) as first:
                step(Lanes(variable, count, first), first)
        if count == 1 or (extent.is_const and not extent.integer % count):
            return
        lanes = self.lane_counts(extent, count)[-1]
        if extent.is_const:
            left = extent.integer % count
            mask = constant_vector(I1, [int(lane < left) for lane in range(lanes)])
            first = constant(I64, extent.integer - left)
            with function.when(function.compare("slt", first, stop)):
                step(Lanes(variable, lanes, first, None if lanes == left else mask, left), first)
            return
        with function.loop(whole, stop, lanes) as first:
            rest = function.sub(stop, first)
            mask = access.first_lanes(function, rest, lanes)
            step(Lanes(variable, lanes, first, mask, left=rest), whole)


def _constant_term(address: Expr) -> int:
    if not isinstance(address, Polynomial):
        return 0
    monomial, coefficient = address.summands[-1]
    return 0 if monomial else coefficient
