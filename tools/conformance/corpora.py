"""The table of corpora, and the jobs that they make with the table of ways."""

import fnmatch
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import product

from conformance.jobs import BACKWARD, FORWARD, SECOND, Corpus, Job
from conformance.ways import WAYS

# Each of these modules has a `CORPUS`. Torch's databases take seconds to import, so none is
# imported until it is wanted.
CORPORA = {
    "op_db": "conformance.operators.trials",
    "module_db": "conformance.modules",
    "traps": "traps.comparison",
    "fuzzer": "fuzz.corpus",
}


def corpus_named(name: str) -> Corpus:
    return import_module(CORPORA[name]).CORPUS


def jobs_of(
    corpora: Sequence[str] = tuple(CORPORA),
    ways: Sequence[str] = tuple(WAYS),
    directions: Sequence[str] = (FORWARD, BACKWARD),
    patterns: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    variants: Sequence[str] = (),
) -> Iterator[Job]:
    for name, direction, way in product(corpora, directions, ways):
        corpus = corpus_named(name)
        can_run = {FORWARD: True, BACKWARD: WAYS[way].has_torch, SECOND: way == "script"}
        for entry in (
            corpus.entries if can_run[direction] and direction in corpus.directions else ()
        ):
            if not patterns or any(fnmatch.fnmatchcase(entry, pattern) for pattern in patterns):
                yield from corpus.expand(Job(name, entry, way, direction), dtypes, variants)
