"""Loops over a module's parameters, buffers and submodules."""

import pytest
import torch
from compiled_calls import agree, assert_same
from torch import nn

import lampwork as lw

X = torch.arange(3.0)


class Penalised(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5)), nn.BatchNorm1d(3))
        self.scale = nn.Parameter(torch.ones(3))
        if is_tied:
            self.layers[1].weight, self.again = self.layers[0].weight, self.layers[2]

    def forward(self, x):
        x = x.to(next(self.parameters()).dtype) + next(iter(self.buffers()))
        for parameter in self.parameters():
            x = x + parameter.square().sum()
        names = [name for name, _ in self.named_parameters(prefix="top", recurse=False)]
        names += [name for name, _ in self.named_buffers()]
        return x, names, len(list(self.modules())), len([*self.named_modules(None, "", False)])


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_members_are_listed_once_each(is_tied, tmp_path):
    model = Penalised(is_tied)
    with torch.no_grad():
        compiled = agree(model, (X,))
        model.layers[4].bias = model.layers[3].bias
        assert_same(compiled(X), model(X))
        lw.save(compiled, tmp_path / "model.lamp")
        assert_same(lw.load(tmp_path / "model.lamp")(X), model(X))


def test_a_generator_that_is_kept_is_pythons():
    layer = nn.Linear(3, 3).requires_grad_(False)

    def second(x):
        members = layer.parameters(recurse=False)
        next(members)
        return x + next(members)

    agree(second, (X,), native=None)
