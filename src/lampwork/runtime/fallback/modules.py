"""Short ways to call an `nn.Module`, for an interpreter that runs everything on torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from lampwork.frontend.python.objects import has_ordinary_call
from lampwork.frontend.python.prelude import has_forward_hooks, has_hooks_for_python
from lampwork.frontend.python.source import home_of
from lampwork.hosts.torch.values import is_plain

Function = Callable[..., Any]
_LAYERS = "torch.nn.modules."


def module_call(
    operands: Sequence[Any], general: Function, interpreted_forward: Callable[[], Function]
) -> Function | None:
    """What `general` comes to for operands of these types, if the first is a module.

    Without hooks a call is its `forward`. That of one of torch's own layers, if it has no children,
    reaches none of the user's code, and so means the same in Python as its graph does.
    """
    (module, *args), cls = operands, type(operands[0])
    if not has_ordinary_call(cls) or not isinstance(python := cls.forward, FunctionType):
        return None
    is_torchs = cls.__module__.startswith(_LAYERS) and home_of(python).startswith(_LAYERS)
    if is_torchs and not module._modules and all(map(is_plain, args)):

        def call_layer(layer: Any, /, *args: object, **kwargs: object) -> Any:
            is_changed = cls.forward is not python or "forward" in layer.__dict__ or layer._modules
            if is_changed or has_hooks_for_python(layer) or has_forward_hooks(layer):
                return general(layer, *args, **kwargs)
            return python(layer, *args, **kwargs)

        return call_layer
    forward = interpreted_forward()

    def call(module: object, /, *args: object, **kwargs: object) -> Any:
        has_hooks = has_hooks_for_python(module) or has_forward_hooks(module)
        return (general if has_hooks else forward)(module, *args, **kwargs)

    return call
