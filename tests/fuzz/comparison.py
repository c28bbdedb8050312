"""Runs a program by a way in and by that way's reference, and says how the two differ."""

import itertools
import os
import re
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from conformance.gradients import gradients_of, tracked
from conformance.verdicts import Kind, Refused, Verdict, agreed, noting_fallbacks
from conformance.ways import WAYS, Runner
from fuzz.reference import Bounded, Rounding, Unjudged
from numpy.lib.array_utils import byte_bounds
from vector_widths import vectors_of

from lampwork.loops.cpu import chunking

ROUNDED_RUNS = 12
# Our error may be this many times the greatest that those runs show.
MARGIN = 4
STATE = ("weight", "level", "last", "calls")


@dataclass
class Seen:
    """All that one call did: facts that must be equal, and numbers that must be near."""

    facts: dict = field(default_factory=dict)
    numbers: dict = field(default_factory=dict)
    error: Exception | None = None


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


def _arguments(call, is_backward):
    return tracked(call.build()) if is_backward else (call.build(), [])


def _observe(program, runner, way, is_backward, mode=nullcontext, uses_numpy=False):
    """A frozen module's state is private, so it shows only in the results."""
    everything, previous = [], ()
    for call in program.calls:
        seen, (args, leaves), gradients = Seen(), _arguments(call, is_backward), []
        args = _to_numpy(args) if uses_numpy else args
        try:
            with mode():
                result = runner.call(*args)
                gradients = gradients_of(result, leaves)
        except Exception as error:
            result, seen.error = (), error
        seen.facts["error"] = seen.error and way.error_type(seen.error)
        values = [*_flatten(args, "argument"), *_flatten(result, "result")]
        values += _flatten(previous, "previous result")
        if program.kind == "module" and way.trains and runner.state is not None:
            values += _flatten([getattr(runner.state, name, None) for name in STATE], "state")
        _record(seen, values)
        # Only their values are promised, and not their layout or whether they share memory.
        for leaf, (path, gradient) in zip(leaves, _gradients_named(gradients), strict=False):
            _record(seen, [(path, torch.zeros(leaf.shape, dtype=leaf.dtype).add_(gradient))])
        everything.append(seen)
        previous = result if way.has_torch else ()  # Another process sends copies.
    return everything


def _gradients_named(gradients):
    return [(f"gradient {n}", 0 if x is None else x) for n, x in enumerate(gradients)]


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
            if key in ours.numbers and (error := _distance(ours.numbers[key], tensor)):
                if any(other.facts.get(key) != theirs.facts[key] for other in others):
                    raise Unjudged("rounding changes its course")
                spread = max((_distance(o.numbers[key], tensor) for o in others), default=0)
                if error > MARGIN * spread:
                    yield f"call {number}, {key}: off by {error:g}; rounding explains {spread:g}"


def _cramped():
    return mock.patch.multiple(chunking, _SLICE_BYTES=16, _FEWEST_ROWS=2)


def _observe_compiled(program, way, is_backward):
    """What lampwork does, how to make the reference, and why any of it was not native."""
    uses_numpy = program.uses_numpy and way in (WAYS["script"], WAYS["freeze"]) and not is_backward

    def example():
        return tuple(_arguments(program.calls[0], is_backward)[0]), {}

    def run():
        ours, new_reference = way.prepare(program.instantiate, example)
        return _observe(program, ours, way, is_backward, uses_numpy=uses_numpy), new_reference

    with vectors_of(program.vector_bytes), _cramped() if program.is_cramped else nullcontext():
        if program.is_recalled:  # Observing a variant, or verifying it, would pass the cache by.
            with mock.patch.dict(os.environ, LAMPWORK_VERIFY="0"):
                run()
                return *run(), []
        with noting_fallbacks() as fallbacks:
            return *run(), fallbacks


def _until_refused(got, want, way):
    """How many calls can be compared, and the refusal that ends them."""
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if ours.error:
            try:
                way.check_errors(ours.error, theirs.error)
            except Refused as refusal:
                return number, Verdict(Kind.REFUSED, str(refusal))
            except AssertionError:
                break
    return len(got), None


def _judge(program, way, is_backward):
    _observe(program, Runner(program.instantiate()), way, is_backward, Bounded)  # Is it too large?
    got, new_reference, fallbacks = _observe_compiled(program, way, is_backward)
    want = _observe(program, new_reference(), way, is_backward)
    count, refusal = _until_refused(got, want, way)
    got, want, runs = got[:count], want[:count], []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        while (found := next(_differences(got, want, runs), "")) and len(runs) < ROUNDED_RUNS:
            mode = partial(Rounding, is_ideal=not runs)
            runs.append(_observe(program, new_reference(), way, is_backward, mode)[:count])
    if found:
        return Verdict(Kind.WRONG, found)
    raised = all(seen.error for seen in want)
    return refusal or (Verdict(Kind.RAISED) if raised else agreed(fallbacks))


def judge(program, way=WAYS["script"], is_backward=False) -> Verdict:
    if program.kind == "frozen" and way is WAYS["script"] and not is_backward:
        way = WAYS["freeze"]
    if way is WAYS["archive"]:
        program = replace(program, is_annotated=True)
    try:
        with torch.set_grad_enabled(is_backward):
            return _judge(program, way, is_backward)
    except Unjudged as reason:
        return Verdict(Kind.NOT_JUDGED, str(reason))


def smaller(program):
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


def reduced(program, smaller, still_fails):
    """The program without the calls, results and statements that the failure does not need."""
    for candidate in smaller(program):
        if still_fails(candidate):
            return reduced(candidate, smaller, still_fails)
    return program
