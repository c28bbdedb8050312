"""What a caller has dropped is given back."""

import gc
import os
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import lampwork as lw
from lampwork.codegen.support.interface import KEPT_RESULT_BYTES

SLACK = 16 << 20


def address_space():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("host", [np.asarray, torch.from_numpy])
def test_dropped_results(host):
    compiled, x = lw.script(lambda x: x + 1), host(np.ones(10 << 20, np.float32))
    compiled(x)
    gc.collect()
    before = address_space()
    results = [compiled(x) for _ in range(5)]
    del results
    assert address_space() - before < KEPT_RESULT_BYTES + SLACK
    gc.collect()
    assert address_space() - before < SLACK


def apply(x, function):
    return function(x)


def scale(weight, x):
    return x * weight


class Scale(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return x * self.weight


def with_inner_closure(weight):
    def outer(x):
        return apply(x, lambda y: y * weight)

    return outer


def with_fallback(weight):
    def outer(x):
        return torch.linalg.eigvals(x.diag()).real * weight

    return outer


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda weight: lambda x: x * weight,
        lambda weight: lambda x, by=weight: x * by,
        lambda weight: partial(scale, weight),
        lambda weight: Scale(weight).forward,
        with_inner_closure,
        with_fallback,
    ],
)
@pytest.mark.parametrize("compile", [lambda f: partial(lw.script(apply), function=f), lw.script])
def test_what_a_function_has_captured(make, compile):
    weight = torch.full((3,), 2.0)
    function = make(weight)
    if compile is lw.script and isinstance(function, partial):
        function = (lambda inner: lambda x: inner(x))(function)
    compiled, gone = compile(function), weakref.ref(weight)
    for _ in range(3):
        assert compiled(torch.ones(3)).tolist() == [2, 2, 2]
    del weight, function, compiled
    gc.collect()
    assert gone() is None
