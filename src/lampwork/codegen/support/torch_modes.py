"""Builtins that test torch's thread-local modes, at a fraction of the cost of torch's own."""

from __future__ import annotations

from lampwork.codegen.builder import I64, PTR, Function, Module, Value
from lampwork.codegen.support.interface import (
    ANY_MODE,
    GRAD_ENABLED,
    Import,
    Symbol,
)
from lampwork.codegen.support.records import address, imported, is_set
from lampwork.codegen.support.torch_symbols import ask_torch, call_torch


def define(module: Module) -> None:
    with module.define(ANY_MODE, PTR, PTR, PTR, I64, exported=True) as f:
        autocast_keys = address(f, imported(f, Import.TORCH_AUTOCAST_KEYS))
        autocast = f.binary("xor", ask_torch(f, Symbol.ALL_EXCLUDED, autocast_keys), 1)
        tracer_keys = address(f, imported(f, Import.TORCH_TRACER_KEYS))
        tracing = ask_torch(f, Symbol.ALL_INCLUDED, tracer_keys)
        stacks = (call_torch(f, s, I64) for s in (Symbol.FUNCTION_MODES, Symbol.DISPATCH_MODES))
        _answer(f, f.binary("or", f.binary("or", autocast, tracing), is_set(f, f.add(*stacks))))

    with module.define(GRAD_ENABLED, PTR, PTR, PTR, I64, exported=True) as f:
        _answer(f, ask_torch(f, Symbol.GRAD_ENABLED))


def _answer(f: Function, truth: Value) -> None:
    f.leave(f.call("PyBool_FromLong", PTR, f.convert("zext", truth, I64)))
