"""Fallbacks that native code calls in a program that needs gradients."""

import copy
import io

import pytest
import torch
from compiled_calls import assert_same, watching
from torch import nn

import lampwork as lw

X = torch.linspace(-2, 3, 12).view(4, 3)
made = []


@torch.library.custom_op("lampwork_gradients::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    """It is random, and large data change its result's dtype or make it raise."""
    made.append(None)
    if x.abs().max() > 1e6:
        raise ValueError("too large")
    return (x.cos() + torch.rand(x.shape)).to(torch.float64 if x.abs().max() > 1e3 else x.dtype)


@torch.library.custom_op("lampwork_gradients::best", mutates_args=())
def best(x: torch.Tensor) -> torch.Tensor:
    made.append(None)
    return (x.sum(1) >= x.sum(1).mean()).nonzero()[:, 0].clone()


noisy.register_autograd(lambda context, cotangent: cotangent * 3)
ops = torch.ops.lampwork_gradients


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last = (
            nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(3, 3), nn.Softplus())))
            for _ in range(2)
        )
        self.middle, self.count = middle, 0
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.count += 1
        return self.last(self.middle(self, self.first(x), x).float()) * self.count


def detached(self, h, x):
    return h * ops.noisy(h.detach())


def of_the_data(self, h, x):
    return h * ops.noisy(x.detach().sin()) * ops.noisy(x.detach())


def without_grad(self, h, x):
    with torch.no_grad():
        scale = ops.noisy(h)
    return nn.functional.dropout(h * scale, 0.2)


def gives_indices(self, h, x):
    return h[ops.best(h)]


def takes_a_gradient(self, h, x):
    z = x.detach().requires_grad_()
    energy = (self.first(z) * ops.noisy(z.detach())).square().sum()
    return h + torch.autograd.grad([energy], [z], create_graph=True)[0]


def before_effects(self, h, x):
    scale = ops.noisy(x.detach())
    self.total += 1
    return nn.functional.dropout(h, 0.2) * scale


def passes_through(self, h, x):
    return ops.noisy(h)


def passes_through_a_write(self, h, x):
    y = torch.zeros(4, 3)
    y[:, 1] = h[:, 0]
    return ops.noisy(y)


def after_a_write(self, h, x):
    self.total += 1
    return h * ops.noisy(x.detach()) + self.total.sum()


def after_a_draw(self, h, x):
    return nn.functional.dropout(h, 0.2) * ops.noisy(x.detach())


def changes_the_result(self, h, x):
    return h * ops.noisy(x.detach()).mul_(2)


def in_a_branch(self, h, x):
    return h * ops.noisy(x.detach()) if h.sum() > 0 else h


CALLED = [detached, of_the_data, without_grad, gives_indices, takes_a_gradient]
CUT = [passes_through, passes_through_a_write, after_a_write, after_a_draw]
CUT += [changes_the_result, in_a_branch]


def step(model, x, is_second_order=False):
    torch.manual_seed(1)
    made.clear()
    x = x.clone().requires_grad_()
    try:
        y = model(x)
    except ValueError as error:
        return type(error), len(made), model.count
    sources = [x, *model.parameters()]
    gradients = torch.autograd.grad(y.square().sum(), sources, create_graph=is_second_order)
    if is_second_order:
        gradients = torch.autograd.grad(gradients[0].square().sum(), sources)
    return y, gradients, len(made), model.count, model.total.clone(), torch.rand(1)


def pair(middle, way=lw.script):
    torch.manual_seed(0)
    model = Model(middle)
    return way(copy.deepcopy(model)), model


@pytest.mark.slow
@pytest.mark.parametrize("middle", CALLED + CUT)
def test_gradients_go_round_a_fallback(middle):
    ours, theirs = pair(middle)
    with watching() as variants:
        for x in (X, -X, X * 2):
            assert_same(step(ours, x), step(theirs, x))
    assert any(variant.calls for variant in variants) == (middle in CALLED)


@pytest.mark.slow
def test_a_higher_derivative_does_not_call_again():
    ours, theirs = pair(detached)
    for _ in range(3):
        assert_same(step(ours, X, True), step(theirs, X, True))
    y = ours(x := X.clone().requires_grad_())
    ours.first[0].bias.data += 1
    with pytest.raises(RuntimeError, match="modified"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.slow
@pytest.mark.parametrize("middle", [of_the_data, before_effects])
def test_after_a_surprise_or_an_error_nothing_is_done_twice(middle):
    ours, theirs = pair(middle)
    odd, bad = X.clone(), X.clone()
    odd[0, 0], bad[0, 0] = -2e3, -2e6
    for x in (X, X, bad, X, odd, X, odd):
        assert_same(step(ours, x), step(theirs, x))


def test_a_view_of_an_operand_may_be_returned_and_changed():
    def f(x):
        for _ in range(6):
            x = x.sin() * 2
        h = (x + 1).view(3, 4)
        return h, ops.noisy(h.detach())

    def gradient(function):
        h, _ = function(x := X.clone().requires_grad_())
        return torch.autograd.grad(h.mul_(2).sum(), x)

    compiled = lw.script(f)
    for _ in range(3):
        assert_same(gradient(compiled), gradient(f))


class Bessel(Model):
    def forward(self, x):
        h = self.first(x)
        return self.last(h * torch.special.airy_ai(h.detach()))


def saved(model):
    lw.save(lw.script(model), file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [saved, lambda m: lw.trace(m, (X,)), lambda m: torch.compile(m, backend="lampwork")],
    ids=["saved", "trace", "backend"],
)
def test_every_way_in(way):
    torch.manual_seed(0)
    theirs = Bessel(None)
    ours = way(copy.deepcopy(theirs))
    with watching() as variants:
        for _ in range(3):
            assert_same(step(ours, X)[:2], step(theirs, X)[:2])
    assert any(variant.calls for variant in variants)
    if way is saved:
        assert [x.operator for x in lw.explain(ours, X).fallbacks] == ["aten::special_airy_ai"]
