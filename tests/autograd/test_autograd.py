"""A native call as a node of torch's autograd."""

import copy
import gc
import os
import socket
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from gradient_checks import check_gradients, leaves
from torch import nn

import lampwork as lw
from lampwork.autograd.replay import Replay


def layer(x, w):
    return (x @ w).tanh() * x.sum()


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)).double()


def test_gradcheck_and_gradgradcheck():
    compiled, inputs = lw.script(layer), leaves((2, 3), (3, 3))
    assert torch.autograd.gradcheck(compiled, inputs)
    assert torch.autograd.gradgradcheck(compiled, inputs)
    assert "Lampwork" in compiled(*inputs).grad_fn.name()


def test_second_order_where_one_input_comes_from_the_other():
    def second(function):
        x = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3).requires_grad_()
        (slope,) = torch.autograd.grad(function(x, x.cos()).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    torch.testing.assert_close(second(lw.script(layer)), second(layer))


def test_a_saved_tensor_that_was_changed_raises():
    x, w = leaves((2, 3), (3, 3))
    y = lw.script(layer)(x, w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_saved_result_that_was_changed_raises():
    y = lw.script(nn.Sigmoid())(*leaves((3,)))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.add_(1).sum().backward()


def test_an_input_that_the_program_changes_is_read_as_it_was_then():
    def program(x, count):
        before = count * 2
        count += 1
        return (x * before).sin() * (count + 1)

    check_gradients(program, [*leaves((3,)), torch.ones(3, dtype=torch.float64)])


def test_an_input_that_was_not_saved_may_change():
    def program(x, shift):
        return x * 2 + shift

    (x,), shift = leaves((3,)), torch.zeros(3)
    y = lw.script(program)(x, shift)
    shift.add_(1)
    y.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_the_graph_is_freed_unless_retained():
    x, w = leaves((2, 3), (3, 3))
    middle = x * 2
    total, held = lw.script(layer)(middle, w).sum(), weakref.ref(middle.untyped_storage())
    del middle
    total.backward(retain_graph=True)
    once = w.grad.clone()
    total.backward()
    torch.testing.assert_close(w.grad, 2 * once)
    gc.collect()
    assert held() is None
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


def test_a_result_that_is_a_view_can_be_changed_in_place():
    def program(x):
        return (x * 3).t()

    (x,) = leaves((2, 3))
    lw.script(program)(x).mul_(2).sum().backward()
    assert x.grad.eq(6).all()


def test_inputs_and_their_views_come_back_with_their_history():
    def program(x):
        return x, x[1:], x.sin(), x > 0

    (x,) = leaves((3,))
    assert check_gradients(program, [x])(x)[0] is x


def test_hooks_on_inputs_and_results_run():
    (x, w), seen = leaves((2, 3), (3, 3)), []
    x.register_hook(lambda g: seen.append("x"))
    y = lw.script(layer)(x, w)
    y.register_hook(lambda g: seen.append("y"))
    y.sum().backward()
    assert seen == ["y", "x"]


def test_changing_an_input_that_requires_grad_is_left_to_torch():
    def program(x):
        return x.mul_(2)

    (x,) = leaves((3,))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        lw.script(program)(x)
    y = x * 1
    lw.script(program)(y)
    y.sum().backward()
    assert x.grad.eq(2).all()


def test_grad_mode_and_requires_grad_are_guarded():
    compiled, (x, w) = lw.script(layer), leaves((2, 3), (3, 3))
    assert compiled(x, w).requires_grad
    with torch.no_grad():
        assert not compiled(x, w).requires_grad
    assert not compiled(x.detach(), w.detach()).requires_grad
    check_gradients(layer, [x, w], [x.detach(), w], [x, w.detach()])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))
        self.state = torch.ones(3)

    def forward(self, x):
        self.state = (self.state * self.weight + x).tanh()
        return self.state.sum()


def test_state_carries_its_history_from_call_to_call():
    eager, xs = Stateful(), torch.randn(3, 3)
    module = copy.deepcopy(eager)
    for function in (eager, lw.script(module)):
        [function(x) for x in xs][-1].backward()
    torch.testing.assert_close(module.weight.grad, eager.weight.grad)


def test_a_trace_trains():
    example = leaves((3, 4))
    check_gradients(network(), example, compiler=lambda module: lw.trace(module, tuple(example)))


def test_the_compile_backend_trains():
    eager, (x,) = network(), leaves((3, 4))
    module = copy.deepcopy(eager)
    result = torch.compile(module, backend="lampwork")(x)
    assert "Lampwork" in result.grad_fn.name()
    for y in (result, eager(x)):
        y.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (module, eager)))


