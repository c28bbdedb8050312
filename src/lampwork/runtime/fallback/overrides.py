"""The calls that a subclass of Tensor, or a torch function mode, must see as they were written."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lampwork.frontend.python import members
from lampwork.hosts.torch.tensors import is_of_subclass, is_overridden
from lampwork.hosts.torch.values import to_operand
from lampwork.ir.graph import Node


def of_method(
    node: Node, operands: Sequence[object]
) -> tuple[Callable[..., Any], list[Any]] | None:
    """The method and its arguments, if the receiver is of a subclass."""
    receiver, *args = members.written_operands(node.method, operands)
    if is_of_subclass(receiver) and node.kind == members.method_kind(node.method):
        return getattr(receiver, node.method), to_operand(args)
    return None


def of_function(function: Callable[..., Any], inputs: Sequence[object]) -> Any:
    """The function, its arguments and its keywords, given its graph's input for each parameter."""
    if not _holds_overridden(inputs):
        return None
    signature = inspect.signature(function, follow_wrapped=False)
    call = signature.bind_partial()
    call.arguments = dict(zip(signature.parameters, map(to_operand, inputs), strict=True))
    return function, call.args, call.kwargs


def _holds_overridden(inputs: Sequence[object]) -> bool:
    return is_overridden([y for x in inputs for y in (x if isinstance(x, list | tuple) else [x])])


def override_test(inputs: Sequence[object]) -> Callable[[Any], bool]:
    """A test of whether `of_function` has anything to do, for inputs of these types."""
    return _holds_overridden if any(isinstance(x, list | tuple) for x in inputs) else is_overridden
