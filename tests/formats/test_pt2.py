"""Programs from `torch.export`, live and in `.pt2` files, give what torch's own module gives."""

import copy
import io
import json
import subprocess
import sys
import zipfile
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from exported_models import NOT_COVERED, Failed, Linked, needs
from torch import nn
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim, export
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import lampwork as lw
from lampwork.export import export_object

Pair = namedtuple("Pair", "low high")
pytree._register_namedtuple(Pair, serialized_type_name="test_pt2.Pair")


@dataclass
class Batch:
    rows: torch.Tensor
    weights: torch.Tensor | None = None


torch.export.register_dataclass(Batch, serialized_type_name="test_pt2.Batch")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
        self.layers[2].weight = self.layers[0].weight
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("steps", torch.arange(8.0)[1::2], persistent=False)
        self.empty = nn.Buffer(torch.zeros(0, dtype=torch.int64))
        self.scale = torch.tensor([1.0, -2, 3, 4], dtype=torch.bfloat16)

    def forward(self, x, *, shift):
        y = self.layers(x) * self.scale + torch.tensor([1, 2, 3, 4]) + self.empty.sum()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.total += y.sum(0) * self.steps
        shift.mul_(2)
        return y.masked_fill(y > shift, -torch.inf).view(x.shape[0] * 2, 2), self.total + 0


class Nested(nn.Module):
    def forward(self, batch, table, mode, count, nothing):
        low, high = table["pair"]
        y = batch.rows[: low.shape[0] // 2 + 1] * count + table["list"][1].sum()
        ordered = OrderedDict(b=(y * 2,), a=[y.shape[0], None, mode])
        return Batch(y), Pair(low + high[1:], y.split(2, 1)), ordered


class Flow(nn.Module):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t * 2, (x,))
        count, z = torch.while_loop(
            lambda n, t: t.norm() < 20, lambda n, t: (n + 1, t * 2 + y), (torch.tensor(0), x * 1)
        )
        total, rows = scan(lambda a, row: (a + row, a * row), torch.zeros_like(x[0]), z)
        chosen = x[x > 0]
        torch._check(chosen.shape[0] < 13)
        return count, total, map_rows(lambda row: row.cos(), rows), chosen


def randn(*sizes, seed=0):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(seed))


def stateful_call(rows):
    return (randn(rows, 4, seed=rows),), {"shift": randn(4)}


def nested_call(rows, mode="fast", extra=1):
    table = {"list": [randn(2), randn(3)], "pair": Pair(randn(rows), randn(rows + extra))}
    return (Batch(randn(9, 4)), table, mode, rows, None), {}


def flow_call(rows):
    return (randn(rows, 3, seed=rows),), {}


@cache
def saved(cls, is_core=False):
    torch.manual_seed(0)
    args, kwargs = CALLS[cls](4)
    sizes, rows = torch.export.ShapesCollection(), Dim("rows", max=12)
    if cls is Nested:
        shapes = [[None], {"list": [None] * 2, "pair": Pair([rows], [rows + 1])}]
        sizes = (*shapes, None, Dim.DYNAMIC, None)
    else:
        sizes[args[0]] = {0: rows}
    program = export(cls(), args, kwargs, dynamic_shapes=sizes)
    program = program.run_decompositions() if is_core else program
    torch.export.save(program, file := io.BytesIO(), extra_files={"note": "kept"})
    return program, file.getvalue()


