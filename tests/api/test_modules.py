"""torch's own modules agree with eager. `make modules` tries every sample."""

import pytest
import torch
from conformance.modules import ENTRIES, built, check_module, samples_of
from conformance.verdicts import Kind
from torch import nn

import lampwork as lw

X = torch.randn(2, 5, 8)
PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.slow
def test_every_module_can_be_scripted_and_run():
    """On torch's operators, so that only the language is tried, and nothing is compiled."""
    for entry in ENTRIES.values():
        with torch.overrides.BaseTorchFunctionMode():
            verdict = check_module(*built(entry, *next(samples_of(entry))))
        assert verdict.kind in (Kind.NATIVE, Kind.FELL_BACK), entry.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        ({}, {"src_mask": CAUSAL.T, "src_key_padding_mask": PADDING}),
        ({}, {"src_mask": CAUSAL * -0.5}),
    ],
)
def test_the_encoder_layers_fast_path_is_native(options, masks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    assert check_module(layer, ((X,), masks)) == (Kind.NATIVE, "")


@pytest.mark.parametrize(
    "kwargs", [{"key_padding_mask": PADDING}, {"attn_mask": CAUSAL, "average_attn_weights": False}]
)
def test_the_fast_path_of_attention_is_native(kwargs):
    module = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    assert check_module(module, ((X,) * 3, kwargs)) == (Kind.NATIVE, "")


@pytest.mark.parametrize("compiler", [lw.script, lw.freeze])
def test_the_items_of_a_compiled_container_can_be_replaced_and_deleted(compiler):
    compiled = compiler(nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Sigmoid()))
    compiled(X)
    compiled[0] = nn.Softsign()
    del compiled[2]
    torch.testing.assert_close(compiled(X), nn.Softsign()(X).tanh())


@torch.no_grad()
def test_an_encoder_gives_zeros_for_padding_as_eager_does():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    for kwargs in ({}, {"src_key_padding_mask": PADDING}):
        torch.testing.assert_close(lw.script(encoder)(X, **kwargs), encoder(X, **kwargs))
