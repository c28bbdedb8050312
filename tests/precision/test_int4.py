"""Weights in int4, and inputs that are rounded in groups."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from vector_widths import WIDTHS, vectors_of

import lampwork as lw
from lampwork.runtime.weights.encodings import CODECS


@pytest.fixture(autouse=True)
def seeded_without_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def decoded(weight, precision):
    codec = CODECS[precision]
    return torch.from_numpy(codec.decode(codec.encode(weight.detach().float().numpy(), None)))


def whole_steps(*shape):
    """An input that rounding in groups does not change, though its groups differ widely."""
    codes = torch.randint(-127, 128, shape).view(-1, 32)
    codes[:, 5] = torch.where(codes[:, 6] > 0, 127, -127)
    return (codes * 2.0 ** torch.randint(-9, -3, (len(codes), 1))).view(shape)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.parametrize("width", WIDTHS)
def test_the_sums_are_those_of_the_decoded_weights(precision, width):
    layer = nn.Linear(96, 45)
    weight = decoded(layer.weight, precision)
    with vectors_of(width):
        frozen = lw.freeze(layer, precision)
        for x in (whole_steps(96), whole_steps(2, 7, 96)):
            assert_close(frozen(x), x @ weight.T + layer.bias)
        assert "widening_dot" in lw.explain(frozen, x).loops


@pytest.mark.parametrize("outputs", [1, 3])
def test_any_number_of_rows_and_few_outputs(outputs):
    layer = nn.Linear(32, outputs, bias=False)
    frozen, weight = lw.freeze(layer, "int4"), decoded(layer.weight, "int4")
    for rows in (5, 19, 2, 0):
        x = whole_steps(rows, 32)
        assert_close(frozen(x), x @ weight.T)


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_an_outlier_coarsens_only_its_group_and_a_nan_only_its_row(precision):
    layer, x = nn.Linear(64, 16, bias=False), whole_steps(4, 64)
    layer.weight[:, :32] = 0
    x[0, 3], x[1, 40], x[2, 40], x[3] = 1e6, math.nan, math.inf, 0
    result = lw.freeze(layer, precision)(x)
    assert_close(result[::3], x[::3] @ decoded(layer.weight, precision).T)
    assert not result[1:3].isfinite().any()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_fitted_scales_beat_those_from_the_largest_weight(size):
    groups = torch.randn(64, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / steps).round().clamp(-8, 7) * steps
    fitted = decoded(groups * size, "int4") / size
    assert (fitted - groups).norm() < 0.97 * (plain - groups).norm()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.wide, self.odd = nn.Embedding(50, 64), nn.Linear(64, 40), nn.Linear(40, 64)

    def forward(self, tokens):
        rows = self.wide.weight.index_select(0, tokens)
        return self.odd(self.wide(self.table(tokens))) @ self.table.weight.T, rows


@pytest.mark.slow
def test_tables_and_partial_groups_get_int8_and_all_is_saved():
    model, tokens = Tied(), torch.arange(9)
    frozen = lw.freeze(model, "int4")
    chosen = {x.layer: x.precision for _, x in frozen._lampwork_weights.encodings.values()}
    assert chosen == {"table": "int8", "wide": "int4", "odd": "int8"}
    scores, rows = frozen(tokens)
    assert_close(rows, decoded(model.wide.weight, "int4")[:9])
    assert (scores - model(tokens)[0]).norm() < 0.12 * scores.norm()
    lw.save(frozen, file := io.BytesIO())
    loaded = lw.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(loaded(tokens.numpy())[0], scores)
