"""`run`, `bench` and `export`."""

import io
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from typer.testing import CliRunner

from lampwork.cli import app
from lampwork.system import progress


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x, scale: float = 1.0):
        if scale == 13:
            raise ValueError("unlucky")
        return self.layer(x) * scale

    @torch.jit.export
    def several(self, x, count: int, mode: str, flag: bool):
        return x + count, {mode: -x if flag else x}, count

    @torch.jit.export
    def total(self, named: dict[str, Tensor], listed: list[Tensor]):
        return named["x"] + listed[1]

    @torch.jit.export
    def noisy(self, x):
        print(x)
        return x


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    module = Model().requires_grad_(False)
    torch.jit.save(torch.jit.script(module), "net.pt")
    np.save("x.npy", X)
    return module


X = np.arange(12, dtype=np.float32).reshape(4, 3)


def lampwork(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def refusal(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 1 and result.stderr.startswith("error: "), result.output
    return result.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["x.npy", "-2"],
        ["scale=-2.0", "x=x.npy"],
        ["named.npz"],
        ["first.npz", "-2"],
        ["unnamed.npz"],
        ["foreign.npy", "-2e0"],
        ["a=b.npy", "-2"],
        [str(X.tolist()), "-2"],
    ],
)
def test_ways_to_give_arguments(model, words):
    np.savez("named.npz", scale=-2, x=X)
    np.savez_compressed("first.npz", x=X)
    np.savez("unnamed.npz", X, -2.0)
    np.save("foreign.npy", np.asfortranarray(X.astype(">f4")))
    np.save("a=b.npy", X)
    lampwork("run", "net.pt", *words, "-o", "y.npy")
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), model(torch.from_numpy(X), -2))


def test_several_results(model):
    call = ["run", "net.pt", "x.npy", "3", "plain text", "true", "--method", "several"]
    assert "result_0: float32[4, 3]" in lampwork(*call)
    assert "write them to y.npz" in refusal(*call, "-o", "y.npy")
    lampwork(*call, "-o", "y.npz")
    expected = {"result_0": X + 3, "result_1_plain text": -X, "result_2": 3}
    np.testing.assert_equal(dict(np.load("y.npz")), expected)


@pytest.mark.parametrize("words", [["x.npz", "x.npz"], ["{x: x.npy}", "[float32[1], x.npy]"]])
def test_containers(model, words):
    np.savez("x.npz", y=X * 5, x=X)
    lampwork("run", "net.pt", *words, "-m", "total", "-o", "y.npy")
    np.testing.assert_equal(np.load("y.npy"), 2 * X)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.pt"], "missing.pt"),
        (["x.npy"], "x.npy"),
        (["net.pt"], "missing a required argument"),
        (["net.pt", "missing.npy"], "missing.npy"),
        (["net.pt", "text.npy"], "not what numpy.save"),
        (["net.pt", "short.npy"], "cannot read short.npy"),
        (["net.pt", "objects.npy"], "cannot read objects.npy"),
        (["net.pt", "words.npy"], "not a tensor"),
        (["net.pt", "x.csv"], "cannot read the argument"),
        (["net.pt", "[[1.0], [2.0, 3.0]]"], "not a block of numbers"),
        (["net.pt", "[" * 999 + "x.npy" + "]" * 999], "nest at most"),
        (["net.pt", "float33[3]"], "must be one of"),
        (["net.pt", "float32[n,3]"], "a number for each size"),
        (["net.pt", "float32[99999999999,99999999999]"], "not enough memory"),
        (["net.pt", "x.npy", "x.npy"], "parameter of type float"),
        (["net.pt", "x.npy", "--ouptut"], "no option --ouptut"),
        (["net.pt", "x.npy", "-m", "several2"], "It has forward"),
        (["net.pt", "x.npy", "-o", "y.txt"], "must end in .npy or .npz"),
        (["net.pt", "x.npy", "-o", "no/y.npy"], "there is no folder"),
        (["net.pt", "float32[4,5]"], "in forward"),
        (["net.pt", "x.npy", "13"], "ValueError: unlucky"),
    ],
)
def test_mistakes_in_run(model, words, message):
    Path("text.npy").write_text("1,2,3\n")
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    np.save("objects.npy", np.array([{}]))
    np.save("words.npy", np.array(["a"]))
    assert message in refusal("run", *words)


