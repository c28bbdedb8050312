"""The decorator that puts a function in the operator table, and its pullback beside it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import update_wrapper
from typing import Generic, ParamSpec, TypeVar

from lampwork.errors import CompileError
from lampwork.extend.mistakes import checked_definition, checked_pullback, source_of
from lampwork.ir.schema import Schema, parse_schema
from lampwork.ops import custom, derivatives
from lampwork.ops.symbolic import table

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Pullback = TypeVar("Pullback", bound=Callable[..., object])

_NUMBERS = ("int", "float", "bool", "Scalar")
_PARAMETER_TYPES = ("Tensor", *_NUMBERS, "str", "ScalarType")


class Definition(Generic[Arguments, Result]):
    """A function that defines an operator. Other definitions can call it as it is."""

    def __init__(self, schema: Schema, function: Callable[Arguments, Result]) -> None:
        update_wrapper(self, function)
        self._schema, self._function = schema, function

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._function(*args, **kwargs)

    def pullback(self, function: Pullback) -> Pullback:
        """Use `function` in place of the derived gradient.

        It takes a list of the results' gradients, a list of the results, and then the operator's
        arguments. It gives a dict of gradients, by the names of the parameters in the signature.
        """
        name = self._schema.name
        if not derivatives.is_declared(name, set()):
            remedy = "Pass `differentiable_by` to `operator`."
            raise CompileError(f"`{name}` is not differentiable", source_of(function), remedy)
        _check_takes(function, len(self._schema.parameters) + 2, f"the pullback of `{name}`")
        derivatives.pullback(name)(checked_pullback(self._schema, function))
        if name in custom.USER_DEFINED:
            custom.USER_DEFINED[name] = self._function, function
        return function


def operator(
    signature: str, *, differentiable_by: str = "", twice_differentiable: bool = False
) -> Callable[[Callable[Arguments, Result]], Definition[Arguments, Result]]:
    """Define the operator with this signature, in place of any earlier definition.

    `differentiable_by` names the parameters that get a native gradient, with spaces between them.
    Other gradients are left to torch, as are second derivatives unless `twice_differentiable`.
    """
    if not isinstance(signature, str):
        raise TypeError('`operator` takes a signature, such as "mylib::f(Tensor x) -> Tensor"')

    def define(function: Callable[Arguments, Result]) -> Definition[Arguments, Result]:
        try:
            schema = _schema_of(signature)
            left_to_torch = _other_parameters(schema, differentiable_by.split())
        except (ValueError, SyntaxError) as error:
            raise CompileError(f"cannot define an operator: {error}", source_of(function)) from None
        name = schema.name
        _check_takes(function, len(schema.parameters), f"the definition of `{name}`")
        if getattr(function, "__module__", "") != custom.SHIPPED.get(name):
            table.overloads(name)  # A shipped definition must not be imported after this one.
            custom.USER_DEFINED[name] = (function,)
        table.redefine(table.Operator(schema, checked_definition(schema, function)))
        derivatives.withdraw(name)
        if differentiable_by:
            derivatives.declare(name, not_by=left_to_torch, once=not twice_differentiable)
        return Definition(schema, function)

    return define


def _schema_of(signature: str) -> Schema:
    schema = parse_schema(signature)
    if not custom.is_custom(schema.name):
        raise ValueError(f"the namespace of `{schema.name}` is reserved")
    if schema.overload:
        raise ValueError(f"only the default overload can be defined, not `{schema.overload}`")
    for parameter in schema.parameters:
        if parameter.type not in _PARAMETER_TYPES or not parameter.name:
            raise ValueError(f"a parameter needs a name, and a type among {_PARAMETER_TYPES}")
    for result in schema.results:
        if result.type not in ("Tensor", *_NUMBERS):
            raise ValueError(f"a result is a Tensor or a number, not a {result.type}")
    # Torch gives a plain tuple for a custom operator, even if its results have names.
    return replace(schema, results=tuple(replace(result, name="") for result in schema.results))


def _other_parameters(schema: Schema, differentiable: list[str]) -> str:
    tensors = {p.name: p for p in schema.parameters if p.type == "Tensor"}
    if unknown := [name for name in differentiable if name not in tensors]:
        raise ValueError(f"`{schema.name}` has no tensor parameter called `{unknown[0]}`")
    if differentiable and any(p.written for p in tensors.values()):
        raise ValueError("as in torch, an operator that writes to an argument has no gradient")
    others = [p for name, p in tensors.items() if name not in differentiable]
    if differentiable and any(p.is_list for p in others):
        raise ValueError("`differentiable_by` must name every list of tensors")
    return " ".join(p.name for p in others)


def _check_takes(function: Callable[..., object], count: int, what: str) -> None:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        message = f"{what} must take {count} positional arguments"
        raise CompileError(message, source_of(function)) from None
