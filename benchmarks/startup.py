"""Silero's first result from process start, and its peak memory, beside torch.jit.load's.

    python startup.py [--runs N]

Every run is a fresh process. One run of each comes first and is not counted, so that the compile
cache, Python's bytecode and the system's file cache are warm.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAMPWORK = """
import sys, lampwork, numpy
print(lampwork.load(sys.argv[1])(numpy.zeros(512, numpy.float32), 16000).item(), flush=True)
"""
TORCHSCRIPT = """
import sys, torch
with torch.no_grad():
    print(torch.jit.load(sys.argv[1])(torch.zeros(512), 16000).item(), flush=True)
"""
CONVERT = "import sys, lampwork; lampwork.save(lampwork.load(sys.argv[1]), sys.argv[2])"


def first_result(program, model):
    """Seconds until the result is printed, peak resident MiB (Linux), and the result."""
    start = time.perf_counter()
    command = [sys.executable, "-W", "ignore", "-c", program, model]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        result = float(process.stdout.readline())
        seconds = time.perf_counter() - start
        usage = os.wait4(process.pid, 0)[2]
    return seconds, usage.ru_maxrss / 1024, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    runs = parser.parse_args().runs
    package = Path(importlib.util.find_spec("silero_vad").origin).parent
    archive = package / "data" / "silero_vad.jit"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAMPWORK_CACHE_DIR"], saved = folder, Path(folder, "silero.lamp")
        # An editable install may have no bytecode, which an installed package always has.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        subprocess.run([sys.executable, "-c", CONVERT, archive, saved], check=True)
        cases = {
            "torch.jit.load": (TORCHSCRIPT, archive),
            "lw.load, archive": (LAMPWORK, archive),
            "lw.load, .lamp": (LAMPWORK, saved),
        }
        rounds = [[first_result(*case) for case in cases.values()] for _ in range(1 + runs)]
    print(f"{'':18}{'seconds':>9}{'sooner':>8}{'MiB':>6}{'share':>7}  result")
    medians = [
        [statistics.median(figures) for figures in zip(*samples, strict=True)]
        for samples in zip(*rounds[1:], strict=True)
    ]
    slowest, largest, _ = medians[0]
    for name, (seconds, memory, result) in zip(cases, medians, strict=True):
        timing = f"{seconds:9.3f}{slowest / seconds:7.1f}x"
        print(f"{name:18}{timing}{memory:6.0f}{memory / largest:7.0%}  {result:.6f}")


if __name__ == "__main__":
    main()
