"""Undoes what a call did to everything that it could reach."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from lampwork.hosts.torch.values import is_tensor
from lampwork.runtime.weights.ownership import reachable


@contextmanager
def undoing_changes(roots: object) -> Iterator[None]:
    """Afterwards the tensors, containers and objects in `roots` are as they were, and so is
    torch's random generator."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        for value in reachable(roots):
            if (undo := undoer(value)) is not None:
                stack.callback(undo)
        yield


def undoer(value: Any) -> Callable[[], None] | None:
    """A function that gives a tensor, list or dict its present contents again."""
    if isinstance(value, list):
        return partial(value.__setitem__, slice(None), list(value))
    if isinstance(value, dict):
        return partial(_refill, value, dict(value))
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if is_tensor(value) and value.layout is sys.modules["torch"].strided and not value.is_meta:
        if value.is_quantized or value.is_nested:
            return partial(value.data.copy_, value.detach().clone())
        version = 0 if value.is_inference() else value._version
        return partial(_restore, value, value.data, value.detach().clone(), version)
    return None


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    if list(mapping) != list(items):
        mapping.clear()
    mapping.update(items)


def _restore(tensor: Any, place: Any, saved: Any, version: int) -> None:
    torch = sys.modules["torch"]
    if not tensor.is_set_to(place) and tensor.numel():
        tensor.data = place
    # Batch norm changes its statistics and leaves their version as it was.
    if tensor.is_inference() or tensor._version != version or not torch.equal(tensor, saved):
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            tensor.data[distinct] = saved[distinct]
        if not tensor.is_inference():
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
