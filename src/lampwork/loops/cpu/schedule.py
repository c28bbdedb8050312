"""Gives each kernel its final loops: vectors, packed operands, tiles, and a share for threads."""

from __future__ import annotations

from math import prod

from lampwork.ir.expr import ONE, ZERO, Expr, Var, substitute
from lampwork.ir.expr.buffers import Load
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Define, Kernel, Program, Statement
from lampwork.ir.loops.schedule import CpuSchedule
from lampwork.loops.analysis.affine import axes_of, constant_step, typical_step
from lampwork.loops.analysis.cost import FAR_BYTES, TASK_WORK, binders, points, straight_cost
from lampwork.loops.cpu.blocking import block_broadcast, block_transposed
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.packing import LEAST_REUSE, is_fixed, pack, reuse
from lampwork.loops.cpu.row_prefetches import row_prefetches
from lampwork.loops.cpu.simplify import merge_reduction_axes
from lampwork.loops.cpu.tiling import apply_tile, choose_tile, shared_axes
from lampwork.loops.cpu.vectorise import Group, Vectoriser
from lampwork.loops.kernels import replace_kernels

# Enough independent steps for 64 threads to balance.
_ENOUGH_STEPS = 256
# A column of fewer elements than this stays in the first-level cache.
_LONG_COLUMN = 128


def schedule(program: Program, machine: Machine) -> None:
    program.body = replace_kernels(
        program.body, lambda kernel: _schedule(kernel, machine, packs=not kernel.is_precomputed)
    )


def _schedule(kernel: Kernel, machine: Machine, packs: bool) -> list[Statement]:
    kernel = block_broadcast(kernel)
    kernel.schedule = CpuSchedule()
    vectoriser = Vectoriser(kernel, machine, packs)
    vector, own = vectoriser.choose()
    has_window = any(group.contracts and len(group.axes) > 1 for group in vectoriser.groups)
    if has_window and vector not in (None, *kernel.axes[-1:]) and not vectoriser.serial:
        # Which operand can be packed to suit the other is only known now.
        kernel.axes = tuple(sorted(kernel.axes, key=lambda variable: variable is vector))
        merge_reduction_axes(kernel)
        vectoriser = Vectoriser(kernel, machine, packs)
        vector, own = vectoriser.choose()
    kernel.scheduled.work = _work(kernel, vectoriser)
    along = [group for group in vectoriser.groups if group not in own and vector in group.free]
    across = [group for group in own if vector in group.free]
    for group in own:
        registers = 1 if group in across else _registers(group.cost, len(group.members), machine)
        kernel.scheduled.lanes[group.axes[-1]] = vectoriser.lanes(registers, group.axes[-1])
    tile = None
    if vector is not None:
        if across:
            registers = 1
        elif any(group.contracts for group in along):
            tile = choose_tile(kernel, vector, along, vectoriser, machine)
            registers = tile.vectors
        elif along:
            registers = min(_registers(group.cost, len(group.members), machine) for group in along)
        else:
            registers = _registers(straight_cost(kernel.roots()), len(kernel.stores), machine)
        kernel.scheduled.lanes[vector] = vectoriser.lanes(registers, vector)
    if own and not along and not across:
        kernel.scheduled.prefetches = row_prefetches(kernel, own, vectoriser.loads)
    before, panels = _pack_operands(kernel, vector, own, vectoriser, machine)
    if vector is not None and not vectoriser.serial:
        if tile is not None:
            panels = merge_reduction_axes(kernel, panels, only=[group.axes for group in along])
            kernel = apply_tile(kernel, vector, tile, along, panels)
        elif across and all(group.contracts for group in across):
            # The few rows that the lanes read stay in the cache while everything else goes by.
            shared = shared_axes(kernel, vector, across, vectoriser)
            kernel.axes = (*(a for a in kernel.axes if a not in shared), *shared)
        elif not vectoriser.groups:
            kernel = block_transposed(kernel, vector, vectoriser)
    kernel.scheduled.parallel = parallel_axes(kernel)
    return [*before, kernel]


