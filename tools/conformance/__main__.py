"""Run corpora of programs through the ways into lampwork, and compare with torch.

With no options this runs the whole matrix. It exits with 1 if any answer is wrong.
"""

import argparse
import gc
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from random import Random

import torch

from conformance.corpora import CORPORA, jobs_of
from conformance.jobs import BACKWARD, DIRECTIONS, FORWARD
from conformance.results import Results, add_result, listing, read_results, table_of
from conformance.verdicts import Kind
from conformance.ways import WAYS
from conformance.workers import Sampling, outcomes_of


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("conformance", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", help="as shell patterns; these are run even if they have results")
    add("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    add("--directions", nargs="+", choices=DIRECTIONS, default=[FORWARD, BACKWARD])
    add("--dtypes", nargs="+", default=[], help="of op_db, or `all`")
    add("--variants", nargs="+", default=[], help="of op_db, or `all`: see docs/operators.md")
    add("--samples", type=int, help="at most this many for each entry, way and direction")
    add("--seed", type=int, default=0, help="chooses the samples")
    add("--shard", nargs=2, type=int, default=[1, 1], metavar=("K", "N"), help="the Kth of N parts")
    add("--workers", type=int, default=os.cpu_count(), help="with 0, only report on --results")
    add("--results", type=Path, help="keep results in this file, and skip what it has as right")
    add("--list", nargs="+", choices=list(map(str, Kind)), default=[Kind.REFUSED], help="reasons")
    add("--write", type=Path, help="write the page of operators to this file")
    return parser.parse_args()


def main() -> bool:
    options = parse_options()
    warnings.simplefilter("ignore")
    logging.disable()  # Torch's front ends say much about the programs that they turn down.
    torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    chosen = (options.corpora, options.ways, options.directions, options.entries)
    part, parts = options.shard
    jobs = list(jobs_of(*chosen, options.dtypes, options.variants))[part - 1 :: parts]
    results: Results = read_results(options.results) if options.results else {}
    waiting = [
        job
        for job in jobs
        if options.entries or job not in results or not results[job].settles(options.samples)
    ]
    Random(options.seed).shuffle(waiting)  # A run that is cut short is still a fair sample.
    gc.freeze()  # Or else each full collection walks torch's databases.
    sampling = Sampling(options.seed, options.samples)
    for job, outcome in outcomes_of(waiting if options.workers else [], sampling, options.workers):
        results[job] = outcome
        if options.results:
            add_result(options.results, job, outcome)
    found = {job: results[job] for job in jobs if job in results}
    print(*filter(None, (listing(found, Kind(kind)) for kind in options.list)), sep="\n")
    print(table_of(jobs, found))
    if options.write:
        from conformance.operators.page import operator_page

        options.write.write_text(operator_page(results))
    return any(outcome.counts[Kind.WRONG] for outcome in found.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("LAMPWORK_CACHE_DIR", cache)
        sys.exit(main())
