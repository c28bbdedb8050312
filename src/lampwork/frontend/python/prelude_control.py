"""Torch's operators for control flow, restated as Python's own branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[..., Any]


def cond(pred: Any, true_fn: Body, false_fn: Body, operands: Sequence[Any] = ()) -> Any:
    """By a tensor's verdict, what only the other side reads gets a gradient of zeros, not None."""
    if not isinstance(pred, torch.Tensor):
        return true_fn(*operands) if pred else false_fn(*operands)
    return tied_to(either_side(pred, true_fn, false_fn, tuple(operands)), operands)


def either_side(pred: torch.Tensor, true_fn: Body, false_fn: Body, operands: Sequence[Any]) -> Any:
    """`calls.py` lowers this, with a mark that does the same for captured tensors."""
    raise NotImplementedError


def tied_to(result: Any, operands: Sequence[Any]) -> Any:
    """The same values, with a history that gives each operand zeros."""
    if not torch.is_grad_enabled():
        return result
    for x in leaves(operands):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            result = less(result, x[None][:0].sum())
    return result


def less(value: Any, zero: torch.Tensor) -> Any:
    if isinstance(value, torch.Tensor):
        return value - zero.to(value.dtype) if value.is_floating_point() else value
    if isinstance(value, dict):
        return {key: less(item, zero) for key, item in value.items()}
    if isinstance(value, list):
        return [less(item, zero) for item in value]
    is_plain = isinstance(value, tuple) and not hasattr(value, "_fields")
    return tuple([less(item, zero) for item in value]) if is_plain else value


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return leaves(list(value.values()))
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copied(item) for item in value]
    is_plain = isinstance(value, tuple) and not hasattr(value, "_fields")
    return tuple([copied(item) for item in value]) if is_plain else value


def while_loop(
    cond_fn: Body, body_fn: Body, carried_inputs: Sequence[Any], shared: Sequence[Any] = ()
) -> tuple[Any, ...]:
    """Its results are new tensors even if it takes no step."""
    carried = copied(tuple(carried_inputs))
    while cond_fn(*carried, *shared):
        carried = tuple(body_fn(*carried, *shared))
    return tuple(carried)
