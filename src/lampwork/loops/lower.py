"""The steps from a specialised program to scheduled kernels, in order."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.loops.buffers import Buffer, Origin
from lampwork.ir.loops.program import Define, Exit, Program, buffers_read, walk
from lampwork.loops.aliases import Aliases
from lampwork.loops.chunking import chunk_chains
from lampwork.loops.forward_stores import forward_stores
from lampwork.loops.fusion import Sweep
from lampwork.loops.half_products import convert_half_operands
from lampwork.loops.invariants import hoist_packing
from lampwork.loops.memory import MemoryPlan, plan_memory
from lampwork.loops.relayout import relayout
from lampwork.loops.schedule import schedule
from lampwork.loops.vectorise import Machine
from lampwork.loops.weights import constant_buffers, take_constant_kernels
from lampwork.loops.winograd import filter_minimally


@dataclass
class Lowered:
    program: Program
    aliases: Aliases
    plan: MemoryPlan
    constants: list[Buffer]  # In the order that the entry point takes them.
    # Run once beforehand, to fill the constants that are computed from weights.
    preparation: Lowered | None = None


def lower(program: Program, machine: Machine) -> Lowered:
    """Needs an active trace, to which it may add guards."""
    aliases = Aliases(program)
    body = forward_stores(program.body, aliases)
    relayout(body)
    constant = constant_buffers(body)
    body = Sweep(aliases, constant).run(body)
    body = filter_minimally(body, machine, constant)
    body = convert_half_operands(body, machine, constant)
    body = chunk_chains(body, constant)
    program.body = body = hoist_packing(schedule(body, machine, constant), aliases)
    once = take_constant_kernels(body, constant)
    kept = constant.intersection(buffer for s in walk(body) for buffer in buffers_read(s))
    for buffer in kept:
        buffer.origin = Origin.CONSTANT
    lowered = _finish(program, aliases)
    if kept:
        once = [s for s in once if not (isinstance(s, Define) and s.buffer in kept)]
        lowered.preparation = _finish(Program(body=[*once, Exit(0, [])]), aliases)
        sources = [b for b in lowered.preparation.constants if b not in kept]
        lowered.preparation.constants = [*sources, *(b for b in lowered.constants if b in kept)]
    return lowered


def _finish(program: Program, aliases: Aliases) -> Lowered:
    used = (buffer for statement in walk(program.body) for buffer in buffers_read(statement))
    constants = list(dict.fromkeys(b for b in used if b.origin is Origin.CONSTANT))
    return Lowered(program, aliases, plan_memory(program.body), constants)
