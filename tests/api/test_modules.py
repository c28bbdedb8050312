"""torch's own modules agree with eager. `tools/conformance_modules.py` tries every sample."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lampwork as lw

TOOL = SimpleNamespace(
    **runpy.run_path(f"{Path(__file__).parents[2]}/tools/conformance_modules.py")
)
X = torch.randn(2, 5, 8)
PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


def test_every_module_can_be_scripted_and_run():
    """On torch's operators, so that only the language is tried, and nothing is compiled."""
    for entry in TOOL.module_db:
        with torch.overrides.BaseTorchFunctionMode():
            TOOL.fallbacks_of(*next(TOOL.samples_of(entry)))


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
    assert not TOOL.fallbacks_of(layer, SimpleNamespace(args=[X], kwargs=masks))


@pytest.mark.parametrize(
    "kwargs", [{"key_padding_mask": PADDING}, {"attn_mask": CAUSAL, "average_attn_weights": False}]
)
def test_the_fast_path_of_attention_is_native(kwargs):
    module = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    assert not TOOL.fallbacks_of(module, SimpleNamespace(args=[X] * 3, kwargs=kwargs))


@torch.no_grad()
def test_an_encoder_gives_zeros_for_padding_as_eager_does():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    for kwargs in ({}, {"src_key_padding_mask": PADDING}):
        torch.testing.assert_close(lw.script(encoder)(X, **kwargs), encoder(X, **kwargs))
