"""The interpreter's short ways to call a module, which it takes from a graph's third run."""

import pytest
import torch
from compiled_calls import OnTorch
from torch import nn

import lampwork as lw


class Scripted(nn.Module):
    def forward(self, x):
        return x + 1 if torch.jit.is_scripting() else x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.LayerNorm(3)

    def forward(self, x):
        return x + self.linear(input=self.norm(x))


def doubled(self, x):
    return x * 2


CHANGES = {
    "hook": lambda part, _: part.register_forward_hook(lambda module, args, y: y * 2),
    "pre_hook": lambda part, _: part.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "backward_hook": lambda part, _: part.register_full_backward_hook(lambda m, g, h: (g[0] * 2,)),
    "own_forward": lambda part, _: setattr(part, "forward", torch.tanh),
    "class_forward": lambda part, patch: patch.setattr(type(part), "forward", doubled),
}


@pytest.mark.parametrize("name", ["0", "0.norm"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_a_module_is_seen(change, name, monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(Block(), nn.ReLU()), torch.randn(2, 3, requires_grad=True)
    compiled = lw.script(model)
    for call in range(12):
        if call == 8:
            CHANGES[change](model.get_submodule(name), monkeypatch)
        with OnTorch():
            results = compiled(x), model(x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_the_users_code_is_still_scripted():
    compiled, x = lw.script(nn.Sequential(nn.Tanh(), Scripted())), torch.ones(2)
    with OnTorch():
        for _ in range(10):
            torch.testing.assert_close(compiled(x), x.tanh() + 1)
