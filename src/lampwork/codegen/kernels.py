"""A scheduled kernel as an LLVM function."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lampwork.codegen.builder import I64, PTR, VOID, Function, Module, Value
from lampwork.codegen.evaluator import Evaluator
from lampwork.codegen.outlines import Outline
from lampwork.codegen.reductions import run_loops
from lampwork.codegen.scalar import register_type
from lampwork.codegen.target import Target
from lampwork.ir.expr import Expr, Var, neutral, post_order
from lampwork.ir.program import Buffer, Kernel, loads_in

Run = tuple[Value, Value]

# A kernel of one point that does this little costs less than calling it.
_MOST_INLINED_WORK = 16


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
        self._outlines: dict[Hashable, tuple[Emitted, list[int]]] = {}

    def emit(self, kernel: Kernel) -> Emitted:
        outline = Outline(kernel)
        if (known := self._outlines.get(outline.key)) is None:
            first = self._write(kernel)
            known = first, [outline.numbers[operand] for operand in first.operands]
            self._outlines[outline.key] = known
        things: list[Any] = list(outline.numbers)
        return replace(known[0], operands=[things[number] for number in known[1]])

    def _write(self, kernel: Kernel) -> Emitted:
        is_parallel = kernel.parallel > 0
        is_brief = not kernel.axes and not kernel.lanes and kernel.work.high <= _MOST_INLINED_WORK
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
            function, self.target, operand, operand, partial(run_loops, kernel.lanes)
        )
        evaluator.prefetches = kernel.prefetches
        for variable in kernel.axes:
            if variable.extent.low < 1:
                with function.when(evaluator.value(variable.extent < 1)):
                    function.leave()
        (_share if is_parallel else _nest)(kernel, evaluator)
        function.leave()
        text = function.text()
        if text not in self._names:
            function.name = self._names[text] = f"kernel{len(self._names)}"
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
    widths = [kernel.lanes.get(variable, 1) for variable in kernel.axes]
    pairs = zip(kernel.axes[: kernel.parallel], widths, strict=False)
    return [(variable.extent + (width - 1)) // width for variable, width in pairs]


def _share(kernel: Kernel, evaluator: Evaluator) -> None:
    """Run a range of steps, as runs along the last of the shared axes. Only the first run's place
    takes divisions to find; the others are counted on from it."""
    f = evaluator.function
    begin, end = f.parameters[:2]
    if kernel.parallel == 1:
        _nest(kernel, evaluator, [(begin, end)])
        return
    counts = evaluator.values(step_counts(kernel))
    evaluator.hoist(kernel.roots())
    places, left = [f.variable(0) for _ in counts], f.variable(f.sub(end, begin))
    with f.when(f.compare("ne", begin, 0)):
        rest = begin
        for place, count in zip(places[:0:-1], counts[:0:-1], strict=True):
            place.set(f.binary("urem", rest, count))
            rest = f.binary("udiv", rest, count)
        places[0].set(rest)
    with f.forever() as done:
        *outer, first = (place.get() for place in places)
        length = f.intrinsic("smin", f.sub(counts[-1], first), left.get())
        runs = [*((index, f.add(index, 1)) for index in outer), (first, f.add(first, length))]
        _nest(kernel, evaluator, runs)
        left.set(f.sub(left.get(), length))
        f.jump_unless(f.compare("sgt", left.get(), 0), done)
        places[-1].set(0)
        carried = f.label()
        for place, count in zip(places[-2::-1], counts[-2::-1], strict=True):
            place.set(f.add(place.get(), 1))
            f.jump_unless(f.compare("eq", place.get(), count), carried)
            place.set(0)
        f.place(carried)


def _nest(kernel: Kernel, evaluator: Evaluator, runs: Sequence[Run] = (), depth: int = 0) -> None:
    function = evaluator.function
    if depth == len(kernel.axes):
        _store(kernel, evaluator)
        return
    variable = kernel.axes[depth]
    count, part = kernel.lanes.get(variable, 1), None
    evaluator.hoist(kernel.roots())
    for x in post_order(kernel.roots()) if variable in kernel.ordered else ():
        if x.op == "running" and x.args[1] is variable:
            evaluator.running[x] = function.variable(evaluator.widened(neutral(x.data, x.dtype)))
    if depth < len(runs):
        start, stop = (function.mul(step, count) for step in runs[depth])
        part = start, function.intrinsic("smin", stop, evaluator.value(variable.extent))
    tile_start = kernel.tile_start if variable in kernel.lanes else None
    inner = partial(_nest, kernel, evaluator, runs, depth + 1)
    evaluator.loop(variable, variable.extent, count, inner, part, tile_start)


def _store(kernel: Kernel, evaluator: Evaluator) -> None:
    addresses = (store.address for store in kernel.stores)
    evaluator.values([*(store.value for store in kernel.stores), *loads_in(*addresses)])
    by_buffer: dict[Buffer, list[tuple[Expr, Expr]]] = {}
    for store in kernel.stores:
        by_buffer.setdefault(store.buffer, []).append((store.address, store.value))
    for buffer, stores in by_buffer.items():
        evaluator.store_all(evaluator.pointer(buffer), buffer.dtype, stores)
