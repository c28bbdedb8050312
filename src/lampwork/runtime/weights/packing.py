"""Folds and packs weights, a kernel at a time, so that little more than the result is in memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lampwork.codegen.abi import ALIGNMENT
from lampwork.runtime.arrays import describe
from lampwork.runtime.native.binding import Host, bind
from lampwork.runtime.native.jit import ObjectCode, link
from lampwork.runtime.native.support import support_library
from lampwork.runtime.weights.ownership import PrivateWeights
from lampwork.system.disk_cache import digest

# The system maps at least this much of a file at one fault.
_SMALL_BYTES = 64 << 10


class Step(NamedTuple):
    """One kernel. Steps of equal `form` do the same to their operands, whoever compiled them."""

    entry: str
    form: bytes
    operands: list[int]
    written: list[int]


class Preparation(NamedTuple):
    """How to make a program's constants. Memory is numbered: the weights, then what steps write."""

    constants: list[int]  # In the order that the program takes them.
    sizes: dict[int, int]  # In bytes, of what steps write.
    steps: list[Step]
    code: ObjectCode | None


def prepare(
    preparation: Preparation, sources: Sequence[np.ndarray], weights: PrivateWeights
) -> list[np.ndarray]:
    """The program's constants. Those that another variant has made already are shared with it."""
    shared = weights.prepared
    recipes, memory = _recipes(preparation.steps, sources), dict(enumerate(sources))
    made = [number for number in preparation.constants if number in preparation.sizes]
    memory |= {n: block for n in made if (block := shared.get(recipes[n])) is not None}
    # One program may pack a weight twice alike, as for a prompt and for each later token.
    firsts = {recipes[number]: number for number in reversed(made)}
    if missing := [n for n in made if n not in memory and firsts[recipes[n]] == n]:
        steps = _steps_for(missing, preparation.steps, set(memory))
        memory.update(zip(missing, _blocks([preparation.sizes[n] for n in missing]), strict=True))
        _run(preparation, steps, dict(memory), weights)
        shared.update({recipes[number]: memory[number] for number in missing})
    memory |= {number: memory[firsts[recipes[number]]] for number in made}
    for number in preparation.constants:
        if number < len(sources) and weights.pages:
            memory[number] = _resident(sources[number], weights)
    for source in sources:
        # Held so that no other memory takes its address.
        weights.sources[source.ctypes.data] = source
        # Once more, since the system maps a page's neighbours along with it.
        _release(source, weights)
    return [memory[number] for number in preparation.constants]


def _resident(source: np.ndarray, weights: PrivateWeights) -> np.ndarray:
    """A copy of a small weight, which in its file would keep its large neighbours in memory."""
    if source.nbytes > _SMALL_BYTES or not source.flags.c_contiguous:
        return source
    return weights.prepared.setdefault((source.ctypes.data, source.nbytes), source.copy())


def _recipes(steps: Sequence[Step], sources: Sequence[np.ndarray]) -> dict[int, Hashable]:
    """For each piece of memory, all that decides what it ends up holding."""
    recipes: dict[int, Hashable] = {n: source.ctypes.data for n, source in enumerate(sources)}
    mode = support_library().float_mode()
    for step in steps:
        operands = [recipes.get(number) for number in step.operands]
        recipe = digest((step.form, mode, operands))
        recipes |= {number: (recipe, step.operands.index(number)) for number in step.written}
    return recipes


def _steps_for(wanted: Sequence[int], steps: Sequence[Step], present: set[int]) -> list[Step]:
    needed, chosen = set(wanted), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.written):
            needed.update(number for number in step.operands if number not in present)
            chosen.append(step)
    return chosen[::-1]


def _run(
    preparation: Preparation,
    steps: Sequence[Step],
    memory: dict[int, np.ndarray],
    weights: PrivateWeights,
) -> None:
    assert preparation.code is not None
    code = link(preparation.code)
    last_uses = {number: step for step in steps for number in step.operands}
    for step in steps:
        for number in step.operands:
            if number not in memory:
                (memory[number],) = _blocks([preparation.sizes[number]])
        bind(code, [], [memory[n] for n in step.operands], 1, False, Host.NUMPY, step.entry)()
        for number in step.operands:
            if number not in preparation.sizes:
                _release(memory[number], weights)
            if last_uses[number] is step:
                del memory[number]


def _release(source: np.ndarray, weights: PrivateWeights) -> None:
    """A constant has never been written, so its file still holds it."""
    if weights.pages and (array := describe(source)):
        weights.pages.release(array.span)


def _blocks(sizes: Sequence[int]) -> list[np.ndarray]:
    """Aligned and in the order of their use, so that prefetching runs on from layer to layer."""
    ends = list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
    memory = np.zeros(ends[-1] + ALIGNMENT, np.uint8)  # The gaps reach exported files too.
    memory = memory[-memory.ctypes.data % ALIGNMENT :]
    return [memory[start:end] for start, end in pairwise(ends)]
