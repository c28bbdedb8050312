"""Keeps `torch.compile` out of lampwork's own code, at no cost to a call and without importing it.

Dynamo breaks its graph at a call of a hidden function, and leaves alone all that runs under it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TypeVar

from lampwork.hosts.torch.loaded import loaded_torch

Function = TypeVar("Function", bound=Callable[..., object])

_waiting: list[CodeType] = []  # For torch to be loaded.


def hidden_from_dynamo(function: Function) -> Function:
    vars(function)["_torchdynamo_disable"] = True
    _waiting.append(function.__code__)
    tell_dynamo()
    return function


def tell_dynamo() -> None:
    """Torch may have been loaded since the functions were defined."""
    while _waiting and (torch := loaded_torch()):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(_waiting.pop(), frames._FrameExecStrategy(skip, skip))


def traces_its_arguments(function: object) -> bool:
    """Whether it is one of torch's that run Dynamo on the functions that they are given."""
    if not isinstance(function, FunctionType):
        return False
    name = f"{function.__module__}.{function.__name__}"
    is_flex = name == "torch.nn.attention.flex_attention.flex_attention"
    return is_flex or name.startswith("torch._higher_order_ops.")
