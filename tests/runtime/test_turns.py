"""Calls from several threads that change the same object."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lampwork as lw
from lampwork.runtime import turns

X = torch.ones(200_000)  # So large that a call lets other threads run.
CALLS = 200


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.is_odd, self.last = 0, False, 0.0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.is_odd = not self.is_odd
        self.total = self.total + x[0]
        return x.sin().sum()


def in_threads(*calls):
    with ThreadPoolExecutor(6) as pool:
        for future in [pool.submit(call) for _ in range(CALLS) for call in calls]:
            future.result()


@pytest.mark.parametrize("compile", [lw.script, lw.freeze, lambda module: lw.trace(module, X)])
def test_no_update_is_lost(compile):
    module = compile(Counter())
    in_threads(lambda: module(X))
    assert (module.calls, module.is_odd, module.total) == (CALLS, False, CALLS)


def test_explaining_undoes_only_its_own_call():
    module = lw.script(Counter())
    with ThreadPoolExecutor(1) as pool:
        explained = pool.submit(lw.explain, module, X)
        in_threads(lambda: module(X))
    assert not explained.result().fallbacks and module.calls == CALLS


def test_two_programs_share_a_child():
    child = Counter()
    alone = lw.script(child)
    twice = lw.script(lambda x: child(x) + child(x))
    in_threads(lambda: alone(X), lambda: twice(X))
    assert child.calls == 3 * CALLS


def test_objects_that_are_met_in_either_order():
    @lw.script
    def move(source, target, counts, x):
        source.n -= 1
        target.n += 2
        counts["moves"] += 1
        return x.sin().sum()

    a, b, counts = Counter(), Counter(), {"moves": 0}
    a.n = b.n = 0
    in_threads(lambda: move(a, b, counts, X), lambda: move(b, a, counts, X))
    assert (a.n, b.n, counts["moves"]) == (CALLS, CALLS, 2 * CALLS)
    assert not turns._holders and not turns._waiters


def test_only_a_call_that_changes_the_object_waits():
    def read(module, x):
        return x * module.calls

    def assign(module, x):
        x.add_(1)
        module.last = 1.0

    busy, other, turn, x = Counter(), Counter(), [threading.get_ident()], torch.zeros(1)
    with ThreadPoolExecutor(1) as pool:
        try:
            assert turns.take(turn, busy)
            pool.submit(lw.script(read), busy, X).result()
            pool.submit(lw.script(other), X).result()
            assert turns._holders[id(busy)] is turn
            assigning = pool.submit(lw.script(assign), busy, x)
            while not turns._waiters and not assigning.done():
                threading.Event().wait(0.001)
            # It has done its work, and waits only to assign.
            assert (x.item(), busy.last) == (1, 0)
        finally:
            turns.end(turn)
    assert busy.last == 1


def test_a_holder_that_waits_for_the_waiter_is_no_deadlock(monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE_SECONDS", 0.01)
    module, turn = Counter(), [threading.get_ident()]
    compiled = lw.script(module)
    assert turns.take(turn, module)
    compiled(X)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compiled, X).result(timeout=60)
    turns.end(turn)
    assert module.calls == 2


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.counts, self.calls = Counter(), [{"calls": 0}], 0

    def forward(self, x):
        self.calls += 1
        self.inner.calls += 1
        self.counts[0]["calls"] = self.counts[0].get("calls") + 1
        return x.sin().sum()


@pytest.mark.slow
def test_no_update_is_lost_in_the_interpreter():
    class Subclass(torch.Tensor):
        pass

    module, x, interval = lw.script(Logged()), X[:2].as_subclass(Subclass), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        in_threads(lambda: [module(x) for _ in range(10)], lambda: module(X))
    finally:
        sys.setswitchinterval(interval)
    assert module.calls == module.inner.calls == module.counts[0]["calls"] == 11 * CALLS
