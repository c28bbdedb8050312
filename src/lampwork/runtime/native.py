"""Turns a specialised program into a loaded native function."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lampwork.codegen.abi import ALIGNMENT
from lampwork.codegen.driver import generate, timed_statements
from lampwork.codegen.target import Target, host_target
from lampwork.ir.program import Buffer, Kernel, Place, Program, Sort, Update, While, walk, words_of
from lampwork.loops.aliases import Aliases
from lampwork.loops.cost import TASK_WORK
from lampwork.loops.lower import Lowered, lower
from lampwork.loops.vectorise import Machine
from lampwork.ops.trace import Trace
from lampwork.runtime.binding import Host, ScalarParameter, TensorParameter, bind
from lampwork.runtime.inputs import Inputs, Parameter
from lampwork.runtime.jit import load_code
from lampwork.runtime.shapes import apart
from lampwork.runtime.torch_values import to_numpy

timing = ContextVar("timing", default=False)

# Code that runs once, for less work than this, takes longer to optimise than that would save.
_MOST_QUICK_WORK = 10**9


@dataclass(frozen=True)
class Native:
    call: Callable[..., tuple[Any, ...] | None]
    lowered: Lowered
    text: str
    written: list[int]  # The positions of the parameters that it may change.
    nanoseconds: np.ndarray  # So far, in each kernel, if it was compiled while `timing`.


def exposed_constants(program: Program, inputs: Inputs) -> list[Any]:
    """The weights that the program writes or lets out, which therefore are not constants."""
    buffers = []
    for statement in walk(program.body):
        buffers += [word.buffer for word in words_of(statement) if isinstance(word, Place)]
        buffers += [statement.buffer] if isinstance(statement, Update) else []
    return [inputs.constants[buffer] for buffer in buffers if buffer in inputs.constants]


def written_parameters(program: Program, inputs: Inputs) -> list[Parameter]:
    aliases = Aliases(Program(body=program.body))
    groups = {aliases.group(s.buffer) for s in walk(program.body) if isinstance(s, Update)}
    return [
        p
        for p in inputs.parameters
        if isinstance(p.symbol, Buffer) and aliases.group(p.symbol) in groups
    ]


def lower_for(
    target: Target, program: Program, inputs: Inputs, written: list[Parameter]
) -> tuple[Lowered, list[np.ndarray]]:
    """The scheduled program, and the memory of its constants, folded and packed for `target`."""
    program.parameters = [parameter.symbol for parameter in inputs.parameters]
    program.guards += inputs.geometry.guards
    tensors = [symbol for symbol in program.parameters if isinstance(symbol, Buffer)]
    exempt = {frozenset(pair) for pair in inputs.overlapping}
    for a in (parameter.symbol for parameter in written):
        for b in tensors:
            if isinstance(a, Buffer) and a is not b and frozenset((a, b)) not in exempt:
                exempt.add(frozenset((a, b)))
                program.guards.append(apart(a, b))
    with Trace(None, program).active():  # type: ignore[arg-type]
        lowered = lower(program, Machine(target.vector_bytes, target.vector_registers))
    memory = {buffer: to_numpy(tensor) for buffer, tensor in inputs.constants.items()}
    if lowered.preparation is not None:
        _prepare(lowered.preparation, memory, inputs)
    return lowered, [memory[buffer] for buffer in lowered.constants]


def compile_native(program: Program, inputs: Inputs) -> Native:
    target, written = host_target(), written_parameters(program, inputs)
    lowered, constants = lower_for(target, program, inputs, written)
    generated = generate(lowered, target, timing.get())
    nanoseconds = np.zeros(len(timed_statements(lowered)), np.int64)
    constants.append(nanoseconds)
    signature = [
        ScalarParameter(p.symbol.dtype)
        if p.array is None
        else TensorParameter(
            p.array.host,
            p.array.dtype,
            len(p.array.shape),
            p in written,
            inputs.required_grad.get(p.symbol),
        )
        for p in inputs.parameters
    ]
    code = load_code(generated.text)
    call = bind(
        code, signature, constants, generated.result_words, _may_be_long(program), inputs.host
    )
    positions = list(map(inputs.parameters.index, written))
    return Native(call, lowered, generated.text, positions, nanoseconds)


def _prepare(preparation: Lowered, memory: dict[Buffer, np.ndarray], inputs: Inputs) -> None:
    """Fold and pack weights, unless another specialisation has already done the very same."""
    prepared = {} if inputs.weights is None else inputs.weights.prepared
    generated = generate(preparation, host_target())
    made = [buffer for buffer in preparation.constants if buffer not in memory]
    sources = (memory[buffer].ctypes.data for buffer in preparation.constants if buffer in memory)
    key = (generated.text, *sources)
    if key not in prepared:
        blocks = _consecutive([buffer.size.data * buffer.dtype.itemsize for buffer in made])
        memory.update(zip(made, blocks, strict=True))
        constants = [memory[buffer] for buffer in preparation.constants]
        code = load_code(generated.text, quick=_work(preparation.program) < _MOST_QUICK_WORK)
        bind(code, [], constants, generated.result_words, False, Host.NUMPY)()
        prepared[key] = blocks
    memory.update(zip(made, prepared[key], strict=True))


def _consecutive(sizes: list[int]) -> list[np.ndarray]:
    """Aligned blocks in the order of their use, so that prefetching runs on from layer to layer."""
    ends = list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
    memory = np.zeros(ends[-1] + ALIGNMENT, np.uint8)  # The gaps reach exported files too.
    memory = memory[-memory.ctypes.data % ALIGNMENT :]
    return [memory[start:end] for start, end in pairwise(ends)]


def _may_be_long(program: Program) -> bool:
    repeats = any(isinstance(s, (While, Sort)) for s in walk(program.body))
    return repeats or _work(program) > 10 * TASK_WORK


def _work(program: Program) -> int:
    return sum(s.work.high for s in walk(program.body) if isinstance(s, Kernel))
