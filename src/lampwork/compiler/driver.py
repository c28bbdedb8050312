"""Turns a specialised program into a loaded native function."""

from __future__ import annotations

import numpy as np

from lampwork.codegen.builder import Module
from lampwork.codegen.entry_point import add_entry, generate, timed_statements
from lampwork.codegen.kernel_keys import Outline
from lampwork.codegen.kernels import KernelTable
from lampwork.codegen.target import Target, host_target
from lampwork.ir.loops.buffers import Buffer, Origin
from lampwork.ir.loops.program import (
    Exit,
    Kernel,
    Place,
    Program,
    Sort,
    Update,
    While,
    buffers_written,
    walk,
    words_of,
)
from lampwork.loops.aliases import written_arguments
from lampwork.loops.cost import TASK_WORK
from lampwork.loops.lower import Lowered, lower
from lampwork.loops.memory import MemoryPlan
from lampwork.loops.overlaps import guard_overlaps
from lampwork.loops.vectorise import Machine
from lampwork.ops.symbolic.emission import Trace
from lampwork.runtime.guards.arguments import Parameter
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.native.jit import compile_text
from lampwork.runtime.routines import Routine, load_routine
from lampwork.runtime.variants import Native, timing
from lampwork.runtime.weights.packing import Preparation, Step
from lampwork.system.disk_cache import digest

# Code that runs once, for less work than this, takes longer to optimise than that would save.
_MOST_QUICK_WORK = 10**9


def exposed_buffers(program: Program, inputs: Inputs) -> list[Buffer]:
    """The weights that the program writes or lets out, which therefore are not constants."""
    buffers = []
    for statement in walk(program.body):
        buffers += [word.buffer for word in words_of(statement) if isinstance(word, Place)]
        buffers += [statement.buffer] if isinstance(statement, Update) else []
    return [buffer for buffer in dict.fromkeys(buffers) if buffer in inputs.constants]


def written_parameters(program: Program, inputs: Inputs) -> list[Parameter]:
    symbols = [parameter.symbol for parameter in inputs.parameters]
    written = set(written_arguments(Program(symbols, body=program.body)))
    return [parameter for parameter in inputs.parameters if parameter.symbol in written]


def lower_for(target: Target, program: Program, inputs: Inputs) -> tuple[Lowered, Preparation]:
    """The scheduled program, and how to fold and pack its constants for `target`."""
    program.parameters = [parameter.symbol for parameter in inputs.parameters]
    program.guards += inputs.geometry.guards
    guard_overlaps(program)
    with Trace(None, program).active():  # type: ignore[arg-type]
        machine = Machine(target.vector_bytes, target.vector_registers, target.multiplies_bfloat16)
        lowered = lower(program, machine)
    return lowered, _preparation(lowered, inputs)


def compile_native(program: Program, inputs: Inputs) -> tuple[Routine, Native]:
    target, written = host_target(), written_parameters(program, inputs)
    lowered, preparation = lower_for(target, program, inputs)
    generated = generate(lowered, target, timing.get())
    code, positions = compile_text(generated.text), [*map(inputs.parameters.index, written)]
    routine = Routine(code, preparation, generated.result_words, _may_be_long(program), positions)
    nanoseconds = np.zeros(len(timed_statements(lowered)), np.int64)
    call = load_routine(routine, inputs, nanoseconds)
    return routine, Native(call, lowered, generated.text, nanoseconds)


def _preparation(lowered: Lowered, inputs: Inputs) -> Preparation:
    """An entry point for each form of kernel, which takes all its operands as constants."""
    numbers = {buffer: n for n, buffer in enumerate(inputs.constants)}
    sizes: dict[int, int] = {}
    steps, code = [], None
    if (once := lowered.preparation) is not None:
        table = KernelTable(Module(), host_target())
        entries: dict[object, tuple[str, bytes]] = {}
        for kernel in (s for s in once.program.body if isinstance(s, Kernel)):
            for buffer in buffers_written(kernel):
                buffer.origin = Origin.CONSTANT
                number = numbers.setdefault(buffer, len(numbers))
                sizes[number] = buffer.size.integer * buffer.dtype.itemsize
            outline = Outline(kernel)
            operands = [x for x in outline.numbers if isinstance(x, Buffer) and x in numbers]
            if outline.key not in entries:
                entries[outline.key] = f"step{len(entries)}", digest(repr(outline.key))
                alone = Lowered(
                    Program(body=[kernel, Exit(0, [])]), once.aliases, MemoryPlan(), operands
                )
                add_entry(table, entries[outline.key][0], alone)
            written = [numbers[buffer] for buffer in buffers_written(kernel)]
            steps.append(Step(*entries[outline.key], [numbers[x] for x in operands], written))
        code = compile_text(table.module.text(), quick=_work(once.program) < _MOST_QUICK_WORK)
    return Preparation([numbers[buffer] for buffer in lowered.constants], sizes, steps, code)


def _may_be_long(program: Program) -> bool:
    repeats = any(isinstance(s, (While, Sort)) for s in walk(program.body))
    return repeats or _work(program) > 10 * TASK_WORK


def _work(program: Program) -> int:
    return sum(s.work.high for s in walk(program.body) if isinstance(s, Kernel))
