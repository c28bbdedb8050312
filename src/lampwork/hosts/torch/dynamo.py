"""Keeps `torch.compile` out of lampwork's own code, at no cost to a call and without importing it.

Dynamo breaks its graph at a call of a hidden function, and leaves alone all that runs under it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import TypeVar

from lampwork.errors import NotNative, Source
from lampwork.hosts.torch.loaded import is_module, loaded_torch
from lampwork.ir.graph import Node

Function = TypeVar("Function", bound=Callable[..., object])

_ORIGINAL = "_torchdynamo_orig_callable"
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


def is_compiled_by_dynamo(function: object) -> bool:
    """Whether `torch.compile` gave it, or it is a module whose `compile` method has been called."""
    if is_module(function):
        is_wrapper = type(function).__module__.startswith("torch._dynamo.")
        return is_wrapper or vars(function).get("_compiled_call_impl") is not None
    return isinstance(function, FunctionType | MethodType) and hasattr(function, _ORIGINAL)


def state_behind(compiled: object) -> object:
    """The object whose method it is, if there is one."""
    if is_module(compiled):
        return compiled
    original = getattr(compiled, _ORIGINAL)
    return getattr(compiled, "__self__", getattr(original, "__self__", original))


def graph_break(module: object) -> NotNative | None:
    """Why Dynamo has ended this graph and left what follows to Python, if it has."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if not (reason and reason.graph_break):
        return None
    source = None
    for frame in reason.user_stack:
        source = Source(frame.filename, frame.lineno, frame.name, frame.line or "", caller=source)
    refusal = NotNative(reason.reason.partition("\n")[0])
    refusal.blame(Node("a graph break", source=source), source)
    return refusal


def traces_its_arguments(function: object) -> bool:
    """Whether it is one of torch's that run Dynamo on the functions that they are given."""
    if not isinstance(function, FunctionType):
        return False
    name = f"{function.__module__}.{function.__name__}"
    is_flex = name == "torch.nn.attention.flex_attention.flex_attention"
    return is_flex or name.startswith("torch._higher_order_ops.")
