"""What a pass over the loop program is, how a list of them is run, and those for any target."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from lampwork.ir.loops.printer import print_program
from lampwork.ir.loops.program import Define, Kernel, Program, Release, Statement, Update, walk
from lampwork.ir.loops.verify import InvalidProgram, verify
from lampwork.loops.analysis.assumptions import guarding
from lampwork.loops.forward_stores import forward_stores
from lampwork.loops.fusion.sweep import fuse
from lampwork.loops.growth import grow_in_place
from lampwork.loops.overlaps import guard_overlaps
from lampwork.loops.relayout import relayout
from lampwork.loops.repeats import repeats_set_aside
from lampwork.loops.weights import mark_constants
from lampwork.system.debugging import dumped_passes, is_verifying


class Stage(StrEnum):
    """How far a program has been lowered. Each value names what it then holds."""

    WRITTEN = "definitions and updates"
    FUSED = "kernels with no schedule"
    SCHEDULED = "scheduled kernels"
    PLANNED = "a memory plan"


class Pass(NamedTuple):
    """`run` changes a program in place. It is sound only for one at the stage that it `takes`.

    One that `is_local` turns each kernel into kernels and blank definitions, by looking at nothing
    else. It is not shown the kernels that repeat others.
    """

    name: str
    takes: Stage
    run: Callable[[Program], None]
    is_local: bool = False


# Every target's list starts with these. They leave kernels with no schedule.
COMMON_PASSES = (
    Pass("guard_overlaps", Stage.WRITTEN, guard_overlaps),
    Pass("forward_stores", Stage.WRITTEN, forward_stores),
    Pass("relayout", Stage.WRITTEN, relayout),
    Pass("grow_in_place", Stage.WRITTEN, grow_in_place),
    Pass("mark_constants", Stage.WRITTEN, mark_constants),
    Pass("fuse", Stage.WRITTEN, fuse),
)


def run_passes(program: Program, passes: Iterable[Pass], checks: bool = False) -> dict[str, float]:
    """Returns the seconds that each pass took.

    With `checks`, or under LAMPWORK_VERIFY, it raises InvalidProgram if a pass is given a program
    at another stage than its own, or leaves one that is not well formed.
    """
    wanted, checks = set(dumped_passes()), checks or is_verifying()
    seconds: dict[str, float] = {}
    if checks:
        _verify(program, "before any pass")

    def run_pass(each: Pass) -> None:
        name, takes = each.name, each.takes
        if checks and (others := stages_in(program) - {takes}):
            raise InvalidProgram(f"{name} takes {takes}, but the program has {min(others)}")
        before = print_program(program) if dumps(each) else ""
        start = time.perf_counter()
        each.run(program)
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - start
        if dumps(each):
            _dump(name, before, print_program(program))
        if checks:
            _verify(program, f"after {name}")

    def dumps(each: Pass) -> bool:
        return not wanted.isdisjoint({each.name, "loops", "all"})

    with guarding(program):
        for is_local, group in groupby(passes, lambda each: each.is_local and not dumps(each)):
            with repeats_set_aside(program) if is_local else nullcontext():
                for each in group:
                    run_pass(each)
    if "times" in wanted:
        print(times_text(seconds), file=sys.stderr)
    return seconds


def remaining_passes(program: Program, passes: Sequence[Pass]) -> list[Pass]:
    """Those of a target's passes that take the program's stage or a later one."""
    stages = list(Stage)
    now = min(map(stages.index, stages_in(program)), default=0)
    return [each for each in passes if stages.index(each.takes) >= now]


def times_text(seconds: dict[str, float]) -> str:
    return "\n".join(f"# {spent * 1e3:8.2f} ms  {name}" for name, spent in seconds.items())


def stages_in(program: Program) -> set[Stage]:
    stages = {stage for stage in map(_stage_of, walk(program.body)) if stage is not None}
    return {Stage.PLANNED} if Stage.PLANNED in stages else stages


def _stage_of(statement: Statement) -> Stage | None:
    match statement:
        case Update() | Define(pieces=[_, *_]):
            return Stage.WRITTEN
        case Kernel():
            return Stage.FUSED if statement.schedule is None else Stage.SCHEDULED
        case Release():
            return Stage.PLANNED
    return None


def _dump(name: str, before: str, after: str) -> None:
    if after == before:
        print(f"# {name} changes nothing in\n{before}", file=sys.stderr)
    else:
        print(f"# Before {name}\n{before}\n# After {name}\n{after}", file=sys.stderr)


def _verify(program: Program, when: str) -> None:
    try:
        verify(program)
    except InvalidProgram as error:
        raise InvalidProgram(f"{when}, {error.reason}", error.culprit) from None