def train_in_parallel(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    weights = []
    for compiler in (lw.script, lambda module: module):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(compiler(network()))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        torch.manual_seed(1 + int(rank))
        for _ in range(4):
            optimiser.zero_grad()
            result = model(torch.randn(5, 4, dtype=torch.float64))
            assert ("Lampwork" in result.grad_fn.name()) == (compiler is lw.script)
            result.square().mean().backward()
            optimiser.step()
        weights.append(list(model.parameters()))
    distributed.destroy_process_group()
    torch.testing.assert_close(*weights)


@pytest.mark.slow
def test_distributed_data_parallel_reaches_eagers_weights(tmp_path):
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['train_in_parallel'](*sys.argv[2:])"
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    commands = ([sys.executable, "-c", code, __file__, rank, tmp_path / "store"] for rank in "01")
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("first", [torch.sin, torch.exp])
def test_higher_orders_pass_through_the_results(first):
    def program(x):
        a = first(x)
        return a, (a**3).sum()

    def observe(function):
        x = torch.linspace(-1, 1, 4, dtype=torch.float64, requires_grad=True)
        a, total = function(x)
        a.register_hook(lambda g: g * 7)
        seen = []
        for _ in range(3):
            seen += torch.autograd.grad(total, [a, x], create_graph=True)
            total = total + (seen[-1] * seen[-2]).sum()
        return seen

    torch.testing.assert_close(observe(lw.script(program)), observe(program))


def test_a_hook_on_a_dropped_result_is_never_passed_over():
    def penalty(function):
        x = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3).requires_grad_()
        y = function(x)
        y.register_hook(lambda g: g * 2)
        total = y.sum()
        del y
        return torch.autograd.grad(total, x, create_graph=True)[0].square().sum(), x

    def wave(x):
        return x.sin()

    found = (torch.autograd.grad(*penalty(f)) for f in (lw.script(wave), wave))
    torch.testing.assert_close(*found)
    with pytest.raises(RuntimeError, match="has a hook"):
        torch.autograd.grad(*penalty(lw.script(nn.Sigmoid())))


def test_a_second_backward_raises_even_if_nothing_was_kept():
    def program(x):
        return (x * torch.ones(3)).sum()

    total = lw.script(program)(*leaves((3,)))
    total.backward()
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


def batched_backward(function, x, w):
    y = function(x, w)
    seeds = torch.eye(6, dtype=y.dtype).view(6, 2, 3)
    return torch.vmap(lambda g: torch.autograd.grad(y, w, g, retain_graph=True))(seeds)


def jacobian_penalty(function, x, w):
    slopes = torch.autograd.functional.jacobian(function, (x, w), True, vectorize=True)
    return torch.autograd.grad(slopes[0].square().sum(), w)


def on_captured_arguments(function, x, w):
    return torch.func.grad(lambda t: (t * function(x, w)).sin().sum())(x)


def hessian(function, x, w):
    return torch.func.hessian(lambda t: function(t, w).sum())(x)


@pytest.mark.parametrize(
    "use", [batched_backward, jacobian_penalty, on_captured_arguments, hessian]
)
def test_transforms_round_a_compiled_call(use):
    compiled, args = lw.script(layer), leaves((2, 3), (3, 3))
    compiled(*args)
    torch.testing.assert_close(use(compiled, *args), use(layer, *args))


@pytest.mark.slow
def test_a_gradient_penalty_is_native():
    def penalised(module):
        x = torch.linspace(-1, 1, 12, dtype=torch.float64).view(3, 4).requires_grad_()
        y = module(x.sin())
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + y.sum(), [x, *module.parameters()])

    module = network()
    with mock.patch.object(Replay, "gradients", None):
        torch.testing.assert_close(penalised(lw.script(module)), penalised(module))


@pytest.mark.parametrize("is_changed", [False, True])
def test_create_graph_checks_the_inputs_of_a_program_that_writes_an_argument(is_changed):
    def program(x, total):
        total.add_(1)
        return (x.exp() @ x * total).sum()

    x, total = torch.rand(3, 3, requires_grad=True), torch.zeros(3)
    (expected,) = torch.autograd.grad(program(x, total.clone()), x)
    y = lw.script(program)(x, total)
    if is_changed:
        x.data.add_(1)
        with pytest.raises(RuntimeError, match="modified"):
            torch.autograd.grad(y, x, create_graph=True)
    else:
        torch.testing.assert_close(torch.autograd.grad(y, x, create_graph=True)[0], expected)
    assert total.tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_second_order_never_skips_the_hook_of_a_view(is_dropped):
    def program(x):
        y = x.sin()
        view = y[1:]
        return y, view, (view * view).sum()

    def second(function):
        x = torch.linspace(0, 1, 4).requires_grad_()
        _, view, loss = function(x)
        view.register_hook(lambda g: g * 3)
        view = None if is_dropped else view
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    if is_dropped:
        with pytest.raises(RuntimeError, match="cannot reach that hook"):
            second(lw.script(program))
    else:
        torch.testing.assert_close(second(lw.script(program)), second(program))
