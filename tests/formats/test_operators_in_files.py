"""Which operators a file may use, and the guards round those that trust their caller."""

import cmath
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.formats.allowed import is_allowed

X = torch.linspace(-1, 2, 8).view(2, 4)


def archive(program):
    torch.jit.save(program, file := io.BytesIO())
    return file.getvalue()


def load(data):
    return lw.load(io.BytesIO(data))


def resaved(program):
    lw.save(program, file := io.BytesIO())
    return load(file.getvalue())


def scripted(body):
    return archive(torch.jit.CompilationUnit(f"def f(x):\n  {body}\n").f)


def assert_agrees(data, *args, **tolerances):
    for ours in (load(data), resaved(load(data))):
        results = []
        for program in (ours, torch.jit.load(io.BytesIO(data))):
            torch.manual_seed(0)
            results.append(program(*args))
        assert_close(*results, **tolerances)


def test_the_list_is_what_the_rule_gives():
    rule = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "allowed_operators.py"))
    assert [name for name in rule["allowed_names"]() if not is_allowed(f"aten::{name}")] == []
    for name in ("from_file", "save", "set_", "_reshape_alias", "_sparse_coo_tensor_unsafe"):
        assert not is_allowed(f"aten::{name}")


@pytest.mark.parametrize(
    "body",
    [
        "return torch.ops.aten._cast_Long(x), x.dtype, x.nbytes, x.is_xla",
        "torch.manual_seed(3); return torch.rand(2)",
        "g = torch.Generator(); g.manual_seed(2); return torch.rand(2, generator=g)",
        "return torch.empty(0).resize_(3).fill_(1.0), x.clone().resize_(3)",
        "return torch.segment_reduce(x[0], 'sum', offsets=torch.tensor([0, 1, 4]))",
        "return torch.sparse_coo_tensor(torch.tensor([[1, 0]]), x, [2, 4]).coalesce().indices()",
        "s = x.to_sparse_csr(); return torch.sparse_csr_tensor(s.crow_indices(), s.col_indices(), "
        "s.values(), [2, 4], layout=torch.sparse_csr).to_dense()",
        "return torch.native_batch_norm(x, x[0], None, x[0], x[1], False, 0.1, 1e-5)[0]",
        "return x.to(torch.float8_e4m3fn).float()",
    ],
    ids=lambda body: body[:30],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_less_common_operators(body):
    assert_agrees(scripted(body.replace("; ", "\n  ")), X)


@pytest.mark.parametrize(
    "body",
    [
        "return torch.empty([4096], dtype=torch.complex128)",
        "return torch.empty_like(torch.ones(4096, dtype=torch.complex128))",
        "return torch.empty_strided([2], [4095]).as_strided([4096], [1])",
        "return torch.zeros(1).resize_(4096)",
    ],
)
def test_old_memory_is_never_shown(body):
    program = load(scripted(body))
    for _ in range(3):
        torch.ones(4096), torch.ones(4096, dtype=torch.complex128)
        assert not program(X).any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return torch.sparse_coo_tensor(torch.tensor([[9, 0]]), x, [2, 4])", "size is incons"),
        ("return torch.native_batch_norm(x, x[:, 0], None, None, None, True, 0.1, 1.0)", "shape"),
        (
            "return torch.segment_reduce(x[0], 'sum', lengths=x[1].long() * 9, unsafe=True)",
            "lengths",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_positions_are_checked(body, message):
    with pytest.raises(RuntimeError, match=message):
        load(scripted(body))(X)


def test_a_sparse_tensors_positions_cannot_be_written():
    body = "s = x.to_sparse(); s.indices().fill_(99); return s.to_dense()"
    assert_close(load(scripted(body.replace("; ", "\n  ")))(X), X)


class Ranked:
    def __init__(self, rank: float):
        self.rank = rank

    def __lt__(self, other: "Ranked"):
        return self.rank < other.rank


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        pass


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.ReLU(), nn.Tanh()])
        self.named = nn.ModuleDict({"a": nn.Sigmoid(), "b": nn.Tanh()})

    def forward(self, x, position: int, name: str):
        with torch.autograd.profiler.record_function("step"), torch.autocast("cpu", enabled=False):
            first: Layer = self.layers[position]
            second: Layer = self.named[name]
            y = second.forward(first.forward(x))
        items = [Ranked(2.0), Ranked(abs(cmath.log(complex(position, 1)))), Ranked(3.0)]
        items.sort(reverse=True)
        return F.interpolate(y[None], scale_factor=2.0), [item.rank for item in sorted(items)]


def test_unusual_language():
    data = archive(torch.jit.script(Unusual()))
    assert_agrees(data, X, 0, "a")
    assert_agrees(data, X, 1, "b")


class Mixed(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = x @ x.t()
            with torch.autocast("cpu", enabled=False):
                return_value = x @ x.t()
        return y, return_value, x @ x.t()


def test_autocast_blocks():
    assert_agrees(archive(torch.jit.script(Mixed())), X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*quantiz")
@pytest.mark.parametrize("layer", [nn.GRU, nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_quantized_recurrent_layers(layer):
    torch.manual_seed(0)
    (quantized,) = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(4, 3)))
    x = X[None] if layer is nn.GRU else X
    assert_agrees(archive(torch.jit.trace(quantized, x, check_trace=False)), x)


@pytest.mark.slow
def test_many_early_returns():
    chain = "".join(f"if int(x) == {n}:\n    return x * {n}\n  " for n in range(130))
    program = resaved(load(scripted(chain + "return -x")))
    assert [int(program(np.array(n))) for n in (0, 70, 129, 130)] == [0, 4900, 129**2, -130]


class Holder(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.register_buffer("held", held)
        self.table = {"a": [1.5], "b": [2.0]}

    def forward(self, x):
        return self.held.to_dense().to(torch.complex64) * x * self.table["a"][0]


Z = torch.complex(X, X + 1)


@pytest.mark.parametrize(
    "held", [Z.conj(), Z.conj().imag, X.to(torch.float8_e5m2), X.abs().to(torch.uint16)]
)
def test_rarer_tensors(held, monkeypatch):
    data = archive(torch.jit.script(Holder(held)))
    assert_agrees(data, X)
    monkeypatch.setattr("lampwork.formats.tensors.is_torch_loaded", lambda: False)
    assert_close(resaved(load(data))(X), Holder(held)(X))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_tensors():
    for held in (X.to_sparse(), X.to_sparse_csr()):
        assert_close(load(archive(torch.jit.script(Holder(held))))(X), Holder(held)(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_flatbuffers():
    module = torch.jit.script(nn.Sequential(nn.Linear(4, 4), Holder(X)))
    data = module._save_to_buffer_for_lite_interpreter(_use_flatbuffer=True)
    assert_close(load(data)(X), module(X))
    assert_close(load(data).state_dict(), module.state_dict())
    with pytest.raises(lw.CompileError, match="truncated"):
        load(data[: len(data) // 2])