def through_lamp(compiled):
    lw.save(compiled, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


def live(cls, is_core=False):
    return lw.compile(copy.deepcopy(saved(cls, is_core)[0]))


def loaded(cls, is_core=False):
    return lw.load(io.BytesIO(saved(cls, is_core)[1]))


def reference(cls):
    torch.manual_seed(0)
    return cls()


CALLS = {Stateful: stateful_call, Nested: nested_call, Flow: flow_call}
WAYS = {
    "loaded": loaded,
    "live": live,
    "frozen": lambda cls: lw.freeze(live(cls)),
    "saved": lambda cls: through_lamp(live(cls)),
    "converted": lambda cls: through_lamp(loaded(cls)),
    "decomposed": lambda cls: loaded(cls, is_core=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_state_keywords_and_a_batch_of_one(way):
    compiled, original = WAYS[way](Stateful), reference(Stateful)
    for rows in (3, 1, 3):
        (args, ours), (_, theirs) = stateful_call(rows), stateful_call(rows)
        assert_close((compiled(*args, **ours), ours), (original(*args, **theirs), theirs))
    assert lw.explain(compiled, *args, **ours).fallbacks == []
    original(*args, **theirs)
    assert compiled.layers._modules["0"].weight is compiled.layers._modules["2"].weight
    assert compiled.state_dict().keys() == original.state_dict().keys()


@pytest.mark.parametrize("way", ["loaded", "live"])
def test_gradients(way):
    compiled, original = WAYS[way](Stateful), reference(Stateful)
    for model in (compiled, original):
        args, kwargs = stateful_call(3)
        model(*args, **kwargs)[0].exp().sum().backward()
    assert_close(*({k: p.grad for k, p in m.named_parameters()} for m in (compiled, original)))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "decomposed"])
def test_containers(way):
    args, _ = nested_call(6)
    compiled, expected = WAYS[way](Nested), Nested()(*args)
    batch, pair, ordered = found = compiled(*args)
    assert_close((batch.rows, pair.low, pair.high), (expected[0].rows, *expected[1]))
    assert_close(ordered["b"], expected[2]["b"])
    assert batch.weights is None and [*ordered] == ["b", "a"] and ordered["a"] == [4, None, "fast"]
    if way not in ("saved", "converted"):
        assert pytree.tree_structure(found) == pytree.tree_structure(expected)
    assert lw.explain(compiled, *args).fallbacks == []


@pytest.mark.parametrize("way", ["loaded", "live"])
def test_other_inputs_are_refused(way):
    compiled = WAYS[way](Nested)
    for (args, _), cause in [
        (nested_call(13), r"\['low'\].shape\[0\] is 13, and must be at most 12"),
        (nested_call(5, extra=2), r"\['high'\].shape\[0\] is 7"),
        (nested_call(5, mode="slow"), "mode is slow, and must be 'fast'"),
    ]:
        with pytest.raises(lw.GuardFailed, match=cause):
            compiled(*args)
    batch, table, *rest = nested_call(5)[0]
    for args in [(batch, {"pair": table["pair"]}), (Batch(batch.rows, batch.rows), table)]:
        with pytest.raises(TypeError, match="the program takes"):
            compiled(*args, *rest)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["loaded", "saved"])
def test_control_flow(way):
    compiled = WAYS[way](Flow)
    for rows in (2, 3, 1):
        (x,), _ = flow_call(rows)
        for signed in (x, -x):
            assert_close(compiled(signed), saved(Flow)[0].module()(signed))
    assert lw.explain(compiled, x).fallbacks == []
    with pytest.raises(RuntimeError, match=r"(?s)Runtime assertion.*test_pt2.py"):
        compiled(torch.ones(5, 3))


@pytest.mark.parametrize(
    "way", [lw.compile, lambda program: lw.load(io.BytesIO(bytes_of(program)))]
)
def test_the_exporters_guards_hold(way):
    class Halves(nn.Module):
        def forward(self, *parts, z):
            assert parts[1].shape[0] % 3 == 0 and max(z.shape[0], 7) != 9
            return parts[0].sum() + parts[1].sum() + z.sum()

    sizes = torch.export.ShapesCollection()
    x, y, z = torch.ones(2), torch.ones(6), torch.ones(8)
    sizes[y] = sizes[z] = [Dim.AUTO]
    compiled = way(export(Halves(), (x, y), {"z": z}, dynamic_shapes=sizes))
    assert compiled(x, torch.ones(9), z=torch.ones(3)) == 14
    for y, z in [(7, 8), (6, 9)]:
        with pytest.raises(lw.GuardFailed, match="it needs"):
            compiled(x, torch.ones(y), z=torch.ones(z))


