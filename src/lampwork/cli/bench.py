"""`lampwork bench`."""

import copy
import statistics
import time
import timeit
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lampwork.cli.arguments import MethodName, ModelFile, Words, load_call
from lampwork.cli.common import UsageError
from lampwork.cli.output import model_errors
from lampwork.cli.peers import Engine, Job, Runner, installed_peers, is_installed
from lampwork.cli.precision import Calibration, KeptLayers, Precision, PrecisionName
from lampwork.cli.run import Threads, readable
from lampwork.export.interface import named_leaves
from lampwork.hosts.torch.values import to_numpy
from lampwork.runtime.native.threads import get_num_threads, set_num_threads
from lampwork.signatures.methods import find_method
from lampwork.signatures.notation import Call
from lampwork.system.progress import progress

# A runtime may compile again over its first calls, as the model's state or its own profile settles.
_WARMING_CALLS = 5
_ROUNDS = 20
_ROW = "{:<20}{:>14}{:>12}{:>10}{:>20}"


@dataclass(frozen=True)
class _Timing:
    first: float
    steady: float
    results: list[np.ndarray]


def bench(
    model: ModelFile,
    words: Words = None,
    method: MethodName = "forward",
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="Also time what this function loads from MODEL: torch.jit:load for TorchScript.",
        ),
    ] = None,
    onnx: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="The same model as ONNX, to time with ONNX Runtime and OpenVINO.",
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each.")] = 1.0,
    threads: Threads = None,
    precision: PrecisionName = None,
    calibration: Calibration = None,
    keep_float32: KeptLayers = None,
) -> None:
    """Time a model, beside the other runtimes that are installed.

    \b
      lampwork bench silero_vad.jit 'float32[1,512]' 16000 --peer torch.jit:load
      lampwork bench net.pt x.npy --onnx net.onnx --threads 1
    """
    if onnx is not None and not any(map(is_installed, ("onnxruntime", "openvino"))):
        raise UsageError("--onnx needs onnxruntime or openvino, and neither is installed")
    set_num_threads(threads or get_num_threads())
    job = Job(model, method, get_num_threads())
    with progress("Timing lampwork") as report:
        _, call = load_call(model, method, words, Precision())
        ours = partial(_lampwork, Precision(precision, calibration, keep_float32))
        with model_errors():
            own = _time(ours, job, call, seconds)
        rows = [_row("lampwork", own, own)]
        for name, engine in installed_peers(peer or (), onnx).items():
            report(f"Timing {name}")
            try:
                with model_errors():
                    rows.append(_row(name, _time(engine, job, call, seconds), own))
            except UsageError as error:
                rows.append(f"{name:<20}failed: {str(error).splitlines()[0]}")
    heading = f"{job.threads} thread{'s' * (job.threads > 1)}"
    typer.echo(_ROW.format(heading, "first result", "each call", "relative", "largest difference"))
    typer.echo("\n".join(rows))


def _lampwork(precision: Precision, job: Job, call: Call) -> Runner:
    return partial(find_method(precision.load(job.model), job.method), *call[0], **call[1])


def _time(engine: Engine, job: Job, call: Call, seconds: float) -> _Timing:
    """From loading to the first result, and then the median over rounds of calls."""
    call, start = copy.deepcopy(call), time.perf_counter()
    runner = engine(job, call)
    result: Any = runner()
    first = time.perf_counter() - start
    leaves = (leaf for _, leaf in named_leaves("", to_numpy(result)))
    results = [np.array(x) for x in leaves if isinstance(x, np.ndarray | int | float)]
    timer = timeit.Timer(runner)
    calls = max(1, int(seconds / _ROUNDS / max(min(timer.repeat(_WARMING_CALLS, 1)), 1e-7)))
    rounds, deadline = [timer.timeit(calls)], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        rounds.append(timer.timeit(calls))
    return _Timing(first, statistics.median(rounds) / calls, results)


def _row(name: str, timing: _Timing, own: _Timing) -> str:
    times = map(_duration, (timing.first, timing.steady))
    difference = "" if timing is own else _difference(timing.results, own.results)
    return _ROW.format(name, *times, f"{timing.steady / own.steady:.2f}x", difference).rstrip()


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def _difference(theirs: list[np.ndarray], ours: list[np.ndarray]) -> str:
    if [x.shape for x in theirs] != [x.shape for x in ours]:
        return "other shapes"
    gaps = [0.0]
    for a, b in zip(map(readable, theirs), map(readable, ours), strict=True):
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gaps.append(np.abs(a[differs].astype(complex) - b[differs]).max(initial=0))
    return f"{np.max(gaps):.1e}"
