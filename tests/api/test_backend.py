import copy
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim, export
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lampwork as lw
from lampwork.dispatch.executor import observed


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 6), nn.LayerNorm(6)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, shift):
        self.calls += 1
        y = nn.functional.gelu(self.norm(self.first(x)))
        y[:, 0] = 0
        with torch.no_grad():
            scale = y.abs().max()
        left, right = y.view(x.shape[0] * 2, -1).T.split([1, 2])
        return {"sum": left * scale + right[1:] * (right[:1] > 0), "rest": (~(y < shift),)}


@pytest.mark.slow
def test_backend_is_native_with_dynamic_shapes():
    model = Net()
    reference, compiled = (
        copy.deepcopy(model),
        torch.compile(model, backend="lampwork", dynamic=True),
    )
    token = observed.set(variants := [])
    with torch.no_grad():
        for rows in (2, 5, 1):
            x, shift = torch.randn(rows, 4), torch.randn(6)
            assert_close(compiled(x, shift=shift), reference(x, shift=shift))
    observed.reset(token)
    assert variants and [variant.refusal for variant in variants if variant.refusal] == []
    assert model.calls == 3


def test_backend_trains():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1))
    reference, batches = copy.deepcopy(model), torch.randn(3, 5, 4)
    for each in (torch.compile(model, backend="lampwork"), reference):
        optimiser = torch.optim.SGD(each.parameters(), lr=0.1)
        for x in batches:
            optimiser.zero_grad()
            each(x).square().mean().backward()
            optimiser.step()
    assert_close(model.state_dict(), reference.state_dict())


def test_backend_across_a_graph_break():
    def function(x, count):
        y = x.sin() * count
        return y.cos() if y.sum() > 0 else y[: count // 2]

    compiled = torch.compile(function, backend="lampwork")
    for x, count in [(torch.ones(6), 2), (-torch.ones(6), 5), (-torch.ones(7), 8)]:
        assert_close(compiled(x, count), function(x, count))


@pytest.fixture(scope="module")
def exported():
    dims = {"x": {0: Dim("rows", max=64)}, "shift": None}
    return export(Net(), (torch.randn(3, 4),), {"shift": torch.randn(6)}, dynamic_shapes=dims)


@torch.no_grad()
def test_exported_program(exported):
    compiled, reference = lw.compile(exported), exported.module()
    for rows in (3, 1, 7):
        x, shift = torch.randn(rows, 4), torch.randn(6)
        assert_close(compiled(x, shift=shift), reference(x, shift=shift))
    assert exported.state_dict["calls"] == 6
    assert lw.explain(compiled, x, shift=shift).fallbacks == []
    (linear,) = (node for node in compiled.graph.walk() if node.kind == "aten::linear")
    assert "self.first(x)" in linear.source.text
    assert linear.output.type.sizes == (-2, 6)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(65, 4), "64"),
        (torch.ones(3, 5), "4"),
    ],
)
def test_exported_program_refuses_other_inputs(exported, x, cause):
    with pytest.raises(lw.GuardFailed, match=cause):
        lw.compile(exported)(x, shift=torch.ones(6))


def test_exported_program_refuses_other_structure(exported):
    with pytest.raises(TypeError, match="shift"):
        lw.compile(exported)(torch.ones(3, 4))


def test_exported_branch_and_decompositions():
    class Branch(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.softmax(0), lambda x: x * 2, (x,))

    compiled = lw.compile(export(Branch(), (torch.ones(3),)).run_decompositions())
    for x in (torch.rand(3), -torch.rand(3)):
        assert_close(compiled(x), x.softmax(0) if x.sum() > 0 else x * 2)
        assert lw.explain(compiled, x).fallbacks == []


def test_exported_dicts_are_matched_by_key():
    class Difference(nn.Module):
        def forward(self, table):
            return table["p"] - table["inner"]["q"] * table["inner"]["r"]

    p, q, r = torch.randn(3, 2)
    compiled = lw.compile(export(Difference(), ({"p": p, "inner": {"q": q, "r": r}},)))
    assert_close(compiled({"inner": {"r": p, "q": r}, "p": q}), q - r * p)
    with pytest.raises(TypeError, match="takes"):
        compiled({"inner": {"r": p, "other": r}, "p": q})


