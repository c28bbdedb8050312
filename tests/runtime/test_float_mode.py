"""Compiled code flushes denormal numbers exactly when its caller's thread does."""

import numpy as np
import pytest
import torch
from torch import nn

import lampwork as lw

TINY = 1e-39


@pytest.fixture(autouse=True)
def restore_mode():
    if not torch.set_flush_denormal(False):
        pytest.skip("this processor cannot flush denormal numbers")
    yield
    torch.set_flush_denormal(False)


def bits(x):
    return x.view(torch.int32).tolist()


def in_each_mode():
    for flushes in (True, False, True, False):
        torch.set_flush_denormal(flushes)
        yield flushes


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x + TINY,
        lambda x: x + torch.full((3,), 1e-20) * 1e-20 * 1e30,
        lambda x: x + torch.tensor(TINY).item() * 1e30,
    ],
)
def test_constants_are_folded_in_the_callers_mode(program):
    kept, x = lw.script(program), torch.zeros(3)
    for _ in in_each_mode():
        # A new one comes from the disk cache.
        for compiled in (kept, lw.script(program)):
            assert bits(compiled(x)) == bits(program(x))


def test_numpy_callers_have_a_mode_too():
    compiled = lw.script(lambda x: x + TINY)
    for flushes in in_each_mode():
        assert compiled(np.zeros(3, np.float32)).view(np.int32).any() != flushes


@torch.no_grad()
def test_weights_are_prepared_in_the_callers_mode():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((40, 40), TINY))

        def forward(self, x):
            return x @ (self.weight * 1e30)

    module, x = Scaled(), torch.eye(40)
    frozen = lw.freeze(module)
    for _ in in_each_mode():
        assert bits(frozen(x)) == bits(module(x))


def test_workers_take_on_the_mode_of_each_call(thread_settings):
    lw.set_num_threads(3)
    compiled, x = lw.script(lambda x: x * 2), torch.full((1 << 21,), TINY)
    for flushes in in_each_mode():
        for _ in range(10):
            assert compiled(x).view(torch.int32).count_nonzero() == (0 if flushes else len(x))
