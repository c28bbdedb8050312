"""A scheduled kernel as an LLVM function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from lampwork.codegen.builder import I1, I64, PTR, VOID, Function, Module, Value, constant
from lampwork.codegen.evaluator import Evaluator
from lampwork.codegen.reductions import run_loops
from lampwork.codegen.scalar import register_type
from lampwork.codegen.target import Target
from lampwork.ir.expr import ONE, ZERO, Expr, Running, Var, neutral, post_order
from lampwork.ir.expr.buffers import Buffer, loads_in
from lampwork.ir.loops.outlines import Form, Outlines
from lampwork.ir.loops.program import Kernel

# A kernel of one point that does this little costs less than calling it.
_MOST_INLINED_WORK = 16
_TRUE = constant(I1, 1)


@dataclass(frozen=True, slots=True)
class Emitted:
    """`name` takes the operands, after a range of steps if threads share it.
    `task` then takes a record of the operands, and that range."""

    name: str
    operands: list[Buffer | Var]
    task: Value | None


class KernelTable:
    """Emits kernels into a module. Identical ones share a function."""

    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.target = module, target
        self._names: dict[str, str] = {}
        self.firsts: dict[str, Kernel] = {}  # By the name of the function.
        self.outlines = Outlines()
        self._emitted: dict[Form, tuple[Emitted, list[int]]] = {}

    def emit(self, kernel: Kernel) -> Emitted:
        form, things = self.outlines.of(kernel)
        if (known := self._emitted.get(form)) is None:
            first = self._write(kernel)
            known = self._emitted[form] = first, [*map(things.index, first.operands)]
        return Emitted(known[0].name, [things[number] for number in known[1]], known[0].task)

    def _write(self, kernel: Kernel) -> Emitted:
        is_parallel = kernel.scheduled.parallel > 0
        is_brief = (
            not kernel.axes
            and not kernel.scheduled.lanes
            and kernel.scheduled.work.high <= _MOST_INLINED_WORK
        )
        inlining = "alwaysinline" if is_brief else "noinline"
        function = Function(
            self.module, "kernel", VOID, [I64, I64] * is_parallel, attributes=inlining
        )
        operands: dict[Buffer | Var, Value] = {}

        def operand(thing: Buffer | Var) -> Value:
            if thing not in operands:
                type = PTR if isinstance(thing, Buffer) else register_type(thing.dtype)
                operands[thing] = function.add_parameter(type)
            return operands[thing]

        evaluator = Evaluator(
            function, self.target, operand, operand, partial(run_loops, kernel.scheduled.lanes)
        )
        evaluator.prefetches = kernel.scheduled.prefetches
        for variable in kernel.axes:
            if variable.extent.low < 1:
                with function.when(evaluator.value(variable.extent < 1)):
                    function.leave()
        (_share if is_parallel else _nest)(kernel, evaluator)
        function.leave()
        text = function.text()
        if text not in self._names:
            function.name = self._names[text] = f"kernel{len(self._names)}"
            self.firsts[function.name] = kernel
            self.module.add(function)
            if is_parallel:
                self._add_task(function)
        name = self._names[text]
        return Emitted(name, list(operands), Value(PTR, f"@{name}.task") if is_parallel else None)

    def _add_task(self, kernel: Function) -> None:
        task = Function(self.module, f"{kernel.name}.task", VOID, [PTR, I64, I64])
        record, *steps = task.parameters
        operands = [task.load_word(p.type, record, n) for n, p in enumerate(kernel.parameters[2:])]
        task.call(kernel.name, VOID, *steps, *operands)
        task.leave()
        self.module.add(task)


def step_counts(kernel: Kernel) -> list[Expr]:
    """How many steps each of the axes that threads share has."""
    widths = [kernel.scheduled.lanes.get(variable, 1) for variable in kernel.axes]
    pairs = zip(kernel.axes[: kernel.scheduled.parallel], widths, strict=False)
    return [(variable.extent + (width - 1)) // width for variable, width in pairs]


@dataclass(frozen=True, slots=True)
class _Edge:
    """The first or last step of a range: its place on each shared axis still to be opened, and
    whether the loops so far are at its place."""

    places: Sequence[Value]
    holds: Value = _TRUE

    def inside(self, f: Function, step: Value) -> _Edge:
        is_here = f.compare("eq", step, self.places[0])
        return _Edge(self.places[1:], f.binary("and", self.holds, is_here))


def _share(kernel: Kernel, evaluator: Evaluator) -> None:
    """Run a range of steps, which is not empty, over the shared axes."""
    f, counts = evaluator.function, step_counts(kernel)
    begin, end = f.parameters[:2]
    edges = []
    for step, whole in ((begin, [ZERO] * len(counts)), (f.sub(end, 1), [n - 1 for n in counts])):
        if len(counts) == 1:
            edges.append(_Edge([step]))
            continue
        # A small kernel is called for its whole range, and should not wait for divisions.
        places = [f.variable(place) for place in evaluator.values(whole)]
        usual, *sizes = evaluator.values([prod((n + 1 for n in whole), start=ONE) - 1, *counts])
        with f.when(f.compare("ne", step, usual)):
            for place, size in zip(places[:0:-1], sizes[:0:-1], strict=True):
                place.set(f.binary("urem", step, size))
                step = f.binary("udiv", step, size)
            places[0].set(step)
        edges.append(_Edge([place.get() for place in places]))
    _nest(kernel, evaluator, edges)


def _nest(
    kernel: Kernel, evaluator: Evaluator, edges: Sequence[_Edge] = (), depth: int = 0
) -> None:
    f = evaluator.function
    if depth == len(kernel.axes):
        _store(kernel, evaluator)
        return
    variable = kernel.axes[depth]
    count, part = kernel.scheduled.lanes.get(variable, 1), None
    evaluator.hoist(kernel.roots())
    for x in post_order(kernel.roots()) if variable in kernel.ordered else ():
        if isinstance(x, Running) and x.args[1] is variable:
            evaluator.running[x] = f.variable(evaluator.widened(neutral(x.combines, x.dtype)))
    if depth < kernel.scheduled.parallel:
        extent = evaluator.value(variable.extent)
        start = f.mul(edges[0].places[0], count)
        stop = f.intrinsic("smin", f.mul(f.add(edges[1].places[0], 1), count), extent)
        part = f.select(edges[0].holds, start, 0), f.select(edges[1].holds, stop, extent)

    def inner() -> None:
        inside: list[_Edge] = []
        if depth + 1 < kernel.scheduled.parallel:
            lanes = evaluator.lanes
            first = lanes.first if lanes and lanes.axis is variable else evaluator.value(variable)
            inside = [edge.inside(f, f.binary("udiv", first, count)) for edge in edges]
        _nest(kernel, evaluator, inside, depth + 1)

    tile_start = kernel.scheduled.tile_start if variable in kernel.scheduled.lanes else None
    evaluator.loop(variable, variable.extent, count, inner, part, tile_start)


def _store(kernel: Kernel, evaluator: Evaluator) -> None:
    addresses = (store.address for store in kernel.stores)
    evaluator.values([*(store.value for store in kernel.stores), *loads_in(*addresses)])
    by_buffer: dict[Buffer, list[tuple[Expr, Expr]]] = {}
    for store in kernel.stores:
        by_buffer.setdefault(store.buffer, []).append((store.address, store.value))
    for buffer, stores in by_buffer.items():
        evaluator.store_all(evaluator.pointer(buffer), buffer.dtype, stores)
