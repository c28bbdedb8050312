"""The calls that a subclass of Tensor, or a torch function mode, must see as they were written."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.frontend.python import members
from lampwork.hosts.torch.values import to_operand
from lampwork.ir.graph import Node

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def of_method(node: Node, operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]] | None:
    """The method and its arguments, if the receiver is of a subclass."""
    receiver, *args = members.written_operands(node.method, operands)
    is_subclass = isinstance(receiver, torch.Tensor) and type(receiver) not in _PLAIN
    if is_subclass and node.kind == members.method_kind(node.method):
        return getattr(receiver, node.method), to_operand(args)
    return None


def of_function(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """The function, its arguments and its keywords, given its graph's input for each parameter."""
    spread = [item for x in inputs for item in (x if isinstance(x, list | tuple) else [x])]
    if not torch.overrides.has_torch_function(spread):
        return None
    signature = inspect.signature(function, follow_wrapped=False)
    call = signature.bind_partial()
    call.arguments = dict(zip(signature.parameters, map(to_operand, inputs), strict=True))
    return function, call.args, call.kwargs
