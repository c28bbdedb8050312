import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Mixed(Base):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Sequential(nn.ReLU(), nn.Softplus())})
        self.scales = nn.ParameterList([torch.rand(4), torch.rand(4)])
        self.activation, self.missing, self.calls = torch.sigmoid, None, 0

    def forward(self, x, head="b"):
        self.calls += 1
        for i, layer in enumerate(self.layers[:-1]):
            x = self.activation(layer(x)) * self.scales[i]
        for name, module in self.heads.items():
            x = module(x) if name == head else x
        if self.missing or hasattr(self, "absent"):
            x = self.missing(x)
        return super().forward(self.heads["b"][1:](self.layers[-1](x))).relu()

    @torch.jit.export
    def doubled(self, x):
        return self.forward(x) * 2

    def describe(self):
        return {type(self).__name__}


def test_containers_methods_and_attributes():
    module, x = Mixed(), torch.randn(2, 4)
    compiled = lw.script(copy.deepcopy(module))
    assert_close(compiled(x), module(x))
    assert_close(compiled(x, head="a"), module(x, head="a"))
    assert_close(compiled.doubled(x), module.doubled(x))
    assert_close(compiled.layers[0](x), module.layers[0](x))
    assert (compiled.calls, compiled.describe()) == (3, {"Mixed"})
    assert_close(compiled.state_dict(), module.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.LSTM(4, 3, 2), (5, 2, 4)),
        (lambda: nn.GRUCell(4, 3), (2, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (5, 2, 4)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2)),
            (2, 2, 6, 6),
        ),
        (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (1, 1, 2, 2)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), (2, 4)),
    ],
)
def test_torchs_own_modules(build, shape):
    module, x = build(), torch.randn(shape)
    assert_close(lw.script(module)(x), module(x))


def test_the_live_module_is_what_runs():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.randn(3, 2)
    compiled = lw.script(module)
    changes = [
        lambda: module.append(nn.Tanh()),
        lambda: module[0].register_forward_hook(lambda m, args, output: output * 2),
        lambda: compiled.register_forward_pre_hook(lambda m, args: args[0] + 1),
        lambda: setattr(module[1], "forward", lambda value: -value),
        lambda: setattr(module, "forward", lambda value: value * 3),
    ]
    for change in changes:
        before = compiled(x)
        change()
        assert_close(compiled(x), module(x))
        assert not torch.equal(compiled(x), before)


def test_backward_hooks_run():
    module, seen = nn.Linear(2, 2), []
    module.register_full_backward_hook(lambda *_: seen.append(1))
    lw.script(module)(torch.ones(2, requires_grad=True)).sum().backward()
    assert seen == [1]


def test_a_class_that_defines_call():
    class Twice(Base):
        def __call__(self, x):
            return super().__call__(x) * 2

    assert lw.script(Twice())(torch.ones(())).item() == 4


def test_a_compiled_module_inside_another():
    inner, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), torch.randn(3, 2)
    outer = nn.Sequential(lw.script(inner), nn.Tanh()).eval().double()
    want = inner(x.double()).tanh()
    assert list(outer.state_dict()) == ["0.0.weight", "0.0.bias"]
    assert len(list(outer.parameters())) == 2
    outer.load_state_dict(outer.state_dict())
    assert_close(outer(x.double()), want)
    assert_close(lw.script(outer)(x.double()), want)
    assert_close(lw.freeze(outer)(x.double()), want)


def test_a_submodules_error_is_raised_by_script():
    class Broken(nn.Module):
        def forward(self, x):
            return torch.no_such_op(x)

    with pytest.raises(lw.CompileError, match="no_such_op"):
        lw.script(nn.Sequential(nn.ReLU(), nn.Sequential(Broken())))


def test_editing_a_modules_graph_changes_that_module_alone():
    edited, other = lw.script(Base()), lw.script(Base())
    (node,) = (node for node in edited.graph.nodes() if node.kind == "aten::add")
    node.kind = "aten::sub"
    node.touch()
    assert (edited(5), edited.forward(5), other(5)) == (4, 4, 6)


def test_freeze_takes_a_private_copy():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), torch.randn(3, 2)
    frozen = lw.freeze(module).eval()
    want = module[0](x).detach()
    module[0].weight.data.zero_()
    assert module.training
    assert_close(frozen(x), want)
    assert not frozen(x).requires_grad
    frozen[0].bias.add_(1)
    assert_close(frozen(x), want + 1)


def test_a_scripted_class_stays_a_class():
    @lw.script
    class Box:
        def __init__(self, size):
            self.size = size

        def grown(self):
            return Box(self.size + 1)

    assert lw.script(lambda box: box.grown())(Box(1)).size == 2


@pytest.mark.parametrize("program", [3, nn.Linear, torch.relu])
def test_script_says_what_it_takes(program):
    with pytest.raises(TypeError, match="takes a Python function"):
        lw.script(program)
