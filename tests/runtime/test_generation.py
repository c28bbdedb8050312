"""The interpreter once it has written Python for a graph, which it does on the third run."""

import pytest
import torch
from compiled_calls import OnTorch, assert_same
from torch import nn
from torch.nn import functional

import lampwork as lw
from lampwork.runtime.fallback.interpreter import Interpreter

X = torch.tensor([[1.0, -2.0], [0.5, 4.0]])


class Marked(torch.Tensor):
    """Native code leaves a subclass to torch."""


def mixes_types(x, other, options):
    total, names = x * other, []
    for step, (name, dtype) in enumerate(options.items()):
        if step == 2:
            break
        total = total.to(dtype).view(x.shape[0], -1)[:, :: step + 1].sum(1, keepdim=True) + total
        names.append((name, total.dtype))
    return functional.relu(torch.cat([total, total.abs()], dim=0)), names, x.shape


def is_cut(x, other, options):
    y = x.sin() * other
    for step in range(3):
        y = y.cos() + torch.linalg.eigvals(y.float()).abs().sum() * step
        y = y * 2 if y.sum() > 5 else y - len(options)
    return y.tanh() / options["first"].itemsize


@pytest.mark.parametrize(("function", "cls"), [(mixes_types, Marked), (is_cut, torch.Tensor)])
def test_operands_may_change_their_types(function, cls):
    compiled = lw.script(function)
    options = {"first": torch.float64, "second": torch.float32, "third": None}
    for other in [2, 2, 2, 2, 0.5, X, "text", X.as_subclass(cls), True, 2] * 2:
        args = [X.as_subclass(cls), other, options]
        try:
            want = function(*args)
        except TypeError:
            with pytest.raises(TypeError):
                compiled(*args)
            continue
        got = compiled(*args)
        assert type(got[0]) is type(want[0])
        assert_same(got, want)


def test_nothing_is_walked_once_it_is_written(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.LayerNorm(3))
    compiled = lw.script(model)
    with OnTorch():
        for _ in range(12):
            compiled(X)
        monkeypatch.setattr(Interpreter, "run_node", None)
        assert_same(compiled(X), model(X))
    monkeypatch.undo()
    assert_same(compiled(X), model(X))
    assert not lw.explain(compiled, X).fallbacks


def test_a_hook_and_a_new_layer_are_seen():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    compiled = lw.script(model)
    changes = [lambda: None] * 5
    changes += [lambda: model[0].register_forward_hook(lambda m, args, y: y + 1)]
    changes += [lambda: model.__setitem__(1, nn.Tanh()), lambda: None]
    with OnTorch():
        for change in changes:
            change()
            assert_same(compiled(X), model(X))


def test_an_error_names_its_line_and_restores_the_grad_mode():
    def f(x, size):
        with torch.no_grad():
            return x.view(size) + 1

    compiled = lw.script(f)
    for size in (4, 4, 4, 4, 4):
        compiled(X.as_subclass(Marked), size)
    with pytest.raises(RuntimeError, match=r"(?s)invalid.*return x.view\(size\)") as caught:
        compiled(X.as_subclass(Marked), 3)
    assert str(caught.value).count("return x.view") == 1
    assert torch.is_grad_enabled()


def test_gradients_pass_through_regions_of_any_size():
    def f(x):
        for _ in range(6):
            x = x.sin() * 1.5 + x.cos()
        return torch.linalg.eigvals(x).abs().sum() * x

    compiled = lw.script(f)
    for _ in range(6):
        x = X.double().requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(g(x).sum(), x) for g in (compiled, f)))


def slope_through_a_fallback(x):
    x = x.detach().requires_grad_()
    energy = torch.linalg.eigvals(x.sin()).abs().sum()
    return torch.autograd.grad([energy], [x])[0] * 2


def test_what_is_left_to_torch_is_written_too(monkeypatch):
    compiled = lw.script(slope_through_a_fallback)
    for _ in range(20):
        compiled(X)
    with monkeypatch.context() as patch:
        patch.setattr(Interpreter, "run_node", None)
        assert_same(compiled(X + 1), slope_through_a_fallback(X + 1))
    assert_same(compiled(X.double()), slope_through_a_fallback(X.double()))
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        compiled(X)
