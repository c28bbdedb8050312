"""`torch.autocast`, round a call and inside a program."""

import io
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from compiled_calls import watching
from operator_cases import randn, without_torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.ops.autocast import POLICIES
from lampwork.ops.symbolic.table import overloads

X = randn(3, 8)
# A few steps of bfloat16, whose own precision is 2 ** -8.
CLOSE = {"rtol": 3e-2, "atol": 3e-2}


def assert_native(compiled, program, *args):
    with watching() as variants:
        assert_close(compiled(*args), program(*args), **CLOSE)
    assert not [str(x.refusal or x.calls) for x in variants if x.refusal or x.calls]


def saved(compiled):
    lw.save(compiled, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


WAYS = {
    "script": lw.script,
    "trace": lambda model: lw.trace(model, X),
    "freeze": lw.freeze,
    "file": lambda model: saved(lw.script(model)),
    "traced file": lambda model: saved(lw.trace(model, X)),
    "backend": lambda model: torch.compile(model, backend="lampwork", fullgraph=True),
}


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        outside = self.first(x)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            lowered = self.first(x)
            with torch.autocast("cpu", enabled=False):
                kept = self.second(lowered.float())
            asked = x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
            return outside, lowered, kept, asked, torch.cat([lowered, kept]), F.l1_loss(lowered, x)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_blocks_by_every_way_in(way):
    compiled = WAYS[way](model := Blocks())
    for mode in (nullcontext(), torch.autocast("cpu", torch.float16, True, False), nullcontext()):
        with torch.no_grad(), mode:
            assert_native(compiled, model, X)


def test_an_exported_program():
    model = Blocks().requires_grad_(False)
    assert_native(lw.compile(torch.export.export(model, (X,))), model, X)


@pytest.mark.parametrize("way", ["script", "trace"])
def test_gradients(way):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2))
    gradients = []
    with watching() as variants:
        for program in (WAYS[way](model), model):
            with torch.autocast("cpu"):
                loss = F.cross_entropy(program(X), torch.tensor([0, 1, 1]))
            gradients.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert_close(*gradients, **CLOSE)
    assert variants and not any(variant.refusal for variant in variants)


def composed(x, cell, state):
    products = (
        torch.einsum("ij,kj->ik", x, x), torch.einsum("ij,ij->ij", x, x), torch.inner(x, x),
        torch.inner(x[0], x[1]), torch.tensordot(x, x, 2), torch.tensordot(x, x.T, 1), x @ x[0],
        torch.mv(x, x[0]), x.double() @ x.double().T, torch.linalg.multi_dot([x, x.T, x]),
    )  # fmt: skip
    half = x.bfloat16()
    padded = [F.pad(half, (1, 1), mode) for mode in ("reflect", "replicate", "constant")]
    copied = half.index_copy(0, torch.tensor([1]), x[:1])
    return products, padded, copied, half.prod(1), half.sum(), cell(half, state)


def test_operators_that_torch_composes():
    cell = nn.LSTMCell(8, 8).requires_grad_(False)
    with torch.autocast("cpu"):
        assert_native(lw.script(composed), composed, X, cell, (X, X))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["script", "trace"])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 4)),
        nn.GRU(8, 4),
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True),
        nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.PReLU(), nn.LayerNorm(6)),
    ],
    ids=["lstm", "gru", "encoder", "convolution"],
)
def test_layers(layer, way):
    x = randn(2, 3, 8)
    with torch.no_grad():
        compiled = lw.script(layer.eval()) if way == "script" else lw.trace(layer.eval(), x)
        with torch.autocast("cpu"):
            assert_native(compiled, layer, x)


def test_every_operator_that_torch_lists_has_a_policy():
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    native = {kind for name in listed if overloads(kind := name.partition(".")[0])}
    # Of this one, torch lists only an overload that nothing calls.
    assert native - set(POLICIES) <= {"aten::_convolution"}


@torch.autocast("cpu")
def decorated(x):
    return x @ x.T


def chosen(x, is_on: bool):
    with torch.autocast("cpu", torch.float16) if is_on else nullcontext():
        for _ in range(int((x > 0).sum()) % 3):
            x = x + (x @ x.T @ x).tanh()
        return x @ x.T, decorated(x)


def test_a_manager_as_a_value_and_as_a_decorator():
    compiled = lw.script(chosen)
    for is_on in (True, False):
        assert_native(compiled, chosen, X / 4, is_on)


def interrupted(x):
    with torch.autocast("cpu"):
        y = x @ x.T
        print(y.dtype)
        if y.sum() < 0:
            raise ValueError("negative")
        return y @ y


def test_a_step_that_is_not_native_inside_a_block(capsys):
    compiled = lw.script(interrupted)
    for x in (X, X, X, X.numpy()):
        assert compiled(x).dtype.itemsize == 2
    assert capsys.readouterr().out == "torch.bfloat16\n" * 4


def test_a_failed_guard_of_a_trace_leaves_its_block():
    def program(x):
        with torch.autocast("cpu"):
            y = torch.cov(x)  # It runs on torch.
            return y @ y if x.sum() > 0 else y

    traced = lw.trace(program, X.abs())
    for x in (X.abs(), -X.abs()):
        assert_close(traced(x), program(x), **CLOSE)
        assert not torch.is_autocast_enabled("cpu")


def widened(x):
    with torch.autocast("cpu"):
        return (x @ x.T).float()


def test_without_torch(tmp_path):
    assert torch.equal(without_torch(widened, (X,), tmp_path), widened(X))
