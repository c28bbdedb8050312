"""Gives each kernel its final loops: merged and unrolled axes, vectors, tiles, threads.

A matrix product is no special case. Its vector axis is some registers wide, another axis is
unrolled inside the reduction, and the operand that the vectors load is packed: that is the
register-tile micro-kernel, with whatever was fused around it as its epilogue.
"""

from __future__ import annotations

from math import ceil, prod

from lampwork.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Var,
    axis,
    minimum,
    post_order,
    reduce,
    rewrite,
    substitute,
)
from lampwork.ir.hints import hint
from lampwork.ir.program import Buffer, Define, Kernel, Statement, load, nested_blocks
from lampwork.loops.affine import axes_of, constant_step, merge_axes
from lampwork.loops.cost import TASK_WORK, binders, is_tiny, operation_cost, straight_cost
from lampwork.loops.long_reductions import split_long_reductions
from lampwork.loops.nests import MOST_STORES, substituted, unroll
from lampwork.loops.packing import LEAST_REUSE, is_fixed, pack, reuse
from lampwork.loops.vectorise import Group, Machine, Vectoriser

_MOST_UNROLLED_COST = 1500
# Enough independent steps for 64 threads to balance.
_ENOUGH_TASKS = 64


def schedule(block: list[Statement], machine: Machine, constant: set[Buffer]) -> list[Statement]:
    result: list[Statement] = []
    for statement in block:
        for nested in nested_blocks(statement):
            nested[:] = schedule(nested, machine, constant)
        if not isinstance(statement, Kernel):
            result.append(statement)
            continue
        kernel = _simplify(statement)
        once = kernel.stores[0].buffer in constant
        for part in (*(() if once else split_long_reductions(kernel)), kernel):
            if isinstance(part, Kernel):
                result += _schedule(part, machine, constant, packs=not once)
            else:
                result.append(part)
    return result


def _simplify(kernel: Kernel) -> Kernel:
    kernel = _merge_reduction_axes(kernel)
    if kernel.ordered:
        written = {store.buffer for store in kernel.stores}

        def reread(x: Expr) -> Expr:
            is_written = x.op == "load" and x.data in written
            return load(x.data, x.args[0], *kernel.ordered) if is_written else x

        kernel.stores = kernel.with_roots(rewrite(kernel.roots(), reread))
        return kernel
    kernel = substituted(kernel, *merge_axes(kernel.axes, kernel.roots()))
    for variable in reversed(kernel.axes):
        if is_tiny(variable) and _pays_to_unroll(kernel, variable):
            (kernel,) = unroll(kernel, variable)
            return _simplify(kernel)
    return kernel


def _pays_to_unroll(kernel: Kernel, variable: Var) -> bool:
    copies = variable.extent.data
    too_big = straight_cost(kernel.roots()) * copies > _MOST_UNROLLED_COST
    if too_big or len(kernel.stores) * copies > MOST_STORES:
        return False
    if variable is kernel.axes[-1]:
        return len(kernel.axes) > 1
    # An outer one only if its steps share work, which fusion has counted on.
    last = kernel.axes[-1]
    shared = (
        x
        for x in post_order(kernel.roots())
        if variable not in x.free and x.free and operation_cost(x) > 1
    )
    loops = (x for x in binders(kernel.roots()) if x.data[0] == "dot" or variable not in x.free)
    return any(last in x.free for x in shared) or any(True for _ in loops)


def _merge_reduction_axes(kernel: Kernel) -> Kernel:
    groups: dict[tuple[Var, ...], list[Expr]] = {}
    for x in binders(kernel.roots()):
        groups.setdefault(x.data[1], []).append(x.args[0])
    plans = {axes: merge_axes(axes, bodies) for axes, bodies in groups.items() if len(axes) > 1}

    def merged(x: Expr) -> Expr:
        if x.op != "reduce" or x.data[1] not in plans:
            return x
        axes, values = plans[x.data[1]]
        return reduce(x.data[0], substitute(x.args[0], values), axes) if values else x

    if plans:
        kernel.stores = kernel.with_roots(rewrite(kernel.roots(), merged))
    return kernel


