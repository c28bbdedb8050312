"""Live TorchScript objects. They are asked for their archives and their attributes, and no more."""

from __future__ import annotations

from typing import Any, Protocol

from lampwork.hosts.torch.loaded import loaded_torch


class Handle(Protocol):
    """The C++ side of a module. Two handles of one module have one hash."""

    def getattr(self, name: str, /) -> object: ...

    def setattr(self, name: str, value: object, /) -> None: ...

    def save_to_buffer(self) -> bytes: ...


def is_torchscript(value: object) -> bool:
    """Whether it is a scripted or traced function, method or module."""
    torch = loaded_torch()
    if torch is None:
        return False
    return isinstance(value, (torch.ScriptFunction, torch.ScriptMethod, torch.jit.ScriptModule))


def handle_and_method(live: object) -> tuple[Handle, str | None]:
    """What has the archive, and the method of it that `live` is, or None for a module.

    A function is saved as the `forward` of a module that has no attributes to ask for.
    """
    if type(live).__name__ == "ScriptMethod":
        return live.owner, live.name  # type: ignore[attr-defined]
    if type(live).__name__ == "ScriptFunction":
        return live, "forward"  # type: ignore[return-value]
    return live._c, None  # type: ignore[attr-defined]


def defaults_of(function: Any) -> dict[int, object]:
    """The default values of a function or a method, by position counted from the end."""
    arguments = function.schema.arguments
    numbered = enumerate(arguments, -len(arguments))
    return {n: argument.default_value for n, argument in numbered if argument.has_default_value()}


def private_builtins() -> tuple[object, object]:
    """`_infer_size` and `_unwrap_optional`, which code that was written for TorchScript calls."""
    import torch

    return torch._C._infer_size, torch.jit._unwrap_optional


def hook_count(live: object) -> int:
    """How many forward hooks Python runs round a module, those that were compiled included."""
    return sum(len(getattr(live, table, ())) for table in ("_forward_hooks", "_forward_pre_hooks"))
