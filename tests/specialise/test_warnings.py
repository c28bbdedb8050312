"""Warnings in compiled code, and the idioms of older libraries that come with them."""

import warnings

import pytest
import torch

import lampwork as lw


def deprecated(x, state=None):
    warnings.warn("use the new one", category=FutureWarning, stacklevel=2)
    if x.sum() > 100:
        raise ValueError("too large")
    return x * 2 if x != None and state == None else x  # noqa: E711


def messages(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = function(*args)
    return result.tolist(), [(str(each.message), each.category) for each in caught]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_fixed_warning_is_native_and_is_given_at_each_call(requires_grad):
    x = torch.ones(3, requires_grad=requires_grad)
    for _ in range(2):  # The second may come from the disk cache.
        compiled = lw.script(deprecated)
        assert [messages(compiled, x) for _ in range(2)] == [messages(deprecated, x)] * 2
    with pytest.warns(FutureWarning), pytest.raises(ValueError, match="too large"):
        compiled(x * 100)
    with pytest.warns(FutureWarning):
        assert not lw.explain(compiled, x).fallbacks


def sometimes(x):
    if x.sum() > 0:
        warnings.warn("positive", stacklevel=1)
    return x + 1


def test_a_warning_that_data_decide_is_given_only_when_reached():
    compiled = lw.script(sometimes)
    for x in (torch.ones(2), -torch.ones(2)) * 2:
        assert messages(compiled, x) == messages(sometimes, x)


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_where_takes_a_mask_of_bytes():
    def masked(mask, x):
        return torch.where(mask, x * x, -x)

    mask, x = torch.tensor([0, 1, 2], dtype=torch.uint8), torch.arange(3.0, requires_grad=True)
    compiled = lw.script(masked)
    got, want = ((f(mask, x), torch.autograd.grad(f(mask, x).sum(), x)) for f in (compiled, masked))
    torch.testing.assert_close(got, want)
    assert not lw.explain(compiled, mask, x).fallbacks
