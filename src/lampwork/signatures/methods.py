"""Finds the method that a declared call names."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

from lampwork.errors import CompileError


def find_method(model: object, name: str) -> Any:
    """What runs `name`. For `forward` that is the model itself, so that its hooks run too."""
    if not hasattr(model, "_lampwork_receiver"):
        raise TypeError("expected what lampwork's load, script, trace or freeze returned")
    lookup = getattr(model, "_lampwork_method", lambda name: name == "forward")
    if not (method := lookup(name)):
        known = ", ".join(getattr(model._lampwork_receiver, "__methods__", ()))
        raise CompileError(f"the model has no method `{name}`", remedy=known and f"It has {known}.")
    return model if name == "forward" else method


def parameters_of(method: Any) -> list[Parameter]:
    """Those that a caller fills."""
    function = method._lampwork_function()
    return list(function.signature.parameters.values())[function is not method._lampwork_receiver :]


def by_position(
    method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with one spelling for all the ways in which it might be written."""
    try:
        bound = inspect.Signature(parameters_of(method)).bind(*args, **kwargs)
    except TypeError:  # The call itself will say what is wrong.
        return tuple(args), dict(kwargs)
    return bound.args, bound.kwargs
