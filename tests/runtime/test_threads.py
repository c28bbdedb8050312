import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from native_programs import INT, Program

import lampwork as lw
from lampwork.codegen.abi import Descriptor
from lampwork.codegen.builder import I32, I64, constant
from lampwork.ir.dtypes import DType
from lampwork.runtime.native.binding import Host, TensorParameter
from lampwork.runtime.native.threads import ThreadSettings, cpu_allowance

WORDS = TensorParameter(Host.NUMPY, DType.INT64, 1, written=True)

pytestmark = pytest.mark.usefixtures("thread_settings")


@pytest.fixture(scope="module")
def add_range_length():
    """Add to each element the length of the range that it was handed out in."""
    f = Program(WORDS, INT)
    (_, data, _, length, _), grain = f.arguments
    with f.parallel(data, length, grain) as task:
        words, begin, end = task.parameters
        with task.loop(begin, end) as i:
            task.update_atomic("add", task.offset(words, i, I64), task.sub(end, begin))
    f.finish()
    return f.bound(long_running=True)


@pytest.fixture(scope="module")
def thread_identities():
    """Run `count` items, of which none ends before all have begun, and list their threads."""
    f = Program(WORDS, INT)
    data, count = f.arguments[0][Descriptor.DATA], f.arguments[1]
    with f.parallel(data, count, 1) as task:
        words, begin, _ = task.parameters
        deep = task.stack(4 << 20)
        task.call("memset", "ptr", deep, constant(I32, 1), 4 << 20)
        task.store_word(task.call("pthread_self", I64), words, task.add(begin, 1))
        task.update_atomic("sub", words, 1)
        with task.loop(0, 10_000), task.when(task.compare("ne", task.load_atomic(words), 0)):
            task.call("usleep", I32, constant(I32, 1000))
    f.finish()
    run = f.bound(long_running=True)

    def identities(count):
        lw.set_num_threads(count)
        words = np.full(count + 1, count)
        run(words, count)
        return set(words[1:].tolist())

    return identities


def check_partitions(add_range_length, seed, rounds):
    random = np.random.default_rng(seed)
    for _ in range(rounds):
        count, grain = int(2 ** random.uniform(0, 12)) - 1, int(random.choice([0, 1, 3, 64, 5000]))
        lengths = np.zeros(count, np.int64)
        add_range_length(lengths, grain)
        start = 0
        while start < count:
            length = lengths[start]
            assert length >= max(min(grain, count), 1) and start % max(grain, 1) == 0
            assert (lengths[start : start + length] == length).sum() == length
            start += length


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
def test_ranges_partition_the_work(add_range_length, threads):
    lw.set_num_threads(threads)
    assert lw.get_num_threads() == threads
    check_partitions(add_range_length, threads, 200)


def test_concurrent_callers(add_range_length):
    lw.set_num_threads(3)
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda seed: check_partitions(add_range_length, seed, 200), range(4)))


@pytest.mark.posix  # Its kernel calls pthreads, and needs a larger stack than Windows gives Python.
def test_every_thread_takes_part_even_after_sleeping(thread_identities):
    for count in (2, 9, 3):
        assert len(thread_identities(count)) == count
        time.sleep(0.01)


@pytest.mark.linux
def test_idle_workers_stop(thread_identities):
    caller = threading.get_ident()
    clocks = [time.pthread_getcpuclockid(thread) for thread in thread_identities(3) - {caller}]
    readings = []
    while len(readings) < 2 or readings[-1] != readings[-2]:
        assert len(readings) < 100
        time.sleep(0.05)
        readings.append([time.clock_gettime_ns(clock) for clock in clocks])


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_workers(thread_identities):
    thread_identities(3)
    if (child := os.fork()) == 0:
        found = 0
        try:
            signal.alarm(30)
            found = len(thread_identities(3))
        finally:
            os._exit(found)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def run_python(code, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", f"import os, numpy as np, lampwork as lw\n{code}"]
    return subprocess.check_output(command, env=environment | variables, text=True).split()


@pytest.mark.parametrize(("value", "count"), [("1", 1), ("1,4", 1), ("many", None), ("0", None)])
def test_openmps_variable_is_followed_without_torch(value, count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert ThreadSettings().count() == (count or cpu_allowance())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or cpu_allowance() < 2, reason="needs Linux, two CPUs")
def test_torchs_threads_are_followed_until_a_number_is_chosen():
    code = """
import torch
f, x = lw.compile(lw.parse_ir(TEXT)), np.ones(1 << 20, np.float32)
def new_threads():
    before = set(os.listdir("/proc/self/task"))
    f(x)
    return [int(task) for task in set(os.listdir("/proc/self/task")) - before]
torch.set_num_threads(1)
print(lw.get_num_threads(), len(new_threads()))
torch.set_num_threads(2)
print(lw.get_num_threads(), *(len(os.sched_getaffinity(task)) > 1 for task in new_threads()))
lw.set_num_threads(3)
torch.set_num_threads(1)
print(lw.get_num_threads(), len(new_threads()))
"""
    text = "graph(%x : Tensor):\n  %y : Tensor = aten::sin(%x)\n  return (%y)"
    found = run_python(code.replace("TEXT", repr(text)), OMP_PROC_BIND="true")
    assert found == ["1", "0", "2", "True", "3", "1"]


def test_bad_counts_are_refused():
    for count in (0, -1, 10**6):
        with pytest.raises(ValueError, match="number of threads"):
            lw.set_num_threads(count)
    with pytest.raises(TypeError):
        lw.set_num_threads(1.5)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "600000 100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("1:cpu:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
    ],
)
def test_allowance_follows_the_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    files = {Path("sys/fs/cgroup", name): text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_allowance(tmp_path) == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or cpu_allowance() < 2, reason="needs Linux, two CPUs")
def test_calls_with_pauses_use_torchs_threads_but_not_after_a_fork():
    code = """
import signal, time, torch
torch.set_num_threads(2)
f, x = lw.compile(lw.parse_ir(TEXT)), torch.from_numpy(np.arange(1e6))
def are_right():
    return all(time.sleep(0.01) or (f(x).numpy() == -x.numpy()).all() for _ in range(8))
lw.set_num_threads(1)
f(x.neg())
lw.set_num_threads(2)
threads = set(os.listdir("/proc/self/task"))
print(are_right())
(worker,) = set(os.listdir("/proc/self/task")) - threads
def turns():
    time.sleep(0.05)
    return open(f"/proc/self/task/{worker}/status").read().split("ctxt_switches")[1:]
before = turns()
print(are_right(), turns() == before, flush=True)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(7 * are_right())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    text = "graph(%x : Tensor):\n  %y : Tensor = aten::neg(%x)\n  return (%y)"
    assert run_python(code.replace("TEXT", repr(text))) == ["True", "True", "True", "7"]
