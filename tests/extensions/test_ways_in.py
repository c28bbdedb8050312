"""One program that uses every shipped operator, by each way in and out."""

import pytest
import torch
from exported_models import Linked, needs
from library_operators import regions
from operator_cases import randn, without_torch

import lampwork as lw
from lampwork.export import AnyTensor, DType, Signature, Symbol, export_object


def detect(x, rois):
    weight, bias, offset = x[:, :, :1, :1], x[:, 0, 0, 0], x[:, :2] * 2
    x = torch.ops.torchvision.deform_conv2d(
        x, weight, offset, x, bias, 1, 1, 0, 0, 1, 1, 1, 1, False
    )
    kept = torch.ops.torchvision.nms(rois[:, 1:], rois[:, 2], 0.2)
    signal = torch.ops.torchvision.roi_align(x, rois[kept], 0.25, 2, 2, 2, True).flatten(2)
    filtered = torch.zeros(signal.size(0), 2, 5)
    torch.ops.torchaudio._lfilter_core_loop(signal, torch.full((2, 2), 0.5), filtered)
    return filtered


CALLS = [(randn(2, 3, 8, 8), regions(count, 2)) for count in (12, 30)]


def archived(folder):
    torch.jit.save(torch.jit.script(detect), str(folder / "detect.pt"))
    return lw.load(folder / "detect.pt")


@pytest.mark.slow
@pytest.mark.parametrize("way", [archived, lambda _: lw.trace(detect, CALLS[0])])
def test_archives_and_traces(way, tmp_path):
    compiled = way(tmp_path)
    for call in CALLS:
        torch.testing.assert_close(compiled(*call), detect(*call))
    assert not lw.explain(compiled, *CALLS[0]).fallbacks


def test_without_torch(tmp_path):
    torch.testing.assert_close(without_torch(detect, CALLS[0], tmp_path), detect(*CALLS[0]))


@pytest.mark.slow
@needs("cc")
def test_exported(tmp_path):
    shapes = (2, 3, 8, 8), (Symbol("n"), 5)
    signature = Signature("forward", tuple(AnyTensor(DType.FLOAT32, s) for s in shapes), {})
    instance = Linked(export_object(lw.script(detect), [signature]), tmp_path)()
    for call in CALLS:
        torch.testing.assert_close(torch.from_numpy(instance.forward(*call).copy()), detect(*call))
