"""What is saved and loaded again is compared with eager."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import saved_programs
import torch
from saved_programs import Mode, Pair, make_function, network
from torch import nn
from torch.testing import assert_close

import lampwork as lw

X = torch.linspace(-1, 1, 12).view(4, 3)


def reloaded(program):
    file = io.BytesIO()
    lw.save(program, file)
    return lw.load(io.BytesIO(file.getvalue()))


def assert_same(got, want):
    assert_close(got[:-1], want[:-1])
    assert got[-1] == want[-1]


def test_function():
    function = make_function(torch.tensor(3.0))
    loaded = reloaded(reloaded(lw.script(function)))
    assert_same(loaded(X), function(X))
    assert_same(
        loaded(X, Mode.HARD, 0, power=3, note="a"), function(X, Mode.HARD, 0, power=3, note="a")
    )
    with pytest.raises(ValueError, match=r"(?s)8 rows.*saved_programs.py:\d+") as raised:
        loaded(torch.zeros(8, 3))
    assert type(raised.value).__name__ == "TooLong"


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [lw.script, lw.freeze, lambda m: reloaded(lw.script(m))])
@torch.no_grad()
def test_module(prepare):
    eager, loaded = network(), reloaded(prepare(network()))
    for mode in (False, True):
        assert_close(loaded.train(mode)(X, gain=2.0), eager.train(mode)(X, gain=2.0))
    assert_close(loaded.state_dict(), eager.state_dict())
    got = loaded.reset()
    assert_close(tuple(got), tuple(eager.reset()))
    assert (got.count, loaded.calls, loaded.last_row.tolist()) == (2, 2, [0, 0, 0])
    assert len(list(loaded.parameters())) == len(list(eager.parameters()))
    assert loaded.wide.stride() == (0,)


@pytest.mark.slow
def test_gradients_reach_the_parameters():
    eager, loaded = network(), reloaded(lw.script(network()))
    for module in (eager, loaded):
        module(X).sum().backward()
    assert_close(*({n: p.grad for n, p in m.named_parameters()} for m in (loaded, eager)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "args"),
    [
        (nn.LSTM(3, 4, 2), (X,)),
        (nn.TransformerEncoderLayer(3, 1, 4), (X,)),
        (nn.Sequential(nn.Conv1d(4, 2, 3, padding=1), nn.Upsample(5), nn.GELU()), (X[None],)),
        (nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), (X,)),
    ],
)
@torch.no_grad()
def test_torchs_modules(module, args):
    assert_close(reloaded(lw.script(module.eval()))(*args), module(*args))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Tanh()])
        self.heads = nn.ModuleDict({"first": nn.Linear(3, 2), "second": nn.Linear(3, 2)})

    def forward(self, x):
        x = self.body(x)
        for layer in self.layers:
            x = layer(x)
        return sum(head(x).norm(p=2, dim=1) for head in self.heads.values())


@torch.no_grad()
def test_containers_of_modules_stay_native():
    module = Listed().eval()
    loaded = reloaded(lw.script(module))
    assert not lw.explain(loaded, X).fallbacks
    assert_close(loaded(X), module(X))


@pytest.mark.slow
def test_runs_natively_without_torch_or_the_source(tmp_path):
    lw.save(lw.script(network()), tmp_path / "model.lamp")
    lw.save(lw.script(make_function(1.0)), tmp_path / "function.lamp")
    before = (tmp_path / "model.lamp").read_bytes()
    program = (
        "import sys, lampwork, numpy\n"
        "model = lampwork.load('model.lamp')\n"
        "x = numpy.linspace(-1, 1, 12, dtype='f').reshape(4, 3)\n"
        "numpy.save('y.npy', [model(x), model(x)])\n"
        "numpy.save('z.npy', lampwork.load('function.lamp')(x)[0])\n"
        "assert 'torch' not in sys.modules and 'last_row' not in model.state_dict()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    eager = network()
    assert_close(torch.tensor(np.load(tmp_path / "y.npy")), torch.stack([eager(X), eager(X)]))
    assert_close(torch.tensor(np.load(tmp_path / "z.npy")), make_function(1.0)(X)[0])
    assert (tmp_path / "model.lamp").read_bytes() == before


def test_an_edited_graph_is_what_is_saved():
    scripted = lw.script(nn.Identity())
    (x,) = scripted.graph.outputs
    scripted.graph.set_outputs([x, x])
    assert_close(reloaded(scripted)(X), (X, X))


def test_the_callers_own_records_are_taken():
    def function(pair: Pair, settings: saved_programs.Settings):
        return pair.values * settings.scale + isinstance(pair, Pair)

    args = Pair(X), saved_programs.Settings(3.0)
    assert_close(reloaded(lw.script(function))(*args), function(*args))


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self._gain = 1

    @property
    def gain(self):
        return self._gain

    @gain.setter
    def gain(self, gain):
        self._gain = gain

    def forward(self, x):
        y = x * self.gain
        self.gain += 1
        return y * self.gain


def test_properties():
    eager, loaded = Gained(), reloaded(lw.script(Gained()))
    assert_close([loaded(X), loaded(X), loaded.gain], [eager(X), eager(X), eager.gain])


def by_sign(x):
    return x + saved_programs.OFFSETS[0] if x.sum() > 0 else x * X


def test_a_trace_holds_the_variants_so_far():
    traced = lw.trace(by_sign, (X + 1,))
    with pytest.raises(lw.GuardFailed, match=r"(?s)trace was made where.*x.sum\(\) > 0"):
        reloaded(traced)(X - 1)
    traced(X - 1)
    loaded = reloaded(traced)
    assert_close([loaded(X + 1), loaded(X - 1)], [by_sign(X + 1), by_sign(X - 1)])
    with pytest.raises(lw.GuardFailed, match="no call with these arguments"):
        loaded(x=X)


@pytest.mark.slow
@torch.no_grad()
def test_a_traced_module():
    eager, loaded = network(), reloaded(lw.trace(network(), (X,)))
    with pytest.raises(lw.GuardFailed, match="training"):
        loaded.train()(X)
    assert_close(loaded.eval()(X), eager(X))


@torch.jit.ignore
def in_python(x):
    return x


class Holder(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def forward(self, x):
        return self.held(x)


def calls_numpy(x):
    if x.dim() > 2:
        raise ValueError(f"{type(x)} has too many dims")
    return np.sin(x)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (calls_numpy, r"in Python.*test_saving.py:\d+, in calls_numpy\s+return np.sin"),
        (lambda x: x.numpy(), r"numpy.*x.numpy\(\)"),
        (lambda x: x.set_(x), r"set_.*x.set_\(x\)"),
        (nn.Sequential(nn.ReLU(), Holder(in_python)), r"`in_python` in Python.*return self.held"),
        (Holder(np.random.default_rng(0).permutation), r"return self.held"),
    ],
)
def test_a_call_into_python_is_refused_with_the_line(program, message, tmp_path):
    (path := tmp_path / "model.lamp").write_bytes(b"old")
    with pytest.raises(lw.CompileError, match=f"(?s)cannot save.*{message}"):
        lw.save(lw.script(program), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_python_that_a_flag_turns_on_later_raises():
    loaded = reloaded(lw.script(network()))
    loaded.debug = True
    with pytest.raises(lw.CompileError, match=r"(?s)in Python.*x.numpy\(\)"):
        loaded(X)


def test_only_compiled_programs_are_taken(tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        lw.save(nn.Linear(1, 1), tmp_path / "model.lamp")
    with pytest.raises(FileNotFoundError, match=r"missing/model\.lamp"):
        lw.save(lw.script(nn.ReLU()), tmp_path / "missing" / "model.lamp")


def test_extra_files(tmp_path):
    path, extra = tmp_path / "model.lamp", {"note": "", "table": "", "absent": ""}
    lw.script(nn.ReLU()).save(path, _extra_files={"note": "é", "table": b"\0\xff", "other": ""})
    lw.load(path, _extra_files=extra)
    assert extra == {"note": "é".encode(), "table": b"\0\xff", "absent": ""}


def test_safetensors_reads_it(tmp_path):
    linear = nn.Linear(4, 4, bias=False)
    lw.save(lw.script(nn.Sequential(linear, linear)), path := tmp_path / "model.lamp")
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["lampwork.version"] == "2"
        assert "graphs" in json.loads(file.metadata()["lampwork.program"])
        assert list(file.keys()) == ["0"]
        assert file.get_tensor("0").tobytes() == linear.weight.detach().numpy().tobytes()


@torch.no_grad()
def test_files_of_version_one_open():
    """These files are never made again: they stand for those that users hold."""
    folder = Path(__file__).with_name("version_1")
    model, function = (lw.load(folder / name) for name in ("network.lamp", "function.lamp"))
    eager = network()
    eager.load_state_dict(dict(model.named_parameters()), strict=False)
    assert_close(model(X), eager(X))
    assert_same(function(X, Mode.HARD), make_function(1.0)(X, Mode.HARD))


@pytest.mark.slow
@torch.no_grad()
def test_a_trace_leaves_out_the_library_code_that_it_never_calls():
    activation = pytest.importorskip("transformers.activations").NewGELUActivation()
    module = nn.Sequential(nn.Linear(3, 3), activation)
    for compiled, is_kept in ((lw.trace(module, X), False), (lw.script(module), True)):
        loaded = reloaded(compiled)
        assert_close(loaded(X), module(X))
        assert hasattr(getattr(loaded, "1"), "forward") is is_kept


@pytest.mark.slow
def test_lists_of_many_lengths_need_no_torch(tmp_path):
    lw.save(lw.script(lambda xs: torch.cat([x * 2 for x in xs]) + 1), tmp_path / "f.lamp")
    program = (
        "import sys, lampwork, numpy\n"
        "f = lampwork.load('f.lamp')\n"
        "for n in range(5, 12):\n"
        "    assert f([numpy.full(2, k) for k in range(n)]).sum() == 2 * n * n\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("width", [8, 1100])  # The larger is copied to a mapped file.
def test_damage_is_found_by_the_checksum(width):
    lw.save(lw.script(nn.Linear(width, width)), file := io.BytesIO())
    lw.load(io.BytesIO(data := file.getvalue()))
    for position in (len(data) - 100, data.index(b"aten::linear") + 6):
        damaged = bytearray(data)
        damaged[position] ^= 1
        with pytest.raises(lw.CompileError, match="checksum does not match"):
            lw.load(io.BytesIO(damaged))
