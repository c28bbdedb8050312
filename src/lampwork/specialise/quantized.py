"""Runs the form of an operator that works on quantized tensors, as `ops/quantized/` has it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

from lampwork.errors import NotNative
from lampwork.ops.quantized import FORMS, MAKERS, Run
from lampwork.ops.quantized_values import Packed, Quantized
from lampwork.ops.symbolic.host_objects import HostObject, NeverNative
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.containers import is_tensor_operator
from lampwork.specialise.heap import opened
from lampwork.specialise.state import State

_JOINS = ("aten::cat", "aten::concat", "aten::concatenate", "aten::stack")


def applies(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]
) -> bool:
    if kind in MAKERS or kind.startswith("quantized::"):
        return True
    operands = [*args, *kwargs.values()]
    if kind in _JOINS and operands and type(items := opened(state, operands[0])) in (list, tuple):
        operands = [*items]
    return Quantized in map(type, operands) and is_tensor_operator(kind, args)


def run_form(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract], run: Run
) -> Abstract:
    if kind not in FORMS:
        raise NeverNative("it has no native form for quantized tensors")

    args = [_unpacked(state, opened(state, arg, deep=True)) for arg in args]
    named = {name: opened(state, arg, deep=True) for name, arg in kwargs.items()}
    try:
        inspect.signature(FORMS[kind]).bind(run, *args, **named)
    except TypeError:
        raise NotNative("it has no native form for these arguments") from None
    return FORMS[kind](run, *args, **named)


def _unpacked(state: State, value: Abstract) -> Abstract:
    if type(value) in (list, tuple):
        return (
            [_unpacked(state, item) for item in value] if HostObject in map(type, value) else value
        )
    if not isinstance(value, HostObject):
        return value
    kind, layers, reduce_range = state.recorder.adopt(state.caller.packed(value))
    return Packed(kind, layers, reduce_range)
