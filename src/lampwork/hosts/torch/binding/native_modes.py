"""Builtins that test torch's thread-local modes, at a fraction of the cost of torch's own."""

from __future__ import annotations

from lampwork.codegen.builder import I64, PTR, Function, Module, Value
from lampwork.codegen.support.records import is_set
from lampwork.hosts.torch.binding.interface import Link, Symbol
from lampwork.hosts.torch.binding.native_calls import ask_torch, call_torch, linked


def define(module: Module) -> None:
    # Its `self` holds `modes.active_mode`, which has the last word if any mode may be active.
    with module.define("any_mode_is_active", PTR, PTR, PTR, I64, exported=True) as f:
        no_autocast = ask_torch(f, Symbol.ALL_EXCLUDED, linked(f, Link.AUTOCAST_KEYS, I64))
        tracing = ask_torch(f, Symbol.ALL_INCLUDED, linked(f, Link.TRACER_KEYS, I64))
        transforming = ask_torch(f, Symbol.ALL_INCLUDED, linked(f, Link.TRANSFORM_KEYS, I64))
        stacks = (call_torch(f, s, I64) for s in (Symbol.FUNCTION_MODES, Symbol.DISPATCH_MODES))
        active = f.binary("xor", no_autocast, 1)
        for other in (tracing, transforming, is_set(f, f.add(*stacks))):
            active = f.binary("or", active, other)
        with f.when(active, rare=True):
            in_python = f.call("PyTuple_GetItem", PTR, f.parameters[0], 0)
            f.leave(f.call("PyObject_CallNoArgs", PTR, in_python))
        _answer(f, active)

    with module.define("grad_is_enabled", PTR, PTR, PTR, I64, exported=True) as f:
        _answer(f, ask_torch(f, Symbol.GRAD_ENABLED))


def _answer(f: Function, truth: Value) -> None:
    f.leave(f.call("PyBool_FromLong", PTR, f.convert("zext", truth, I64)))
