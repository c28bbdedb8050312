"""The traps as a corpus: each observation by a way in must be that of the way's reference."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import traps.cases  # noqa: F401
from conformance.jobs import Corpus, Job, Trial
from conformance.verdicts import NotApplicable, Verdict, agreed, noting_fallbacks, summary
from conformance.ways import Runner, Way
from torch import Tensor, nn
from traps.kit import TRAPS, Call, Compiler, Rules, Scenario

# (rtol, atol) where a trap states none. Python floats are treated as float32.
TOLERANCES = {
    torch.float64: (1e-10, 1e-12),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}


@dataclass(frozen=True)
class Snapshot:
    """A tensor as it was at the moment it was observed."""

    values: Tensor
    facts: dict[str, object]


def freeze(value: Any, rules: Rules) -> Any:
    """Copy an observation, so that nothing done later can change it."""
    if isinstance(value, Tensor):
        facts: dict[str, object] = {
            "dtype": value.dtype,
            "shape": list(value.shape),
            "requires_grad": value.requires_grad,
        }
        if rules.strides:
            facts["strides"] = [
                s for s, size in zip(value.stride(), value.shape, strict=True) if size > 1
            ]
        return Snapshot(value.detach().clone(), facts)
    if isinstance(value, dict):
        return {key: freeze(item, rules) for key, item in value.items()}
    if isinstance(value, list):
        return [freeze(item, rules) for item in value]
    if isinstance(value, tuple):
        return tuple(freeze(item, rules) for item in value)
    return value


def wrong_elements(got: Tensor, want: Tensor, rules: Rules, tol: tuple[float, float]) -> Tensor:
    if not want.is_floating_point():
        return got != want
    rtol, atol = rules.tol or tol
    wrong = ~torch.isclose(got.double(), want.double(), rtol=rtol, atol=atol, equal_nan=True)
    if rules.signed_zero:
        wrong |= (want == 0) & (got.signbit() != want.signbit())
    return wrong


def differences(got: Any, want: Any, rules: Rules, where: str) -> Iterator[str]:
    if type(got) is not type(want):
        names = ["Tensor" if isinstance(v, Snapshot) else type(v).__name__ for v in (got, want)]
        yield f"{where}: type {names[0]}, eager {names[1]}"
    elif isinstance(want, Snapshot):
        for name, fact in want.facts.items():
            if got.facts[name] != fact:
                yield f"{where}: {name} {got.facts[name]}, eager {fact}"
                return
        tol = TOLERANCES.get(want.values.dtype, (0, 0))
        wrong = wrong_elements(got.values, want.values, rules, tol)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            yield (
                f"{where}: {int(wrong.sum())} of {wrong.numel()} values differ, first at "
                f"{list(at)}: {got.values[at].item()}, eager {want.values[at].item()}"
            )
    elif isinstance(want, dict):
        if list(got) != list(want):
            yield f"{where}: keys {list(got)}, eager {list(want)}"
        else:
            for key in want:
                yield from differences(got[key], want[key], rules, f"{where}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        if len(got) != len(want):
            yield f"{where}: length {len(got)}, eager {len(want)}"
        else:
            for index, (a, b) in enumerate(zip(got, want, strict=True)):
                yield from differences(a, b, rules, f"{where}[{index}]")
    elif isinstance(want, float):
        pair = torch.tensor([got, want], dtype=torch.float64)
        if wrong_elements(pair[0], pair[1], rules, TOLERANCES[torch.float32]):
            yield f"{where}: {got}, eager {want}"
    elif got != want:
        yield f"{where}: {got!r}, eager {want!r}"


def observe(run: Scenario, rules: Rules, script: Compiler) -> Iterator[tuple[str, Any]]:
    """It ends with the error, if one escapes from the trap."""
    torch.manual_seed(0)
    try:
        for label, value in run(script):
            yield label, freeze(value, rules)
    except Exception as error:
        yield "escaped", error


def check_trap(name: str, direction: str, way: Way) -> Verdict:
    run, rules = TRAPS[name].runs[direction], TRAPS[name].rules
    references: list[Runner] = []

    def compiled(program: Any, example: Call) -> Runner:
        is_module = isinstance(program, nn.Module)
        with torch.random.fork_rng(devices=[]):
            make = partial(copy.deepcopy, program) if is_module else lambda: program
            ours, new_reference = way.prepare(make, lambda: (example(), {}))
            references.append(reference := new_reference())
        if ours.state is None:
            if rules.needs_state:
                raise NotApplicable("its state is out of reach")
            references[0] = reference._replace(state=None)
        return ours

    with noting_fallbacks() as fallbacks:
        actual = list(observe(run, rules, compiled))
    if not references:
        raise actual[-1][1]
    expected = list(observe(run, rules, lambda program, example: references[0]))
    if expected[-1][0] == "escaped":
        raise NotApplicable(summary(expected[-1][1]))
    for (label, want), (_, got) in zip(expected, actual, strict=True):
        if isinstance(got, Exception) or isinstance(want, Exception):
            way.check_errors(got, want)
        else:
            assert not (found := list(differences(got, want, rules, label))), found
    return agreed(fallbacks)


def _trials(job: Job, seed: int) -> list[Trial]:
    return [Trial(job.entry, partial(check_trap, job.entry, job.direction))]


CORPUS = Corpus(TRAPS, _trials, lambda job, *_: [job] * (job.direction in TRAPS[job.entry].runs))
