"""How many threads native code may use."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np

from lampwork.codegen.support.interface import CPU_SET_BYTES, MAX_THREADS, Threads
from lampwork.hosts.torch.loaded import is_torch_loaded
from lampwork.system import FIRST_PROCESS, process


def set_num_threads(count: int) -> None:
    """Let each call use up to `count` threads, its caller's included, whatever torch uses."""
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    thread_settings().choose(count)


def get_num_threads() -> int:
    """How many threads a call may use.

    Until `set_num_threads` is called, that is torch's number if torch is loaded, and otherwise
    `OMP_NUM_THREADS` or the process's CPUs; but never more than a control group has time for.
    """
    return thread_settings().count()


class ThreadSettings:
    """Holds the `Threads` record that the pool reads at the start of each job."""

    def __init__(self) -> None:
        self.words = np.zeros(len(Threads), np.int64)
        self._ration = min([MAX_THREADS, *_quotas(Path("/"))])
        self.words[Threads.MOST] = min(_asked_of_openmp() or cpu_allowance(), self._ration)
        self._cpus = np.zeros(CPU_SET_BYTES, np.uint8)
        self._is_chosen = self.knows_torch = False

    def choose(self, count: int) -> None:
        self._is_chosen = True
        self.words[Threads.MOST], self.words[Threads.ASK] = count, 0

    def count(self) -> int:
        most = int(self.words[Threads.MOST])
        if not self.words[Threads.ASK]:
            return most
        from lampwork.hosts.torch.binding import threads

        return min(most, int(threads.get_num_threads()))

    def follow_torch(self) -> None:
        from lampwork.hosts.torch.binding import threads

        self.knows_torch = True
        if cpus := threads.openmp_cpus():
            is_allowed = [cpu in cpus for cpu in range(8 * CPU_SET_BYTES)]
            self._cpus[:] = np.packbits(is_allowed, bitorder="little")
            self.words[Threads.CPUS] = self._cpus.ctypes.data
        # A forked child would wait for ever for its parent's OpenMP threads.
        if os.getpid() == FIRST_PROCESS:
            self.words[Threads.RUN_TEAM :] = threads.openmp_team()
            process.at_fork(after_in_child=lambda: self.words.put(Threads.RUN_TEAM, 0))
        if not self._is_chosen:
            self.words[Threads.ASK] = threads.thread_count_function()
            self.words[Threads.MOST] = self._ration


_settings = cache(ThreadSettings)


def thread_settings() -> ThreadSettings:
    settings = _settings()
    if not settings.knows_torch and is_torch_loaded():
        settings.follow_torch()
    return settings


def _asked_of_openmp() -> int | None:
    """`OMP_NUM_THREADS` has a number for each level of nesting. OpenMP too ignores nonsense."""
    with suppress(ValueError):
        return max(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]), 0)
    return None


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
