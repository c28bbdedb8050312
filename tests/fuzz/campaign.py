"""A long run of fresh programs, which goes on past failures and prints each one reduced.

python -m fuzz.campaign 20000          # from tests/
python -m fuzz.campaign 1 --first 123  # the program of that seed again
"""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from functools import partial
from random import Random

import torch
from fuzz import comparison, containers, layouts, programs
from fuzz.comparison import reduced

KINDS = {
    "tensors": (programs.write_program, comparison.judge),
    "shifting": (partial(programs.write_program, mix=programs.SHIFTING), comparison.judge),
    "branching": (partial(programs.write_program, mix=programs.BRANCHING), comparison.judge),
    "containers": (containers.write_program, containers.judge),
    "layouts": (layouts.write_program, layouts.judge),
}

# Programs run in a child, so that a crash costs one of them and the heap does not grow.
BATCH = 250
MOST_CPU_SECONDS = 120


def outcome_of(seed, write_program, judge):
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    program = write_program(Random(seed))
    verdict = judge(program)
    if verdict.difference:
        print(f"\nSeed {seed}: {verdict.difference}", flush=True)
        if hasattr(program, "lines"):
            smallest = reduced(program, lambda smaller: judge(smaller).difference)
            print(f"Reduced: {judge(smallest).difference}\n{smallest}\n", flush=True)
        return "failed"
    if verdict.unjudged:
        return "unjudged"
    return "raised" if verdict.raised else "fell back" if verdict.fallbacks else "agreed"


def report(seeds, kind, pipe):
    gc.disable()
    for seed in seeds:
        try:
            pipe.send(outcome_of(seed, *kind))
        except Exception:
            print(f"\nSeed {seed}:\n{traceback.format_exc()}", flush=True)
            pipe.send("failed")


def outcomes_in_child(seeds, kind):
    """Those of the first seeds: all of them, unless the child dies."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=report, args=(seeds, kind, theirs))
    child.start()
    theirs.close()
    for seed in seeds:
        try:
            yield ours.recv()
        except EOFError:
            child.join()
            print(f"\nSeed {seed}: exit {child.exitcode}\n{kind[0](Random(seed))}\n")
            yield "failed"
            break
    child.join()


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=Random().randrange(10**9), help="first seed")
    parser.add_argument("--kind", choices=KINDS, default="tensors")
    options = parser.parse_args()
    seeds, counts = range(options.first, options.first + options.count), Counter()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import torch._dynamo as _  # noqa: F401  (A dispatch mode would import it in every child.)

    gc.freeze()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(LAMPWORK_VERIFY="1", LAMPWORK_CACHE_DIR=cache)
        while (done := counts.total()) < len(seeds):
            counts.update(outcomes_in_child(seeds[done : done + BATCH], KINDS[options.kind]))
            spent = os.times().children_user + os.times().children_system
            summary = f"{counts.total()} from seed {seeds[0]} in {spent:.0f} s: {dict(counts)}"
            print(summary, flush=True)
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
