"""Undoes what a call did to everything that it could reach."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from lampwork.hosts.numpy.foreign import as_array, is_foreign
from lampwork.hosts.torch.loaded import is_torch_loaded, is_torch_tensor
from lampwork.runtime.turns import holding
from lampwork.runtime.weights.ownership import reachable


@contextmanager
def undoing_changes(roots: object) -> Iterator[None]:
    """Afterwards the tensors, containers and objects in `roots` are as they were, and so is
    torch's random generator."""
    with holding(reachable(roots)), ExitStack() as stack:
        if is_torch_loaded():
            from lampwork.hosts.torch.tensors import random_state_restorer

            stack.callback(random_state_restorer())
        for value in reachable(roots):
            if (undo := undoer(value)) is not None:
                stack.callback(undo)
        yield


def undoer(value: object) -> Callable[[], None] | None:
    """A function that gives a tensor, list or dict its present contents again."""
    if isinstance(value, list):
        return partial(value.__setitem__, slice(None), list(value))
    if isinstance(value, dict):
        return partial(_refill, value, dict(value))
    if is_foreign(value):
        return undoer(as_array(value))
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if is_torch_tensor(value):
        from lampwork.hosts.torch.tensors import restorer

        return restorer(value)
    return None


def _refill(mapping: dict[object, object], items: dict[object, object]) -> None:
    if list(mapping) != list(items):
        mapping.clear()
    mapping.update(items)
