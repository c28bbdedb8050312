"""Each sample becomes a one-line function. Its values, dtypes, shapes, strides, aliasing, mutation
and errors must be the reference's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import OpInfo

from conformance.jobs import DIRECTIONS, FORWARD, SECOND, Corpus, Job, Trial
from conformance.operators.cases import (
    DTYPES,
    ENTRIES,
    VARIANTS,
    Case,
    attempt,
    cases_of,
    copies_of,
    is_inexact,
    is_plain,
    with_special_values,
)
from conformance.operators.comparison import (
    both_show_bad_data,
    compare,
    eager_disagrees,
    has_no_one_answer,
)
from conformance.operators.gradients import check_gradients
from conformance.verdicts import Kind, Verdict, agreed, noting_fallbacks, torch_alone
from conformance.ways import Way

MOST_SPECIAL = 40  # Of a job's samples, those repeated with special values.


def call_directly(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


# Many entries go through this to be seeded, which `attempt` does for all.
database.wrapper_set_seed = call_directly


@torch.no_grad()
def check_case(
    entry: OpInfo, case: Case, repeats: Callable[[], Iterable[Case]], way: Way
) -> Verdict:
    """The repeats are calls on other data, which are made if the first is native."""
    example = case.earlier or case.tensors
    compiled, new_reference = way.prepare(case.make, lambda: (tuple(copies_of(example)), {}))
    reference = new_reference()

    def check(call: Case) -> Verdict:
        with torch_alone():
            theirs = attempt(reference.call, call.tensors)
        with noting_fallbacks() as fallbacks:
            ours = attempt(compiled.call, call.tensors)
        if call.is_special and both_show_bad_data(entry, call, ours, theirs):
            return agreed(fallbacks)
        if isinstance(ours[1], Exception) or isinstance(theirs[1], Exception):
            way.check_errors(ours[1], theirs[1])
            return Verdict(Kind.RAISED)
        try:
            compare(entry, call, ours, theirs)
        except AssertionError as difference:
            if not (call.is_special and eager_disagrees(entry, call, reference.call, ours, theirs)):
                where = "" if call is case else f"{call.text.removeprefix(case.text)}: "
                raise AssertionError(f"{where}{difference}") from None
        return agreed(fallbacks)

    if case.earlier:
        attempt(compiled.call, case.earlier)
    verdict = check(case)
    # A program that needs torch is interpreted at its first call, and compiled at its second.
    for call in repeats() if verdict.kind is Kind.NATIVE else [case]:
        if not (call.is_special and has_no_one_answer(entry, call)):
            check(call)
    return verdict


def _at_other_lengths(case: Case) -> Iterator[Case]:
    for tensors in case.later:
        yield replace(case, text=f"{case.text} at {tensors[-1].tolist()}", tensors=tensors)


def _trials(job: Job, seed: int) -> Iterator[Trial]:
    entry, dtype = ENTRIES[job.entry], getattr(torch, job.dtype)
    torch.default_generator.manual_seed(seed)
    # Each way takes the samples in another order, so that a run of a few sees more of them.
    for number, case in enumerate(cases_of(entry, dtype, job.variant, f"{job} {seed}")):
        if job.direction == FORWARD:
            repeats = partial(_at_other_lengths, case)
            if number < MOST_SPECIAL and job.variant not in ("resized", "cut"):
                repeats = partial(with_special_values, entry, case, dtype)
            yield Trial(str(case), partial(check_case, entry, case, repeats))
        elif all(map(is_plain, case.tensors)) and any(map(is_inexact, case.tensors)):
            yield Trial(str(case), partial(check_gradients, entry, case, job.direction == SECOND))


def _expand(job: Job, dtypes: Sequence[str], variants: Sequence[str]) -> Iterator[Job]:
    """Gradients are compared in float64 unless asked, so that rounding hides nothing."""
    entry, is_forward = ENTRIES[job.entry], job.direction == FORWARD
    dtypes = DTYPES if "all" in dtypes else dtypes or ["float32" if is_forward else "float64"]
    # An example must be a call that works, so only the ways that need none can be given errors.
    has_errors = is_forward and entry.error_inputs_func and job.way in ("script", "lamp")
    usual = ["plain", "errors"] if has_errors else ["plain"]
    for dtype in dtypes if is_forward or entry.supports_autograd else ():
        is_taken = getattr(torch, dtype) in entry.supported_dtypes("cpu")
        for variant in VARIANTS if "all" in variants else variants or usual:
            if is_taken != (variant == "refused"):
                yield job._replace(dtype=dtype, variant=variant)


CORPUS = Corpus(ENTRIES, _trials, _expand, DIRECTIONS)
