"""The private parts of torch that the tracer needs, spelled so that they hold from torch 2.9 on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lampwork.hosts.torch.schemas import packet

_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")

# The owner and the name of the function through which every change of the grad mode goes.
GRAD_SWITCH = (torch._C, "_set_grad_enabled")
ANY_AUTOCAST_TEST = (torch._C, "_is_any_autocast_enabled")
TORCHSCRIPT_CALLEES = (torch.ScriptFunction, torch.ScriptMethod, torch.jit.ScriptModule)


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds.


def without_dispatch_modes() -> AbstractContextManager[object]:
    manager: AbstractContextManager[object] = torch._C._DisableTorchDispatch()
    return manager


@contextmanager
def with_only_dispatch_mode(mode: DispatchMode) -> Iterator[None]:
    """It holds even inside `without_dispatch_modes`."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.Python, False),
        exclude(keys.PythonTLSSnapshot, False),
        _disable_current_modes(),
        mode,
    ):
        yield


def without_function_modes() -> AbstractContextManager[object]:
    manager: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return manager


def autocast_settings(manager: torch.autocast) -> tuple[str, torch.dtype, bool, bool]:
    return manager.device, manager.fast_dtype, bool(manager._enabled), manager._cache_enabled


def is_autocast_on() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with without_function_modes():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return int(tensor._version)


def global_hook_tables() -> list[dict[int, object]]:
    """Where the hooks are kept that apply to the calls of every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def has_torchscript_state(value: object) -> bool:
    return isinstance(value, (torch.ScriptMethod, torch.jit.ScriptModule))


def has_tag(kind: str, tag: torch.Tag) -> bool:
    """Whether any overload of the operator has it."""
    overloads = packet(kind)
    names = overloads.overloads() if overloads else ()
    return any(tag in getattr(overloads, name).tags for name in names)


def name_of_overload(overload: torch._ops.OpOverload) -> str:
    return str(overload._schema.name)


@contextmanager
def skipping_override_check(function: FunctionType) -> Iterator[None]:
    """Inside, `function` runs its own body, where it would have handed the call to a mode.

    `torch.overrides.redispatch_function` does this, but only recent releases have it.
    """
    namespaces = (function.__globals__, vars(torch.nn.functional), vars(torch.overrides))
    checks = [
        (space, name, space[name])
        for space in namespaces
        for name in _OVERRIDE_CHECKS
        if name in space
    ]
    thread = threading.get_ident()

    def restore() -> None:
        for space, name, check in checks:
            space[name] = check

    def passing_once(check: Callable[..., bool]) -> Callable[..., bool]:
        def stand_in(*args: object) -> bool:
            if threading.get_ident() != thread:
                return check(*args)
            restore()
            return False

        return stand_in

    try:
        for space, name, check in checks:
            space[name] = passing_once(check)
        yield
    finally:
        restore()
