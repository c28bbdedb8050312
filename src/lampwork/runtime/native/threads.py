"""How many threads native code may use."""

from __future__ import annotations

import ctypes
import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from lampwork.codegen.support.interface import MAX_THREADS


def set_num_threads(count: int) -> None:
    """Let each call use up to `count` threads, its caller's included."""
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    thread_count().value = count


def get_num_threads() -> int:
    """How many threads a call may use: at first, as many as the process has CPUs for."""
    return thread_count().value


@cache
def thread_count() -> ctypes.c_int64:
    """The word that the pool reads at the start of each job."""
    return ctypes.c_int64(min(cpu_allowance(), MAX_THREADS))


def cpu_allowance(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, or fewer if a Linux control group rations them."""
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cpus, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The limit, in CPUs, of each control group that the process is in or under."""
    memberships = []
    with suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller, and version 2 one for all.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            # "max" and -1 both mean that there is no limit.
            with suppress(OSError, ValueError):
                words = " ".join((folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield math.ceil(quota / period)
