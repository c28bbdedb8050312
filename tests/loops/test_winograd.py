"""Convolutions with many channels and windows of three taps."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.loops.cpu import winograd


@pytest.fixture
def always(monkeypatch):
    """Small convolutions, in small slices, are quick to check."""
    monkeypatch.setattr(winograd, "_pays", lambda *_: True)
    monkeypatch.setattr(winograd, "_SLICE_BYTES", 0)
    monkeypatch.setattr(winograd, "_FEWEST_TILES", 40)


def integers(*shape):
    """Floats for which the transforms and the sums are exact."""
    return torch.randint(-4, 5, shape).float()


def is_minimal(compiled, *args):
    return any("Winograd" in kernel.unfused for kernel in lw.explain(compiled, *args).kernels)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_it_is_used_only_where_it_saves_time():
    wide, narrow = (lw.freeze(nn.Conv2d(c, c, 3).eval()) for c in (256, 8))
    assert is_minimal(wide, torch.randn(1, 256, 20, 20))
    assert not is_minimal(narrow, torch.randn(1, 8, 20, 20))


@pytest.mark.slow
def test_odd_sizes_with_an_epilogue_in_place(always):
    def block(total, x, weight):
        return total.add_(F.conv2d(x, weight, padding=1).relu())

    compiled = lw.script(block)
    for batch, height, width in [(2, 9, 12), (3, 4, 15), (1, 1, 1)]:
        total, x = integers(batch, 19, height, width), integers(batch, 5, height, width)
        args = x, integers(19, 5, 3, 3)
        assert_equal(compiled(total.clone(), *args), block(total, *args))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Conv1d(6, 17, 3), (2, 6, 45)), (nn.Conv3d(5, 9, 3, (1, 2, 1), 1), (1, 5, 5, 8, 7))],
)
def test_other_ranks(always, layer, shape):
    for parameter in layer.parameters():
        parameter.copy_(integers(*parameter.shape))
    frozen, x = lw.freeze(layer), integers(*shape)
    assert_equal(frozen(x), layer(x))
    assert is_minimal(frozen, x)


@pytest.mark.slow
def test_infinities_and_marks_for_missing_data_stay_as_in_eager(always):
    layer = nn.Conv2d(6, 17, 3, bias=False)
    layer.weight.copy_(integers(17, 6, 3, 3))
    frozen = lw.freeze(layer)
    for special in (math.inf, -math.inf, math.nan, 2.0**100):
        x = integers(1, 6, 9, 8)
        x[0, 2, -2, -1] = special
        assert_equal(frozen(x), layer(x))
    assert is_minimal(frozen, x)


def test_a_masked_filter_sees_nothing_of_what_it_masks(always):
    layer = nn.Conv2d(6, 17, 3)
    layer.weight[:, :, 2] = 0
    frozen, x = lw.freeze(layer), torch.randn(1, 6, 8, 8)
    before = frozen(x)
    x[:, :, -1] = -999
    assert_equal(frozen(x), before)
