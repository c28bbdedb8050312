"""Helpers for tests that watch what a compiled program does when it is called."""

import copy
import linecache
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lampwork as lw
from lampwork.api.callables import _new_traces
from lampwork.dispatch.executor import observed


@contextmanager
def watching():
    """The variants that are chosen meanwhile. A repeated native call goes past unseen."""
    token = observed.set(variants := [])
    try:
        yield variants
    finally:
        observed.reset(token)


class OnTorch(TorchDispatchMode):
    """A mode that changes nothing, but under which the interpreter runs every call."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def outcome(function, args):
    args = copy.deepcopy(args)
    try:
        return function(*args), args
    except Exception as error:
        return type(error), args


def assert_same(got, want):
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, equal_nan=True)
    elif isinstance(want, (list, tuple)):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert (type(got), repr(got)) == (type(want), repr(want))


def agree(function, *calls, native=True):
    """One compiled function gives eager's result, or its type of error, on each call in turn."""
    compiled = lw.script(function)
    with watching() as variants:
        for args in calls:
            assert_same(outcome(compiled, args), outcome(function, args))
    refusals = {str(variant.refusal) for variant in variants if variant.refusal}
    assert native is None or (not refusals) == native, refusals
    if refusals:  # Users have it traced where that helps, which must change no answer.
        with patch("lampwork.api.callables._new_traces", _new_traces):
            traceable = lw.script(function)
            for args in calls:
                assert_same(outcome(traceable, args), outcome(function, args))
    return compiled


def define(lines, file=None):
    """The function `f` that these lines define, with source that can be found."""
    text, namespace = "\n".join(lines) + "\n", {"torch": torch, "__name__": "generated"}
    file = file or f"<generated {hash(text)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    exec(compile(text, file, "exec"), namespace)
    return namespace["f"]
