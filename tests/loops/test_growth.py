"""Loops that extend a tensor by `cat`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw


@pytest.fixture
def vector_width():
    """Nothing here depends on it."""


def attend(keys, query):
    return ((keys @ query[:, :, None]).softmax(1) * keys).sum(1).tanh()


def with_a_break(keys, query, steps: int):
    for step in range(steps):
        if query[0, 0] > 2 or step == 40:
            break
        keys = torch.cat([keys, query[:, None]], 1)
        query = attend(keys, query)
    return keys


def with_a_return(keys, query, steps: int):
    for step in range(steps):
        keys = torch.cat([keys, keys[:, -1:] * 0.5, query[:, None] + step], 1)
        if keys.shape[1] > 60:
            return keys
    return keys


def two_from_one(keys, query, steps: int):
    values = keys
    for step in range(steps):
        longer = torch.cat([keys, query[:, None]], 1)
        query = query + keys.mean(1) - longer.mean(1)
        keys = longer if step % 3 else keys
        values = torch.cat([values, -query[:, None]], 1)
    return keys, values


def outermost(keys, query, steps: int):
    for _ in range(steps):
        keys = torch.cat([keys, keys.flatten()[7::11].mean() + keys[:1]])
    return keys


def written_to(keys, query, steps: int):
    for _ in range(steps):
        keys[:, 0] += 1
        keys = torch.cat([keys, query[:, None]], 1)
    return keys


def kept_elsewhere(keys, query, steps: int):
    before = keys
    for _ in range(steps):
        before, keys = keys, torch.cat([keys, before[:, -1:] + 1], 1)
    return keys, before


def sliding(keys, query, steps: int):
    for step in range(steps):
        keys = torch.cat([keys, query[:, None] * step], 1)[:, -9:]
    return keys


GROWING = with_a_break, with_a_return, two_from_one, outermost


@pytest.mark.slow
@pytest.mark.parametrize("loop", [*GROWING, written_to, kept_elsewhere, sliding])
def test_the_results_are_eagers(loop):
    torch.manual_seed(0)
    keys, query, compiled = torch.randn(3, 5, 8), torch.randn(3, 8), lw.script(loop)
    for steps in (50, 9):
        ours, theirs = keys.clone(), keys.clone()
        assert_close(compiled(ours, query, steps), loop(theirs, query, steps), check_stride=True)
        assert_close(ours, theirs)
    report = lw.explain(compiled, keys, query, steps)
    assert report.fallbacks == [] and ("capacity" in report.loops) == (loop in GROWING)


def test_a_tensor_that_never_grows_is_returned_itself():
    keys = torch.ones(3, 5, 8)
    assert lw.script(with_a_break)(keys, torch.full((3, 8), 3.0), 50) is keys


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = torch.zeros(2, 3)

    def forward(self, x):
        for column in x:
            self.log = torch.cat([self.log, column[:, None]], 1)
            if column[0] > 50:
                raise ValueError("too large")


def test_state_holds_what_was_appended_before_an_error():
    x, module = torch.arange(80.0).view(40, 2), Logged()
    compiled = lw.script(module)
    assert "capacity" in lw.explain(compiled, x[:20]).loops
    with pytest.raises(ValueError, match="too large"):
        compiled(x)
    assert_close(module.log, torch.cat([torch.zeros(2, 3), x[:27].T], 1), check_stride=True)
