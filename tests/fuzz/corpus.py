"""The kinds of random program, as a corpus. A failure is printed reduced, with its seed."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import NamedTuple

from conformance.jobs import BACKWARD, Corpus, Job, Trial
from conformance.verdicts import Kind, Verdict, verdict_of
from conformance.ways import WAYS, Way
from fuzz import comparison, containers, layouts, programs, state
from fuzz.comparison import reduced


class Family(NamedTuple):
    write_program: Callable
    judge: Callable
    smaller: Callable = lambda program: ()  # The programs that lack one part of this one.
    ways: tuple[str, ...] = tuple(WAYS)
    has_gradients: bool = True


def _of_tensors(mix: programs.Mix) -> Family:
    return Family(partial(programs.write_program, mix=mix), comparison.judge, comparison.smaller)


FAMILIES = {
    "tensors": _of_tensors(programs.USUAL),
    "shifting": _of_tensors(programs.SHIFTING),
    "branching": _of_tensors(programs.BRANCHING),
    # An exported program shares some of its module's state and copies the rest, as torch decides.
    "state": Family(
        state.write_program,
        state.judge,
        state.smaller,
        tuple(way for way in WAYS if way not in ("export", "core-aten")),
    ),
    # The other ways cannot be given the caller's own lists and objects to change.
    "containers": Family(
        containers.write_program,
        containers.judge,
        comparison.smaller,
        ("script", "trace", "freeze", "lamp", "traced-lamp", "backend"),
        has_gradients=False,
    ),
    "layouts": Family(layouts.write_program, layouts.judge, ways=("script",), has_gradients=False),
}


def check_program(family: Family, program: object, is_backward: bool, way: Way) -> Verdict:
    def judged(program: object, way: Way = way) -> Verdict:
        return verdict_of(lambda: family.judge(program, way, is_backward))

    def cause(verdict: Verdict) -> tuple:
        """Taking a line out may break a program otherwise, which must not pass for the fault."""
        return verdict.kind, not verdict.reason.startswith("call") and verdict.reason[:30]

    verdict = judged(program)
    if verdict.kind is not Kind.WRONG:
        return verdict
    if way.control and judged(program, way.control).kind is Kind.WRONG:
        return verdict  # It is torch's fault, and not worth reducing.
    smallest = reduced(program, family.smaller, lambda p: cause(judged(p)) == cause(verdict))
    return Verdict(Kind.WRONG, f"{judged(smallest).reason}\n{smallest}")


def _trials(job: Job, first: int) -> Iterator[Trial]:
    family = FAMILIES[job.entry]
    for seed in itertools.count(first):
        program = family.write_program(Random(f"{job.way} {job.direction} {seed}"))
        check = partial(check_program, family, program, job.direction == BACKWARD)
        yield Trial(f"--seed {seed}", check)


def _expand(job: Job, *_: object) -> list[Job]:
    family = FAMILIES[job.entry]
    return [job] * (job.way in family.ways and (family.has_gradients or job.direction != BACKWARD))


CORPUS = Corpus(FAMILIES, _trials, _expand, usual_samples=100)
