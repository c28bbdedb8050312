"""Whole quantized models, by every way in."""

import copy
import io
import zipfile

import pytest
import torch
from compiled_calls import OnTorch
from operator_cases import randn, without_torch
from quantized_cases import DEPRECATED, archived, natively, reloaded, statically_quantized
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized as nnq
from torch.ao.quantization import quantize_fx

import lampwork as lw

pytestmark = DEPRECATED
X = randn(2, 3, 6, 6)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.first, self.relu = nn.Conv2d(3, 8, 1), nn.ReLU(inplace=True)
        self.second = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.join, self.head = nnq.FloatFunctional(), nn.Linear(8, 5)

    def forward(self, x):
        x = self.relu(self.first(self.quantize(x)))
        x = self.join.add(x, self.second(x))
        return self.dequantize(self.head(x.mean([2, 3])))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.lstm, self.head = nn.Embedding(20, 6), nn.LSTM(6, 4), nn.Linear(4, 3)

    def forward(self, words):
        return self.head(self.lstm(self.words(words))[0])


def static():
    return statically_quantized(Residual(), X), X


def dynamic():
    table = {"words": quantization.float_qparams_weight_only_qconfig_4bit}
    table |= dict.fromkeys(["lstm", "head"], quantization.default_dynamic_qconfig)
    model = quantization.quantize_dynamic(Tagger().eval(), table)
    model.words.dtype = torch.quint4x2
    return model, torch.tensor([[3, 1], [19, 0]])


WAYS = {
    "script": lambda model, x: lw.script(model),
    "trace": lw.trace,
    "freeze": lambda model, x: lw.freeze(model),
    "file": lambda model, x: reloaded(lw.script(model)),
    "traced file": lambda model, x: reloaded(lw.trace(model, x)),
    "scripted archive": lambda model, x: archived(torch.jit.script(model)),
    "traced archive as a file": lambda model, x: reloaded(archived(torch.jit.trace(model, x))),
    "live TorchScript": lambda model, x: lw.script(torch.jit.script(model)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [static, dynamic])
def test_every_way_in(make, way):
    model, x = make()
    compiled = WAYS[way](model, x)
    torch.testing.assert_close(natively(compiled, x), model(x))
    with OnTorch():
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.slow
def test_without_torch(tmp_path):
    model, x = static()
    torch.testing.assert_close(without_torch(model, (x,), tmp_path), model(x))


def test_graph_mode_quantization():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)).eval()
    prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (X,))
    prepared(X)
    model = quantize_fx.convert_fx(prepared)
    torch.testing.assert_close(natively(reloaded(lw.script(model)), X), model(X))


def test_float_layers_after_quantized_ones_have_gradients():
    model = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 4), nn.LayerNorm(4))
    model = quantization.quantize_dynamic(model)
    last = [*model[2].parameters()]
    gradients = [torch.autograd.grad(f(X).square().sum(), last) for f in (lw.script(model), model)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_loaded_model_can_be_copied():
    model, x = static()
    torch.testing.assert_close(copy.deepcopy(archived(torch.jit.trace(model, x)))(x), model(x))


def test_an_impossible_window_is_refused():
    layer = nn.Sequential(nnq.Conv2d(2, 2, 1, stride=77))
    x = torch.quantize_per_tensor(X[:, :2], 0.1, 0, torch.quint8)
    torch.jit.save(torch.jit.trace(layer, x), original := io.BytesIO())
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b"M\0M\0", bytes(4)).replace(b"KMKM", b"K\0K\0")
            )
    with pytest.raises(lw.CompileError, match="an impossible window"):
        lw.load(io.BytesIO(file.getvalue()))
