"""What keeps the first call short, checked by counting work rather than by timing it."""

import gc
import os
import subprocess
import sys
import threading
from collections import Counter
from functools import partial

import pytest
import torch
from compiled_calls import agree, assert_same, watching
from torch import nn, randn

import lampwork as lw
from lampwork.codegen import splitting
from lampwork.codegen.kernels import KernelTable
from lampwork.compiler import machine_code
from lampwork.loops.cpu import schedule
from lampwork.specialise import operators
from lampwork.system.gc_tuning import rare_collections


def kernels_written(monkeypatch, layers):
    written, write = [], KernelTable._write
    blocks = [nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.LayerNorm(24)) for _ in range(layers)]
    model, x = nn.Sequential(*blocks).eval(), randn(9, 24)
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(KernelTable, "_write", lambda *args: written.append(args) or write(*args))
        torch.testing.assert_close(lw.freeze(model)(x), model(x), atol=1e-4, rtol=1e-4)
    return len(written)


def test_repeated_layers_are_emitted_once(monkeypatch):
    torch.manual_seed(0)
    assert kernels_written(monkeypatch, 8) == kernels_written(monkeypatch, 3)


def test_repeated_layers_are_defined_and_scheduled_once(monkeypatch):
    def calls(layers):
        seen = []
        for module, name in ((operators, "_define"), (schedule, "_schedule")):
            spy = partial(lambda f, *a, **k: seen.append(f) or f(*a, **k), getattr(module, name))
            monkeypatch.setattr(module, name, spy)
        kernels_written(monkeypatch, layers)
        monkeypatch.undo()
        return Counter(seen)

    assert len(few := calls(4)) == 2 and calls(7) == few


def alike_but_for_their_operands(a, b, picks):
    # The same call, on one tensor twice and on two, with each zero, and with numbers of each type.
    results = [a - a, a - b, b - a, 1 / (a * 0.0), 1 / (a * -0.0)]
    results += [picks * 1, picks * 1.0, picks * True, a[picks], b[picks]]
    # Each is a view of a scalar that the operator has made.
    results += [a[0].dot(b[0]).view(1), torch.mv(a[:1], b[0]), torch.mv(b[:1], a[0])]
    for x in (a.clone(), b.clone()):
        x[1:].add_(x[:-1].clone())
        results += [x, x.contiguous() is x, x.t().contiguous() is x]
    return results


def test_calls_that_differ_slightly_are_not_confused():
    torch.manual_seed(0)
    agree(alike_but_for_their_operands, [randn(6, 6), randn(6, 6), torch.tensor([5, 0, 2])])


def checked_in_one_branch(x, picks):
    if x.sum() > 100:
        count = int(picks[0])
        return x.narrow(0, 0, count) + x.narrow(0, 0, count)
    return x.narrow(0, 0, int(picks[0])) + x[picks].sum() + x[picks + 4].sum()


def test_a_repeated_call_keeps_its_checks():
    compiled, x = lw.script(checked_in_one_branch), torch.ones(6)
    assert_same(compiled(x, torch.tensor([1, 0])), checked_in_one_branch(x, torch.tensor([1, 0])))
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([1, 3]))


def nearly_alike(a, b, c):
    # Each has a loop of its own, since data decides whether it runs.
    results = []
    for x, y, zero in ((a, a, 0.0), (a, b, 0.0), (b, a, 0.0), (a, b, -0.0), (a, c.t(), 0.0)):
        results.append(1 / ((x - 2 * y) * zero) if x.sum() > -1e9 else x)
    return results


def test_kernels_that_differ_slightly_are_not_confused():
    torch.manual_seed(0)
    agree(nearly_alike, [randn(9, 9) for _ in range(3)])


def test_batches_that_grow_from_one_compile_twice():
    compiled = lw.script(lambda x: x.relu() + 1)
    with watching() as variants:
        for x in (randn(batch, 5) for batch in (1, 2, 3, 1, 4)):
            assert_same(compiled(x), x.relu() + 1)
    assert len(set(variants)) == 2


@pytest.mark.parametrize("young", [0, 700])
def test_the_collectors_settings_are_given_back(young):
    before = gc.get_threshold()
    gc.set_threshold(young, 7, 9)
    try:
        with pytest.raises(KeyError), rare_collections(), rare_collections():
            assert (gc.get_threshold()[0] > young) == (young > 0)
            raise KeyError
        assert gc.get_threshold() == (young, 7, 9)
    finally:
        gc.set_threshold(*before)


_PROGRAM = """
import torch, lampwork as lw
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.BatchNorm2d(8), torch.nn.Softmax(-1)
)
frozen = lw.freeze(model.eval())
for batch in (2, 3):
    frozen(torch.randn(batch, 3, 9, 9))
"""


@pytest.mark.slow
def test_another_process_finds_everything_in_the_disk_cache(tmp_path):
    def entries_after(seed):
        settings = {"LAMPWORK_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", _PROGRAM], env=os.environ | settings, check=True)
        return set(tmp_path.glob("*/*"))

    assert set() != entries_after("1") == entries_after("2")


def wide_layers():
    layers = [(nn.Linear(64 + n, 65 + n), nn.LayerNorm(65 + n), nn.GELU()) for n in range(3)]
    return nn.Sequential(*(x for layer in layers for x in layer)).eval()


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 4, "refused"])
def test_a_program_is_compiled_in_parts_by_any_number_of_threads(threads, monkeypatch, tmp_path):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine_code, "cpu_allowance", lambda: 1 if threads == 1 else 4)
    monkeypatch.setattr(splitting, "_LEAST_LINES", 50)
    if threads == "refused":
        monkeypatch.setattr(threading.Thread, "start", refuse)
    parts, split, before = [], splitting.split, threading.active_count()
    monkeypatch.setattr(machine_code, "split", lambda *a: parts.append(split(*a)) or parts[-1])
    torch.manual_seed(0)
    model, x = wide_layers(), randn(300, 64)
    with torch.no_grad():
        torch.testing.assert_close(lw.freeze(model)(x), model(x), atol=1e-4, rtol=1e-4)
    assert [part.is_glue for part in parts[-1]] == [False] * 8 + [True]
    assert threading.active_count() == before
