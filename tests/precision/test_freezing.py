"""`freeze` with a precision: what is lowered, how near the answers stay, and what is refused."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from vector_widths import vectors_of

import lampwork as lw

MOST_ERROR = {"bfloat16": 0.01, "int8": 0.03}


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 64)
        self.layers = nn.ModuleList([nn.Linear(64, 70), nn.Linear(70, 64)])
        self.columns = nn.Parameter(torch.randn(64, 64) / 8)
        self.shift = nn.Parameter(torch.randn(5, 64))
        self.register_buffer("bank", torch.rand(50, 7))

    def forward(self, tokens):
        x = self.table(tokens) + self.shift[0]
        for layer in self.layers:
            x = layer(x).tanh()
        return (x @ self.columns @ self.table.weight.T).abs() @ self.bank


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(True))
        self.grouped = nn.Conv2d(16, 16, 3, padding=1, groups=2)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.head = nn.Conv2d(16, 10, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.depthwise(x + self.grouped(x)))


def tokens():
    return torch.randint(50, (2, 9))


def images():
    return torch.randn(2, 3, 11, 11)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    return float((got - expected).norm() / expected.norm())


def layers(frozen):
    return {x.layer: x for _, x in frozen._lampwork_weights.encodings.values()}


def through_archive(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@pytest.mark.slow
@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize(("build", "make"), [(Text, tokens), (Images, images)])
@pytest.mark.parametrize(("precision", "count"), [("bfloat16", 0), ("int8", 0), ("int8", 8)])
def test_the_answer_is_near_eagers(build, make, precision, count, width):
    """Code for 32-byte vectors has neither VNNI nor instructions for bfloat16."""
    module, x = build().eval(), make()
    before = module(x)
    frozen = lw.freeze(module, precision, [(make(),) for _ in range(count)] or None)
    with vectors_of(width):
        result = frozen(x)
    assert 1e-5 < error(result, before) < MOST_ERROR[precision]
    assert result.stride() == before.stride()
    assert torch.equal(module(x), before)


@pytest.mark.parametrize(
    "way_in",
    [
        lw.script,
        lambda module: lw.trace(module, tokens()),
        through_archive,
        torch.jit.script,
    ],
)
def test_only_the_weights_of_layers_are_lowered(way_in):
    found = layers(lw.freeze(way_in(Text().eval()), "int8"))
    dims = {name: layer.dim for name, layer in found.items()}
    assert dims == {"table": 0, "layers.0": 0, "layers.1": 0, "columns": 1}


@pytest.mark.parametrize("way_in", [through_archive, lambda module: module])
def test_what_torchscript_has_frozen_is_lowered(way_in):
    module, x = nn.Linear(40, 8).eval(), torch.randn(3, 40)
    frozen = lw.freeze(way_in(torch.jit.freeze(torch.jit.script(module))), "int8")
    assert 1e-4 < error(frozen(x), module(x)) < MOST_ERROR["int8"]


def test_quiet_samples_are_not_given_the_range_of_loud_ones():
    layer, (quiet, loud) = nn.Conv1d(8, 8, 3, bias=False), torch.randn(2, 1, 8, 30)
    frozen = lw.freeze(layer, "int8", [quiet, loud * 100])
    assert error(frozen(quiet), layer(quiet)) < MOST_ERROR["int8"]


@pytest.mark.parametrize("value", [0.0, 0.01])
def test_a_blank_example_fixes_no_range(value):
    net, x = nn.Sequential(nn.Conv1d(8, 8, 3), nn.Conv1d(8, 8, 3)), torch.randn(1, 8, 30)
    frozen = lw.freeze(net, "int8", [torch.full_like(x, value)])
    assert error(frozen(x), net(x)) < MOST_ERROR["int8"]


def test_a_filter_over_one_channel_is_left():
    assert [*layers(lw.freeze(Images().eval(), "int8"))] == ["stem.0", "grouped", "head"]


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2)
        self.memory = nn.GRU(32, 32)

    def forward(self, x):
        return self.attention(x, self.memory(x)[0], x * 2, need_weights=False)[0]


@pytest.mark.slow
def test_parts_of_a_weight_and_recurrent_layers_are_computed_in_integers():
    module, x = Attends().eval(), torch.randn(5, 2, 32)
    frozen = lw.freeze(module, "int8", [(torch.randn(5, 2, 32),)])
    assert len(layers(frozen)) == 4
    assert error(frozen(x), module(x)) < MOST_ERROR["int8"]
    assert sum("widening_dot" in k.loops for k in lw.explain(frozen, x).kernels) >= 6


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_an_outlier_channel_does_not_drown_the_rest(is_calibrated):
    layer, sizes = nn.Linear(512, 32), torch.ones(512)
    sizes[7] = 60
    layer.weight[:, 7] /= 60
    x, example = torch.randn(2, 64, 512) * sizes
    frozen = lw.freeze(layer, "int8", [(example,)] if is_calibrated else None)
    assert error(frozen(x), layer(x)) < 0.04  # One scale for each row alone gives 0.09.


@pytest.mark.parametrize("precision", MOST_ERROR)
def test_rows_are_independent_and_keep_their_nans(precision):
    layer, x = nn.Linear(40, 8, bias=False), torch.randn(4, 40)
    x[0], x[1, 3], x[2] = 0, torch.nan, x[2] * 1e20
    result = lw.freeze(layer, precision)(x)
    assert not result[0].any() and result[1].isnan().all()
    for row in (2, 3):
        assert error(result[row].double(), layer(x)[row].double()) < MOST_ERROR[precision]


def test_sizes_may_vary_and_dtypes_are_kept():
    layer = nn.Linear(40, 8, dtype=torch.bfloat16)
    frozen = lw.freeze(layer, "int8")
    for shape in [(40,), (3, 40), (7, 40), (0, 40)]:
        x = torch.randn(shape, dtype=torch.bfloat16)
        torch.testing.assert_close(frozen(x), layer(x), atol=0.03, rtol=0)
    with pytest.raises(RuntimeError):
        frozen(torch.randn(3, 41, dtype=torch.bfloat16))


def test_a_gradient_passes_through_the_rounding():
    layer = nn.Linear(40, 8)
    with torch.enable_grad():
        x = torch.randn(64, 40, requires_grad=True)
        forms = lw.freeze(layer, "int8"), layer
        got, expected = (torch.autograd.grad(f(x).square().sum(), x)[0] for f in forms)
    assert error(got, expected) < MOST_ERROR["int8"]


def test_explain_gives_the_error_that_a_layer_has():
    layer, x = nn.Sequential(nn.Conv1d(8, 16, 3)), torch.randn(4, 8, 50)
    frozen = lw.freeze(layer, "int8", [x])
    report = lw.explain(frozen, x)
    ((name, precision, reported),) = (vars(each).values() for each in report.layers)
    assert (name, precision) == ("0", "int8")
    assert reported == pytest.approx(error(frozen(x), layer(x)), rel=0.02)
    assert f"0: int8, error {reported:.2%}" in str(report) and "0: int8" in report.html()


def test_calibrated_convolutions_hand_each_other_bytes():
    chain = nn.Sequential(nn.Conv2d(8, 16, 1), nn.ReLU(True), nn.Conv2d(16, 16, 3, padding=1))
    x = torch.randn(1, 8, 12, 12)
    loops = lw.explain(lw.freeze(chain, "int8", [x]), x).loops
    written = [line for line in loops.splitlines() if line.startswith("define")]
    assert [line for line in written if "float32" in line] == written[-1:]


def test_named_layers_stay_in_float32():
    module = Text().eval()
    assert [*layers(lw.freeze(module, "int8", keep_float32=["layers", "col*"]))] == ["table"]
    x = tokens()
    torch.testing.assert_close(lw.freeze(module, "int8", keep_float32="*")(x), module(x))


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layer(x.mul_(2)), self.calls.clone()


def test_calibration_changes_neither_the_state_nor_the_examples():
    x = torch.ones(2, 8)
    frozen = lw.freeze(Counts(), "int8", [{"x": x}, [x], x.numpy()])
    assert x.eq(1).all() and frozen(x)[1] == 1


def test_a_trace_is_calibrated_on_sizes_that_it_has_not_seen():
    class Branches(nn.Linear):
        def forward(self, x):
            return super().forward(x if len(x) > 2 else -x)

    frozen = lw.freeze(lw.trace(Branches(8, 8), torch.randn(2, 8)), "int8", [torch.randn(5, 8)])
    assert layers(frozen)["weight"].error > 0


@pytest.mark.parametrize("way_in", [lw.script, lambda module: lw.trace(module, torch.ones(3, 40))])
def test_copies_keep_the_precision(way_in):
    frozen, x = lw.freeze(way_in(nn.Linear(40, 8)), "int8"), torch.randn(3, 40)
    for other in (copy.deepcopy(frozen), lw.freeze(frozen), pickle.loads(pickle.dumps(frozen))):
        assert torch.equal(other(x), frozen(x))


def test_a_weight_that_is_handed_out_may_be_changed():
    frozen, x = lw.freeze(nn.Linear(40, 8, bias=False), "int8"), torch.randn(3, 40)
    frozen(x)
    frozen.weight.fill_(0.3)
    torch.testing.assert_close(frozen(x), x.sum(1, True).expand(3, 8) * 0.3)
    assert "handed out" in str(lw.explain(frozen, x))
    assert not layers(lw.freeze(frozen))


def test_code_for_floats_is_not_taken_from_the_cache():
    layer, x = nn.Linear(40, 8), torch.randn(3, 40)
    exact = lw.freeze(layer)(x)
    results = [lw.freeze(layer, precision)(x) for precision in ("int8", "bfloat16", None)]
    assert not torch.equal(results[0], results[1]) and torch.equal(results[2], exact)


def test_a_module_with_nothing_to_lower_is_reported():
    with pytest.warns(RuntimeWarning, match="no layer to compute in int8") as warned:
        lw.freeze(nn.LayerNorm(4), "int8")
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"precision": "int3"}, ValueError, "one of 'float32', 'bfloat16', 'int8', 'int4'"),
        ({"precision": torch.int8}, ValueError, "not torch.int8"),
        ({"calibration": [(np.ones(4),)]}, ValueError, "need a precision"),
        ({"precision": "int8", "calibration": torch.ones(2, 4)}, TypeError, "argument tuples"),
        ({"precision": "int8", "calibration": []}, ValueError, "no examples"),
        ({"precision": "int8", "calibration": [torch.ones(3)]}, RuntimeError, r"calibration\[0\]"),
        ({"precision": "int8", "keep_float32": ["head"]}, ValueError, "'head'"),
    ],
)
def test_mistakes(options, kind, text):
    with pytest.raises(kind, match=text):
        lw.freeze(nn.Linear(4, 4), **options)
