"""Operators on quantized tensors, against torch's engine."""

import pytest
import torch
import torch.nn.functional as F
from operator_cases import assert_same_error, cases, channels_last, randn
from quantized_cases import (
    DEPRECATED,
    assert_within_a_step,
    natively,
    quantized,
    statically_quantized,
)
from torch import nn
from torch.ao import quantization
from torch.ao.nn import intrinsic
from torch.ao.nn import quantized as nnq
from torch.nn.utils.rnn import pack_padded_sequence

import lampwork as lw

pytestmark = DEPRECATED
ops = torch.ops.quantized


def conversions(x, q):
    signed = torch.quantize_per_tensor(x * 9, 0.1, -3, torch.qint8)
    wide = torch.quantize_per_tensor(x, torch.tensor(1e-4), torch.tensor(7), torch.qint32)
    return signed, wide, signed.dequantize(), q.int_repr(), torch.dequantize(q)


def facts(x, q):
    kinds = (
        q.dtype == torch.quint8,
        q.is_quantized,
        isinstance(q, torch.Tensor),
        isinstance(q, tuple),
    )
    return kinds, len(q), list(q.shape), q.dim(), q.q_scale(), q.q_zero_point(), q > q.flip(0)


def moves(x, q):
    first, second = q
    views = q.flatten(1), q[:, 1:3], q.transpose(1, 2), q.chunk(2, 1), q.reshape(2, -1), second
    return views, q.permute(0, 2, 3, 1).contiguous(), F.channel_shuffle(q, 2), [y[0] for y in first]


def pools(x, q):
    averages = F.avg_pool2d(q, 3, 2, 1), F.adaptive_avg_pool2d(q, 1), q.mean([2, 3])
    return averages, F.max_pool2d(q, 3, 2, 1), F.interpolate(q, scale_factor=2), F.pad(q, (1, 2))


def activations(x, q):
    own_scale = F.relu(q), F.relu6(q), F.hardtanh(q), q.clamp(-0.5, 1), F.leaky_relu(q), F.gelu(q)
    given = ops.hardswish(q, 0.02, 30), ops.elu(q, 0.023, 60), ops.softmax(q, 1, 1 / 256, 0)
    return own_scale, given, q.sigmoid(), q.tanh(), F.hardsigmoid(q), q.clone().relu_()


def arithmetic(x, q):
    other = torch.quantize_per_tensor(x * x, 0.023, 5, torch.quint8)
    pairs = [f(q, other, 0.047, 70) for f in (ops.add, ops.add_relu, ops.mul)]
    joins = ops.cat([q, other], 1, 0.041, 99), torch.cat([q, q], 0)
    numbers = [f(q, n) for f in (ops.add_scalar, ops.mul_scalar) for n in (-9.0, 0.5, 7.0)]
    return pairs, joins, numbers


def chosen(x, q):
    for _ in range(int(x.abs().max())):
        q = ops.add(q, q, 0.11, 100) if x.sum() > 0 else q.sigmoid()
    return q


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [conversions, facts, moves, pools, activations, arithmetic, chosen]
)
def test_operators(program):
    x, q = randn(2, 4, 6, 6), quantized(2, 4, 6, 6)
    assert_within_a_step(natively(lw.script(program), x, q), program(x, q))


def test_channels_last_is_kept():
    x, q = channels_last(randn(2, 4, 6, 6)), channels_last(quantized(2, 4, 6, 6))
    for program in (pools, arithmetic):
        assert_within_a_step(natively(lw.script(program), x, q), program(x, q))


def rectify(q):
    return q[0].relu_()


def test_an_argument_is_changed_in_place_whatever_its_scale():
    compiled = lw.script(rectify)
    for scale, zero_point in ((0.1, 100), (0.02, 7), (0.03, 131)):
        ours, theirs = (quantized(2, 9, scale=scale, zero_point=zero_point) for _ in range(2))
        assert_within_a_step([natively(compiled, ours), ours], [rectify(theirs), theirs], 0)


def with_fallback(q):
    return q.relu().sort()[0].dequantize()