@pytest.mark.parametrize(
    "words",
    [
        ["--example", "x.npy", "-2"],
        ["--example", "x.npy", "--example", "-2"],
        [
            "--call",
            "forward(float32[n=4, 3], scale=float(2))",
            "-c",
            "total({x: x.npy}, [x.npy, x.npy])",
        ],
    ],
)
def test_ways_to_name_calls(model, words):
    assert "2d-net.h" in lampwork("export", "net.pt", *words, "-o", "2d-net.o")
    header = Path("2d-net.h").read_text()
    assert "int x2d_net_forward(" in header and "double scale" in header
    assert Path("2d-net.o").stat().st_size > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a call"),
        (["x.npy"], "after a single --example"),
        (["-e", "x.npy", "--target", "z80"], "choose from"),
        (["-e", "x.npy", "13"], "always raises ValueError: unlucky"),
        (["-c", "forward()"], "missing a required argument"),
        (["-c", "forward(x.npy"], "write a call as"),
        (["-c", "forward(float32[-1,3])"], "is not a size"),
        (["-c", "noisy(x.npy)"], "in noisy"),
    ],
)
def test_a_failed_export_leaves_the_last_one(model, words, message):
    Path("net.o").write_bytes(b"earlier")
    before = sorted(os.listdir())
    assert message in refusal("export", "net.pt", *words, "-o", "net.o")
    assert sorted(os.listdir()) == before and Path("net.o").read_bytes() == b"earlier"


def test_an_archive_converts_to_a_lamp_file_that_runs_and_exports(model):
    lampwork("export", "net.pt", "--example", "x.npy", "-o", "net.lamp")
    lampwork("run", "net.lamp", "x.npy", "2", "-o", "y.npy")
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), model(torch.from_numpy(X), 2))
    lampwork("export", "net.lamp", "--example", "x.npy", "2", "-o", "net.o")
    assert "const float *x, const int64_t x_sizes[2]," in Path("net.h").read_text()


def test_only_a_generated_header_is_replaced(model):
    export = ["export", "net.pt", "-e", "x.npy", "-o", "net.o"]
    lampwork(*export)
    lampwork(*export)
    Path("net.h").write_text("int mine;")
    assert "would be lost" in refusal(*export)
    assert Path("net.h").read_text() == "int mine;"


def test_a_full_disk_loses_nothing(model, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    np.save("y.npy", X)
    before = sorted(os.listdir())
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in refusal("run", "net.pt", "x.npy", "-o", "y.npy")
    assert sorted(os.listdir()) == before and np.array_equal(np.load("y.npy"), X)


@pytest.mark.slow
def test_run_and_export_need_no_torch(model):
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    for words in (["run", "net.pt", "x.npy"], ["export", "net.pt", "-e", "x.npy", "-o", "net.o"]):
        subprocess.run([sys.executable, "-m", "lampwork.cli", *words], check=True)


def test_progress_appears_once_the_work_is_long(monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    with progress.progress("quick"):
        pass
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.001)
    with progress.progress("starting") as report:
        report("compiling")
        while "compiling" not in shown.getvalue():
            time.sleep(0.001)
    assert "quick" not in shown.getvalue()


@pytest.mark.slow
def test_bench_shows_each_peer_and_how_far_it_differs(model):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(model.layer, (torch.from_numpy(X),), "net.onnx", dynamo=False)
    peers = ["--peer", "torch.jit:load", "--peer", "absent:load", "--onnx", "net.onnx"]
    command = [sys.executable, "-m", "lampwork.cli", "bench", "net.pt", "x.npy", "--seconds", "0"]
    table = subprocess.run([*command, *peers], check=True, capture_output=True, text=True).stdout
    rows = {line[:20].strip(): line.split()[-1] for line in table.splitlines()}
    assert rows["lampwork"] == "1.00x" and "No module named 'absent'" in table
    assert all(float(rows[x]) < 1e-5 for x in ("torch operators", "torch.jit:load", "onnxruntime"))
