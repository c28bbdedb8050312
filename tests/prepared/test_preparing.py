import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import lampwork as lw
from lampwork.cli import app
from lampwork.codegen.support.interface import BUILTIN
from lampwork.codegen.target import host_target


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = torch.nn.Linear(8, 20), 0
        self.memory = torch.zeros(0)

    def forward(self, x, gain: float = 1.0):
        return self.linear(x).relu() * gain

    @torch.jit.export
    def odd_one(self, x, count: int):
        return x[:count] if x.size(0) != 23 else x.sum(dim=0).long()

    @torch.jit.export
    def step(self, x):
        if self.memory.size(0) != x.size(0):
            self.memory = torch.zeros_like(x)
        self.calls += 1
        self.memory = self.memory * 0.5 + x
        return self.memory * self.calls

    @torch.jit.export
    def double(self, x):
        return x.mul_(2)


CALLS = [
    "float32[batch=1..32,8], float",
    "odd_one(float32[2..40,2], int(2..5))",
    "step(float32[1..4])",
    "double(float32[3])",
]
TARGET = "x86-64" if host_target().is_x86 else "aarch64"
TARGET += "" if sys.platform == "linux" else f"-{host_target().system_name}"


def new_net():
    torch.manual_seed(0)
    return Net().requires_grad_(False)


def random(*sizes):
    return np.random.default_rng(0).standard_normal(sizes, np.float32)


def check(got, want):
    torch.testing.assert_close(torch.as_tensor(got), want)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    summary = lw.prepare(
        lw.script(new_net()), CALLS, place := tmp_path_factory.mktemp("net"), TARGET
    )
    assert not summary.gaps and summary.targets == [TARGET]
    return place


@pytest.fixture
def model(folder):
    lw.forbid_compiling()
    yield lw.load_prepared(folder)
    lw.forbid_compiling(False)


@pytest.mark.slow
def test_every_declared_call_is_served_without_compiling(model):
    net = new_net()
    for batch in range(1, 33):
        x = random(batch, 8)
        check(model(x, batch / 2), net(torch.from_numpy(x), batch / 2))
    for rows in range(2, 41):
        x = random(rows, 2)
        check(model.odd_one(x, 2 + rows % 4), net.odd_one(torch.from_numpy(x), 2 + rows % 4))
    for size in np.random.default_rng(0).integers(1, 5, 60):
        check(model.step(x := random(size)), net.step(torch.from_numpy(x)))
    assert model.calls == 60
    check(model(x := random(3, 8), 1.0), net(torch.from_numpy(x)))


def test_a_call_may_be_spelled_and_laid_out_in_any_way(model):
    net, wide = new_net(), random(8, 16)
    locked = np.frombuffer(wide.tobytes(), np.float32).reshape(16, 8)
    for x in (wide[:, ::2], wide.T, wide[0, :8][None], locked, wide[:, :8].astype(">f4")):
        want = net(torch.from_numpy(x.astype(np.float32)), 2.0)
        check(model.forward(gain=2.0, x=x), want)
    x = torch.from_numpy(wide)[:, 4:12]
    torch.testing.assert_close(model(x, 2.0), net(x, 2.0))


def test_a_copy_never_stands_in_where_the_caller_could_tell(model):
    with pytest.raises(lw.NotCompiled, match=r"x.stride\(0\) was 1 and is now 2"):
        model.double(np.ones(6, np.float32)[::2])
    with pytest.raises(lw.NotCompiled, match=r"x.stride\(0\) was 2 and is now 4"):
        model.odd_one(random(8, 2)[::2], 2)
    lw.forbid_compiling(False)
    model.double((x := np.ones(6, np.float32))[::2])
    assert x.tolist() == [2, 1] * 3
    model(x := torch.ones(2, 8, requires_grad=True), 1.0).sum().backward()
    new_net()(y := torch.ones(2, 8, requires_grad=True)).sum().backward()
    check(x.grad, y.grad)


def test_another_call_names_its_guard_or_is_compiled(model, caplog):
    for args, cause in [
        ((random(33, 8), 1.0), r"x.size\(0\) was 2 to 32 and is now 33"),
        ((torch.ones(3, 8).double(), 1.0), "x was float32 and is now float64"),
        ((random(3, 8),), r"the prepared calls are forward\(float32\[batch=1..32, 8\], float\)"),
    ]:
        with pytest.raises(lw.NotCompiled, match=cause):
            model(*args)
    lw.forbid_compiling(False)
    caplog.set_level(logging.INFO, "lampwork")
    check(model(x := random(40, 8), 1.0), new_net()(torch.from_numpy(x)))
    assert "was 2 to 32 and is now 40" in caplog.text


def test_a_changed_weight_or_graph_is_not_ignored(model, folder):
    lw.forbid_compiling(False)
    model(x := random(2, 8), 1.0)
    model.linear.weight[...] = 0
    check(model(x, 1.0), new_net().linear.bias.relu().expand(2, 20))
    check((other := lw.load_prepared(folder))(x, 1.0), new_net()(torch.from_numpy(x)))
    relu = next(node for node in other.graph.walk() if "relu" in f"{node.kind}{node.attributes}")
    relu.output.replace_uses(relu.inputs[0])
    check(other(x, 1.0), new_net().linear(torch.from_numpy(x)))


