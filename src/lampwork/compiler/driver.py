"""Turns a specialised program into a loaded native function."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lampwork.codegen.builder import Module
from lampwork.codegen.entry_point import add_entry, generate, timed_statements
from lampwork.codegen.kernels import KernelTable
from lampwork.codegen.target import Target, host_target
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.printer import print_program
from lampwork.ir.loops.program import (
    Exit,
    Kernel,
    Place,
    Program,
    Sort,
    Statement,
    Update,
    While,
    buffers_written,
    constants_read,
    walk,
    words_of,
)
from lampwork.loops.analysis.aliases import written_arguments
from lampwork.loops.analysis.cost import TASK_WORK
from lampwork.loops.pipeline import run_passes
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


def lower_for(target: Target, program: Program, inputs: Inputs) -> Preparation:
    """Lower the program in place. Returns how to fold and pack its constants for `target`."""
    program.parameters = [parameter.symbol for parameter in inputs.parameters]
    program.guards += inputs.geometry.guards
    run_passes(program, target.loop_passes)
    return _preparation(program, inputs)


def compile_native(program: Program, inputs: Inputs) -> tuple[Routine, Native]:
    target, written = host_target(), {p.symbol for p in written_parameters(program, inputs)}
    preparation = lower_for(target, program, inputs)
    generated = generate(program, target, timing.get())
    code = compile_text(generated.text)
    positions = [n for n, parameter in enumerate(inputs.parameters) if parameter.symbol in written]
    routine = Routine(code, preparation, generated.result_words, _may_be_long(program), positions)
    if program.guards:
        guards = Program(program.parameters, program.guards, [Exit(0, [])])
        routine = routine._replace(conditions=print_program(guards))
    nanoseconds = np.zeros(len(timed_statements(program)), np.int64)
    call = load_routine(routine, inputs, nanoseconds)
    return routine, Native(call, program, generated.text, nanoseconds)


def _preparation(program: Program, inputs: Inputs) -> Preparation:
    """An entry point for each form of kernel, which takes all its operands as constants."""
    numbers = {buffer: n for n, buffer in enumerate(inputs.constants)}
    sizes: dict[int, int] = {}
    steps, code = [], None
    table = KernelTable(Module(), host_target())
    entries: dict[object, tuple[str, bytes]] = {}
    for kernel in program.preparation:
        for buffer in buffers_written(kernel):
            number = numbers.setdefault(buffer, len(numbers))
            sizes[number] = buffer.size.integer * buffer.dtype.itemsize
        form, things = table.outlines.of(kernel)
        operands = [x for x in things if isinstance(x, Buffer) and x in numbers]
        if form not in entries:
            entries[form] = f"step{len(entries)}", digest(repr(form.key))
            add_entry(table, entries[form][0], Program(body=[kernel, Exit(0, [])]), operands)
        written = [numbers[buffer] for buffer in buffers_written(kernel)]
        steps.append(Step(*entries[form], [numbers[x] for x in operands], written))
    if steps:
        is_quick = _work(program.preparation) < _MOST_QUICK_WORK
        code = compile_text(table.module.text(), quick=is_quick)
    return Preparation([numbers[buffer] for buffer in constants_read(program)], sizes, steps, code)


def _may_be_long(program: Program) -> bool:
    repeats = any(isinstance(s, (While, Sort)) for s in walk(program.body))
    return repeats or _work(walk(program.body)) > 10 * TASK_WORK


def _work(statements: Iterable[Statement]) -> int:
    return sum(s.scheduled.work.high for s in statements if isinstance(s, Kernel))
