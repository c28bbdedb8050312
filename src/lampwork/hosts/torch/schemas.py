"""What torch says about its operators: which exist, their signatures, and their Python names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import torch

from lampwork.ir.schema import Parameter, Schema, parse_schema
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, NONE, SCALAR, TENSOR, Type, list_of, tuple_of
from lampwork.ops.builtins.table import builtin_named

NO_REDUCTION, MEAN_REDUCTION = 0, 1
_NAMESPACES = (
    torch._C._VariableFunctions,
    torch._C._nn,
    torch._C._linalg,
    torch._C._special,
    torch._C._fft,
)
_RESULT_TYPES: dict[str, Type] = {
    "Tensor": TENSOR, "int": INT, "float": FLOAT, "bool": BOOL, "Scalar": SCALAR
}  # fmt: skip
# Besides the builtins, these are the operators whose first operand may be a number.
NUMBER_FIRST = frozenset(
    f"aten::{name}"
    for name in (
        *(name for name in dir(torch._C._special) if "_polynomial_" in name),
        "bitwise_and", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
        "bucketize", "divide", "float_power", "floor_divide", "greater", "greater_equal", "less",
        "less_equal", "multiply", "not_equal", "polar", "searchsorted", "special_xlog1py",
        "special_xlogy", "special_zeta", "subtract", "true_divide", "where", "xlogy",
    )
)  # fmt: skip


def packet(kind: str) -> Any:
    """All the overloads of an operator as one callable, or None. Do not keep it: once its library
    has been destroyed, as defining it again does, calling it crashes."""
    namespace, _, name = kind.partition("::")
    found = getattr(getattr(torch.ops, namespace), name, None)
    return found if isinstance(found, torch._ops.OpOverloadPacket) else None


def operator_exists(kind: str) -> bool:
    return packet(kind) is not None


def schemas(kind: str) -> tuple[Schema, ...]:
    """The overloads that take or give a tensor."""
    return _schemas(packet(kind))


@cache
def _schemas(overloads: Any) -> tuple[Schema, ...]:
    found = []
    for name in overloads.overloads() if overloads else ():
        with suppress(ValueError, SyntaxError):
            schema = parse_schema(str(getattr(overloads, name)._schema))
            if any(part.type == "Tensor" for part in (*schema.parameters, *schema.results)):
                found.append(schema)
    return tuple(found)


def signatures(kind: str) -> str:
    found = packet(kind)
    return (
        "\n".join(str(getattr(found, name)._schema) for name in found.overloads()) if found else ""
    )


def may_write(kind: str, keywords: Collection[str]) -> bool:
    """Whether a signature lets a call with these keywords change an operand."""
    written = (p for schema in schemas(kind) for p in schema.parameters if p.written)
    return any(not p.keyword_only or p.name in keywords for p in written)


def is_functional(kind: str, keywords: Collection[str]) -> bool:
    """Whether such a call leaves its operands alone, and gives no view of them."""
    plain = [s for s in schemas(kind) if not any(p.written for p in s.parameters)]
    has_views = any(result.alias for schema in plain for result in schema.results)
    return bool(plain) and not has_views and not may_write(kind, keywords)


def python_bindings(name: str) -> list[Callable[..., Any]]:
    """What eager code calls for `aten::name`: functions first, then the method."""
    found = (getattr(owner, name, None) for owner in (*_NAMESPACES, torch._C.TensorBase))
    return [function for function in found if callable(function)]


def kind_of_callable(function: object) -> str | None:
    """The operator that a function of torch's stands for, if it does."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function._qualified_op_name)
    if isinstance(function, torch._ops.OpOverload):
        return str(function._schema.name)
    if isinstance(function, torch.library.CustomOpDef):
        return kind_of_callable(function._opoverload)
    if isinstance(function, BuiltinFunctionType) and function in python_bindings(function.__name__):
        kind = f"aten::{function.__name__}"
        return kind if operator_exists(kind) else None
    return None


def omits_reduction(kind: str, count: int, keywords: Collection[str]) -> bool:
    """Whether a call of a loss, with `count` positional arguments, leaves `reduction=Mean` unsaid.

    The schema then means the mean, and so does a node. Torch's Python binding of the same operator
    misreads that default as 0, so in eager `torch.kl_div(x, y)` reduces nothing.
    """
    later = (parameter for schema in schemas(kind) for parameter in schema.parameters[count:])
    has_default = any(p.name == "reduction" and p.default == MEAN_REDUCTION for p in later)
    return has_default and "reduction" not in keywords


def makes_tensors_of_numbers(function: object) -> bool:
    """Whether it is one of `torch.ops` that gives a tensor even for two Python numbers."""
    if isinstance(function, torch._ops.OpOverload):
        is_on_tensors = any(str(result.type) == "Tensor" for result in function._schema.returns)
        return is_on_tensors and makes_tensors_of_numbers(function.overloadpacket)
    is_packet = isinstance(function, torch._ops.OpOverloadPacket)
    return is_packet and torch._C._should_allow_numbers_as_tensors(function.__name__)  # type: ignore[attr-defined]


def takes_numbers(kind: str) -> bool:
    """Whether its node means something for operands of which none is a tensor."""
    return kind in NUMBER_FIRST or builtin_named(kind) is not None


def result_type(
    kind: str, args: Sequence[object], kwargs: Mapping[str, object], kind_of: Callable[[Any], str]
) -> Type:
    """The type on which the overloads that fit agree. If none fits, all of them have a say."""
    fitting = [s for s in schemas(kind) if s.bind(args, kwargs, kind_of) is not None]
    types = {_type_of_results(schema.results) for schema in fitting or schemas(kind)}
    return types.pop() if len(types) == 1 else ANY


def _type_of_results(results: Sequence[Parameter]) -> Type:
    types = [_RESULT_TYPES.get(result.type, ANY) for result in results]
    types = [list_of(t) if r.is_list else t for t, r in zip(types, results, strict=True)]
    return NONE if not types else types[0] if len(types) == 1 else tuple_of(*types)
