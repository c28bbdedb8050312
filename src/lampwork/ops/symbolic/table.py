"""The operator table: each name's overloads, with their signatures and definitions."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from lampwork.errors import NotNative
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.schema import Parameter, Schema, kind_of_constant, parse_schema
from lampwork.ops import custom
from lampwork.ops.symbolic.emission import current
from lampwork.ops.symbolic.scalars import Sym

Definition = TypeVar("Definition", bound=Callable[..., Any])
Form = TypeVar("Form", bound=Callable[..., Any] | None)


@dataclass(frozen=True, slots=True)
class Operator:
    """`define` takes one positional argument for each parameter of `schema`."""

    schema: Schema
    define: Callable[..., Any]
    elementwise: bool = False


_operators: dict[str, list[Operator]] = {}
_complex_forms: dict[str, Callable[..., Any] | None] = {}


def register(operator: Operator, aliases: Sequence[str] = ()) -> None:
    _operators.setdefault(operator.schema.name, []).append(operator)
    for name in aliases:
        renamed = replace(operator, schema=replace(operator.schema, name=name))
        _operators.setdefault(name, []).append(renamed)


def op(signature: str, *aliases: str) -> Callable[[Definition], Definition]:
    """Define an overload. Of a name's overloads, the first that fits a call is used.

    The signature must say, in torch's notation, what may be shared or written: `Tensor(a) self`
    with a result of `Tensor(a)`, and `Tensor(a!) self`. Passes rely on it.
    """

    def define(function: Definition) -> Definition:
        register(Operator(parse_schema(signature), function), aliases)
        return function

    return define


def on_complex(*kinds: str) -> Callable[[Form], Form]:
    """Define what these operators do given a complex tensor, number or dtype, under their usual
    signatures. None stands for the usual definition. No other operator is ever given one."""

    def define(function: Form) -> Form:
        _complex_forms.update(dict.fromkeys(kinds, function))
        return function

    return define


@cache
def operators() -> Mapping[str, Sequence[Operator]]:
    """The whole table. Every module in `ops/families` adds to it."""
    families = importlib.import_module("lampwork.ops.families")
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        importlib.import_module(module.name)
    return _operators


def overloads(kind: str) -> Sequence[Operator]:
    if kind in custom.SHIPPED and kind not in _operators:
        importlib.import_module(custom.SHIPPED[kind])
    return operators().get(kind, ())


def redefine(operator: Operator) -> None:
    """Make this the only overload of its name."""
    _operators[operator.schema.name] = [operator]


def kind_of(value: Any) -> str:
    """The type of a symbolic or constant value, as a signature names it."""
    if isinstance(value, Sym):
        return {DType.BOOL: "bool", DType.INDEX: "int"}.get(value.expr.dtype, "float")
    symbolic = type(value).__module__.startswith("lampwork.ops.")
    return kind_of_constant(value) or (getattr(value, "kind", "") if symbolic else "")


def resolve(
    kind: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Operator, list[Any]]:
    """The overload for this call, and its arguments in the form that definitions take."""
    for operator in overloads(kind):
        if (bound := operator.schema.bind(args, kwargs, kind_of)) is not None:
            arguments = list(map(_convert, operator.schema.parameters, bound))
            return _complex_form(operator) if _holds_complex(arguments) else operator, arguments
    for operator in overloads(kind):
        if (named := _with_sizes_read(operator.schema, args, kwargs)) is not None:
            return resolve(kind, (), named)
    raise NotNative(
        "it has no native form for these arguments" if overloads(kind) else "it has no native form"
    )


def _is_size_tensor(value: Any) -> bool:
    return kind_of(value) == "Tensor" and value.rank == 0 and value.dtype.is_integer


def _with_sizes_read(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The arguments by name, if the call fits once the tensors in its lists of ints are read, as
    in `torch.zeros(2, lengths.max())`. A tensor for a lone int may mean another overload."""
    bound = schema.bind(args, kwargs, lambda x: "int" if _is_size_tensor(x) else kind_of(x))
    if bound is None or any(map(_is_size_tensor, bound)):
        return None
    named = {}
    for parameter, value in zip(schema.parameters, bound, strict=True):
        if parameter.type == "int" and isinstance(value, (list, tuple)):
            named[parameter.name] = [x.item() if _is_size_tensor(x) else x for x in value]
        elif isinstance(value, (list, tuple)) and any(map(_is_size_tensor, value)):
            return None
        elif value is not parameter.default:
            named[parameter.name] = value
    return named


def _holds_complex(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_complex, value))
    if isinstance(value, DType):
        return value.is_complex
    is_symbolic = type(value).__module__.startswith("lampwork.ops.symbolic")
    return getattr(value, "is_paired", False) if is_symbolic else isinstance(value, complex)


def _complex_form(operator: Operator) -> Operator:
    name = operator.schema.name
    if name not in _complex_forms:
        raise NotNative("it has no native form for complex numbers")
    return replace(operator, define=_complex_forms[name] or operator.define)


def call(kind: str, /, *args: Any, **kwargs: Any) -> Any:
    operator, arguments = resolve(kind, args, kwargs)
    substitute = (current().substitutes or {}).get(kind)
    result = substitute(*arguments) if substitute else NotImplemented
    return operator.define(*arguments) if result is NotImplemented else result


_ENUMS = {"ScalarType": DType, "MemoryFormat": MemoryFormat, "Layout": Layout}


def _convert(parameter: Parameter, value: Any) -> Any:
    if value is None:
        return None
    if parameter.is_list:
        if isinstance(value, (list, tuple)):
            return list(value)
        return value if kind_of(value).endswith("[]") else [value] * parameter.length
    if (enum := _ENUMS.get(parameter.type)) is not None:
        member = next((member for member in enum if member == value and member >= 0), None)
        if member is None or (isinstance(member, DType) and not member.is_held):
            raise NotNative(f"it has no native form for this {parameter.name}")
        return member
    if parameter.type == "Device" and isinstance(value, str):
        return Device.parse(value)
    return bool(value) if parameter.type == "bool" else value