def bytes_of(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def test_the_kernels_that_decomposing_leaves():
    class Spectra(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.bag = nn.BatchNorm1d(6), nn.EmbeddingBag(5, 6)

        def forward(self, x, ids):
            y = torch.fft.rfft2(self.norm(x) + self.bag(ids), norm="forward")
            return torch.fft.irfft2(torch.fft.ifft(y), s=(3, 7)), torch.fft.fft(x, norm="ortho")

    model, args = Spectra(), (randn(3, 6), torch.tensor([[0, 4], [1, 1], [2, 3]]))
    compiled = lw.load(io.BytesIO(bytes_of(export(model, args).run_decompositions())))
    with torch.no_grad():
        assert_close(compiled(*args), model(*args))
    assert_close(compiled.state_dict(), model.state_dict())


def test_inside_a_script():
    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)[1] + 1

    (x,), _ = flow_call(2)
    assert_close(lw.script(Outer(live(Flow)))(x), Flow()(x)[1] + 1)


def test_the_command_line_needs_no_torch(tmp_path):
    (tmp_path / "model.pt2").write_bytes(saved(Stateful)[1])
    (x,), named = stateful_call(1)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "shift.npy", named["shift"])
    code = "import sys; sys.modules['torch'] = None; import lampwork.cli.__main__"
    words = ["run", "model.pt2", "x.npy", "shift=shift.npy", "-o", "out.npz"]
    subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, check=True)
    found = [torch.from_numpy(array) for array in np.load(tmp_path / "out.npz").values()]
    assert_close(found, reference(Stateful)(x, **named))


@needs("cc")
@pytest.mark.parametrize("way", ["loaded", "frozen"])
@torch.no_grad()
def test_from_c(tmp_path, way):
    calls = ["forward(float32[rows=1..20,4], shift=float32[4])"]
    instance, original = (
        Linked(export_object(WAYS[way](Stateful), calls), tmp_path)(),
        reference(Stateful),
    )
    for rows in (1, 5):
        (x,), named = stateful_call(rows)
        found = instance.forward(x.numpy(), named["shift"].numpy().copy())
        assert_close([*map(torch.from_numpy, found)], original(x, **named))
    with pytest.raises(Failed, match="at most 12") as refusal:
        instance.forward(np.ones((13, 4), np.float32), np.ones(4, np.float32))
    assert refusal.value.code == NOT_COVERED


def test_extra_files():
    lw.load(io.BytesIO(saved(Stateful)[1]), "cpu", extra := {"note": "", "other": ""})
    assert extra == {"note": b"kept", "other": ""}


def edited(member, change):
    """The file, with a member changed. A change that gives None has edited the JSON in place."""
    old, file = zipfile.ZipFile(io.BytesIO(saved(Stateful)[1])), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith(member):
                value = json.loads(content) if member.endswith("json") else content
                content = change(value) or json.dumps(value)
            new.writestr(name, content)
    return io.BytesIO(file.getvalue())


def weight(config):
    return config["config"]["layers.0.bias"]


def nodes(program):
    return program["graph_module"]["graph"]["nodes"]


def renamed(program):
    program["graph_module"]["signature"]["input_specs"][0]["parameter"]["parameter_name"] = "no"


MODEL, WEIGHTS = "model.json", "weights_config.json"


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("archive_version", lambda _: "1", "format version is 1"),
        (MODEL, lambda p: p["schema_version"].update(major=9), "schema has version 9"),
        (MODEL, lambda _: "{", "Expecting"),
        (MODEL, lambda _: "[" * 100_000, "malformed"),
        (MODEL, lambda _: " " * (33 << 20), "over the limit"),
        (MODEL, lambda p: nodes(p).reverse(), "used but not defined"),
        (MODEL, renamed, "malformed"),
        (WEIGHTS, lambda c: weight(c).update(use_pickle=True), "pickled Python object"),
        (WEIGHTS, lambda c: weight(c).update(path_name="../../x"), "no member"),
        (WEIGHTS, lambda c: weight(c)["tensor_meta"].update(sizes=[{"as_int": 5}]), "reaches"),
        (WEIGHTS, lambda c: weight(c)["tensor_meta"].update(dtype=99), "unknown"),
    ],
)
def test_a_bad_file_is_refused(member, change, cause):
    with pytest.raises(lw.CompileError, match=f"cannot load.*{cause}"):
        lw.load(edited(member, change))


@pytest.mark.parametrize("target", ["torch.ops.aten.from_file.default", "builtins.print"])
def test_only_listed_operators_run(target):
    model = lw.load(edited(MODEL, lambda program: nodes(program)[0].update(target=target)))
    args, kwargs = stateful_call(2)
    with pytest.raises(lw.CompileError, match="not allowed in a file"):
        model(*args, **kwargs)


def test_a_guard_is_never_executed():
    model = lw.load(edited(MODEL, lambda program: program.update(guards_code=["print(1)"])))
    args, kwargs = stateful_call(2)
    with pytest.raises(lw.GuardFailed, match="not understood"):
        model(*args, **kwargs)
