"""Calls the functions of torch's libraries directly, once Python has found them."""

from __future__ import annotations

from lampwork.codegen.builder import I8, PTR, Function, Operand, Value
from lampwork.codegen.support.interface import (
    TORCH_TABLE,
    Symbol,
)
from lampwork.codegen.support.records import is_set


def torch_function(f: Function, symbol: Symbol) -> Value:
    return f.load_word(PTR, f.module.words(TORCH_TABLE, len(Symbol)), list(Symbol).index(symbol))


def call_torch(f: Function, symbol: Symbol, result: str, *operands: Operand) -> Value:
    return f.call(torch_function(f, symbol), result, *operands)


def ask_torch(f: Function, symbol: Symbol, *operands: Operand) -> Value:
    """Call one that returns a C++ bool."""
    return is_set(f, call_torch(f, symbol, I8, *operands))