def test_exported_program_takes_another_dtype_unless_it_relies_on_its_own():
    class Widen(nn.Module):
        def forward(self, x):
            return x.float() + 1

    x = torch.randn(3)
    assert_close(lw.compile(export(nn.Tanh(), (x,)))(x.double()), x.double().tanh())
    with pytest.raises(RuntimeError, match="exported for"):
        lw.compile(export(Widen(), (x,)).run_decompositions())(x.double())


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"options": {"trace.enabled": 0}}])
def test_inductors_settings_are_accepted(settings):
    x = torch.randn(3)
    assert_close(torch.compile(lambda x: x + 1, backend="lampwork", **settings)(x), x + 1)


@pytest.mark.parametrize("compiler", [lw.script, torch.compile(backend="lampwork")])
def test_aten_arithmetic_on_numbers_gives_tensors(compiler):
    def program(a, b):
        return torch.ops.aten.add(a, b), torch.ops.aten.div(a, b, rounding_mode="floor")

    found = compiler(program)(7, 2.0)
    assert all(isinstance(y, torch.Tensor) for y in found)
    assert_close(found, program(7, 2.0))


def test_a_checkpoint_draws_the_same_mask_again():
    def program(x):
        return checkpoint(lambda t: nn.functional.dropout(t * t), x, use_reentrant=False)

    x = torch.ones(64, requires_grad=True)
    y = torch.compile(program, backend="lampwork", fullgraph=True)(x)
    y.sum().backward()
    assert_close(x.grad, 2 * y)


def test_forward_mode_inside_a_compiled_function():
    def program(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x.cos()).sin() * 2).tangent

    x = torch.randn(3)
    assert_close(torch.compile(program, backend="lampwork")(x), program(x))


@pytest.mark.parametrize("compiler", [lw.script, lambda m: lw.trace(m, torch.ones(2, 4))])
def test_dynamo_breaks_its_graph_at_a_compiled_program(compiler):
    inner, x, graphs = nn.Linear(4, 4), torch.randn(2, 4), []
    outer = nn.Sequential(nn.Tanh(), compiler(inner))

    def noting(module, _):
        graphs.append(module)
        return module

    found = torch.compile(lambda x: outer(x) * 2, backend=noting)(x)
    assert_close(found, inner(x.tanh()) * 2)
    assert "Lampwork" in found.grad_fn.next_functions[0][0].name()
    assert not any("linear" in graph.code for graph in graphs)


def test_dynamic_floats_and_sizes_stay_native():
    def program(x, p):
        rows = x.shape[0]
        return nn.functional.dropout(x, p) * torch.sym_ite(rows > 3, 2, 5) + math.log2(rows)

    compiled = torch.compile(program, backend="lampwork", dynamic=True)
    token = observed.set(variants := [])
    for x in (torch.randn(3, 2), torch.randn(5, 2)):
        assert_close(compiled(x, 0.0), program(x, 0.0))
    observed.reset(token)
    assert variants and not any(variant.refusal for variant in variants)


@torch.no_grad()
def test_decomposed_batch_norm_updates_its_statistics():
    module, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    program = export(copy.deepcopy(module), (x,)).run_decompositions()
    compiled = lw.compile(program)
    assert_close(compiled(x), module(x))
    assert_close(dict(program.state_dict), dict(module.state_dict()))
    assert lw.explain(compiled, x).fallbacks == []


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(4), 0

    def forward(self, x):
        self.calls += 1
        y = self.norm(x).sin()
        torch._dynamo.graph_break()
        return y.cos()


@pytest.mark.parametrize("in_place", [False, True])
def test_explain_reports_each_graph_and_each_break(in_place):
    model = Counting()
    model.compile(backend="lampwork") if in_place else None
    compiled = model if in_place else torch.compile(model, backend="lampwork")
    with torch.no_grad():
        report = lw.explain(compiled, torch.randn(3, 4))
    lines = {source.text.strip() for kernel in report.kernels for source in kernel.sources}
    assert len(report.graphs) == 2 and {"return y.cos()", "y = self.norm(x).sin()"} <= lines
    (ending,) = report.fallbacks
    assert (ending.operator, ending.source.function) == ("a graph break", "forward")
    assert model.calls == 0 and not model.norm.running_mean.any()
    assert "a graph break" in report.html()


def test_explain_refuses_another_backend():
    with pytest.raises(ValueError, match="ran no graph on lampwork"):
        lw.explain(torch.compile(Counting(), backend="eager"), torch.randn(3, 4))
