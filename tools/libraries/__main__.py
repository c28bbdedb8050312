"""Put other people's libraries through lampwork.

A case passes if all of these hold, on calls of changing sizes:
  right    lw.script or lw.trace gives eager's results, under the same seed
  whole    explain names no fallback
  fast     it is no slower than the faster of eager and TorchScript (one thread, CPU time)
  ships    it saves, and the file gives those results without torch
  archive  so does TorchScript's archive of it, where there is one
Training cases need only the first three. Each case runs in a forked child, with an empty cache.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from libraries import (  # noqa: F401 - Importing registers the cases.
    model_libraries,
    other_fields,
    small_libraries,
    torchscript_users,
)
from libraries.case import CASES, Case
from libraries.steps import STEPS, judge

SECONDS = 1200  # A case that reports nothing for this long has hung.


def judge_quietly(case: Case, folder: Path, steps: list[str], pipe: Connection) -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.environ["LAMPWORK_CACHE_DIR"] = str(folder)
    judge(case, folder, steps, lambda name, value: pipe.send((name, value)))
    pipe.send(("done", None))


def outcome(case: Case, steps: list[str]) -> dict[str, Any]:
    """Its speed and compile time, and the reason for each step that failed."""
    context, facts = multiprocessing.get_context("fork"), {}
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        child = context.Process(target=judge_quietly, args=(case, Path(folder), steps, theirs))
        child.start()
        theirs.close()
        try:
            while "done" not in facts:
                facts.update([ours.recv()] if ours.poll(SECONDS) else {"done": None, "hang": ""})
        except EOFError:
            facts["crash"] = ""
        child.kill()
        child.join()
    facts.pop("done", None)
    return facts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="the cases to run, if not all")
    parser.add_argument("--skip", nargs="+", choices=STEPS, default=[], help="steps to leave out")
    parser.add_argument("--all", action="store_true", help="take the steps that are known to fail")
    parser.add_argument("--share", type=float, default=1, help="fail if a lesser share passes")
    parser.add_argument("--need", type=float, default=0, help="fail below this geometric mean")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}. The cases are {', '.join(CASES)}")
    names = options.names or list(CASES)
    steps = [step for step in STEPS if step not in options.skip]
    passed, speeds, waits = 0, [], []
    for name in names:
        case = CASES[name]
        facts = outcome(case, [step for step in steps if options.all or step not in case.lacks])
        speed, wait = facts.pop("speed", None), facts.pop("compile", None)
        figures = f"{speed:7.2f}x, compiles in {wait:.1f} s" if speed else ""
        print(f"{'FAIL' if facts else 'ok':5}{name:24}{figures}", flush=True)
        for step, reason in facts.items():
            print(f"       {step}: {reason[:300]}", flush=True)
        passed += not facts
        speeds += [speed] if speed else []
        waits += [wait] if wait else []
    print(f"{passed} of {len(names)} pass, after {sum(waits):.0f} s of compiling")
    mean = statistics.geometric_mean(speeds) if speeds else 0
    if speeds:
        slower = sum(speed < 1 for speed in speeds)
        print(f"The {len(speeds)} that were timed are {mean:.2f}x their peer; {slower} are slower")
    return int(passed < options.share * len(names) or mean < options.need)


if __name__ == "__main__":
    sys.exit(main())
