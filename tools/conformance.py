"""Run PyTorch's own operator samples through lampwork, and compare with eager.

Each sample of `op_db` becomes a one-line function that is scripted and called. Its values, dtypes,
shapes, strides, aliasing, mutation and errors must be eager's. An entry counts as native if none of
its samples fell back to torch.
"""

import argparse
import fnmatch
import gc
import itertools
import multiprocessing
import signal
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from conformance_cases import (
    DTYPES,
    ENTRIES,
    VARIANTS,
    Case,
    cases_of,
    with_special_values,
)
from conformance_comparison import attempt, compare, eager_disagrees
from conformance_gradients import run_gradient_case
from conformance_results import Key, Outcome, add_result, operator_page, read_results, statuses
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import OpInfo

import lampwork as lw
from lampwork.dispatch.executor import observed

SECONDS_PER_SAMPLE = 60  # Of processor time, so that a busy machine fails nothing.
MOST_SPECIAL = 40  # Of an entry's samples in one variant, those repeated with special values.
IN_EAGER = "In eager, "
Job = tuple[Key, int | None]  # What to run, and at most how many samples of it.


@dataclass
class Log:
    """A worker names each call first, so that a crash can be placed."""

    pipe: Connection
    fatal: set[str]  # The calls that eager itself does not survive.

    def begin(self, call: str) -> bool:
        self.pipe.send(call)
        signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_SAMPLE)  # It ends the process.
        return call not in self.fatal


def call_directly(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def attempt_observed(compiled: Any, case: Case) -> tuple[Any, list[str]]:
    """An attempt, and why it was not native. `lw.explain` would compile it a second time."""
    if case.earlier:
        attempt(compiled, case.earlier)
    observed.set(variants := [])
    result = attempt(compiled, case.tensors)
    refusals = [variant.refusal for variant in variants if variant.refusal]
    return result, [f"{why.culprit.kind if why.culprit else 'all'}: {why}" for why in refusals]


def run_case(
    entry: OpInfo, case: Case, outcome: Outcome, repeats: Iterable[Case], log: Log
) -> None:
    try:
        compiled = lw.script(case.function)
    except lw.CompileError as refusal:
        outcome.reasons[f"refused: {str(refusal).splitlines()[0]}"] += 1
        return
    for call in itertools.chain([case], repeats):
        if not log.begin(f"{IN_EAGER}{call}"):
            return
        theirs = attempt(call.function, call.tensors)
        log.begin(str(call))
        ours, fallbacks = copy_context().run(attempt_observed, compiled, call)
        try:
            compare(entry, call, ours, theirs)
        except AssertionError as difference:
            if not (call.is_special and eager_disagrees(entry, call, ours, theirs)):
                outcome.failures.append(f"{call}: {textwrap.shorten(str(difference), 400)}")
                return
        if call is not case:
            outcome.special_calls += call.is_special
        elif isinstance(theirs[1], Exception):
            return
        elif fallbacks:
            outcome.reasons[fallbacks[0]] += 1
            return
        else:
            outcome.native += 1


def run_jobs(jobs: list[Job], options: Any, log: Log) -> None:
    """Runs in a process of its own."""
    for (name, dtype_name, variant), cap in jobs:
        entry, dtype, outcome = ENTRIES[name], getattr(torch, dtype_name), Outcome(cap=cap)
        torch.default_generator.manual_seed(options.seed)
        for case in itertools.islice(cases_of(entry, dtype, variant, options.seed), cap):
            log.begin(str(case))
            outcome.calls += 1
            if options.gradients:
                run_gradient_case(entry, case, outcome, options.gradients)
            else:
                repeats: Iterable[Case] = (
                    replace(case, text=f"{case.text} at {tensors[-1].tolist()}", tensors=tensors)
                    for tensors in case.later
                )
                if outcome.calls <= MOST_SPECIAL and variant not in ("resized", "cut"):
                    repeats = with_special_values(entry, case, dtype)
                run_case(entry, case, outcome, repeats, log)
        log.pipe.send(outcome)


def outcomes_of(jobs: list[Job], options: Any) -> Iterator[Outcome]:
    """One for each job. After a crash, a new worker goes on."""
    context = multiprocessing.get_context("fork")
    done, fatal = 0, set[str]()
    while done < len(jobs):
        reader, writer = context.Pipe(duplex=False)
        work = (jobs[done:], options, Log(writer, fatal))
        worker = context.Process(target=run_jobs, args=work, daemon=True)
        worker.start()
        writer.close()
        doing = "making its samples"
        with suppress(EOFError):
            while done < len(jobs):
                if isinstance(doing := reader.recv(), Outcome):
                    yield doing
                    done, doing = done + 1, "making its samples"
        if doing.startswith(IN_EAGER):
            fatal.add(doing)
        elif done < len(jobs):
            yield Outcome(failures=[f"{doing}: crashed or hung"])
            done += 1
        worker.kill()
        worker.join()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="entries, as shell patterns")
    add("--dtypes", nargs="+", choices=(*DTYPES, "all"), default=["float32"])
    add("--variants", nargs="+", choices=(*VARIANTS, "all"), default=["plain", "errors"])
    add("--samples", type=int, help="at most this many of each, at random")
    add("--seed", type=int, default=0, help="chooses the samples")
    add("--results", type=Path, help="keep results here, and skip those right unless named")
    add("--write", type=Path, help="write the operator table to this file")
    add("--gradients", type=int, choices=(1, 2), help="compare those of this order")
    add("--verbose", action="store_true", help="list every failure and fallback")
    options = parser.parse_args()
    options.dtypes = DTYPES if "all" in options.dtypes else options.dtypes
    options.variants = list(VARIANTS) if "all" in options.variants else options.variants
    return options


def jobs_for(options: Any, results: dict[Key, Outcome]) -> Iterator[Job]:
    known = statuses(results, "float32", ["plain"])
    for key in itertools.product(ENTRIES, options.dtypes, options.variants):
        name, dtype, variant = key
        is_taken = getattr(torch, dtype) in ENTRIES[name].supported_dtypes("cpu")
        if options.names:
            is_wanted = any(fnmatch.fnmatchcase(name, pattern) for pattern in options.names)
        else:
            is_wanted = key not in results or bool(results[key].failures)
        if is_wanted and is_taken != (variant == "refused"):
            yield key, 1 if options.samples and known.get(name) == "falls back" else options.samples


def main() -> int:
    options = parse_options()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    # Many entries go through this to be seeded, which `attempt` does for all.
    database.wrapper_set_seed = call_directly
    gc.freeze()  # Or else each full collection walks the whole database.
    results = read_results(options.results) if options.results else {}
    jobs = list(jobs_for(options, results))
    for (key, _), outcome in zip(jobs, outcomes_of(jobs, options), strict=True):
        results[key] = outcome
        if options.results:
            add_result(options.results, key, outcome)
        if outcome.failures or (options.verbose and outcome.reasons):
            print("{} ({}, {}):".format(*key), f"{outcome.status}, {outcome.native} native")
            details = [*outcome.failures, *(f"{n} x {why}" for why, n in outcome.reasons.items())]
            shown = details if options.verbose else outcome.failures[:2]
            print(textwrap.indent("\n".join(shown), "    "), flush=True)
    for dtype in options.dtypes:
        counts = Counter(statuses(results, dtype, options.variants).values())
        print(f"{dtype}: {counts.total()} entries;", *(f"{n} {s}." for s, n in counts.items()))
    if options.write:
        options.write.write_text(operator_page(results))
    return int(any(outcome.failures for outcome in results.values()))


if __name__ == "__main__":
    sys.exit(main())
