"""Python's operators and torch's functions on symbolic numbers, by the names that FX gives them."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.scalars import MATH_FUNCTIONS

_SAME_NAME = ("add", "sub", "mul", "floordiv", "pow", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_KINDS = {
    **{name: f"aten::{name}" for name in (*_SAME_NAME, *MATH_FUNCTIONS, "abs", "sum")},
    "truediv": "aten::div", "mod": "aten::remainder", "pos": "aten::positive",
    "and_": "aten::__and__", "or_": "aten::__or__", "xor": "aten::__xor__",
    "lshift": "aten::__lshift__", "rshift": "aten::__rshift__", "not": "aten::__not__",
    "int": "aten::Int", "float": "aten::Float", "round": Kind.ROUND,
    "max": Kind.MAX, "min": Kind.MIN,
}  # fmt: skip


def on_numbers(builder: Builder, function: str, args: Sequence[Value]) -> Value | None:
    """`function` is such as "_operator.add", "math.ceil" or "torch.sym_max". None if unknown."""
    module, _, name = function.rpartition(".")
    if module.partition(".")[0] not in ("", "_operator", "math", "torch", "builtins"):
        return None
    name = name.removeprefix("_").removeprefix("sym_")
    if name == "ite":
        test, first, second = args
        return builder.choose(builder.truth(test), lambda: first, lambda: second)
    return builder.emit(_KINDS[name], *args) if name in _KINDS else None
