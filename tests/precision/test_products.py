"""Products that follow a lowered layer, or that take another form in one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from vector_widths import vectors_of

import lampwork as lw


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


class Attention(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.first, self.project = nn.Linear(32, 32), nn.Linear(32, 96)
        self.is_causal = is_causal

    def forward(self, x):
        heads = self.project(self.first(x)).unflatten(-1, (6, 16)).transpose(1, 2)
        query, key, value = heads.chunk(3, 1)
        return F.scaled_dot_product_attention(query * 2, key, value, is_causal=self.is_causal)


@pytest.mark.slow
@pytest.mark.parametrize(("is_causal", "width"), [(False, 64), (True, 32)])
def test_attention_is_lowered_for_any_length(is_causal, width):
    module = Attention(is_causal)
    frozen = lw.freeze(module, "bfloat16")
    with vectors_of(width):
        for length in (67, 80, 71, 3):
            x = torch.randn(2, length, 32)
            assert error(frozen(x), module(x)) < 0.01


@pytest.mark.parametrize(("keep", "length", "is_lowered"), [
    ([], 64, True), (["project"], 64, False), ([], 8, False),
])  # fmt: skip
def test_attention_follows_its_queries(keep, length, is_lowered):
    frozen = lw.freeze(Attention(False), "int8", keep_float32=keep)
    assert ("bfloat16" in lw.explain(frozen, torch.randn(1, length, 32)).loops) == is_lowered


def test_a_gradient_passes_through_lowered_attention():
    module, x = Attention(False), torch.randn(1, 64, 32, requires_grad=True)
    with torch.enable_grad():
        results = (run(x).square().sum() for run in (lw.freeze(module, "bfloat16"), module))
        assert error(*(torch.autograd.grad(y, x)[0] for y in results)) < 0.02


def test_winograds_method_in_bfloat16():
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 15, 16)
    frozen = lw.freeze(layer, "bfloat16")
    assert "Winograd" in lw.explain(frozen, x).loops
    assert error(frozen(x), layer(x)) < 0.01
    x[0, 0, 0, 0] = torch.inf
    assert torch.equal(frozen(x).isfinite(), layer(x).isfinite())


def test_a_model_that_is_itself_in_bfloat16_is_rounded_once():
    layer, x = nn.Conv2d(64, 64, 3, padding=1).bfloat16(), torch.randn(1, 64, 15, 16).bfloat16()
    assert "Winograd" not in lw.explain(lw.freeze(layer), x).loops
