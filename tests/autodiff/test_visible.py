"""Changes between a forward and its backward that autograd does not notice."""

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import leaves

import lampwork as lw


def scaled(x, w, scale):
    return (x * scale).sin().sum() + w.sum()


def block(x, w, scale):
    return F.gelu(F.layer_norm(F.linear(x, w), [8], scale, scale)).square().sum()


def branching(x, w, scale):
    return (x @ w).sin().sum() if x.sum() < 100 else scale.sum()


def normalised(x, w, scale):
    return F.layer_norm(x, [8], scale).sin().sum() + w.sum()


def negate(x):
    x.data.neg_()


def assign(x):
    x.data = x.data.clamp(-0.1, 0.1)


def gradients(function, place, change):
    torch.manual_seed(0)
    args = leaves((6, 8), (8, 8), (8,))
    total = function(*args)
    change(args[place])
    return torch.autograd.grad(total, args, allow_unused=True)


@pytest.mark.parametrize(
    ("program", "places"), [(scaled, [0, 2]), (block, [0, 1, 2]), (normalised, [1, 2])]
)
def test_the_gradient_is_eagers(program, places):
    compiled = lw.script(program)
    for place in places:
        for change in (negate, assign):
            torch.testing.assert_close(*(gradients(f, place, change) for f in (compiled, program)))


@pytest.mark.parametrize(("program", "place"), [(branching, 1), (normalised, 0)])
def test_a_tensor_that_would_be_read_otherwise_than_in_eager_raises(program, place):
    compiled = lw.script(program)
    torch.testing.assert_close(*(gradients(f, place, len) for f in (compiled, program)))
    with pytest.raises(RuntimeError, match="modified since the forward"):
        gradients(compiled, place, negate)


def test_a_backward_with_a_history_notices_a_change():
    x, w, scale = leaves((6, 8), (8, 8), (8,))
    total = lw.script(scaled)(x, w, scale)
    negate(scale)
    with pytest.raises(RuntimeError, match="modified since the forward"):
        torch.autograd.grad(total, x, create_graph=True)