def test_an_operator_without_a_form_runs_on_torch():
    compiled, q = lw.script(with_fallback), quantized(3, 9)
    for _ in range(3):
        assert torch.equal(compiled(q), with_fallback(q))


@cases(
    (lambda x: torch.quantize_per_tensor(x, 0.1, 300, torch.quint8), randn(3)),
    (lambda x: torch.quantize_per_tensor(x.double(), 0.1, 0, torch.qint8), randn(3)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


LAYERS = {
    "linear": (lambda: intrinsic.LinearReLU(nn.Linear(10, 7), nn.ReLU()), (2, 3, 10)),
    "1d": (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2), (2, 4, 11)),
    "2d": (lambda: nn.Conv2d(6, 20, (3, 2), (2, 1), 1, groups=2), (2, 6, 7, 7)),
    "depthwise": (lambda: nn.Conv2d(24, 24, 3, 1, 1, groups=24), (1, 24, 7, 7)),
    "3d": (lambda: nn.Conv3d(3, 4, 2, padding=1), (1, 3, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(4), (2, 4, 5, 5)),
    "layer norm": (lambda: nn.LayerNorm(9), (3, 9)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 5, 5)),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), (2, 4, 5, 5)),
    "leaky": (lambda: nn.LeakyReLU(0.1), (2, 9)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_static_layers(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    layer = statically_quantized(nn.Sequential(make()), randn(*shape))
    q = quantized(*shape, scale=0.06, zero_point=61)  # 7 bits, with which no engine saturates.
    assert_within_a_step(natively(lw.script(layer), q), layer(q))


def test_a_weight_with_zero_points_and_a_bias_that_changes():
    layer, q = nnq.Conv2d(4, 8, 3, padding=1), quantized(1, 4, 5, 5, scale=0.06, zero_point=61)
    layer.scale, layer.zero_point, compiled = 0.2, 120, lw.script(layer)
    for zero_point in (9, -4):
        weight = quantized(8, 4, 3, 3, scale=0.05, zero_point=zero_point, dtype=torch.qint8)
        layer.set_weight_bias(weight, bias := randn(8))
        for _ in range(2):
            assert_within_a_step(natively(compiled, q), layer(q))
            bias += 1


PACKED = pack_padded_sequence(randn(4, 3, 6), [4, 2, 1])
DYNAMIC = {
    "linear": (lambda: nn.Linear(6, 9), randn(2, 3, 6)),
    "lstm": (lambda: nn.LSTM(6, 5, 2, bidirectional=True, batch_first=True), randn(2, 3, 6)),
    "packed gru": (lambda: nn.GRU(6, 5), PACKED),
    "lstm cell": (lambda: nn.LSTMCell(6, 5), randn(2, 6)),
    "rnn cell": (lambda: nn.RNNCell(6, 5), randn(2, 6)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, dtype", [*((name, torch.qint8) for name in DYNAMIC), ("packed gru", torch.float16)]
)
def test_dynamic_layers(name, dtype):
    torch.manual_seed(0)
    make, x = DYNAMIC[name]
    (layer,) = quantization.quantize_dynamic(nn.Sequential(make()), dtype=dtype)
    assert_within_a_step(natively(lw.script(layer), x), layer(x))


def test_dynamic_scales_of_zeros_and_of_tiny_values():
    layer = quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 9, bias=False)))
    compiled = lw.script(layer)
    for x in (torch.zeros(2, 6), randn(2, 6) * 1e-3, randn(2, 6).abs(), -randn(2, 6).abs()):
        torch.testing.assert_close(natively(compiled, x), layer(x), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("bits", ["", "_4bit"])
def test_embeddings(bits):
    indices = torch.tensor([3, 0, 9, 3, 1])
    for layer, cls, args in (
        (nn.Embedding(10, 8), nnq.Embedding, [indices]),
        (nn.EmbeddingBag(10, 8, mode="sum"), nnq.EmbeddingBag, [indices, torch.tensor([0, 2])]),
    ):
        layer.qconfig = getattr(quantization, f"float_qparams_weight_only_qconfig{bits}")
        layer = cls.from_float(layer)
        layer.dtype = torch.quint4x2 if bits else torch.quint8
        assert_within_a_step(natively(lw.script(layer), *args), layer(*args))
