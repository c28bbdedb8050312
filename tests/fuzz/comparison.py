"""Runs a program in eager and compiled, and says how the two differ."""

import itertools
import os
import re
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from fuzz.reference import Bounded, Rounding, Unjudged
from numpy.lib.array_utils import byte_bounds
from vector_widths import vectors_of

import lampwork as lw
from lampwork.dispatch.executor import observed
from lampwork.loops import chunking

ROUNDED_RUNS = 12
# Our error may be this many times the greatest that those runs show.
MARGIN = 4


@dataclass
class Seen:
    """All that one call did: facts that must be equal, and numbers that must be near."""

    facts: dict = field(default_factory=dict)
    numbers: dict = field(default_factory=dict)
    error: Exception | None = None


@dataclass
class Verdict:
    difference: str = ""
    unjudged: str = ""
    fallbacks: list = field(default_factory=list)
    raised: bool = False


def _flatten(value, path):
    if isinstance(value, (list, tuple)):
        yield path, f"a {type(value).__name__} of {len(value)}"
        for position, item in enumerate(value):
            yield from _flatten(item, f"{path}[{position}]")
    else:
        yield path, value


def _as_array(x):
    """The same memory. NumPy has no bfloat16, but here only the layout matters."""
    if isinstance(x, np.ndarray):
        return x
    return (x.detach().view(torch.int16) if x.dtype is torch.bfloat16 else x.detach()).numpy()


def _record(seen, values):
    arrays = {}
    for path, value in values:
        if isinstance(value, (torch.Tensor, np.ndarray)):
            array = _as_array(value)
            tensor = torch.from_numpy(array.copy()) if value is array else value.detach().clone()
            steps = [
                step for size, step in zip(array.shape, array.strides, strict=True) if size > 1
            ]
            seen.facts[path] = tensor.dtype, tuple(tensor.shape)
            seen.facts[f"strides of {path}"] = steps if array.size else None
            seen.numbers[path] = tensor
            if array.size:
                arrays[path] = value, byte_bounds(array)
        elif type(value) is float:
            seen.facts[path] = float
            seen.numbers[path] = torch.tensor(value, dtype=torch.float64)
        else:
            seen.facts[path] = type(value), value
    for (p, (a, span)), (q, (b, other)) in itertools.combinations(arrays.items(), 2):
        meet = span[0] < other[1] and other[0] < span[1]
        seen.facts[f"distance from {p} to {q}"] = other[0] - span[0] if meet else None
        if p.startswith("argument") and isinstance(a, torch.Tensor):
            seen.facts[f"{p} is {q}"] = a is b


def _to_numpy(args):
    arrays = {id(x): x.numpy() for x in args if isinstance(x, torch.Tensor)}
    return [arrays.get(id(x), x) for x in args]


def _observe(program, target, mode=nullcontext, uses_numpy=False):
    """A frozen module's state is private, so it shows only in the results."""
    everything, previous = [], ()
    for call in program.calls:
        seen, args = Seen(), _to_numpy(call.build()) if uses_numpy else call.build()
        try:
            with mode():
                result = target(*args)
        except Exception as error:
            result, seen.error = (), error
        seen.facts["error"] = seen.error and type(seen.error)
        values = [*_flatten(args, "argument"), *_flatten(result, "result")]
        values += _flatten(previous, "previous result")
        if program.kind == "module":
            values += _flatten([target.weight, target.level, target.last, target.calls], "state")
        _record(seen, values)
        everything.append(seen)
        previous = result
    return everything


def _distance(a, b):
    """The greatest difference of two elements; infinite unless both are finite or alike."""
    differs = (a != b) & ~(a.isnan() & b.isnan())
    if not differs.any():
        return 0.0
    gaps = (a[differs].double() - b[differs].double()).abs().nan_to_num(torch.inf, torch.inf)
    return max(gaps.max().item(), 0 if a.is_floating_point() else 1)


def _differences(got, want, rounded):
    for number, (ours, theirs, *others) in enumerate(zip(got, want, *rounded, strict=True)):
        for key, fact in theirs.facts.items():
            if ours.facts.get(key, fact) != fact:
                if any(other.facts != theirs.facts for other in others):
                    raise Unjudged("rounding changes its course")
                cause = f" ({ours.error or theirs.error})" if key == "error" else ""
                yield f"call {number}, {key}: {ours.facts[key]}, but eager has {fact}{cause}"
        for key, tensor in theirs.numbers.items():
            if error := _distance(ours.numbers[key], tensor):
                if any(other.facts.get(key) != theirs.facts[key] for other in others):
                    raise Unjudged("rounding changes its course")
                spread = max((_distance(o.numbers[key], tensor) for o in others), default=0)
                if error > MARGIN * spread:
                    yield f"call {number}, {key}: off by {error:g}; rounding explains {spread:g}"


def _cramped():
    return mock.patch.multiple(chunking, _SLICE_BYTES=16, _FEWEST_ROWS=2)


def _observe_compiled(program, variants):
    def run():
        compiled = (lw.freeze if program.kind == "frozen" else lw.script)(program.instantiate())
        return _observe(program, compiled, uses_numpy=program.uses_numpy)

    with vectors_of(program.vector_bytes), _cramped() if program.is_cramped else nullcontext():
        if program.is_recalled:  # Observing a variant, or verifying it, would pass the cache by.
            with mock.patch.dict(os.environ, LAMPWORK_VERIFY="0"):
                run()
                return run()
        token = observed.set(variants)
        try:
            return run()
        finally:
            observed.reset(token)


@torch.no_grad()
def judge(program) -> Verdict:
    verdict = Verdict()
    try:
        want = _observe(program, program.instantiate(), Bounded)
        verdict.raised = all(seen.error for seen in want)
        got = _observe_compiled(program, variants := [])
        refusals = [variant.refusal for variant in variants if variant.refusal]
        verdict.fallbacks = sorted({f"{r.culprit and r.culprit.kind}: {r}" for r in refusals})
        runs = []
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            while (found := next(_differences(got, want, runs), "")) and len(runs) < ROUNDED_RUNS:
                mode = partial(Rounding, is_ideal=not runs)
                runs.append(_observe(program, program.instantiate(), mode))
        verdict.difference = found
    except Unjudged as reason:
        verdict.unjudged = str(reason)
    return verdict


def _smaller(program):
    lines = program.lines
    for position in range(1, len(program.calls)):
        yield replace(program, calls=program.calls[:position] + program.calls[position + 1 :])
    if len(program.calls) > 1 and program.kind == "function":
        yield replace(program, calls=program.calls[1:])
    results = lines[-1].removeprefix("return ").rstrip(",").split(", ")
    for position in range(len(results) if len(results) > 1 else 0):
        kept = results[:position] + results[position + 1 :]
        yield replace(program, lines=(*lines[:-1], f"return {', '.join(kept)},"))
    depths = [len(line) - len(line.lstrip()) for line in lines]
    for start in reversed(range(len(lines) - 1)):
        end = next(n for n in range(start + 1, len(lines)) if depths[n] <= depths[start])
        if not re.fullmatch(r" *i\d+ \+= 1", lines[start]):  # Its loop would never end.
            yield replace(program, lines=lines[:start] + lines[end:])


def reduced(program, still_fails):
    """The program without the calls, results and statements that the failure does not need."""
    for smaller in _smaller(program):
        try:
            fails = still_fails(smaller)
        except (SyntaxError, lw.CompileError):
            continue
        if fails:
            return reduced(smaller, still_fails)
    return program
