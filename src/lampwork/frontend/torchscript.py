"""Calls on live TorchScript, which are compiled in as an archive's code is.

Archives are read by a layer above this one, so the API says here how to get the *twin* of a live
object: a function, or for a module an object of a file's class that has the live one's attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import Function
from lampwork.hosts.torch.loaded import is_module
from lampwork.hosts.torch.torchscript import hook_count
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.objects import ArchiveObject

# Before the name of a method of a file's object, it says that the caller is Python's code.
FROM_PYTHON = "from_python."

Twin = Function | ArchiveObject

_readers: list[Callable[[object], Twin | None]] = []


def read_with(reader: Callable[[object], Twin | None]) -> None:
    """`reader` gives None for an object that has to run in TorchScript."""
    _readers[:] = [reader]


def twin_of(live: object) -> Twin | None:
    return _readers[0](live) if _readers else None


def call(
    builder: Builder, live: object, name: str, args: Sequence[Value], named: Keywords
) -> Value | None:
    """None where it is called as any Python object is. A module then comes to its `forward`."""
    twin = twin_of(live)
    if isinstance(twin, ArchiveObject) and name in twin.__live_methods__:
        return builder.call_method(builder.constant(twin), FROM_PYTHON + name, *args, named=named)
    if isinstance(twin, ArchiveObject) and name == "__hasattr__":
        members = builder.constant(frozenset({*twin.__live_data__, *twin.__live_methods__}))
        return builder.choose(
            builder.operator("aten::__contains__", members, *args),
            lambda: builder.constant(True),
            lambda: builder.emit(Kind.PYTHON_OP, builder.constant(live), *args, function=hasattr),
        )
    if name != "__call__" or (is_module(live) and not hook_count(live)):
        return None
    if isinstance(twin, Function):
        return twin.call(builder, args, named)
    return builder.emit(Kind.PYTHON_OP, *args, named=named, function=live)


def attribute(builder: Builder, live: object, this: Value, name: str) -> Value | None:
    """Data is read through the twin, which knows what the compiled code has assigned so far."""
    if not isinstance(twin := twin_of(live), ArchiveObject):
        return None
    if name in twin.__live_methods__:
        return builder.bound_method(this, name)
    is_data = name in twin.__live_data__
    return builder.get_attribute(builder.constant(twin), name) if is_data else None
