"""Live TorchScript is compiled in, and shares its parameters and attributes."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw

X = torch.linspace(-1, 1, 12).view(4, 3)


def reloaded(program):
    lw.save(program, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@torch.jit.script
def stretched(x, sizes: list[int], gain: float = 2.0):
    return x.reshape([-1] + sizes) * gain if x.sum() > -9 else x  # noqa: RUF005


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.calls, self.steps = 0, [1, 2]

    def forward(self, x):
        self.calls += self.steps[1]
        return self.body(x) * self.calls


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return stretched(self.inner(x), (3,)) + getattr(self.inner, "calls", 0)


def outer():
    torch.manual_seed(0)
    return Outer(torch.jit.script(Counter()))


def test_a_child_is_native_and_shares_its_state():
    eager, module = outer(), outer()
    scripted = lw.script(module)
    with torch.no_grad():
        for change in (nn.Module.double, nn.Module.eval, nn.Module.float):
            x = X.to(next(change(eager).parameters()).dtype)
            change(module)
            assert_close(scripted(x), eager(x))
        assert_close(module.state_dict(), eager.state_dict())
        assert module.inner.calls == 6
        assert not lw.explain(scripted, x).fallbacks


def test_gradients_reach_the_live_parameters():
    eager, module = outer(), outer()
    for run in (eager, lw.script(module)):
        run(X).square().sum().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (module, eager)), atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("prepare", [lw.script, lw.freeze])
def test_it_saves(prepare):
    eager, module = outer(), outer()
    loaded = reloaded(prepare(module))
    assert_close([loaded(X), loaded(X)], [eager(X), eager(X)])
    assert_close(loaded.state_dict(), eager.state_dict())


@torch.no_grad()
@pytest.mark.parametrize("compile", [lw.script, lambda live: lw.trace(live, (X,))])
def test_torchscript_itself_can_be_compiled(compile):
    traced = torch.jit.trace(nn.Linear(3, 2), X)
    for live in (traced, traced.forward, torch.jit.trace(torch.sin, X)):
        compiled = compile(live)
        assert_close([compiled(X), reloaded(compiled)(X)], [live(X)] * 2)
        assert not lw.explain(compiled, X).fallbacks
        assert "aten::" in str(compiled.graph_for(X))
    assert [*compile(traced).parameters()] == [*traced.parameters()]


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = [0]

    def forward(self, x):
        self.sizes.append(x.size(0))
        return x * len(self.sizes)


class Ignoring(nn.Module):
    @torch.jit.ignore
    def in_python(self, x):
        return x + 1

    def forward(self, x):
        return self.in_python(x)


@pytest.mark.parametrize("inner", [Logged, Ignoring])
def test_what_cannot_be_shared_runs_in_torchscript(inner):
    eager, scripted = Outer(inner()), lw.script(Outer(torch.jit.script(inner())))
    assert_close([scripted(X), scripted(X)], [eager(X), eager(X)])
