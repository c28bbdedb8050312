"""Time to the first result with an empty compile cache, and with a warm one.

    python warm.py [--suite NAME] [--only A,B] [--runs N] [--inductor] [--backend]

It is timed as `compare.py --cold` times it: in a fresh fork of a process that has imported torch,
from `import lampwork` on. Traced workloads are left out unless they are named.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
from engines import ENGINES
from training import training_step


def through_dynamo(work, program, example, threads):
    return torch.compile(program, backend="lampwork")


def first_result(engine, work, cache, pipe):
    os.environ.update(LAMPWORK_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    threads = 1 if work.kind == "latency" else len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    torch.set_grad_enabled(work.kind == "training")
    program, inputs = work.build(), work.inputs()
    if isinstance(program, torch.nn.Module):
        program.eval()
    start = time.perf_counter()
    run = engine(work, program, inputs, threads)
    (training_step(run, program, inputs) if work.kind == "training" else run)(*inputs)
    pipe.send(time.perf_counter() - start)


def starts(engine, work, count):
    """The seconds that each of so many processes takes, of which the first finds no cache."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(count):
            ours, theirs = context.Pipe()
            child = context.Process(target=first_result, args=(engine, work, cache, theirs))
            child.start()
            theirs.close()
            yield ours.recv()
            child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="suite", help="module that defines WORKLOADS")
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--inductor", action="store_true", help="also time Inductor, cold, once")
    parser.add_argument("--backend", action="store_true", help="go through torch.compile")
    options = parser.parse_args()
    works = {work.name: work for work in importlib.import_module(options.suite).WORKLOADS}
    usual = [name for name, work in works.items() if work.frontend != "trace"]
    engine = through_dynamo if options.backend else ENGINES["lampwork"]
    print(
        f"{'seconds':16}{'cold':>7}{'warm':>7}{'sooner':>8}", " Inductor  sooner" * options.inductor
    )
    rows = []
    for name in options.only.split(",") if options.only else usual:
        runs = [tuple(starts(engine, works[name], 2)) for _ in range(options.runs)]
        cold, warm = map(statistics.median, zip(*runs, strict=True))
        peers = [*starts(ENGINES["inductor"], works[name], options.inductor)]
        rows.append([cold / warm, *(peer / cold for peer in peers)])
        against = (f"{peer:9.2f}{peer / cold:7.1f}x" for peer in peers)
        print(f"{name:16}{cold:7.3f}{warm:7.3f}{cold / warm:7.1f}x", *against, flush=True)
    for title, ratios in zip(("warm", "against Inductor"), zip(*rows, strict=True), strict=False):
        mean = statistics.geometric_mean(ratios)
        print(f"{title}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