def _registers(cost: int, streams: int, machine: Machine) -> int:
    """How many vectors to work on at once: enough to hide latency, too few to spill."""
    if machine.vector_registers > 16:
        return 4 if cost <= 128 and streams <= 3 else 2 if cost <= 256 and streams <= 6 else 1
    return 4 if cost <= 40 and streams == 1 else 2 if cost <= 128 and streams <= 4 else 1


def _pack_operands(
    kernel: Kernel, vector: Var | None, own: list[Group], vectoriser: Vectoriser, machine: Machine
) -> tuple[list[Statement], list[Load]]:
    """What writes the copies, and a load from each that lies in panels."""
    order = [*kernel.axes, *(a for group in reversed(vectoriser.groups) for a in group.axes)]
    contracted = {a for group in vectoriser.groups if group.contracts for a in group.axes}
    wanted: dict[tuple[object, ...], tuple[Var, list[Load]]] = {}
    column = [a for a in order if a in contracted] if points(contracted) >= _LONG_COLUMN else []
    for read in vectoriser.loads:
        along = next((g.axes[-1] for g in own if not read.free.isdisjoint(g.axes)), vector)
        if along is None or not vectoriser.can_pack(read):
            continue
        steps = [typical_step(read.address, a) for a in column if a in read.free]
        apart = min(steps, default=0) * read.dtype.itemsize
        if along not in read.free:
            if not _is_costly_to_broadcast(read, kernel, apart):
                continue
            along = next(a for a in reversed(order) if a in read.free)
        fixed = is_fixed(read)
        # A panel is worth having even if its rows are contiguous: they would lie pages apart.
        panel = along is vector and not read.free.isdisjoint(contracted)
        panel = panel and kernel.scheduled.lanes[along] < hint(along.extent)
        often = fixed or apart >= FAR_BYTES or reuse(read, kernel) >= 4 * LEAST_REUSE
        if constant_step(read.address, along) != 1 or (panel and often):
            wanted.setdefault((along, read.buffer, fixed, *axes_of(read)), (along, []))[1].append(
                read
            )
    before: list[Statement] = []
    panels = []
    for along, reads in wanted.values():
        copy, packed = pack(kernel, reads, along, order)
        if kernel.scheduled.tile_start in packed.free:
            panels.append(packed)
        before.append(Define(packed.buffer, []))
        before += _schedule(copy, machine, packs=False)
    return before, panels


def _is_costly_to_broadcast(read: Load, kernel: Kernel, apart: int) -> bool:
    """Whether a tile would often take a line of it for each step, as in `a.t() @ b`."""
    return apart >= FAR_BYTES // 4 and reuse(read, kernel) >= 8 * LEAST_REUSE


def _work(kernel: Kernel, vectoriser: Vectoriser) -> Expr:
    def count(axes: list[Var]) -> Expr:
        return prod((variable.extent for variable in axes), start=ONE)

    work = count(list(kernel.axes)) * (straight_cost(kernel.roots()) + len(kernel.stores))
    for group in vectoriser.groups:
        outer = [variable for variable in kernel.axes if variable in group.free]
        work = work + count([*outer, *group.axes]) * max(
            group.terms if group.contracts else group.cost, len(group.members)
        )
    # Where an extent varies along an outer axis, its first value stands for the rest.
    return substitute(work, dict.fromkeys(axes_of(work), ZERO))


def parallel_axes(kernel: Kernel) -> int:
    """Threads share the leading axes, down to any that a row's reductions would be repeated for."""
    if kernel.scheduled.work.high < 2 * TASK_WORK:
        return 0
    loops, steps = binders(kernel.roots()), 1
    for depth, variable in enumerate(kernel.axes):
        repeats = depth > 0 and any(x.free.isdisjoint(kernel.axes[depth:]) for x in loops)
        if (
            steps >= _ENOUGH_STEPS
            or repeats
            or variable in kernel.ordered
            or axes_of(variable.extent)
        ):
            return depth
        steps *= max(variable.extent.low // kernel.scheduled.lanes.get(variable, 1), 1)
    return len(kernel.axes)
