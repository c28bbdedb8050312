"""Compiled code among threads, forks, signals and torch's modes."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiled_calls import assert_same, watching
from torch import nn

import lampwork as lw
from lampwork.frontend.lowering.function import COMPILING

pytestmark = pytest.mark.usefixtures("each_binding")


def decay(x, floor):
    kept = [x]
    while x.abs().max() > floor:
        x = x * 0.5
        kept.append(x[x > 0])
    return torch.cat(kept), x.sum()


def test_many_threads_share_one_function_and_its_compilations():
    compiled, start = lw.script(decay), threading.Barrier(8)

    def work(seed):
        x = torch.randn(500, generator=torch.Generator().manual_seed(seed))
        start.wait()
        with watching() as variants:
            for _ in range(30):
                assert_same(compiled(x, 0.01), decay(x, 0.01))
        return variants

    with ThreadPoolExecutor(8) as pool:
        assert len({variant for some in pool.map(work, range(8)) for variant in some}) == 1


@pytest.mark.slow
def test_results_are_the_callers_own():
    class Model(nn.Linear):
        def forward(self, x):
            return self.weight.t() * 2, torch.ones(3), (x * 2)[1:]

    module = Model(3, 3).requires_grad_(False)
    frozen, x = lw.freeze(module), torch.ones(3)
    results = [frozen(x) for _ in range(3)]
    for tensor in results[0]:
        tensor.fill_(7)
    del frozen
    gc.collect()
    assert_same(results[1:], [module(x)] * 2)


def spin(x, steps):
    for i in range(steps):
        x[0] += 1
        x[i % 2 + 1] = x[0] * 0.5
    return x


def warmed_spin():
    compiled = lw.script(spin)
    for steps in (10, 11):
        compiled(torch.zeros(3, dtype=torch.float64), steps)
    return compiled


def test_python_runs_beside_a_native_loop_and_can_interrupt_it():
    compiled, x = warmed_spin(), torch.zeros(3, dtype=torch.float64)

    def interrupt_once_it_has_started():
        while x[0] == 0:
            pass
        signal.raise_signal(signal.SIGINT)

    watcher = threading.Thread(target=interrupt_once_it_has_started)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(x, 10**10)
    finally:
        watcher.join()
        signal.signal(signal.SIGINT, handler)
    assert 0 < x[0] < 10**10 and x._version > 0
    assert compiled(torch.zeros(3, dtype=torch.float64), 12)[0] == 12


def passes_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.posix
def test_fork_while_another_thread_compiles():
    compiled, x = lw.script(lambda x: (x * 2).tanh().sum(1)), torch.zeros(2000, 500).numpy()
    compiled(x)
    holding = threading.Event()

    def hold():
        with COMPILING:
            holding.set()
            threading.Event().wait(0.3)

    thread = threading.Thread(target=hold)
    thread.start()
    holding.wait()
    assert passes_in_a_child(lambda: not compiled(x).any() and not compiled(x[:7]).any())
    thread.join()


@pytest.mark.slow
@pytest.mark.linux
def test_memory_is_steady():
    def f(x, n):
        parts = [x[x > 0]]
        for i in range(n):
            parts.append(x * x[i])
        return torch.cat(parts), parts

    compiled, x = lw.script(f), torch.randn(2000)
    short = x[:5]

    def resident_after(calls):
        for _ in range(calls):
            compiled(x, 6)
            with pytest.raises(IndexError):
                compiled(short, 7)
        gc.collect()
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf(
                "SC_PAGE_SIZE"
            ), sys.getallocatedblocks()

    (memory, objects), (later_memory, later_objects) = resident_after(500), resident_after(5000)
    assert later_memory - memory < 4 << 20
    assert later_objects - objects < 500


def test_gradients_to_any_order():
    def f(x, w):
        for _ in range(5):
            x = (x * w).sin() if x.sum() > 0 else x.softmax(0) * w
        return x

    compiled = lw.script(f)
    x, w = torch.linspace(-1, 0.5, 3).double(), torch.linspace(1, 2, 3).double()
    compiled(x, w)
    assert_same(torch.func.jacfwd(compiled)(x, w), torch.func.jacfwd(f)(x, w))
    assert_same(torch.func.hessian(compiled)(x, w), torch.func.hessian(f)(x, w))
    assert torch.autograd.gradgradcheck(compiled, (x.requires_grad_(), w.requires_grad_()))


def test_gradients_of_parameters():
    module, x = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4)), torch.randn(2, 3)
    compiled = lw.script(module)
    with torch.no_grad():
        compiled(x)
    got, want = (
        torch.autograd.grad(m(x)[0, 0], [*module.parameters()]) for m in (compiled, module)
    )
    assert_same(got, want)


def test_views_made_without_grad_stay_out_of_the_graph():
    def f(w):
        with torch.no_grad():
            return w[1:], w * 2

    w = torch.ones(3, requires_grad=True)
    for got, want in zip(lw.script(f)(w), f(w), strict=True):
        assert (got.requires_grad, got.grad_fn) == (want.requires_grad, want.grad_fn)


def test_random_operators_follow_the_seed():
    def f(x):
        torch.rand(3)
        for _ in range(6):
            x = nn.functional.dropout(x * 2, 0.3) + torch.randn_like(x)
        return x, torch.randperm(5)

    results = []
    for function in (f, compiled := lw.script(f), compiled):
        torch.manual_seed(3)
        results.append((function(torch.ones(9)), torch.rand(1)))
    assert_same(results[1:], results[:1] * 2)


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1)

    def forward(self, x):
        self.last = x.add_(1)[:1].clone()
        return (x[:, None] * x).sin().sum()


@pytest.mark.posix
def test_a_signal_during_a_call_loses_no_assignment():
    def interrupt(*_):
        raise TimeoutError

    module, x = Stepper(), torch.zeros(2048)
    compiled = lw.script(module)
    compiled(x)
    handler = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(TimeoutError) as raised:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            while True:
                compiled(x)
    finally:
        signal.signal(signal.SIGVTALRM, handler)
    assert module.last == x[0] > 0
    assert not vars(raised.value)
