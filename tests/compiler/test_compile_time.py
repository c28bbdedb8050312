"""What keeps the first call short, checked by counting work rather than by timing it."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from compiled_calls import agree, assert_same, watching
from torch import nn, randn

import lampwork as lw
from lampwork.codegen.kernels import KernelTable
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


def test_another_process_finds_everything_in_the_disk_cache(tmp_path):
    def entries_after(seed):
        settings = {"LAMPWORK_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", _PROGRAM], env=os.environ | settings, check=True)
        return set(tmp_path.glob("*/*"))

    assert set() != entries_after("1") == entries_after("2")