def _schedule(
    kernel: Kernel, machine: Machine, constant: set[Buffer], packs: bool
) -> list[Statement]:
    vectoriser = Vectoriser(kernel, machine, constant, packs)
    vector, own = vectoriser.choose()
    width = vectoriser.width
    kernel.work = _work(kernel, vectoriser)
    along = [g for g in vectoriser.groups if g not in own and vector in g.free]
    crossing = any(vector in group.free for group in own)
    jam: tuple[Var, int] | None = None
    for group in own:
        cost = sum(map(operation_cost, group.inside))
        registers = 1 if vector in group.free else _registers(cost, len(group.members))
        kernel.lanes[group.axes[-1]] = _fit(width * registers, group.axes[-1])
    if vector is not None:
        registers = _registers(straight_cost(kernel.roots()), len(kernel.stores))
        if crossing:
            registers = 1
        elif along:
            registers, jam = _tile(kernel, vector, along, vectoriser, machine)
        kernel.lanes[vector] = _fit(width * registers, vector)
    before = _pack_operands(kernel, vector, own, vectoriser, machine)
    if jam is not None:
        assert vector is not None
        kernel = _unroll_and_jam(kernel, vector, *jam)
    kernel.parallel = _parallel_axis(kernel)
    return [*before, kernel]


def _registers(cost: int, streams: int) -> int:
    """How many vectors to work on at once: enough to hide latency, too few to spill."""
    return 4 if cost <= 32 and streams == 1 else 2 if cost <= 64 and streams <= 3 else 1


def _fit(lanes: int, variable: Var) -> int:
    """No more lanes than a constant extent needs."""
    while lanes // 2 >= variable.extent.high and lanes > 1:
        lanes //= 2
    return lanes


