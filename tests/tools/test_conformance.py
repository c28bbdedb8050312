"""A small seeded sample of the matrix that `make conformance` runs whole, and its judges."""

from dataclasses import replace
from itertools import islice
from random import Random

import pytest
import torch
from conformance.corpora import CORPORA, corpus_named, jobs_of
from conformance.jobs import FORWARD, Job, Trial
from conformance.operators.cases import Case
from conformance.operators.rounding import is_rounding
from conformance.results import Outcome, add_result, read_results
from conformance.verdicts import Kind
from conformance.ways import WAYS, Runner

pytestmark = pytest.mark.filterwarnings("ignore")

JOBS = {"op_db": 3, "module_db": 1, "traps": 1, "fuzzer": 1}  # For each way.
RIGHT = {Kind.NATIVE, Kind.FELL_BACK}


def first_trial(job: Job) -> Trial | None:
    return next(iter(corpus_named(job.corpus).trials(job, 0)), None)


@pytest.mark.parametrize("way", WAYS)
def test_a_sample_of_every_corpus_is_right(way):
    kinds = set()
    for corpus in CORPORA:
        for job in Random(way).sample(list(jobs_of([corpus], [way])), JOBS[corpus]):
            if trial := first_trial(job):
                verdict = trial.run(way)
                assert verdict.kind is not Kind.WRONG, f"{job}, {trial.label}: {verdict.reason}"
                kinds.add(verdict.kind)
    assert kinds & RIGHT


@pytest.mark.parametrize(
    "job",
    [
        Job("op_db", "nn.functional.softplus", "script", FORWARD, "float32", "plain"),
        Job("op_db", "nn.functional.softplus", "script", "backward", "float64", "plain"),
        Job("module_db", "nn.Softplus", "script", FORWARD),
        Job("traps", "equal_expressions_stay_separate_tensors", "script", FORWARD),
        Job("fuzzer", "state", "script", FORWARD),
    ],
    ids=str,
)
def test_an_answer_that_is_slightly_off_is_noticed(job, monkeypatch):
    def off(result):
        return tuple(map(off, result)) if isinstance(result, tuple) else result * 1.01

    def prepare(make, example):
        ours, new_reference = right.prepare(make, example)
        return Runner(lambda *args: off(ours.call(*args)), ours.state), new_reference

    right = WAYS["script"]
    monkeypatch.setitem(WAYS, "script", replace(right, prepare=prepare))
    trials = islice(corpus_named(job.corpus).trials(job, 0), 3)  # A sample may be empty.
    assert any(trial.run("script").kind is Kind.WRONG for trial in trials)


def test_cancellation_excuses_an_error_and_a_step_does_not():
    def excuses(function, x, error):
        expected = function(x.double()).float()
        return is_rounding(Case("", function, [x]), expected + error, expected, -1)

    terms = torch.tensor([1000.0, -1000.0] * 8 + [1.0])
    assert excuses(torch.sum, terms, 1e-4) and not excuses(torch.sum, terms, 1e-2)
    assert not excuses(torch.floor, torch.arange(1.0, 9.0), -1)


def test_the_process_without_torch_keeps_aliases_and_writes():
    def program(x):
        y = x.add_(1).t() * 2
        return x, x[1], y, y[0]

    x = torch.zeros(2, 3)
    same, row, y, first = WAYS["no-torch"].prepare(lambda: program, None).ours.call(x)
    assert same is x and x.eq(1).all() and y.stride() == (1, 3)
    assert (row.data_ptr(), first.data_ptr()) == (x[1].data_ptr(), y.data_ptr())


def test_a_run_is_resumed_only_where_it_was_right_and_long_enough(tmp_path):
    job, path = Job("traps", "any", "script", FORWARD), tmp_path / "results"
    outcome = Outcome()
    outcome.counts[Kind.NATIVE] = 2
    add_result(path, job, outcome)
    assert [read_results(path)[job].settles(n) for n in (2, 3, None)] == [True, False, False]
    outcome.counts[Kind.WRONG] = 1
    add_result(path, job, outcome)
    assert not read_results(path)[job].settles(1)
