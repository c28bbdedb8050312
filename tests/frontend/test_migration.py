"""Programs that were written for TorchScript, and must need no change."""

import copy
import enum
import functools
import io
import typing
from collections.abc import Callable, Sized
from typing import Final, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from compiled_calls import agree, assert_same
from torch import nn

import lampwork as lw

X = torch.arange(6.0).view(2, 3) - 2


def python_only(x):
    class Factor:
        value = 2

    return x * Factor.value


class Optional(nn.Module):
    is_fast: Final[bool]

    def __init__(self, is_fast=False):
        super().__init__()
        self.is_fast, self.backend = is_fast, None

    def forward(self, x):
        for _ in range(2):
            if self.is_fast:
                x.add_(1)
                x = torch.not_in_this_version(x)
        if self.backend is not None and x.dim() > 1:
            x = failed_import.attention(x)  # noqa: F821
        x = python_only(x) if hasattr(self, "slow") else x
        if isinstance(x, torch.Tensor):
            return x + 1
        return python_only(x)

    def helper(self, x):
        return x if self.backend is not None else python_only(x)


def test_a_branch_that_the_module_rules_out_need_not_compile():
    compiled = lw.script(Optional())
    assert_same(compiled(X), X + 1)
    assert not lw.explain(compiled, X).fallbacks
    assert_same(compiled.helper(X), X * 2)
    lw.save(compiled, file := io.BytesIO())
    assert_same(lw.load(io.BytesIO(file.getvalue()))(X), X + 1)


def test_such_a_branch_is_refused_before_it_runs():
    x = X.clone()
    with pytest.raises(lw.CompileError, match=r"(?s)not_in_this_version.*test_migration\.py"):
        lw.script(Optional(is_fast=True))(x)
    assert_same(x, X)


def test_a_callee_that_cannot_be_compiled_runs_in_python_and_is_named():
    compiled = agree(lambda x: python_only(x) if x.sum() > 0 else x, (X,), native=False)
    report = str(lw.explain(compiled, X))
    assert "python_only" in report
    assert "a class definition is not supported" in report


class Unprepared(nn.Module):
    def forward(self, x):
        return python_only(x).relu() if self.training else x

    def __prepare_scriptable__(self):
        return Doubling()


class Doubling(nn.Module):
    def forward(self, x):
        return (x + x).relu()


def test_a_module_may_offer_another_to_compile():
    model = nn.Sequential(nn.Sequential(Unprepared()), nn.Tanh())
    assert_same(lw.script(model)(X), model(X))
    assert type(model[0][0]) is Unprepared


def negated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return -function(*locals()["args"])

    return wrapper


@negated
def decorated(x):
    return x + 1


@pytest.mark.untraced
def test_a_decorator_that_cannot_be_compiled_runs_in_python():
    agree(lambda x: decorated(x) * 2, (X,), native=False)
    agree(decorated, (X,), native=False)


def test_a_yield_is_refused_wherever_it_stands():
    def generator(x):
        if isinstance(x, list):
            yield 1
        return x

    with pytest.raises(lw.CompileError, match="yield"):
        lw.script(generator)


def test_a_saved_program_waits_for_nothing():
    def bump(x):
        x.add_(1)

    def function(x):
        future = torch.jit.fork(bump, x)
        return future.wait(), torch.jit.wait(future), x

    lw.save(lw.script(function), file := io.BytesIO())
    assert_same(lw.load(io.BytesIO(file.getvalue()))(X.clone()), (None, None, X + 1))


class Nested:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Nested(self.x.to(device))

    @property
    def shape(self):
        return "shape"

    def size(self):
        return "size"


class Layout(NamedTuple):
    shape: list


class Colour(enum.Flag):
    RED = 1
    BLUE = 2


def laid_out(x):
    return Layout([x.dim()])


def members_of_results(x):
    moved, make = Nested(x).to(x.device), [laid_out][0]
    return moved.shape, moved.size(), make(x).shape


def functions_as_values(x):
    double, method = (lambda y: y * 2), x.size
    kinds = [isinstance(f, c) for f in (double, method) for c in (tuple, Callable, typing.Callable)]
    return kinds, bool(double), double == (lambda y: y), double(x) if double else x


def for_torchscript(x):
    if not torch.jit.is_scripting():
        return x.shape == (2, 3), [*x.shape[:-1], 3, 1]
    return x.shape == [2, 3], x.size()[:-1] + [3, 1]  # noqa: RUF005


def forked(x):
    future = torch.jit.fork(lambda: Colour.RED)
    return future.wait(), torch.jit.wait(torch.jit.fork(torch.neg, x))


def on_meta(x):
    with torch.device("meta"):
        made = torch.ones(2)
    return str(made.device), x + torch.ones(3)


