"""Scripts that hold compiled modules, which are frozen and saved along with them."""

import inspect
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw

X = torch.linspace(-1, 1, 8).view(2, 4)


class Layer(nn.Linear):
    def forward(self, x, gain=1):
        return super().forward(x) * gain


class Inquisitive(Layer):
    def forward(self, x):
        # The trace guards this, of a tensor that its caller has computed.
        return super().forward(x, 0 if hasattr(x, "is_muted") else 1)


class Repeated(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x, count: int):
        for _ in range(count):
            x = self.step(x.tanh())
        return x


def traced(layer):
    return lw.trace(layer, X)


@pytest.mark.parametrize(("compile", "cls"), [(lw.script, Layer), (traced, Inquisitive)])
@torch.no_grad()
def test_a_compiled_part_is_frozen_and_saved_with_its_holder(compile, cls):
    torch.manual_seed(0)
    layer = cls(4, 4)
    expected, frozen = Repeated(layer)(X, 6), lw.freeze(Repeated(compile(layer)))
    layer.weight.zero_()
    assert_close(frozen(X, 6), expected)
    report = lw.explain(frozen, X, 6)
    assert report.fallbacks == [] and report.loops.count("argument ") == 1
    lw.save(frozen, file := io.BytesIO())
    assert_close(lw.load(io.BytesIO(file.getvalue()))(X, 6), expected)


@pytest.mark.parametrize("compile", [lw.script, traced])
def test_a_compiled_method_has_its_own_signature(compile):
    signature = inspect.signature(compile(Layer(4, 4)).forward)
    assert list(signature.parameters) == ["x", "gain"]


@pytest.mark.slow
@pytest.mark.parametrize("compile", [lw.script, lambda x: lw.trace(x, torch.ones(2, 64))])
@torch.no_grad()
def test_a_compiled_part_takes_the_precision_of_its_holder(compile):
    torch.manual_seed(0)
    layer, x = Layer(64, 64), torch.randn(2, 64)
    expected = lw.freeze(Repeated(layer), precision="int8")(x, 2)
    frozen = lw.freeze(Repeated(compile(layer)), precision="int8")
    assert_close(frozen(x, 2), expected)
    assert not torch.allclose(expected, Repeated(layer)(x, 2), atol=1e-5)
    kept = lw.freeze(Repeated(compile(layer)), precision="int8", keep_float32=["step"])
    assert_close(kept(x, 2), Repeated(layer)(x, 2))
