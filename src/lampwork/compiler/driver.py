"""Turns a specialised program into a loaded native function."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from lampwork.codegen.abi import ENTRY
from lampwork.codegen.builder import Module
from lampwork.codegen.entry_point import add_entry, generate, timed_statements
from lampwork.codegen.kernels import KernelTable
from lampwork.codegen.target import Target, host_target
from lampwork.compiler.machine_code import compiling
from lampwork.hosts.torch.locations import users_line
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.printer import print_program
from lampwork.ir.loops.program import (
    Assign,
    Define,
    Exit,
    If,
    Kernel,
    Place,
    Program,
    Release,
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
from lampwork.runtime.routines import Routine, bind_routine, constants_for
from lampwork.runtime.variants import Native, timing
from lampwork.runtime.weights.packing import Preparation, Step
from lampwork.system.disk_cache import digest

# Code that runs once, for less work than this, takes longer to optimise than that would save.
_MOST_QUICK_WORK = 10**9
# A statement takes about 5 ns more if it is not optimised, and this much work 500 ns at least.
_LEAST_WORK_FOR_GLUE = 50_000
_MOST_LINES_IN_LABEL = 4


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
    with _lowering(target, program, inputs) as preparation:
        return preparation()


@contextmanager
def _lowering(
    target: Target, program: Program, inputs: Inputs
) -> Iterator[Callable[[], Preparation]]:
    """Meanwhile, other threads compile the preparation."""
    program.parameters = [parameter.symbol for parameter in inputs.parameters]
    program.guards += inputs.geometry.guards
    run_passes(program, target.loop_passes)
    preparation, text = _preparation(program, inputs)
    if not preparation.steps:
        yield lambda: preparation
        return
    with compiling(text, quick=_work(program.preparation) < _MOST_QUICK_WORK) as code:
        yield lambda: preparation._replace(code=code())


def compile_native(program: Program, inputs: Inputs) -> tuple[Routine, Native]:
    target, written = host_target(), {p.symbol for p in written_parameters(program, inputs)}
    with _lowering(target, program, inputs) as finish_preparation:
        generated = generate(program, target, timing.get())
        with compiling(generated.text, glue=[ENTRY] * _only_calls_kernels(program)) as finish:
            preparation = finish_preparation()
            constants = constants_for(preparation, inputs)
            code = finish()._replace(labels=_labels(generated.kernels))
    positions = [n for n, parameter in enumerate(inputs.parameters) if parameter.symbol in written]
    routine = Routine(code, preparation, generated.result_words, _may_be_long(program), positions)
    if program.guards:
        guards = Program(program.parameters, program.guards, [Exit(0, [])])
        routine = routine._replace(conditions=print_program(guards))
    nanoseconds = np.zeros(len(timed_statements(program)), np.int64)
    call = bind_routine(routine, inputs, [*constants, nanoseconds])
    return routine, Native(call, program, generated.text, nanoseconds)


def _labels(kernels: Mapping[str, Kernel]) -> dict[str, str]:
    """Each function's name, with the lines of the user's that were fused into it."""
    labels = {}
    for name, kernel in kernels.items():
        lines = map(users_line, reversed(kernel.sources))
        places = dict.fromkeys(f"{os.path.basename(x.file)}:{x.line}" for x in lines)
        labels[name] = " ".join([name, *[*places][:_MOST_LINES_IN_LABEL]])
    return labels


def _preparation(program: Program, inputs: Inputs) -> tuple[Preparation, str]:
    """With the LLVM text of its code: an entry point for each form of kernel, which takes all its
    operands as constants."""
    numbers = {buffer: n for n, buffer in enumerate(inputs.constants)}
    sizes: dict[int, int] = {}
    steps = []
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
    constants = [numbers[buffer] for buffer in constants_read(program)]
    return Preparation(constants, sizes, steps, None), table.module.text()


def _only_calls_kernels(program: Program) -> bool:
    """Whether the entry point's own time is too small a part of a call for anyone to measure."""
    statements = list(walk(program.body))
    if not all(isinstance(s, (Kernel, Define, Release, Assign, If, Exit)) for s in statements):
        return False
    work = sum(s.scheduled.work.low for s in program.body if isinstance(s, Kernel))
    return work > _LEAST_WORK_FOR_GLUE * len(statements)


def _may_be_long(program: Program) -> bool:
    repeats = any(isinstance(s, (While, Sort)) for s in walk(program.body))
    return repeats or _work(walk(program.body)) > 10 * TASK_WORK


def _work(statements: Iterable[Statement]) -> int:
    return sum(s.scheduled.work.high for s in statements if isinstance(s, Kernel))
