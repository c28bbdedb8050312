"""Which parts of a frozen or loaded module may be treated as constants."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lampwork.frontend.constants import is_identified, is_immutable
from lampwork.frontend.function import COMPILING, Compiled
from lampwork.runtime.torch_values import is_tensor


def reachable(root: object, into_objects: bool = True) -> Iterator[Any]:
    """Each tensor, container and object that `root` holds, once."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or is_immutable(value) or is_identified(value):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, (list, tuple)):
            pending += value
        elif not is_tensor(value):
            if not into_objects or isinstance(value, Compiled):
                continue
            pending.append(getattr(value, "__dict__", None))
        yield value


def _memory(value: Any) -> object:
    """What two values have in common if a change to one can change the other."""
    if isinstance(value, np.ndarray):
        while getattr(value, "base", None) is not None:
            value = value.base
    elif is_tensor(value) and sys.modules["torch"]._C._has_storage(value):
        return ("storage", value.untyped_storage().data_ptr())
    return id(value)


class PrivateWeights:
    """The state of a module that nobody else can reach, until part of it is handed out.

    Each of its `watchers` is called once, when something that was constant stops being so.
    """

    def __init__(self, root: object) -> None:
        self.root = root
        self.watchers: dict[Callable[[], None], None] = {}
        self.prepared: dict[object, list[np.ndarray]] = {}  # Folded and packed weights.
        self._private = {_memory(value): value for value in reachable(root)}
        self._assigned: set[tuple[int, str]] = set()

    def holds(self, value: object) -> bool:
        return _memory(value) in self._private

    def is_fixed(self, owner: object, name: str) -> bool:
        on_class = name not in getattr(owner, "__dict__", ()) and hasattr(type(owner), name)
        return (
            self.holds(owner)
            and (id(owner), name) not in self._assigned
            and (not on_class or name == "__dict__" or hasattr(owner, "__methods__"))
        )

    def hand_out(self, value: object, into_objects: bool = True) -> bool:
        """`value`, and all that it holds, is about to reach code that may change it.

        Says whether any of it was private until now.
        """
        lost = self._private.keys() & map(_memory, reachable(value, into_objects))
        if lost:
            with self._changing():
                for memory in lost:
                    self._private.pop(memory, None)
        return bool(lost)

    def note_write(self, owner: object, name: str) -> None:
        """An attribute is about to be assigned."""
        if self.holds(owner) and (id(owner), name) not in self._assigned:
            with self._changing():
                self._assigned.add((id(owner), name))
                self.hand_out(getattr(owner, name, None))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Under the lock, so that no code is being compiled on what was true before."""
        with COMPILING:
            yield
            self.prepared.clear()
            while self.watchers:
                self.watchers.popitem()[0]()
