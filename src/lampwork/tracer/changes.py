"""Takes back what a run did to tensors and lists, since tracing is not a call of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch

from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.torchscript import twin_of
from lampwork.hosts.torch import tracing as host
from lampwork.ir.containers import parts
from lampwork.ops.builtins.objects import ArchiveObject
from lampwork.runtime.snapshot import undoer
from lampwork.runtime.weights.ownership import reachable
from lampwork.tracer.preconditions import is_same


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
        live = [(twin, name, getattr(twin, name)) for twin, name in _torchscript_state(roots)]
        for attribute in live:
            self.callback(setattr, *attribute)
        held = list(_reachable_through_compiled([roots, [value for *_, value in live]]))
        for part in held:
            if id(part) not in self._watched:
                self._watched[id(part)] = part
                self.save(part)
        before = list(map(_state, held))

        def has_changed() -> bool:
            if any(not _same(old, _state(part)) for old, part in zip(before, held, strict=True)):
                return True
            # Each read of a live list gives a new copy, which the callee cannot have changed.
            assignable = (each for each in live if not isinstance(each[2], list | dict))
            return not all(is_same(getattr(twin, name), old) for twin, name, old in assignable)

        return has_changed


def _torchscript_state(roots: object) -> Iterator[tuple[ArchiveObject, str]]:
    """The attributes of live TorchScript modules, which only their twins can list."""
    pending: list[object] = [
        twin_of(part) for part in parts(roots) if host.has_torchscript_state(part)
    ]
    while pending:
        twin = pending.pop()
        if isinstance(twin, Function):  # A method's graph has its module as a constant.
            pending += (node.attributes.get("value") for node in twin.graph.nodes())
        elif isinstance(twin, ArchiveObject):
            yield from ((twin, name) for name in twin.__live_data__)
            pending += vars(twin).values()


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
