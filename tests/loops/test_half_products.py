"""Products of half-precision operands, with and without instructions for bfloat16."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.codegen import widening_dots
from lampwork.codegen.target import Target, host_target


def integers(dtype, *shape):
    """Numbers whose products and sums are exact in a half type."""
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.fixture(params=["float16", "bfloat16", "pairs"])
def dtype(request, monkeypatch):
    """Pairs are packed on any machine, and multiplied by their formula if need be."""
    if request.param == "pairs" and not host_target().multiplies_bfloat16:
        monkeypatch.setattr(widening_dots, "FEWEST_LANES", math.inf)
    monkeypatch.setattr(Target, "multiplies_bfloat16", request.param == "pairs")
    return torch.float16 if request.param == "float16" else torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_odd_depths_and_symbolic_sizes(dtype, transposed):
    def product(a, b):
        return F.linear(a, b)

    compiled = lw.script(product)
    for rows, depth, columns in [(21, 33, 70), (40, 18, 19)]:
        a, b = integers(dtype, rows, depth), integers(dtype, columns, depth)
        a[1, -1] = math.inf
        if transposed:
            a, b = (x.t().contiguous().t() for x in (a, b))
        torch.testing.assert_close(compiled(a, b), product(a, b), rtol=0, atol=0, equal_nan=True)


def test_a_frozen_convolution(dtype):
    layer = nn.Conv2d(3, 20, 3, padding=1, bias=False, dtype=dtype)
    layer.weight.copy_(integers(dtype, 20, 3, 3, 3))
    x = integers(dtype, 2, 3, 7, 9)
    torch.testing.assert_close(lw.freeze(layer)(x), layer(x), rtol=0, atol=0)
