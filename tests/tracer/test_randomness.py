"""A call that is taken back gives up its random numbers, but never another thread's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.testing import assert_close

import lampwork as lw

X = torch.ones(3)


def noisy(x):
    y = x + torch.rand(3)
    return y * 2 if y.sum() > 0 else y


def test_an_idle_thread_changes_nothing():
    traced, done = lw.trace(noisy, X), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(done.wait)
        try:
            results = []
            for each in (traced, noisy):
                torch.manual_seed(0)
                results.append([each(X * -9), torch.rand(2)])
            state = torch.get_rng_state()
            lw.explain(traced, X)
            assert torch.equal(state, torch.get_rng_state())
        finally:
            done.set()
    assert_close(*results)


def test_another_threads_numbers_do_not_repeat():
    drawn = []

    def draw():
        drawn.append(torch.rand((), dtype=torch.float64).item())

    with ThreadPoolExecutor(1) as pool:

        @torch.jit.ignore
        def let_another_draw():
            pool.submit(draw).result()

        @lw.script
        def interrupted(x):
            let_another_draw()
            return x + torch.rand(3)

        def program(x):
            y = interrupted(x)
            return y * 2 if y.sum() > 0 else y

        lw.explain(interrupted, X)
        interrupted(X)
        assert len(set(drawn)) == len(drawn)
        traced = lw.trace(program, X)
        drawn.clear()
        traced(X * -9)
    assert len(set(drawn)) == len(drawn) > 1
