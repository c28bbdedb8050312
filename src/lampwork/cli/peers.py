"""The other runtimes that `bench` can time. Each gives a function that makes the call once."""

from __future__ import annotations

import importlib.util
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lampwork.api.loading import load
from lampwork.hosts.torch.values import to_operand
from lampwork.runtime.fallback.interpreter import Interpreter
from lampwork.signatures.methods import find_method
from lampwork.signatures.notation import Call

Runner = Callable[[], Any]


@dataclass(frozen=True)
class Job:
    model: Path
    method: str
    threads: int


Engine = Callable[[Job, Call], Runner]


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def installed_peers(loaders: Sequence[str], onnx: Path | None) -> dict[str, Engine]:
    """Each is imported here, so that importing is no part of its time."""
    peers: dict[str, Engine] = {}
    if is_installed("torch"):
        importlib.import_module("torch")
        peers["torch operators"] = _torch_operators
    peers |= {loader: partial(_loaded_by, loader) for loader in loaders}
    for package, engine in (("onnxruntime", _onnxruntime), ("openvino", _openvino)):
        if onnx is not None and is_installed(package):
            importlib.import_module(package)
            peers[package] = partial(engine, onnx)
    return peers


def _for_torch(job: Job, call: Call) -> Call:
    torch = importlib.import_module("torch")
    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    args, kwargs = to_operand(call)
    return args, kwargs


def _torch_operators(job: Job, call: Call) -> Runner:
    """The model's graph, one of torch's eager operators at a time."""
    method = find_method(load(job.model), job.method)
    executor, everything = method.executor_for(*_for_torch(job, call))
    return partial(Interpreter().call, executor.graph, everything)


def _loaded_by(loader: str, job: Job, call: Call) -> Runner:
    model = pkgutil.resolve_name(loader)(str(job.model))
    args, kwargs = _for_torch(job, call) if type(model).__module__.startswith("torch.") else call
    return partial(
        model if job.method == "forward" else getattr(model, job.method), *args, **kwargs
    )


def _feed(names: Sequence[str], call: Call) -> dict[str, np.ndarray]:
    args, kwargs = call
    if len(names) != len(args) + len(kwargs):
        raise ValueError(f"the ONNX file takes other arguments: {', '.join(names)}")
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: np.asarray(value) for name, value in given.items()}


def _onnxruntime(file: Path, job: Job, call: Call) -> Runner:
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = runtime.InferenceSession(file, options)
    return partial(session.run, None, _feed([x.name for x in session.get_inputs()], call))


def _openvino(file: Path, job: Job, call: Call) -> Runner:
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": job.threads}
    model = importlib.import_module("openvino").Core().compile_model(file, "CPU", options)
    request, feed = model.create_infer_request(), _feed([x.any_name for x in model.inputs], call)
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()
