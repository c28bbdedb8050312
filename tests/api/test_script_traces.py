"""A script whose Python cannot all be compiled is traced, where that changes nothing else."""

import contextlib
import heapq
import logging
import random
import sys
import warnings
from types import ModuleType

import pytest
import torch
from compiled_calls import assert_same, define
from torch import nn
from torch.utils._pytree import tree_map

import lampwork as lw

X = torch.arange(6.0)


def halves(x):
    yield from x.chunk(2)
    yield x[:3] * 2


def through_a_generator(x):
    total = 0
    for part in halves(x):
        total = total + part.sum()
        x.add_(1)  # The generator sees this.
    return total


def is_whole(compiled, *args):
    return not lw.explain(compiled, *args).fallbacks


def test_a_generator_is_native_and_stays_lazy(tmp_path):
    compiled = lw.script(through_a_generator)
    assert is_whole(compiled, X.clone())
    for size in (6, 8, 10):
        ours, theirs = torch.arange(float(size)), torch.arange(float(size))
        assert_same((compiled(ours), ours), (through_a_generator(theirs), theirs))
    lw.save(compiled, tmp_path / "sum.lamp")
    assert_same(lw.load(tmp_path / "sum.lamp")(X.clone()), through_a_generator(X.clone()))


@contextlib.contextmanager
def doubling(module):
    module.gain *= 2
    yield
    module.gain //= 2


class Reflective(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain, self.order = nn.Linear(6, 2), 3, [5, 1, 4]

    def forward(self, x):
        with doubling(self):
            return self.linear(x) * self.gain + heapq.nsmallest(1, self.order)[0]


def test_a_module_follows_its_state_and_trains_freezes_and_saves(tmp_path):
    compiled = lw.script(model := Reflective())
    for model.order in ([5, 1, 4], [7, 2]):
        ours, theirs = (
            torch.autograd.grad(f(X).sum(), model.linear.weight) for f in (compiled, model)
        )
        assert_same(ours, theirs)
    assert is_whole(compiled, X)
    with torch.no_grad():
        assert_same((frozen := lw.freeze(compiled))(X), model(X))
        assert is_whole(frozen, X)
        lw.save(frozen, tmp_path / "model.lamp")
        assert_same(lw.load(tmp_path / "model.lamp")(X), model(X))


def chatty(x, say):
    y = next(halves(x))
    say()
    return y + 1


def test_messages_are_written_once_at_each_call(capsys, caplog):
    writers = [
        lambda: print("said"),
        lambda: logging.getLogger("chatty").warning("said"),
        lambda: warnings.warn("said", stacklevel=1),
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for say in writers:
            compiled = lw.script(chatty)
            for _ in range(3):
                assert_same(compiled(X, say), X[:3] + 1)
    assert (capsys.readouterr().out.count("said"), len(caplog.records), len(caught)) == (3, 3, 3)


def asks(x):
    return next(halves(x)) + torch.jit.is_scripting()


def draws(x):
    return next(halves(x)) + random.random()


def test_a_script_keeps_its_own_meaning():
    assert_same(lw.script(asks)(X), X[:3] + 1)
    compiled = lw.script(draws)
    random.seed(1)
    got = [compiled(X) for _ in range(3)]
    random.seed(1)
    assert_same(got, [draws(X) for _ in range(3)])


def counted(x, steps):
    y = next(halves(x))
    for _ in range(steps):
        y = y * 2
    return y


def test_the_script_takes_over_from_traces_that_keep_failing(monkeypatch):
    monkeypatch.setattr("lampwork.api.script_traces._MOST_TRACES", 2)
    compiled = lw.script(counted)
    for steps in (0, 1, 2, 3, 0, 4):
        assert_same(compiled(X, steps), counted(X, steps))
    assert not is_whole(compiled, X, 0)


def test_an_error_is_the_programs_own():
    compiled = lw.script(counted)
    compiled(X, 1)
    with pytest.raises(RuntimeError, match="no dims"):
        compiled(torch.tensor(1.0), 1)
    assert is_whole(compiled, X, 1)


def rarely(x):
    if x.sum() > 100:
        return next(halves(x))
    return x[:3] * 2 if x.sum() > 0 else -x[:3]


def test_python_in_a_branch_leaves_the_script_and_its_other_branches(tmp_path):
    for compiled in (lw.script(rarely), lw.script(rarely)):  # The second has the disk cache.
        for _ in range(3):
            assert_same(compiled(X), rarely(X))
    lw.save(compiled, tmp_path / "rarely.lamp")
    assert_same(lw.load(tmp_path / "rarely.lamp")(-X), rarely(-X))


def test_a_library_that_picks_a_backend_by_class_is_saved(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "backends", library := ModuleType("backends"))
    library.__path__, library.__version__ = [], "1.0"
    pick = define(["def f(x):", "    return {torch.Tensor: torch.cos}[type(x)](x)"])
    pick.__globals__["__name__"] = "backends"
    table = {"first": pick}
    compiled = lw.script(lambda x, name: table[name](x) + 1)
    assert_same(compiled(X, "first"), X.cos() + 1)
    lw.save(compiled, tmp_path / "picked.lamp")
    assert_same(lw.load(tmp_path / "picked.lamp")(X * 2, "first"), (X * 2).cos() + 1)


def scaled(x, mode):
    if not torch.jit.is_scripting() and mode == "twice":
        mode = 2
    return x * mode


class EagerOnly(nn.Module):
    def forward(self, x):
        return tree_map(lambda leaf: scaled(leaf, "twice"), x)

    def __prepare_scriptable__(self):
        return nn.Identity()


def test_a_module_that_torchscript_would_replace_runs_as_in_eager():
    compiled = lw.script(nn.Sequential(EagerOnly(), nn.ReLU()))
    assert_same(compiled(X), X * 2)
    assert is_whole(compiled, X)


class Rows:
    def __new__(cls, x):
        return sum(heapq.nsmallest(2, range(len(x)))) + sum(row for row in x)


def by_rows(x):
    return Rows(x) * 2


@pytest.mark.parametrize("sizes", [[3], [3, 4]])
def test_a_file_holds_the_first_call_though_that_ran_as_a_script(sizes, tmp_path):
    compiled = lw.script(by_rows)
    for size in sizes:
        assert_same(compiled(X[:size]), by_rows(X[:size]))
    lw.save(compiled, tmp_path / "rows.lamp")
    for size in sizes:
        assert_same(lw.load(tmp_path / "rows.lamp")(X[:size]), by_rows(X[:size]))


def test_traces_that_would_fail_the_first_call_are_not_saved(tmp_path):
    compiled = lw.script(by_rows)
    compiled.executor_for([X[:3]], {})  # As when the first call is interpreted, and not traced.
    compiled(X[:4])
    with pytest.raises(lw.CompileError, match=r"(?s)first call.*for row in x.*once more"):
        lw.save(compiled, tmp_path / "rows.lamp")
    compiled(X[:3])
    lw.save(compiled, tmp_path / "rows.lamp")
    assert_same(lw.load(tmp_path / "rows.lamp")(X[:3]), by_rows(X[:3]))
