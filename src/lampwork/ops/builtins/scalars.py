"""Builtins on numbers. They use Python's own operators, which symbolic scalars overload."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from lampwork.ir.kinds import Kind

Table = dict[str, Callable[..., Any]]

MATH_FUNCTIONS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign", "cos", "cosh",
    "degrees", "erf", "erfc", "exp", "expm1", "fabs", "factorial", "floor", "fmod", "frexp",
    "gamma", "gcd", "hypot", "isfinite", "isinf", "isnan", "ldexp", "lgamma", "log", "log10",
    "log1p", "log2", "modf", "radians", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    return len(range(start, stop, step))


def _derive_index(index: Any, start: Any, step: Any) -> Any:
    return start + index * step


def _round_to_float(number: Any) -> Any:
    return round(number, 0)


def _identity(number: object) -> Any:
    return number


def wrap_int(value: object) -> Any:
    """TorchScript's ints have 64 bits. So has a symbolic one, already."""
    return (value + 2**63) % 2**64 - 2**63 if type(value) is int else value


def _then_wrap(function: Callable[[Any, Any], Any], a: object, b: object) -> Any:
    return wrap_int(function(a, b))


# An operator and the `prim::wrap_int` after it, as one node that no pass can take apart.
WRAPPING: Table = {
    f"prim::wrapping_{name}": getattr(operator, name) for name in ("add", "sub", "mul")
}

ARITHMETIC: Table = {
    **{kind: partial(_then_wrap, function) for kind, function in WRAPPING.items()},
    "aten::add": operator.add,
    "aten::sub": operator.sub,
    "aten::mul": operator.mul,
    "aten::div": operator.truediv,
    "aten::floordiv": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::pow": operator.pow,
    "aten::matmul": operator.matmul,
    "aten::neg": operator.neg,
    "aten::positive": operator.pos,
    "aten::abs": abs,
    Kind.ABS: abs,
    "aten::bitwise_not": operator.invert,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__xor__": operator.xor,
    "aten::__lshift__": operator.lshift,
    "aten::__rshift__": operator.rshift,
    "aten::__not__": operator.not_,
    "aten::Int": int,
    "aten::Float": float,
    "aten::Bool": bool,
    "aten::Complex": complex,
    "aten::IntImplicit": operator.index,
    "aten::FloatImplicit": float,
    "aten::ScalarImplicit": _identity,
    "aten::round": _round_to_float,
    Kind.ROUND: round,
    "aten::divmod": divmod,
    "aten::__range_length": _range_length,
    "aten::__derive_index": _derive_index,
    **{f"aten::{name}": getattr(math, name) for name in MATH_FUNCTIONS},
}

AUGMENTED: Table = {
    "aten::add_": operator.iadd,
    "aten::sub_": operator.isub,
    "aten::mul_": operator.imul,
    "aten::div_": operator.itruediv,
    "aten::floor_divide_": operator.ifloordiv,
    "aten::remainder_": operator.imod,
    "aten::pow_": operator.ipow,
    "aten::__iand__": operator.iand,
    "aten::__ior__": operator.ior,
    "aten::__ixor__": operator.ixor,
    "aten::__ilshift__": operator.ilshift,
    "aten::__irshift__": operator.irshift,
}

COMPARISONS: Table = {
    f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

# Their nodes take a number on the left, as `2 < x` needs, but torch's functions do not.
TENSOR_FIRST = frozenset(
    [*COMPARISONS, "aten::less", "aten::greater"]
    + [f"aten::{name}_equal" for name in ("not", "less", "greater")]
)

# What a saved program calls where the compiled one called Python.
LIBRARY_FUNCTIONS: Table = {
    f"{module.__name__}.{name}": function
    for module in (math, cmath)
    for name, function in vars(module).items()
    if callable(function) and not name.startswith("_")
}
LIBRARY: Table = {
    Kind.LIBRARY_CALL: lambda name, /, *args, **named: LIBRARY_FUNCTIONS[name](*args, **named)
}

EXTREMES: Table = {Kind.MIN: min, Kind.MAX: max}

# Kinds that, on an object of the user's, can only have been written as a method call.
SPELLED_AS_METHOD = frozenset(
    f"aten::{name}" for name in (*MATH_FUNCTIONS, "round", "sum", "any", "all", "split", "sort")
)
