"""Loops whose products are computed many steps ahead."""

import pytest
import torch
from compiled_calls import agree
from torch import randn

import lampwork as lw

AHEAD = "many steps of the loop at once"


def forwards(xs, w, u):
    h = torch.zeros(xs.size(1), 64)
    for t in range(xs.size(0)):
        h = torch.tanh(xs[t] @ w + h @ u)
    return h


def backwards(xs, w, u):
    h = torch.zeros(xs.size(1), 64)
    for t in range(xs.size(0) - 1, -1, -1):
        h = torch.tanh(xs[t] @ w + h @ u)
    return h


def over_rows(xs, w, u):
    h = torch.zeros(xs.size(1), 64)
    for x in xs.unbind(0):
        h = torch.tanh(x @ w + h @ u)
    return h


def feeding_back(xs, w, u):
    for t in range(xs.size(0) - 1):
        xs[t + 1] = torch.tanh(xs[t] @ w)
    return xs


def past_the_end(xs, w, u):
    h = torch.zeros(xs.size(1), 64)
    for t in range(40):
        h = torch.tanh(xs[t] @ w + h @ u)
    return h


def call(steps, batch=1):
    return randn(steps, batch, 64), randn(64, 64) / 16, randn(64, 64) / 16


@pytest.mark.slow
@pytest.mark.parametrize("function", [forwards, backwards, over_rows])
def test_an_input_is_multiplied_ahead_at_any_length(function):
    compiled = agree(function, *(call(steps) for steps in (50, 49, 24, 25, 5, 1, 0)))
    assert AHEAD in lw.explain(compiled, *call(50)).loops
    assert AHEAD in lw.explain(compiled, *call(31)).loops


def test_an_input_that_the_loop_writes_is_not():
    assert AHEAD not in lw.explain(agree(feeding_back, call(30)), *call(30)).loops


def test_a_loop_that_runs_off_its_input_still_raises():
    agree(past_the_end, call(41), call(40), call(39), call(6))
