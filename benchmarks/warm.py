"""Time to the first result with an empty compile cache, and with a warm one.

    python warm.py [--only A,B] [--runs N]

It is timed as `compare.py --cold` times it: in a fresh fork of a process that has imported torch,
from `import lampwork` on. Traced workloads are left out unless they are named.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
from engines import ENGINES
from suite import WORKLOADS


@torch.no_grad()
def first_result(name, cache):
    os.environ["LAMPWORK_CACHE_DIR"] = cache
    work = next(work for work in WORKLOADS if work.name == name)
    threads = 1 if work.kind == "latency" else len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    program, inputs = work.build(), work.inputs()
    if isinstance(program, torch.nn.Module):
        program.eval()
    start = time.perf_counter()
    ENGINES["lampwork"](work, program, inputs, threads)(*inputs)
    return time.perf_counter() - start


def cold_and_warm(name):
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with multiprocessing.get_context("fork").Pool(1) as child:
                yield child.apply(first_result, (name, cache))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    usual = [work.name for work in WORKLOADS if work.frontend != "trace"]
    print(f"{'seconds':16}{'cold':>7}{'warm':>7}{'sooner':>8}")
    ratios = []
    for name in options.only.split(",") if options.only else usual:
        runs = [tuple(cold_and_warm(name)) for _ in range(options.runs)]
        cold, warm = map(statistics.median, zip(*runs, strict=True))
        ratios.append(cold / warm)
        print(f"{name:16}{cold:7.3f}{warm:7.3f}{cold / warm:7.1f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
