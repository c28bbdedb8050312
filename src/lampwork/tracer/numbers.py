"""Sizes and other numbers that record the arithmetic done on them.

Whatever needs the number itself, such as a comparison or `range`, gets it behind a guard. They
derive from torch's symbolic numbers only so that its argument parser lets them through.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from lampwork.ir.graph import Value
from lampwork.ir.types import FLOAT, INT
from lampwork.tracer.tape import Tape


class Number:
    def __init__(self, tape: Tape, value: Value, actual: float, what: str) -> None:
        self.tape, self.value, self.actual, self.what = tape, value, actual, what
        value.type = FLOAT if isinstance(actual, float) else INT

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` must answer as it does in eager code."""
        return type(self.actual)

    def settle(self) -> Any:
        if self.tape.is_recording:
            self.tape.locate()
            self.tape.guard(self.value, self.actual, self.what)
        return self.actual

    def __getattr__(self, name: str) -> Any:
        getattr(self.actual, name)  # Asking for what no number has must not fix this one.
        return getattr(self.settle(), name)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self if self.tape.is_recording else self.actual

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.actual), (self.settle(),)


class Int(Number, torch.SymInt):  # type: ignore[misc]
    def __index__(self) -> int:
        return int(self.settle())


class Float(Number, torch.SymFloat):  # type: ignore[misc]
    pass


def number(tape: Tape, value: Value, actual: Any, what: str) -> Any:
    """What the traced code is given for `actual`, which `value` computes at each call."""
    if type(actual) in (int, float) and not tape.memory.has_plain_sizes:
        return (Int if type(actual) is int else Float)(tape, value, actual, what)
    tape.guard(value, actual, what)
    return actual


def is_number(value: object) -> bool:
    return type(value) in (Int, Float)


def actual(value: Any) -> Any:
    """`value` with real numbers in it. What holds no traced number keeps its identity."""
    kind = type(value)
    if kind in (Int, Float):
        return value.actual
    if kind is slice:
        return slice(actual(value.start), actual(value.stop), actual(value.step))
    if kind in (list, tuple, torch.Size):
        items = list(map(actual, value))
        return value if all(map(operator.is_, items, value)) else kind(items)
    return value


def _operation(kind: str, spelling: str, function: Callable[..., Any], swap: bool = False) -> Any:
    def method(self: Number, *others: object) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            if isinstance(others[0], torch.Tensor):
                return NotImplemented
            operands: tuple[Any, ...] = (self.settle(), *others)
            return function(*(operands[::-1] if swap else operands))
        operands, tape = (*others, self) if swap else (self, *others), self.tape
        try:
            result = function(*map(actual, operands))
        except ArithmeticError:
            for operand in filter(is_number, operands):
                operand.settle()  # If the program catches this, it is for these values only.
            raise
        if not tape.is_recording:
            return result
        tape.locate()
        tape.may_raise()
        traced = [is_number(x) and x.tape is tape for x in operands]
        pairs = list(zip(operands, traced, strict=True))
        values = tuple(x.value if ours else tape.constant(actual(x)) for x, ours in pairs)
        what = spelling.format(*(_brief(x.what) if ours else actual(x) for x, ours in pairs))
        value = tape.once((kind, values), lambda: tape.emit(kind, *values))
        return number(tape, value, result, what)

    return method


def _brief(what: str) -> str:
    return what if len(what) < 80 else "a number"


def _settling(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(self.settle(), *others)


_BINARY = {
    "add": ("add", "+"), "sub": ("sub", "-"), "mul": ("mul", "*"), "truediv": ("div", "/"),
    "floordiv": ("floordiv", "//"), "mod": ("remainder", "%"), "pow": ("pow", "**"),
    "and": ("__and__", "&"), "or": ("__or__", "|"), "xor": ("__xor__", "^"),
    "lshift": ("__lshift__", "<<"), "rshift": ("__rshift__", ">>"),
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY: dict[str, Any] = {
    "neg": operator.neg, "abs": abs, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc,
}  # fmt: skip
_SETTLING: dict[str, Any] = {
    "int": int, "float": float, "complex": complex, "hash": hash, "repr": repr, "str": str,
    "format": format, "round": round, "invert": operator.invert,
}  # fmt: skip
_METHODS = {
    **{
        f"{'r' * swap}{name}": _operation(
            f"aten::{kind}", f"({{}} {sign} {{}})", getattr(operator, f"__{name}__"), swap
        )
        for name, (kind, sign) in _BINARY.items()
        for swap in (False, True)
    },
    **{
        name: _operation(f"aten::{name}", f"{{}} {sign} {{}}", getattr(operator, name))
        for name, sign in _COMPARISONS.items()
    },
    **{name: _operation(f"aten::{name}", f"{name}({{}})", f) for name, f in _UNARY.items()},
    **{name: _settling(function) for name, function in _SETTLING.items()},
    "pos": lambda self: self,
    "divmod": lambda self, other: (self // other, self % other),
    "rdivmod": lambda self, other: (other // self, other % self),
}
for _name, _method in _METHODS.items():
    setattr(Number, f"__{_name}__", _method)
