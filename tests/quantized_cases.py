"""Quantized programs, and how closely native code must agree with torch's engine on them."""

import io

import pytest
import torch
from compiled_calls import watching
from operator_cases import randn
from torch import nn
from torch.ao import quantization
from torch.utils._pytree import tree_leaves

import lampwork as lw

DEPRECATED = pytest.mark.filterwarnings("ignore:(?s).*(quantiz|reduce_range|torch.jit)")


def quantized(*shape, scale=0.03, zero_point=121, dtype=torch.quint8):
    return torch.quantize_per_tensor(randn(*shape), scale, zero_point, dtype)


def assert_within_a_step(got, want, share=0.02):
    """Engines round a few elements the other way. Floats have no step, and must be close."""
    for n, (ours, theirs) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, n
            continue
        facts = [
            (x.dtype, x.shape, [s for s, size in zip(x.stride(), x.shape, strict=True) if size > 1])
            for x in (ours, theirs)
        ]
        assert facts[0] == facts[1], n
        if not theirs.is_quantized:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
            continue
        assert ours.q_scale() == pytest.approx(theirs.q_scale(), rel=1e-6), n
        assert ours.q_zero_point() == theirs.q_zero_point(), n
        gaps = (ours.int_repr().long() - theirs.int_repr()).abs()
        assert gaps.max() <= 1 and gaps.float().mean() <= share, n


def natively(compiled, *args):
    with watching() as variants:
        result = compiled(*args)
    fallbacks = [(x.refusal, x.calls) for x in variants if x.refusal or x.calls]
    assert not fallbacks, fallbacks
    return result


def reloaded(compiled):
    lw.save(compiled, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


def archived(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


def statically_quantized(model, *examples, engine="x86"):
    """It takes and gives quantized tensors, unless it has stubs."""
    model.eval().qconfig = quantization.get_default_qconfig(engine)
    for part in model.modules():
        if isinstance(part, nn.ConvTranspose2d):
            part.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(*examples)
    return quantization.convert(model)