def _tile(
    kernel: Kernel, vector: Var, along: list[Group], vectoriser: Vectoriser, machine: Machine
) -> tuple[int, tuple[Var, int] | None]:
    """The register tile: how many vectors wide, and which axis gives it how many rows."""
    heaviest = max(along, key=lambda group: len(group.members))
    held = sum(2 if x.data[0].startswith("arg") else 1 for x in heaviest.members)
    budget = max(machine.vector_registers * 3 // 4 // held, 1)
    vectors = ceil(hint(vector.extent) / vectoriser.width)
    if not any(x.data[0] == "dot" for group in along for x in group.members):
        cost = sum(map(operation_cost, heaviest.inside))
        return min(_registers(cost, 1), 1 << (budget.bit_length() - 1)), None
    streamed = [x for g in along for x in g.inside if x.op == "load" and vector in x.free]
    shared = [
        a
        for a in kernel.axes
        if a not in vectoriser.serial and a is not vector and all(a not in x.free for x in streamed)
    ]
    rows_axis = max(reversed(shared), key=lambda a: hint(a.extent), default=None)
    height = 1 if rows_axis is None else max(hint(rows_axis.extent), 1)
    most_rows = min(height, MOST_STORES // len(kernel.stores))

    def cycles(shape: tuple[int, int]) -> tuple[float, int]:
        wide, rows = shape
        tiles = vectors // wide + (vectors % wide) / wide * 1.3
        # Two loads and two multiply-adds a cycle, each of which takes four.
        step = max(wide * rows * held / 2, (wide + rows * held) / 1.5, 4)
        return tiles * ceil(height / rows) * step, -wide * rows

    shapes = [(w, r) for w in (1, 2, 4, 8) for r in range(1, most_rows + 1) if w * r <= budget]
    spare = machine.vector_registers - 1
    shapes = [(w, r) for w, r in shapes if r == 1 or w * r * held + min(w, r) <= spare]
    wide, rows = min((s for s in shapes if s[0] // 2 < max(vectors, 1)), key=cycles)
    return wide, None if rows_axis is None or rows == 1 else (rows_axis, rows)


def _unroll_and_jam(kernel: Kernel, vector: Var, variable: Var, rows: int) -> Kernel:
    """Do `rows` steps of an axis at each point. The last tile repeats its last row to fill up."""
    tile = axis((variable.extent + rows - 1) // rows)
    axes = [a for a in kernel.axes if a is not vector and a is not variable]
    start = ZERO if tile.extent is ONE else tile * rows
    axes += [vector] if tile.extent is ONE else [vector, tile]
    indices = [minimum(start + row, variable.extent - 1) if row else start for row in range(rows)]
    copies = [substituted(kernel, axes, {variable: index}) for index in indices]
    copies[0].stores = [store for copy in copies for store in copy.stores]
    return copies[0]


def _pack_operands(
    kernel: Kernel, vector: Var | None, own: list[Group], vectoriser: Vectoriser, machine: Machine
) -> list[Statement]:
    order = [*kernel.axes, *(a for group in reversed(vectoriser.groups) for a in group.axes)]
    contracted = {a for g in vectoriser.groups if g.members[0].data[0] == "dot" for a in g.axes}
    wanted: dict[tuple[object, ...], tuple[Var, list[Expr]]] = {}
    for read in (x for x in vectoriser.parts if x.op == "load"):
        lanes = [g.axes[-1] for g in own if not read.free.isdisjoint(g.axes)] or [vector]
        along = lanes[0]
        if along is None or along not in read.free or not vectoriser.can_pack(read):
            continue
        fixed = is_fixed(read, vectoriser.constant)
        # A panel is worth having even if its rows are contiguous: they would lie pages apart.
        panel = along is vector and not read.free.isdisjoint(contracted)
        panel = panel and kernel.lanes[along] < hint(along.extent)
        if constant_step(read.args[0], along) != 1 or (
            panel and (fixed or reuse(read, kernel) >= 8 * LEAST_REUSE)
        ):
            key = (along, read.data, fixed, *axes_of(read))
            wanted.setdefault(key, (along, []))[1].append(read)
    before: list[Statement] = []
    for along, reads in wanted.values():
        copy = pack(kernel, reads, along, order)
        if is_fixed(reads[0], vectoriser.constant):
            vectoriser.constant.add(copy.stores[0].buffer)
        before.append(Define(copy.stores[0].buffer, []))
        before += _schedule(copy, machine, vectoriser.constant, packs=False)
    return before


def _work(kernel: Kernel, vectoriser: Vectoriser) -> Expr:
    def count(axes: list[Var]) -> Expr:
        return prod((variable.extent for variable in axes), start=ONE)

    work = count(list(kernel.axes)) * (straight_cost(kernel.roots()) + len(kernel.stores))
    for group in vectoriser.groups:
        outer = [variable for variable in kernel.axes if variable in group.free]
        cost = 1 if group.members[0].data[0] == "dot" else sum(map(operation_cost, group.inside))
        work = work + count([*outer, *group.axes]) * max(cost, len(group.members))
    return work


def _parallel_axis(kernel: Kernel) -> Var | None:
    """Threads share one axis, on which every reduction must depend or else be repeated."""
    if kernel.work.high < 2 * TASK_WORK:
        return None
    loops = binders(kernel.roots())
    first_ordered = min((kernel.axes.index(a) for a in kernel.ordered), default=len(kernel.axes))
    candidates = []
    for depth, variable in enumerate(kernel.axes[:first_ordered]):
        inner = frozenset(kernel.axes[depth:])
        if depth == 0 or all(not x.free.isdisjoint(inner) for x in loops):
            candidates.append(variable)

    def steps(variable: Var) -> int:
        return min(hint(variable.extent) // kernel.lanes.get(variable, 1), _ENOUGH_TASKS)

    # Cutting the innermost of several loops would leave each thread fragments of rows.
    preferred = [a for a in candidates if a is not kernel.axes[-1] and steps(a) >= 8]
    return max(preferred or candidates, key=steps, default=None)
