"""The table of forms, and the steps that most of them share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ops.quantized_values import Quantized

# Runs and records an operator, given its kind and its arguments. A form may compute on run-time
# values in no other way, since each must have a node in the graph.
Run = Callable[..., Any]
Form = TypeVar("Form", bound=Callable[..., Any])

# A form takes a `Run`, and then its operator's arguments under torch's names.
FORMS: dict[str, Callable[..., Any]] = {}
# The operators of `aten::` that make a quantized tensor, and so need not be given one.
MAKERS: set[str] = set()


def form(names: str, namespace: str = "aten") -> Callable[[Form], Form]:
    def register(function: Form) -> Form:
        FORMS.update({f"{namespace}::{name}": function for name in names.split()})
        return function

    return register


def per_tensor(x: object) -> Quantized:
    if not isinstance(x, Quantized) or x.axis is not None:
        raise NotNative("it needs a tensor that is quantized with one scale")
    return x


def real(run: Run, x: Any) -> Any:
    """The values of `x` in float32, if it is quantized."""
    return run("lampwork::dequantize", *x) if isinstance(x, Quantized) else x


def quantized(run: Run, x: Any, scale: Any, zero_point: Any, dtype: DType) -> Quantized:
    """`dtype` is that of the integers."""
    return Quantized(run("lampwork::quantize", x, scale, zero_point, dtype), scale, zero_point)


def quantized_like(run: Run, x: Any, like: Quantized) -> Quantized:
    return quantized(run, x, like.scale, like.zero_point, like.integers.dtype)


def _as_integers(run: Run, x: Quantized, value: Any) -> Any:
    """The integer that stands for a number, as a tensor with no dims."""
    number = run("aten::scalar_tensor", value, dtype=DType.FLOAT32)
    return quantized_like(run, number, x).integers


def clamped(run: Run, x: Quantized, low: Any, high: Any) -> Quantized:
    bounds = [None if bound is None else _as_integers(run, x, bound) for bound in (low, high)]
    return x._replace(integers=run("aten::clamp", x.integers, *bounds))


def overwritten(run: Run, x: Quantized, result: Quantized) -> Quantized:
    """`x`, now holding a result that has its scale."""
    run("aten::copy_", x.integers, result.integers)
    return x
