"""`torch.cond`, `torch.while_loop` and their kin become the graph's own branches and loops."""

import pytest
import torch
from compiled_calls import OnTorch
from gradient_checks import leaves, results_and_gradients
from torch import nn
from torch._higher_order_ops import scan

import lampwork as lw
from lampwork.ir.kinds import Kind


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.first.forward, lambda t: self.second(t).sin(), (x,))

    def meaning(self, x):
        """The side not taken gets zeros."""
        return torch.where(x.sum() > 0, self.first(x), self.second(x).sin())


class Growth(nn.Module):
    def forward(self, x):
        return torch.while_loop(lambda t: t.norm() < 20, lambda t: (t * 2 + x.sin(),), (x * 1,))

    def meaning(self, x):
        t = x * 1
        while t.norm() < 20:
            t = t * 2 + x.sin()
        return (t,)


class Running(nn.Module):
    def forward(self, x):
        return scan(lambda total, row: (total + row, total * row), torch.zeros_like(x[0]), x)

    def meaning(self, x):
        return x.sum(0), (x.cumsum(0) - x) * x


def exported(module, x):
    rows = ({0: torch.export.Dim.DYNAMIC},)
    return lw.compile(torch.export.export(module, (x,), dynamic_shapes=rows))


def scripted(module, x):
    return lw.script(module)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "compiler", "kind"),
    [
        (Experts, scripted, Kind.IF),
        (Experts, exported, Kind.IF),
        (Growth, scripted, Kind.LOOP),
        (Growth, exported, Kind.LOOP),
        (Running, exported, None),
    ],
)
def test_results_and_gradients(cls, compiler, kind):
    module, (x,) = cls().double(), leaves((4, 3))
    compiled, parameters = compiler(module, x.detach()), [*module.parameters()]
    for shift in (3, -3):
        args = [(x + shift).detach().requires_grad_()]
        found = (results_and_gradients(f, args, parameters) for f in (compiled, module.meaning))
        torch.testing.assert_close(*found)
        assert lw.explain(compiled, *args).fallbacks == []
    assert kind is None or kind in {node.kind for node in compiled.graph_for(*args).walk()}


def test_a_compiled_closure_is_not_handed_to_dynamo():
    def program(x):
        return scan(lambda total, row: (total + row, total * x[0]), torch.zeros(3), x)

    with pytest.raises(lw.CompileError, match=r"(?s)`scan` reads.*test_control_operators.py:\d+"):
        lw.script(program)(torch.ones(2, 3))


def test_interpreted_cond_gives_zeros_to_what_the_other_side_captures():
    module, (x,) = Experts().double(), leaves((2, 3))
    compiled, parameters = lw.script(module), list(module.parameters())
    for sign in (1, -1, 1, -1):
        with OnTorch():
            actual = results_and_gradients(compiled, [x * sign], parameters)
        torch.testing.assert_close(
            actual, results_and_gradients(module.meaning, [x * sign], parameters)
        )
