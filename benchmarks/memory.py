"""Peak resident memory of a frozen or loaded model, beside ONNX Runtime's. It needs Linux.

    python memory.py [--files FOLDER] [NAME ...]

Every row is from a fresh process, with an empty compile cache unless it says `warm`. `starting` is
the peak up to the first result, `resizing` the peak over first calls at two more sizes, and
`running` the peak over later calls at all three. A frozen model comes from running its source on
torch, so its peer has done that too. Both then delete the source, which `starting` includes.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODELS = {
    "bert": ("AutoModel", "google-bert/bert-base-uncased", [(1, 128), (1, 37), (4, 64)]),
    "resnet50": (
        "AutoModelForImageClassification",
        "microsoft/resnet-50",
        [(batch, 3, 224, 224) for batch in (1, 2, 3)],
    ),
}
CALLS = 3


def inputs(name):
    random, shapes = np.random.default_rng(0), MODELS[name][2]
    if len(shapes[0]) == 2:
        return [random.integers(1000, 20000, shape) for shape in shapes]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def traced(name):
    import torch
    from workload import Pretrained

    import lampwork as lw

    torch.set_grad_enabled(False)
    model, example = Pretrained(*MODELS[name][:2]).eval(), torch.from_numpy(inputs(name)[-1])
    dims = [0, 1] if example.ndim == 2 else [0]
    return model, example, dims, lw.trace(model, example, dynamic={0: dims})


def write_files(name, stem):
    import torch

    model, example, dims, compiled = traced(name)
    compiled.save(f"{stem}.lamp")
    np.save(f"{stem}.npy", model(torch.from_numpy(inputs(name)[0])).numpy())
    shapes = (dict.fromkeys(dims, torch.export.Dim.DYNAMIC),)
    torch.onnx.export(model, (example,), f"{stem}.onnx", dynamic_shapes=shapes, verbose=False)


def onnxruntime(name, stem):
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = ort.InferenceSession(f"{stem}.onnx", options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def loaded(name, stem):
    import lampwork as lw

    return lw.load(f"{stem}.lamp")


def onnxruntime_with_torch(name, stem):
    import torch
    from workload import Pretrained

    with torch.no_grad():
        Pretrained(*MODELS[name][:2]).eval()(torch.from_numpy(inputs(name)[-1]))
    gc.collect()
    return onnxruntime(name, stem)


def frozen(name, stem):
    import lampwork as lw

    return lw.freeze(traced(name)[-1])


ENGINES = {f.__name__: f for f in (onnxruntime, loaded)} | {"loaded_warm": loaded}
ENGINES |= {f.__name__: f for f in (onnxruntime_with_torch, frozen)}


def take_peak():
    """In MiB, since it was last taken."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return int(status["VmHWM"].split()[0]) / 1024


def measure(engine, name, stem):
    run, calls = ENGINES[engine](name, stem), inputs(name)
    gc.collect()
    expected = np.load(f"{stem}.npy")
    np.testing.assert_allclose(run(calls[0]), expected, 1e-3, 1e-4 * np.abs(expected).max())
    peaks = [take_peak()]
    for some in (calls[1:], calls * CALLS):
        for x in some:
            run(x)
        peaks.append(take_peak())
    print(f"{name:10}{engine:24}", *(f"{peak:11.0f}" for peak in peaks), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--files", type=Path, help="keep the exported models here")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--step", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step, *arguments = options.step
        return write_files(*arguments) if step == "write" else measure(step, *arguments)
    print(f"{'MiB':34}", *(f"{x:>11}" for x in ("starting", "resizing", "running")), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            stem = Path(options.files or scratch, name)
            missing = [] if stem.with_suffix(".onnx").exists() else ["write"]
            for step in (*missing, *options.engines.split(",")):
                os.environ["LAMPWORK_CACHE_DIR"] = f"{scratch}/{name}-{step.removesuffix('_warm')}"
                command = [sys.executable, "-W", "ignore", __file__, "--step", step, name, stem]
                subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
