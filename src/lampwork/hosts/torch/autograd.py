"""What joining torch's autograd needs that torch does not make public."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

# It goes up with each change in place.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
# Whether the backward that is running was asked to retain the graph.
is_graph_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# Whether it goes to every leaf, and so was not asked for the gradient by any particular tensor.
is_whole_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def versions_of(values: Sequence[object]) -> list[int]:
    """With zero for whatever has no version."""
    return [
        x._version if isinstance(x, torch.Tensor) and not x.is_inference() else 0 for x in values
    ]


def is_plain_leaf(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is None and not tensor._backward_hooks


def plain_leaf_test(name: str) -> str:
    """`is_plain_leaf` as Python text, since a guard cannot afford a call."""
    return f"({name}.grad_fn is None and not {name}._backward_hooks)"


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without what it adds for `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def on_hook(
    function: type[torch.autograd.Function], note: Callable[[Any, int, Sized], None]
) -> None:
    """When an output gets its first hook, call `note` with the context, the output's position, and
    the collection that holds its hooks from then on."""
    node = function._backward_cls
    register = node._register_hook_dict

    def note_and_register(context: object, output: torch.Tensor) -> None:
        note(context, output.output_nr, output._backward_hooks)
        register(context, output)

    node._register_hook_dict = note_and_register


def hooks_of(tensor: torch.Tensor) -> Sized:
    """The collection that will hold the hooks that it is given."""
    tensor.register_hook(id).remove()
    hooks: Sized = tensor._backward_hooks
    return hooks


def is_transformed(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether they are under `torch.func`, or under the older vmap that `torch.autograd` uses."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    is_active: bool = torch._C._are_functorch_transforms_active()
    return is_active or any(x is not None and is_batched(x) for x in tensors)


def outside_transforms() -> AbstractContextManager[object]:
    manager: AbstractContextManager[object] = temporarily_clear_interpreter_stack()
    return manager