def test_a_small_call_does_not_leave_large_ones_on_its_variant(tmp_path):
    def attend(x):
        return (x @ x.t()).softmax(1) @ x

    lw.prepare(lw.script(attend), "float32[n=2..2048@1500,4]", tmp_path, TARGET)
    runner = lw.load_prepared(tmp_path).__call__.__self__
    (group,) = runner._groups.values()
    sliced, whole = group.variants
    taken = []
    for variant in (sliced, whole):
        names = variant.entry.__globals__
        name, call = next((k, x) for k, x in names.items() if getattr(x, "__name__", "") == BUILTIN)
        names[name] = lambda *args, v=variant, call=call: (
            (r := call(*args)) and (taken.append(v) or r)
        )
    for size in (1500, 3, 1500):
        check(runner.call(x := random(size, 4)), attend(torch.tensor(x)))
    assert taken == [sliced, whole, sliced]


def test_a_complex_argument_can_be_declared(tmp_path):
    lw.prepare(lw.script(lambda z: z * 1j), ["complex64[n=2..9]"], tmp_path / "turn")
    model, z = lw.load_prepared(tmp_path / "turn"), random(5) + 2j * random(5)
    lw.forbid_compiling()
    try:
        np.testing.assert_array_equal(model(z), z * 1j)
    finally:
        lw.forbid_compiling(False)


def test_threads_share_one_model(model):
    def serve(seed):
        for size in np.random.default_rng(seed).integers(1, 5, 200):
            assert model.step(random(size)).shape == (size,)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert model.calls == 800


SERVER = """
import sys
import numpy as np, lampwork as lw
print(lw.load_prepared(sys.argv[1])(np.ones((5, 8), np.float32), 2.0).sum())
stages = [f"lampwork.{x}" for x in ("compiler", "specialise", "passes", "loops", "codegen.builder")]
assert not sys.modules.keys() & {"torch", *stages}
"""


def test_a_copy_serves_with_no_cache_no_torch_and_no_compiler(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert all(path.stat().st_mode & 0o044 == 0o044 for path in (folder, *folder.iterdir()))
    for file in copy.iterdir():
        file.chmod(0o444)
    settings = os.environ | {"LAMPWORK_CACHE_DIR": str(tmp_path / "unused")}
    output = subprocess.check_output([sys.executable, "-c", SERVER, copy], env=settings)
    assert float(output) == pytest.approx(new_net()(torch.ones(5, 8), 2.0).sum().item(), rel=1e-5)
    assert not (tmp_path / "unused").exists()


def test_a_folder_is_opened_only_when_it_is_asked_for_and_fits(folder, tmp_path):
    with pytest.raises(lw.CompileError, match="holds code and not only data"):
        lw.load(folder)
    with pytest.raises(lw.CompileError, match="not a folder that"):
        lw.load_prepared(folder / "model.lamp")
    copy = shutil.copytree(folder, tmp_path / "copy")
    manifest = json.loads((copy / "prepared.json").read_text())
    (build,) = manifest["builds"]
    for change, message in [
        ({"software": manifest["software"] | {"lampwork": ""}}, "another release of lampwork"),
        ({"builds": [build | {"features": ["wings"]}]}, "this processor lacks wings"),
        ({"checksums": {TARGET: ""}}, "code is damaged"),
        ({"sizes": manifest["sizes"] | {"model.lamp": 1}}, "is not the one that was prepared"),
        ({"builds": None}, "prepared.json is damaged"),
    ]:
        (copy / "prepared.json").write_text(json.dumps(manifest | change))
        with pytest.raises(lw.CompileError, match=message):
            lw.load_prepared(copy)


def test_the_commands(tmp_path):
    def successor(x):
        return torch.linalg.eigvals(x.diag()).real if x.size(0) == 37 else x + 1

    lw.save(lw.script(successor), file := tmp_path / "f.lamp")
    out = tmp_path / "out"

    def run(*words):
        return CliRunner().invoke(app, [*map(str, words)])

    result = run("prepare", file, "-o", out, "-c", "float32[n=2..60@8]")
    assert result.exit_code == 0 and "[37]) is not prepared" in result.output, result.output
    assert "[2. 2. 2.]" in run("run", out, "[1.0, 1.0, 1.0]", "--prepared").output
    assert "--prepared" in run("run", out, "[1.0]").output
    before = (out / "prepared.json").read_bytes()
    assert "cannot be prepared" in run("prepare", file, "-o", out, "-c", "float32[37]").output
    assert (out / "prepared.json").read_bytes() == before
    assert "would be lost" in run("prepare", file, "-o", tmp_path, "-c", "float32[2]").output
    assert "unknown target" in run("prepare", file, "-o", out, "-c", "[1]", "--target=z").output
    assert {*os.listdir(tmp_path)} == {"f.lamp", "out"}
