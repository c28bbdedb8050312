"""A model at lower precision in a file, without torch, on the command line and in C."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from exported_models import Linked, needs
from safetensors.numpy import load, save
from torch import nn
from typer.testing import CliRunner

import lampwork as lw
from lampwork.cli import app
from lampwork.codegen.target import host_target, named_target
from lampwork.export import export_object

X = torch.linspace(-2, 3, 2 * 8 * 6).sin().view(2, 8, 6)
CALL = "forward(float32[2,8,6])"
FORMS = [("bfloat16", None), ("int8", None), ("int8", [(X,)])]


def network(width=8):
    torch.manual_seed(0)
    layers = nn.Conv1d(8, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(96, width)
    return nn.Sequential(*layers).requires_grad_(False)


def saved(module):
    lw.save(module, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "calibration"), FORMS)
def test_a_file_is_smaller_and_gives_the_same_answer(precision, calibration):
    module = network(1 << 14)
    frozen = lw.freeze(module, precision, calibration)
    content = saved(frozen)
    assert len(content) < module[3].weight.nbytes * (0.55 if precision == "bfloat16" else 0.3)
    loaded = lw.load(io.BytesIO(content))
    assert torch.equal(loaded(X), frozen(X))
    for name, weight in frozen.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], weight)
    assert len(saved(loaded)) < len(content) * 1.02


@pytest.mark.slow
def test_it_is_lowered_saved_and_run_without_torch(tmp_path):
    lw.save(lw.script(module := network()), tmp_path / "net.lamp")
    np.save(tmp_path / "x.npy", X)
    program = (
        "import sys; sys.modules['torch'] = None; import lampwork as lw, numpy as np;"
        "lw.save(lw.freeze(lw.load('net.lamp'), 'int8'), 'small.lamp');"
        "np.save('y.npy', lw.load('small.lamp')(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), lw.freeze(module, "int8")(X))


def edited(content, edit):
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    program = json.loads(header["lampwork.program"])
    edit(next(entry for entry in program["values"] if entry["kind"] == "encoded_tensor"))
    header = {"lampwork.version": "1", "lampwork.program": json.dumps(program)}
    return io.BytesIO(save(load(content), header))


@pytest.mark.parametrize(
    "edit",
    [
        lambda entry: entry["parts"]["scales"].update(sizes=[1]),
        lambda entry: entry["parts"]["scales"].update(dtype="int32"),
        lambda entry: entry["parts"]["values"].update(sizes=[1 << 20, 96]),
        lambda entry: entry["parts"]["scales"].update(storage=entry["parts"]["values"]["storage"]),
        lambda entry: entry["parts"].pop("scales"),
        lambda entry: entry.update(sizes=[1 << 30, 1 << 30]),
        lambda entry: entry.update(strides=[1 << 20, 1]),
        lambda entry: entry.update(dim=1),
        lambda entry: entry.update(dtype="bool"),
        lambda entry: entry.update(precision="int2"),
    ],
)
def test_parts_that_do_not_fit_are_refused(edit):
    content = saved(lw.freeze(nn.Linear(96, 8), "int8"))
    lw.load(edited(content, lambda entry: None))
    with pytest.raises(lw.CompileError, match="cannot load"):
        lw.load(edited(content, edit))


def test_the_command_line(tmp_path, monkeypatch):
    def lampwork(words, status=0):
        result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    torch.jit.save(torch.jit.script(module := network()), "net.pt")
    np.save("x.npy", X)
    options = "--precision int8 --calibration x.npy --keep-float32 3"
    lampwork(f"export net.pt -o net.lamp {options}")
    assert "0: int8, error" in lampwork("explain net.lamp x.npy")
    lampwork(f"run net.pt x.npy -o y.npy {options}")
    np.testing.assert_array_equal(np.load("y.npy"), lw.freeze(module, "int8", [X], ["3"])(X))
    assert "must be one of" in lampwork("run net.pt x.npy --precision int3", 1)
    assert "need a --precision" in lampwork("bench net.pt x.npy --calibration x.npy", 1)
    made_up = "run net.pt x.npy --precision int8 --calibration float32[2,8,6]"
    assert "real arguments" in lampwork(made_up, 1)


@pytest.mark.slow
@needs("cc")
@pytest.mark.parametrize(("precision", "calibration"), FORMS)
def test_c_gives_the_same_answer_on_the_oldest_processor(precision, calibration, tmp_path):
    frozen = lw.freeze(network(2048), precision, calibration)
    oldest = named_target("x86-64" if host_target().is_x86 else "aarch64")
    exported = export_object(frozen, CALL, target=oldest)
    assert len(exported.object) < 96 * 2048 * (3 if precision == "bfloat16" else 2)
    instance = Linked(exported, tmp_path)()
    np.testing.assert_allclose(instance.forward(X), frozen(X), atol=2e-3)
