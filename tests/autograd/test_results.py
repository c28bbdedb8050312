"""What the caller can do with a call's results and arguments afterwards, as in eager."""

import gc
import itertools
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients, leaves
from torch.utils.checkpoint import checkpoint

import lampwork as lw
from lampwork.autograd.replay import Replay


def chain(x, w):
    hidden = (x @ w).tanh()
    logits = hidden @ w
    return F.cross_entropy(logits, torch.arange(6) % 3), hidden, logits


def diamond(x, w):
    inner = (x @ w).sin()
    first = inner.exp()
    return first, first * inner * w[0], (first.cos() * inner).sum()


def views(x, w):
    hidden = (x * w[0]).sin()
    row, rest = hidden[1], x[1:]
    return hidden, row, row.exp() * rest, rest


def siblings(x, w):
    hidden = (x @ w).sin()
    return hidden[:4], hidden.t()


def view_after_a_write(x, w):
    hidden = x @ w
    hidden[1] = w[0]
    turned = hidden.t()
    return turned, turned.sin(), hidden.cos()


def recurrence(x, w):
    h, c, outputs = torch.zeros_like(x[0]), x[0].cos(), []
    for t in range(x.size(0)):
        c = c * (x[t] + h @ w).sigmoid() + h
        h = c.tanh() * x[t]
        outputs.append(h)
    return torch.stack(outputs), h, c


def apart(x, w):
    shifted = w + 1
    return x.sin(), shifted.sin(), shifted.cos()


def inside_a_branch(x, w):
    hidden = x.sin()
    if w.sum() < 100:
        hidden = x @ w
        x = hidden.sin()
    return hidden, x


def input_on_one_path(x, w):
    wave = (x @ w).sin()
    same = x if w.sum() < 100 else x.detach()
    return same, wave * same, wave.cos()


def overlapping(x, w):
    spread = (x @ w).sin().expand(2, -1, -1)
    first = spread[0]
    return spread, first, first * first


def total(y):
    return (y * torch.arange(y.numel()).view(y.shape).cos()).sum()


def by_each_other(function, args):
    results = function(*args)
    ends = [*results, *args]
    return [torch.autograd.grad(total(y), ends, None, True, allow_unused=True) for y in results]


def with_hooks(function, args, create_graph=False):
    results = function(*args)
    for n, y in enumerate(results):
        y.register_hook(lambda g, n=n: None if g is None else g.sin() * (n + 2))
    ends = [*results, *args]
    return torch.autograd.grad(sum(map(total, results)), ends, create_graph=create_graph)


def second_order(function, args):
    slopes = torch.autograd.grad(sum(map(total, function(*args))), args, create_graph=True)
    return torch.autograd.grad(sum(total(slope * slope) for slope in slopes), args)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [chain, diamond, views, siblings, view_after_a_write, recurrence, inside_a_branch]
)
def test_results_that_depend_on_each_other(program):
    args = leaves((6, 3), (3, 3))
    compiled = check_gradients(program, args, native=program is not inside_a_branch)
    for use in (by_each_other, with_hooks, lambda *a: with_hooks(*a, True), second_order):
        torch.testing.assert_close(use(compiled, args), use(program, args))
    held = [weakref.ref(y) for y in compiled(*args)]
    gc.collect()
    assert not any(reference() is not None for reference in held)


def squashed(x, w):
    return ((x @ w).tanh(),)


def with_forces(x, w):
    moved = x * 2
    energy = (moved @ w).sin().sum()
    return energy, torch.autograd.grad([energy], [moved], create_graph=True)[0]


def from_a_branch(x, w):
    return ((x @ w).exp() if w.sum() < 100 else x @ w,)


def penalty(function, args, watch=lambda result: None):
    """What a second backward leaves in the arguments, and in results that retain theirs."""
    args = [x.detach().requires_grad_() for x in args]
    results = function(*args)
    loss = sum(total(y * y) for y in results)
    slopes = torch.autograd.grad(loss, args, create_graph=True)
    watch(results[0])
    (loss + sum(total(slope * slope) for slope in slopes)).backward()
    return [x.grad for x in (*args, *results) if x.is_leaf or x.retains_grad]


@pytest.mark.slow
@pytest.mark.parametrize("program", [squashed, chain, views, with_forces, from_a_branch])
def test_a_second_backward_is_native_unless_a_result_is_watched(program):
    args, compiled = leaves((6, 3), (3, 3)), lw.script(program)
    with mock.patch.object(Replay, "gradients", None):
        torch.testing.assert_close(penalty(compiled, args), penalty(program, args))
    for watch in (torch.Tensor.retain_grad, lambda y: y.register_hook(lambda g: g * 3)):
        torch.testing.assert_close(penalty(compiled, args, watch), penalty(program, args, watch))


