"""Takes back what a run did to tensors and lists, since tracing is not a call of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch

from lampwork.frontend.lowering.function import Compiled
from lampwork.hosts.torch import tracing as host
from lampwork.runtime.snapshot import undoer
from lampwork.runtime.weights.ownership import reachable


class Changes(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._watched: dict[int, object] = {}

    def save(self, value: object) -> None:
        """Keep the contents of a tensor, list or dict."""
        if isinstance(value, torch.Tensor) and not value.requires_grad:
            self.callback(_drop_history, host.base_of(value))
        if undo := undoer(value):
            self.callback(undo)

    def watch(self, roots: object) -> Callable[[], bool]:
        """Save all that `roots` holds. The function tells whether any of it has since changed."""
        parts = list(_reachable_through_compiled(roots))
        for part in parts:
            if id(part) not in self._watched:
                self._watched[id(part)] = part
                self.save(part)
        before = list(map(_state, parts))
        return lambda: any(not _same(old, _state(p)) for old, p in zip(before, parts, strict=True))


def _reachable_through_compiled(roots: object) -> Iterator[object]:
    pending, seen = [roots], set()
    while pending:
        for part in reachable(pending.pop()):
            yield part
            items = part.values() if isinstance(part, dict) else part
            for item in items if isinstance(part, (list, tuple, dict)) else ():
                if isinstance(item, Compiled) and id(item) not in seen:
                    seen.add(id(item))
                    pending.append([vars(item).get("_lampwork_receiver")])


def _state(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_inference() else host.version_of(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, list) else None


def _same(old: object, new: object) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return list(map(id, old)) == list(map(id, new))
    return bool(torch.equal(old, new) if isinstance(old, torch.Tensor) else old == new)


def _drop_history(tensor: torch.Tensor) -> None:
    if tensor.grad_fn is not None:
        tensor.detach_()
