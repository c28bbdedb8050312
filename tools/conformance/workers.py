"""Runs jobs in forked processes, so that a crash or a hang costs one trial."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection, wait
from textwrap import indent
from typing import NamedTuple

from conformance.corpora import corpus_named
from conformance.jobs import Job
from conformance.results import Outcome
from conformance.verdicts import Kind, Verdict, blame

SECONDS_PER_TRIAL = 120  # Of processor time, so that a busy machine fails nothing.
JOBS_PER_PROCESS = 400  # Torch's front ends keep much of what they have seen.


@dataclass(frozen=True)
class Sampling:
    seed: int
    most: int | None  # Trials of one job.


class Finished(NamedTuple):
    is_whole: bool
    seconds: float


def _work(pipe: Connection, sampling: Sampling) -> None:
    """Sends each trial's label, whether torch alone is running whenever that changes, and then
    the verdict."""
    blame.set(pipe.send)
    while request := pipe.recv():
        job, done = request
        start = time.process_time()
        corpus = corpus_named(job.corpus)
        trials = iter(corpus.trials(job, sampling.seed))
        for trial in islice(trials, done, sampling.most or corpus.usual_samples):
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_TRIAL)  # It ends the process.
            pipe.send(trial.label)
            pipe.send(trial.run(job.way))
        is_whole = not sampling.most or next(trials, None) is None
        pipe.send(Finished(is_whole, time.process_time() - start))


class _Worker:
    def __init__(self, sampling: Sampling) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, sampling), daemon=True)
        self.process.start()
        theirs.close()
        self.jobs_left = JOBS_PER_PROCESS

    def start(self, job: Job, outcome: Outcome) -> None:
        self.job, self.outcome, self.label, self.is_in_torch = job, outcome, "", False
        self.jobs_left -= 1
        self.pipe.send((job, outcome.counts.total()))

    def listen(self) -> bool:
        """Take one message, and say whether the job is over. Raises EOFError after a crash."""
        match message := self.pipe.recv():
            case str():
                self.label = message
            case bool():
                self.is_in_torch = message
            case Verdict():
                self.record(message)
                self.label = ""
            case Finished():
                self.outcome.is_whole, self.outcome.seconds = message
        return isinstance(message, Finished)

    def note_crash(self) -> None:
        if self.is_in_torch:
            verdict = Verdict(Kind.NOT_APPLICABLE, "torch itself crashes or hangs")
        else:
            verdict = Verdict(Kind.WRONG, "crashed or hung")
        self.record(verdict)

    def record(self, verdict: Verdict) -> None:
        label = self.label or "making its samples"
        self.outcome.add(label, verdict)
        if verdict.kind is Kind.WRONG:
            print(f"WRONG {self.job}: {label}\n{indent(verdict.reason, '    ')}", flush=True)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def outcomes_of(jobs: list[Job], sampling: Sampling, count: int) -> Iterator[tuple[Job, Outcome]]:
    """One for each job, in the order in which `count` workers finish them."""
    waiting = deque((job, Outcome()) for job in jobs)
    idle: list[_Worker] = []
    busy: dict[Connection, _Worker] = {}
    while waiting or busy:
        while waiting and len(busy) < count:
            worker = idle.pop() if idle else _Worker(sampling)
            worker.start(*waiting.popleft())
            busy[worker.pipe] = worker
        for pipe in wait(list(busy)):
            worker = busy[pipe]
            try:
                if not worker.listen():
                    continue
                yield worker.job, worker.outcome
            except EOFError:
                worker.note_crash()
                worker.jobs_left = 0
                if worker.label:  # Another worker goes on from the next trial.
                    waiting.appendleft((worker.job, worker.outcome))
                else:
                    yield worker.job, worker.outcome
            del busy[pipe]
            if worker.jobs_left:
                idle.append(worker)
            else:
                worker.stop()
    for worker in idle:
        worker.stop()
