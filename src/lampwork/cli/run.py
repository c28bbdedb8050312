"""`lampwork run`."""

import io
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from lampwork.cli.arguments import MethodName, ModelFile, Words, load_call
from lampwork.cli.common import UsageError
from lampwork.cli.output import check_writable, model_errors
from lampwork.cli.precision import Calibration, KeptLayers, Precision, PrecisionName
from lampwork.codegen.support.interface import MAX_THREADS
from lampwork.export.interface import named_leaves
from lampwork.hosts.torch.values import to_numpy
from lampwork.ir.dtypes import DType
from lampwork.runtime.native.threads import set_num_threads
from lampwork.system.atomic_files import write_files
from lampwork.system.progress import progress

Threads = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_THREADS, help="The most threads to use.  [default: one per CPU]"),
]


def run(
    model: ModelFile,
    words: Words = None,
    method: MethodName = "forward",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Write the result to a .npy file, or several to a .npz file."
        ),
    ] = None,
    threads: Threads = None,
    prepared: Annotated[
        bool,
        typer.Option("--prepared", help="MODEL is a folder from `prepare`, whose code you trust."),
    ] = False,
    precision: PrecisionName = None,
    calibration: Calibration = None,
    keep_float32: KeptLayers = None,
) -> None:
    """Call a model once, and print or save its result.

    \b
      lampwork run silero_vad.jit chunk.npy 16000 -o speech.npy
      lampwork run silero_vad.jit audio.npy sr=16000 --method audio_forward
    """
    if output is not None:
        check_writable(output, (".npy", ".npz"))
    if threads is not None:
        set_num_threads(threads)
    with progress(f"Loading {model}") as report:
        lowering = Precision(precision, calibration, keep_float32)
        function, (args, kwargs) = load_call(model, method, words, lowering, prepared)
        report(f"Compiling and running {method}")
        with model_errors():
            result = to_numpy(function(*args, **kwargs))
    if output is not None:
        write_files({output: _encoded(result, output)})
        return
    for name, value in named_leaves("result", result):
        typer.echo(_shown(name, value))


def _shown(name: str, value: object) -> str:
    if not isinstance(value, np.ndarray):
        return f"{name}: {value!r}"
    heading = (
        f"{name}: {value.dtype.names[0] if value.dtype.names else value.dtype}{list(value.shape)}"
    )
    return f"{heading}\n{readable(value)}"


def readable(array: np.ndarray) -> np.ndarray:
    """bfloat16 as float32, since NumPy has no arithmetic for it."""
    if array.dtype != DType.BFLOAT16.numpy:
        return array
    return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _encoded(result: object, file: Path) -> bytes:
    named = [pair for pair in named_leaves("result", result) if pair[1] is not None]
    arrays = {name: np.asarray(value) for name, value in named}
    if len(arrays) < len(named) or any(array.dtype.hasobject for array in arrays.values()):
        raise UsageError("NumPy cannot save this result; leave out --output to print it")
    stream = io.BytesIO()
    if file.suffix.lower() == ".npz":
        np.savez(stream, **arrays)  # type: ignore[arg-type]
    elif len(arrays) == 1:
        np.save(stream, arrays[named[0][0]])
    else:
        advice = f": write them to {file.with_suffix('.npz')}" * bool(arrays)
        raise UsageError(f"a .npy file holds one result, and the model gave {len(arrays)}{advice}")
    return stream.getvalue()