def maybe_captured(x, is_shifted, is_read):
    if is_shifted:
        shift = x + 1
    use = lambda: x + shift if is_read else x  # noqa: E731
    return use()


def captured_too_soon(x, is_early):
    def read():
        return later  # noqa: F821

    if is_early:
        x = read()
    later = x * 2
    result = read()
    del later
    return result


def picked_among_other_tests(x):
    either = torch.jit.is_scripting() or torch.jit.is_tracing()
    if torch.jit.is_scripting() or torch.jit.is_tracing():
        first = x.size() == [2, 3]
    else:
        first = x.size() == (2, 3)
    second = x.shape != [2, 3] if x.dim() == 2 and torch.jit.is_scripting() else x.shape != (2, 3)
    if torch.jit.is_scripting() and x.dim() == 5:
        return either
    return first, second, x.shape == [2, 3]


def tuples_that_stay_so(x):
    shape, other = x.shape, x.size()
    other = list(other)
    other.append(1)
    return shape, other, x.shape[:1] + x.shape, x.split(1) + x.split(1), x.shape + (1,)  # noqa: RUF005


@pytest.mark.parametrize(
    "function",
    [
        members_of_results,
        functions_as_values,
        for_torchscript,
        picked_among_other_tests,
        tuples_that_stay_so,
    ],
)
def test_it_is_native_and_agrees(function):
    agree(function, (X,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_sizes_and_pieces_may_be_used_as_torchscripts_lists():
    def f(x):
        grown, flat, pieces = x.size()[:-1], x.size(), x.split(1)
        alias = flat
        grown += [1, -1]
        for dim in range(x.dim() - 1):
            flat[dim] = 1
        flat[-1] = -1
        pieces.append(x * 2)
        added = x.view([1] + x.size()[:-1] + [-1]), torch.cat(x.chunk(2) + [x])  # noqa: RUF005
        return x.view(grown), x.view(alias), torch.cat(pieces), added

    compiled = lw.script(f)
    torch.testing.assert_close(compiled(X), torch.jit.script(f)(X))
    assert not lw.explain(compiled, X).fallbacks


@pytest.mark.parametrize(
    "function",
    [
        forked,
        on_meta,
        lambda x: x.size[0],
        lambda x: len(x.size),
        lambda x: len(Colour),
        lambda x: [isinstance(x, c) for c in (torch.FloatTensor, torch.LongTensor, Sized)],
    ],
)
def test_it_agrees(function):
    agree(function, (X,), native=None)


def test_a_captured_variable_may_have_no_value():
    agree(maybe_captured, *((X, a, b) for a in (False, True) for b in (False, True)))
    agree(captured_too_soon, (X, False), (X, True))


def test_a_future_of_torchs_is_waited_for():
    future = torch.jit.fork(torch.neg, X)
    assert_same(lw.script(lambda f: (torch.jit.wait(f), f.wait()))(future), (-X, -X))


def test_plain_data_is_returned_as_it_is():
    for value in ([X], {"x": X}, Nested(X)):
        assert lw.script(value) is value


@pytest.mark.parametrize("compile", [lw.script, lambda m: lw.trace(m, X), lw.freeze])
def test_a_shallow_copy_shares_the_weights(compile):
    compiled = compile(nn.Linear(3, 2))
    compiled(X)
    twin = copy.copy(compiled)
    twin.weight.data.zero_()
    for module in (compiled, twin):
        assert_same(module(X), twin.bias.expand(2, 2))


def test_a_patched_library_function_is_seen_by_the_next_script(monkeypatch):
    assert_same(lw.script(nn.ReLU())(X), X.relu())
    monkeypatch.setattr(F, "relu", lambda x, inplace: x + 1)
    assert_same(lw.script(nn.ReLU())(X), X + 1)
    monkeypatch.undo()
    assert_same(lw.script(nn.ReLU())(X), X.relu())


def test_a_backend_setting_is_read_at_each_call():
    compiled = lw.script(lambda: torch.backends.mkldnn.enabled)
    assert compiled()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert not compiled()


def test_a_lazy_module_says_what_it_needs():
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(lw.CompileError, match="Call it once"):
        lw.script(model)
    model(X)
    assert_same(lw.script(model)(X), model(X))


class Reassigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.last = nn.Parameter(X.clone()), X

    def forward(self, x):
        self.last = self.weight if x.sum() > 0 else x
        self.last = x * 2


@torch.no_grad()
def test_an_attribute_that_was_given_a_parameter_takes_nothing_else():
    lw.script(Reassigning())(-X)
    with pytest.raises(TypeError):
        lw.script(Reassigning())(X)