@pytest.mark.slow
@pytest.mark.parametrize("program", [diamond, recurrence])
def test_gradcheck_and_gradgradcheck(program):
    compiled, args = lw.script(program), leaves((6, 3), (3, 3))
    assert torch.autograd.gradcheck(compiled, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(compiled, args, fast_mode=True)


@pytest.mark.parametrize("program", [input_on_one_path, overlapping])
def test_results_with_several_names(program):
    args = leaves((6, 3), (3, 3))
    compiled = check_gradients(program, args, native=program is not overlapping)
    for use in (by_each_other, second_order):
        torch.testing.assert_close(use(compiled, args), use(program, args))


def outcome(function, args, changed):
    """The gradients if one of the arguments or results is changed first, or None if that raises."""
    copies = [x.clone() for x in args]
    results = function(*copies)
    results = results if isinstance(results, tuple) else (results,)
    if changed >= len(everything := [*copies, *results]):
        return "no more"
    everything[changed].mul_(2)
    try:
        return torch.autograd.grad(sum(map(total, results)), args, allow_unused=True)
    except RuntimeError as error:
        assert "inplace" in str(error)
        return None


def recomputed(x, w):
    return F.gelu(x + w[0]) * 2


def normalised(x, w):
    return F.layer_norm(x, [3], w[0], w[1]).relu_()


def masked(x, w):
    mask = x > 0
    return (x.tanh() * mask).exp().t(), (w + 1).floor()


@pytest.mark.parametrize("program", [recomputed, normalised, masked, diamond, views, siblings])
def test_a_change_before_the_backward_raises_only_if_it_does_in_eager(program):
    args, compiled = leaves((6, 3), (3, 3)), lw.script(program)
    for changed in itertools.count():
        if (expected := outcome(program, args, changed)) == "no more":
            break
        torch.testing.assert_close(outcome(compiled, args, changed), expected)
    assert not lw.explain(compiled, *args).fallbacks


def test_results_that_share_no_saved_tensor_go_backward_one_by_one():
    args, found = leaves((6, 3), (3, 3)), []
    for function in (apart, lw.script(apart)):
        results = function(args[0].exp(), args[1])
        found.append([torch.autograd.grad(y.sum(), args, allow_unused=True) for y in results])
    torch.testing.assert_close(*found)


def test_one_head_may_be_updated_before_the_backward_of_another():
    def program(x, first, second):
        trunk = x.sin()
        return (trunk @ first).sum(), (trunk @ second).sum()

    x, first, second = leaves((2, 3), (3, 3), (3, 3))
    one, other = lw.script(program)(x, first, second)
    first.detach().mul_(2)
    other.backward(retain_graph=True)
    torch.testing.assert_close(x.grad, x.cos() * second.sum(1))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        one.backward()


def test_backwards_that_differ_only_in_a_constant():
    def program(x):
        return [x * k for k in (2, 3)]

    check_gradients(program, leaves((3,)))


def test_checkpointing():
    args, compiled = leaves((6, 3), (3, 3)), lw.script(diamond)
    saving = partial(checkpoint, compiled, use_reentrant=False)
    torch.testing.assert_close(with_hooks(saving, args), with_hooks(diamond, args))


def test_a_leaf_that_the_program_makes_gives_a_history():
    def hidden(x):
        return x.detach().requires_grad_().sin()

    def shown(x):
        leaf = x.detach().requires_grad_()
        return leaf, leaf.sin()

    x = torch.randn(3)
    check_gradients(hidden, [torch.randn(3, requires_grad=True)])
    lw.script(hidden)(x).sum().backward()
    leaf, wave = lw.script(shown)(x)
    wave.sum().backward()
    torch.testing.assert_close(leaf.grad, x.cos())


def test_a_result_requires_grad_only_if_the_path_makes_it():
    def program(x, y, steps: int):
        for _ in range(steps):
            y = y * x if y.sum() > 0 else y * 2
        return y + 1

    (x,), y = leaves((3,)), torch.ones(3, dtype=torch.float64)
    check_gradients(program, [x, y, 5], [x, -y, 6], [x, y, 0], [x, y, 7])


def test_a_gradient_that_data_leave_unused_is_none():
    def program(x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        energy = (x * y).sum() if x.sum() > 0 else x.sum()
        return torch.autograd.grad([energy], [x, y], allow_unused=True)[1]

    compiled, x = lw.script(program), torch.ones(3)
    assert compiled(-x, x) is None
    torch.testing.assert_close(compiled(x, x), x)


def test_a_hook_may_be_a_lambda_or_a_nested_function():
    def program(x, seen):
        hidden, scale = x * x, x.detach().cos()

        def note(gradient):
            seen.append(gradient)

        hidden.register_hook(lambda gradient: gradient * scale)
        wave = hidden.sin()
        hidden.register_hook(note)
        handle = wave.register_hook(lambda gradient: gradient * 0)
        handle.remove()
        return wave.sum() + hidden.sum()

    (x,), found = leaves((3,)), []
    for function in (program, lw.script(program)):
        seen = []
        found.append((torch.autograd.grad(function(x, seen), x), seen))
    torch.testing.assert_close(*found)
