import pytest
import torch
from random_checks import copied
from torch.nn import functional

import lampwork as lw

X = torch.linspace(-1, 1, 72, dtype=torch.float64).reshape(2, 3, 4, 3).requires_grad_()


def straight(x):
    noise = torch.empty_like(x).normal_() + torch.normal(x, x.abs()) + x.sigmoid().bernoulli()
    y = functional.dropout(x.sin() * torch.rand_like(x), 0.3) * x + noise * x
    y = functional.alpha_dropout(y * y, 0.2, True, inplace=True)
    return functional.rrelu(y, training=True) * x


def attends(x):
    return functional.scaled_dot_product_attention(x, x * 2, x, dropout_p=0.3, is_causal=True)


def loops(x):
    for _ in range(x.size(2) * 5):
        x = functional.dropout(x.tanh(), 0.1) + x * torch.randn_like(x) * 0.1
    return x


def branches(x):
    for _ in range(x.size(2)):
        if torch.rand(()) < 0.7:
            x = functional.dropout(x.mT * x.mT, 0.2).mT + x
            x = x.tanh() * torch.rand_like(x) if torch.rand(()) < 0.5 else x.sin()
    return functional.dropout(x * x, 0.5) if x.sum() > -100 else x.cos()


def open_ended(x):
    while torch.rand(()) < 0.8:
        x = functional.dropout(x.sin(), 0.1)
    return x * x


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.GRU(3, 4, 2, dropout=0.4, dtype=torch.float64)

    def forward(self, x):
        return self.layers(x[0])[0]


def derivatives(program, order):
    torch.manual_seed(1)
    found = [program(x := copied(X))]
    for left in reversed(range(order)):
        torch.rand(1)  # A backward must not depend on where the generator has got to.
        found += torch.autograd.grad(found[-1].square().sum(), x, create_graph=left > 0)
    return found, torch.get_rng_state()


@pytest.mark.slow
@pytest.mark.parametrize("program", [straight, attends, loops, branches, open_ended, Recurrent()])
def test_a_backward_uses_the_draws_of_its_forward(program):
    compiled = lw.script(program)
    for order in (1, 2):
        torch.testing.assert_close(derivatives(compiled, order), derivatives(program, order))
    assert bool(lw.explain(compiled, X).fallbacks) == (program is open_ended)
