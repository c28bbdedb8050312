"""A trace reads and writes the state of its module, and of scripts and traces that it calls."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from tracer.traced_calls import Block, agrees, one_row_apart

import lampwork as lw


@pytest.fixture(autouse=True)
def seeded_without_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.slow
def test_module_state_is_read_at_each_call():
    model, x = Block().eval(), torch.randn(1, 2, 4, 4)
    traced = lw.trace(model, x)
    changes = [
        lambda: model.out.weight.data.mul_(2),
        lambda: setattr(model.out, "weight", nn.Parameter(torch.randn(3, 8))),
        lambda: setattr(model, "scale", 3.0),
        lambda: setattr(model.out, "bias", None),
        lambda: setattr(model, "norm", nn.Tanh()),
        lambda: model.conv.register_forward_hook(lambda module, args, result: -result),
    ]
    for change in changes:
        change()
        agrees(traced, model, x)


def test_training_mode_buffers_and_randomness():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    reference, x = copy.deepcopy(model), torch.randn(5, 3)
    state = torch.get_rng_state()
    traced = lw.trace(model, x)
    assert torch.equal(state, torch.get_rng_state())
    for mode in (True, False, True):
        results = []
        for each in (traced, reference):
            torch.manual_seed(1)
            results.append(each.train(mode)(x))
        assert_close(*results)
        assert_close(model.state_dict(), reference.state_dict())


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.state, self.history = 0, None, []

    def forward(self, x):
        self.steps += 1
        self.state = x * 1 if self.state is None else self.state + x
        if not hasattr(self, "first"):
            self.first = x + 1
        return self.state / self.steps + self.first


def test_attributes_are_written():
    model, reference = Streaming(), Streaming()
    traced = lw.trace(model, torch.ones(2))
    assert (model.steps, model.state, hasattr(model, "first")) == (0, None, False)
    for x in torch.randn(25, 2):
        assert_close(traced(x), reference(x))
    assert type(model.steps) is int and model.steps == 25
    agrees(traced, copy.deepcopy(model), x)


def test_lists_are_written():
    def function(x, seen):
        seen.append(x * 2)
        return sum(seen)

    ours, theirs = [], []
    traced = lw.trace(function, (torch.ones(2), ours))
    for x in torch.randn(2, 2):
        assert_close(traced(x, ours), function(x, theirs))
    assert_close(ours, theirs)


SCALE = 2


def test_globals_and_captured_variables(monkeypatch):
    layer, shift, x = nn.Linear(2, 2), torch.ones(2), torch.randn(2)

    def function(x):
        return layer(x) * SCALE + shift

    traced = lw.trace(function, x)
    monkeypatch.setitem(globals(), "SCALE", 3)
    agrees(traced, function, x)
    layer, shift = nn.Linear(2, 2), torch.zeros(2)
    agrees(traced, function, x)


def halve(x):
    while bool(x.abs().max() > 1):
        x = x / 2
    return x


def test_trace_keeps_the_control_flow_of_scripted_code():
    scripted = lw.script(halve)
    traced = lw.trace(lambda x: scripted(x * 3) + 1, torch.ones(2))
    graph = traced.graph
    for size in (0.1, 100.0):
        agrees(traced, lambda x: halve(x * 3) + 1, torch.full((2,), size))
    assert traced.graph is graph


class Repeat(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x, times: int):
        for _ in range(times):
            x = self.step(x)
        return x


class Step(nn.Linear):
    def forward(self, x):
        return one_row_apart(super().forward(x)).tanh()


def test_scripted_code_calls_a_trace_which_may_trace_again():
    step = Step(2, 2)
    scripted = lw.script(Repeat(lw.trace(step, torch.randn(1, 2))))
    for rows in (1, 3, 1):
        agrees(scripted, Repeat(step), torch.randn(rows, 2), 7)


def test_trace_calls_a_trace_and_a_scripted_module_with_state():
    inner, counter = lw.trace(one_row_apart, torch.ones(1)), lw.script(nn.BatchNorm1d(2))
    traced = lw.trace(lambda x: counter(inner(x)), torch.randn(3, 2))
    assert counter.num_batches_tracked == 0
    x = torch.randn(4, 2)
    assert_close(traced(x), nn.BatchNorm1d(2)(one_row_apart(x)))
    assert counter.num_batches_tracked == 1
