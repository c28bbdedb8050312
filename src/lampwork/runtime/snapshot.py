"""Undoes what a call did to everything that it could reach."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from types import FrameType

import numpy as np

from lampwork.hosts.numpy.foreign import as_array, is_foreign
from lampwork.hosts.torch.loaded import is_torch_loaded, is_torch_tensor
from lampwork.runtime.turns import holding
from lampwork.runtime.weights.ownership import reachable

# Where the standard library's threads block.
_WAITS = ("wait", "join", "_wait_for_tstate_lock", "select", "accept", "readinto", "_recv")


@contextmanager
def undoing_changes(roots: object, with_draws: bool = True) -> Iterator[None]:
    """Afterwards the tensors, containers and objects in `roots` are as they were. So is torch's
    random generator, unless another thread may have drawn from it, whose numbers would repeat."""
    with holding(reachable(roots)), ExitStack() as stack:
        if with_draws and is_torch_loaded():
            from lampwork.hosts.torch.tensors import random_state_restorer

            stack.callback(_if_others_have_waited, _other_frames(), random_state_restorer())
        for value in reachable(roots):
            if (undo := undoer(value)) is not None:
                stack.callback(undo)
        yield


def _other_frames() -> dict[int, FrameType]:
    return {thread: top for thread, top in sys._current_frames().items() if thread != get_ident()}


def _if_others_have_waited(before: dict[int, FrameType], action: Callable[[], None]) -> None:
    """A thread that is still in the same call of one of these has done nothing meanwhile."""
    if before == _other_frames() and all(top.f_code.co_name in _WAITS for top in before.values()):
        action()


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
