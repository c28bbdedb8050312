"""Variants with a backward or a fallback come from the disk cache too, and never stale ones."""

import pytest
import torch
from compiled_calls import define
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.compiler import variants as building

X = torch.linspace(-1, 2, 9).view(3, 3) + torch.eye(3)


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """Grows by one whenever the specialiser runs."""
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path / "cache"))
    build, seen = building.build_variant, []
    monkeypatch.setattr(building, "build_variant", lambda *args: seen.append(1) or build(*args))
    return seen


def check(builds, text, choices, use):
    """Each edit of one file gives eager's answer when it is new, and again from the cache."""
    for is_warm in (False, True):
        builds.clear()
        for choice in choices:
            source = [text.replace("?", choice)]
            compiled, eager = lw.script(define(source, "<edited>")), define(source, "<edited>")
            for _ in range(3):
                assert_close(use(compiled), use(eager))
        assert bool(builds) != is_warm


def two_orders(function):
    x = X.clone().requires_grad_()
    (plain,) = torch.autograd.grad((y := function(x)).sum(), x)
    (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return y, plain, torch.autograd.grad(slope.sum(), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "choices"),
    [
        # These backwards differ only in what their pullbacks hold.
        ("def f(x): return torch.nn.functional.leaky_relu(x, ?)", ["0.1", "0.2"]),
        ("def f(x):\n y = x.sin()\n y[?].mul_(3)\n return y + 1", "01"),
    ],
)
def test_backwards(builds, text, choices):
    check(builds, text, choices, two_orders)


def test_a_restored_backward_reaches_this_modules_parameters(builds):
    for seed in range(2):
        builds.clear()
        torch.manual_seed(seed)
        net = nn.Sequential(nn.BatchNorm1d(3), nn.GRUCell(3, 2))
        results = [model(X).pow(3).sum() for model in (lw.script(net), net)]
        assert_close(*(torch.autograd.grad(y, [*net.parameters()]) for y in results))
    assert not builds and net[0].num_batches_tracked == 2


def test_a_restored_gradient_is_still_guarded(builds):
    def force(x, y):
        return torch.autograd.grad((x * y).sum(), x)[0]

    for _ in range(2):
        builds.clear()
        compiled = lw.script(force)
        x, y = X.clone().requires_grad_(), X.exp().requires_grad_()
        for other in (y, x, x + 3):
            assert_close(compiled(x, other), force(x, other))
    assert not builds


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("def f(x): return torch.linalg.eigvals(x * ?).abs().sum() + 1", "23"),
        ("@torch.jit.ignore\ndef g(x): return x?\ndef f(x): return g(x + 1) * 2",
         [" + 1", " + 2", "[0]"]),
        ("def f(x):\n print(end=?)\n return x + 1", ["''"]),
        ("@torch.jit.ignore\ndef g(x): return torch.?\ndef f(x): return (x + 1).to(g(x))",
         ["int64", "float64"]),
    ],
)  # fmt: skip
def test_fallbacks(builds, text, choices):
    check(builds, text, choices, lambda function: function(X))


def test_a_restored_fallback_hands_over_when_it_is_surprised(builds):
    text = "@torch.jit.ignore\ndef g(x): return x if x.sum() > 0 else x.sum().item()\n"
    text += "def f(x):\n y = x.sin()\n for n in range(2): y = y + g(x * 2)\n return y"
    for inputs in ([X, X], [X, X, -X]):
        compiled, eager = lw.script(define([text], "<edited>")), define([text], "<edited>")
        builds.clear()
        for x in inputs:
            assert_close(compiled(x), eager(x))
    assert not builds


def test_another_librarys_signature_is_in_the_key(builds):
    def program(x):
        return torch.ops.cached.negate(x + 1) * 2

    for signature in ("(Tensor x) -> Tensor", "(Tensor(a!) x) -> Tensor"):
        with torch.library._scoped_library("cached", "DEF") as library:
            library.define(f"negate{signature}")
            library.impl("negate", torch.neg, "CPU")
            builds.clear()
            assert_close(lw.script(program)(X), program(X))
            assert builds


def test_a_script_that_calls_a_trace(builds):
    for is_warm in (False, True):
        builds.clear()
        for name in ("sin", "cos"):
            traced = lw.trace(getattr(torch, name), X)
            assert_close(lw.script(lambda x, f: f(x) + 1)(X, traced), getattr(X, name)() + 1)
        assert bool(builds) != is_warm


def test_torch_compile_is_warm(builds):
    for _ in range(2):
        builds.clear()
        torch.compiler.reset()
        net = nn.Sequential(nn.Linear(3, 4), nn.GELU())
        results = [model(X).sum() for model in (torch.compile(net, backend="lampwork"), net)]
        assert_close(*(torch.autograd.grad(y, [*net.parameters()]) for y in results))
    assert not builds
