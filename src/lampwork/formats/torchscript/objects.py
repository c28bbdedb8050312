"""Makes the instances of an archive's classes, whichever encoding their state comes in."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

from lampwork.formats.classes import ArchiveModule
from lampwork.formats.tensors import Storage, Tensors
from lampwork.formats.torchscript.code import Code
from lampwork.ir.containers import children
from lampwork.ops.builtins.objects import ArchiveObject, is_special
from lampwork.ops.quantized_packing import FROM_STATE

if TYPE_CHECKING:
    from lampwork.runtime.fallback.bounded import Bounded


@dataclass(frozen=True)
class _Unpacked:
    """One of torch's packed layers, whose state is still to come."""

    name: str


class Objects:
    def __init__(self, code: Code, tensors: Tensors) -> None:
        self.code, self.tensors = code, tensors

    @cached_property
    def _interpreter(self) -> Bounded:
        from lampwork.runtime.fallback.bounded import Bounded

        return Bounded()

    def named_class(self, name: str) -> type:
        if not name.startswith("__torch__."):
            raise ValueError(f"it names the Python object {name}, and a model may run no Python")
        return self.code.find_class(name)

    def blank(self, name: str) -> object:
        """An instance that is yet to be restored."""
        if name in FROM_STATE:
            return _Unpacked(name)
        return object.__new__(self.named_class(name))

    def member(self, enum: str, value: object) -> object:
        if not issubclass(cls := self.named_class(enum), Enum):
            raise ValueError(f"{enum} is not an enum")
        return cls(value)

    def restore(self, instance: object, state: object) -> object:
        """`state` is what its `__setstate__` takes, or if it has none, its attributes."""
        if isinstance(instance, _Unpacked) and isinstance(state, tuple):
            return FROM_STATE[instance.name](*state)
        if not isinstance(instance, ArchiveObject) or isinstance(instance, Enum | tuple):
            raise ValueError("state is given to something that is not an object")
        if "__setstate__" in instance.__methods__:
            self._interpreter.call_method(instance, "__setstate__", [state], {})
        elif isinstance(state, dict) and all(type(name) is str for name in state):
            # Old files hold the likes of `__constants__`, which no code may read.
            vars(instance).update((name, x) for name, x in state.items() if not is_special(name))
        else:
            raise ValueError("an object's attributes are malformed")
        if isinstance(instance, ArchiveModule):
            vars(instance).setdefault("training", True)
            for name in instance.__parameters__:
                self.tensors.mark_as_parameter(vars(instance).get(name))
        return instance


def parts_of(value: object) -> Collection[object]:
    if isinstance(value, Storage):
        raise ValueError("a storage is used as a value")
    if isinstance(value, _Unpacked):
        raise ValueError("a packed layer has no state")
    is_object = isinstance(value, ArchiveObject) and not isinstance(value, Enum | tuple)
    return vars(value).values() if is_object else children(value)
