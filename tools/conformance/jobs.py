"""The cells of the matrix, and what a corpus gives for each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from conformance.verdicts import Kind, Verdict, verdict_of
from conformance.ways import WAYS, Way

FORWARD, BACKWARD, SECOND = DIRECTIONS = ("forward", "backward", "second")


class Job(NamedTuple):
    corpus: str
    entry: str  # An operator, a module, a trap or a kind of random program.
    way: str
    direction: str
    dtype: str = ""  # Only `op_db` has these two.
    variant: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


class Trial(NamedTuple):
    label: str
    check: Callable[[Way], Verdict]  # It may raise instead: see `verdict_of`.

    def run(self, way_name: str) -> Verdict:
        way = WAYS[way_name]
        verdict = verdict_of(lambda: self.check(way))
        if verdict.kind is Kind.WRONG and (control := way.control):
            theirs = verdict_of(lambda: self.check(control))
            if theirs.kind is Kind.WRONG:
                return Verdict(Kind.NOT_APPLICABLE, f"torch fails too: {theirs.reason:.160}")
        return verdict


@dataclass(frozen=True)
class Corpus:
    entries: Iterable[str]
    trials: Callable[[Job, int], Iterable[Trial]]  # In an order that the seed chooses.
    # The jobs that one stands for, given the dtypes and variants that were asked for.
    expand: Callable[[Job, list[str], list[str]], Iterable[Job]] = lambda job, *_: [job]
    directions: tuple[str, ...] = (FORWARD, BACKWARD)
    usual_samples: int | None = None  # For a corpus whose trials never end.
