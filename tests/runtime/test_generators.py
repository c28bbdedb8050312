import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from random_checks import assert_draws_as_eager

import lampwork as lw
from lampwork.hosts.torch.binding import generators
from lampwork.runtime.native.support import support_library


def noisy(x):
    return x + torch.randn_like(x) + torch.rand(x.shape)


def wide_integers(x):
    return torch.randint(2**60, x.shape)


WITHOUT_TORCH = """
import os, sys, numpy as np, lampwork as lw
model, x = lw.load(sys.argv[1]), np.zeros(3, np.float32)
def show(): print(*model(x), flush=True)
show()
lw.manual_seed(5)
show()
for _ in range(2):
    if not os.fork():
        show()
        os._exit(0)
    os.wait()
show()
assert "torch" not in sys.modules
from lampwork.hosts.torch.loaded import load_torch
load_torch()
show()
"""


@pytest.mark.slow
@pytest.mark.posix
def test_without_torch_a_seed_gives_eagers_numbers_and_nothing_else_repeats(tmp_path):
    lw.save(lw.script(noisy), path := tmp_path / "noisy.lamp")
    command = [sys.executable, "-c", WITHOUT_TORCH, path]
    rows = np.loadtxt(subprocess.check_output(command, text=True).splitlines())
    assert len(np.unique(rows, axis=0)) == len(rows)
    torch.manual_seed(5)
    expected = [noisy(torch.zeros(3)).numpy() for _ in range(3)]
    np.testing.assert_allclose(rows[[1, 4, 5]], expected, atol=1e-6)


def test_numpy_calls_draw_from_torchs_generator():
    lw.manual_seed(4)
    found = lw.script(noisy)(np.zeros(20, np.float32))
    torch.manual_seed(4)
    np.testing.assert_allclose(found, noisy(torch.zeros(20)), atol=1e-6)


def test_a_seed_must_fit_in_a_word():
    with pytest.raises(ValueError, match="64 bits"):
        lw.manual_seed(2**64)


def test_threads_share_out_the_numbers_of_one_stream():
    compiled, x = lw.script(wide_integers), torch.zeros(200_000)
    compiled(x)
    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda program: program(x), [compiled, compiled, wide_integers] * 4)]
    torch.manual_seed(0)
    expected = [wide_integers(x) for _ in found]
    assert {y.numpy().tobytes() for y in found} == {y.numpy().tobytes() for y in expected}


def test_only_the_fast_binding_draws_natively(each_binding):
    compiled = assert_draws_as_eager(noisy, *[[torch.zeros(5)]] * 3, is_native=False)
    is_public = support_library().torch().misfit is not None
    assert bool(lw.explain(compiled, torch.zeros(5)).fallbacks) == is_public


def test_a_formula_that_this_torch_does_not_follow_is_left_to_it(monkeypatch):
    monkeypatch.setitem(generators.PROBES, "rand", (generators.PROBES["rand"][0], 0.0))
    monkeypatch.setattr(generators, "connect_generator", generators.connect_generator.__wrapped__)
    compiled = assert_draws_as_eager(noisy, *[[torch.zeros(6)]] * 3, is_native=False)
    assert [x.operator for x in lw.explain(compiled, torch.zeros(6)).fallbacks] == ["aten::rand"]
