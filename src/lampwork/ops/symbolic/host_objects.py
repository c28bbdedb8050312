"""The specialiser's values and verdicts that the runtime names even where nothing is compiled."""

from __future__ import annotations

from collections import namedtuple
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.containers import is_disguised_tuple
from lampwork.ir.expr import next_serial
from lampwork.ir.graph import Node
from lampwork.ops import host_library
from lampwork.ops.torch_size import Size


@dataclass(frozen=True, eq=False, repr=False)
class HostObject:
    """An object, list or dict of the caller's. Only `Caller` may look inside, since it guards."""

    value: Any
    handle: Any = None

    @property
    def kind(self) -> str:
        """Its type as an operator's signature names it, if any does."""
        return "Generator" if host_library.library.is_generator(self.value) else ""

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__}>"


def is_changing(value: object) -> bool:
    """Whether it is a string or a tuple that has changed too often to be shown. It may be passed
    on and have its type tested, but no builtin gets it, and no container of ours holds it."""
    real = value.value if isinstance(value, HostObject) else None
    return isinstance(real, (str, tuple)) and not is_disguised_tuple(real)


@dataclass(frozen=True, eq=False, repr=False)
class Local:
    """An object, list or dict that the program makes. A real one is built only if it leaves."""

    value: Any  # A blank instance of its class, to look methods up on.
    made_by: Node | None
    serial: int = field(default_factory=next_serial)  # When it was made.

    def __repr__(self) -> str:
        return f"<new {type(self.value).__name__}>"


class NeverNative(NotNative):
    """No knowledge of values would make it native, so it is no use unrolling a loop round it."""


class NeedsTorch(NeverNative):
    """The whole graph must run on torch's operators, so it is no use compiling parts of it."""


class TooSmall(NeedsTorch):
    """Part of a graph could be native, but entering native code would cost more than it saves."""


class NeedsProfile(NeverNative):
    """A fallback can be called from native code once the interpreter has seen what it returns."""


class OperatorResults(tuple[Any, ...]):
    """What `x.max(dim)` and the like give. The user gets torch's class of the same name."""

    __slots__ = ()


@cache
def results_class(operator: str, names: tuple[str, ...]) -> Any:
    return type(operator, (namedtuple(operator, names), OperatorResults), {"__slots__": ()})


def record_class(kind: Any) -> Any:
    """Our class for a tuple of this one. torch's own cannot hold symbols."""
    if kind.__module__ == "torch":
        return Size
    return results_class(kind.__name__, kind.__match_args__) if hasattr(kind, "n_fields") else kind
