"""Finds the method that a declared call names."""

from __future__ import annotations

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
