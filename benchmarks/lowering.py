"""How the peers get a model in int8, each as its own docs advise."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from workload import Inputs, Workload

CALIBRATION_SETS = 8


def calibration(work: Workload) -> Sequence[Inputs]:
    """Inputs for choosing int8 ranges, other than those that are checked and timed."""
    torch.manual_seed(2)
    return [work.inputs() for _ in range(CALIBRATION_SETS)]


def _is_convolutional(program: torch.nn.Module) -> bool:
    return sum(isinstance(m, torch.nn.Conv1d | torch.nn.Conv2d) for m in program.modules()) > 8


def onnx_in_int8(work: Workload, program: Any, content: bytes) -> bytes:
    """Fixed ranges for convolutions, and otherwise ranges that are found at each call."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(content)
    del model.graph.value_info[:]
    names = [argument.name for argument in model.graph.input]
    feeds = (dict(zip(names, map(np.asarray, s), strict=True)) for s in calibration(work))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/int8.onnx"
        if _is_convolutional(program):
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                model, path, Reader(), per_channel=True, activation_type=unsigned
            )
        else:
            quantization.quantize_dynamic(model, path, ["MatMul"], per_channel=True)
        return onnx.load(path).SerializeToString()


def openvino_in_int8(work: Workload, program: Any, model: Any) -> Any:
    import nncf

    kind = None if _is_convolutional(program) else nncf.ModelType.TRANSFORMER
    sets = nncf.Dataset([[t.numpy() for t in s] for s in calibration(work)])
    return nncf.quantize(model, sets, model_type=kind, subset_size=CALIBRATION_SETS)
