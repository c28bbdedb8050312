"""What each job found, kept in a file so that a run can be resumed, and counted."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from conformance.jobs import Job
from conformance.verdicts import Kind, Verdict


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)  # Of trials, by the kind of verdict.
    notes: dict[str, list[str]] = field(default_factory=dict)  # Their reasons, likewise.
    is_whole: bool = False  # Whether every trial of the job was run.
    seconds: float = 0  # Of processor time.

    def add(self, label: str, verdict: Verdict) -> None:
        self.counts[verdict.kind] += 1
        note = f"{label}: {verdict.reason}" if verdict.kind is Kind.WRONG else verdict.reason
        if note and note not in self.notes.setdefault(verdict.kind, []):
            self.notes[verdict.kind].append(note)

    def settles(self, samples: int | None) -> bool:
        """Whether a run of this many samples a job need not do it again."""
        is_enough = self.is_whole or (samples is not None and self.counts.total() >= samples)
        return is_enough and not self.counts[Kind.WRONG]


Results = dict[Job, Outcome]


def read_results(path: Path) -> Results:
    """A later line replaces an earlier one."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {
        Job(*job): Outcome(**fields | {"counts": Counter(fields["counts"])})
        for job, fields in records
    }


def add_result(path: Path, job: Job, outcome: Outcome) -> None:
    with path.open("a") as file:
        file.write(json.dumps([job, vars(outcome)]) + "\n")


def markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def table_of(jobs: list[Job], results: Results) -> str:
    """For each corpus, way and direction: how many jobs have been run, and their verdicts."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.corpus, job.way, job.direction].append(results.get(job))
    rows = []
    for group, outcomes in groups.items():
        done = list(filter(None, outcomes))
        counts = sum((outcome.counts for outcome in done), Counter())
        seconds = sum(outcome.seconds for outcome in done)
        figures = [f"{len(done)} of {len(outcomes)}", *(f"{counts[kind]:,}" for kind in Kind)]
        rows.append([*group, *figures, f"{seconds:.0f}"])
    return markdown_table(["Corpus", "Way", "Direction", "Jobs", *Kind, "CPU s"], rows)


def listing(results: Results, kind: Kind) -> str:
    """Each reason that was given for this verdict, with the entries that gave it."""
    entries = defaultdict(dict)
    for job, outcome in results.items():
        for note in outcome.notes.get(kind, ()):
            entries[re.sub(r"\b\d+\b", "N", note)][job.entry] = None
    commonest = sorted(entries.items(), key=lambda item: -len(item[1]))
    return "\n".join(f"{kind}: {note}\n    {' '.join(names)}" for note, names in commonest)
