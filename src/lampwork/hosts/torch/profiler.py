"""Shows each native call in `torch.profiler`, at the cost of one attribute while that is off."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from lampwork.hosts.torch.loaded import loaded_torch

FLAG = "_is_profiler_enabled"


class _Profiler:
    """Has the variables of torch's profiler as its attributes, once there is a torch."""

    _is_profiler_enabled = False

    def __reduce__(self) -> str:
        return "PROFILER"


PROFILER = _Profiler()


def watch_profiler() -> None:
    """Torch may have been loaded since this was last called."""
    if module := sys.modules.get("torch.autograd.profiler"):
        PROFILER.__dict__ = vars(module)


def recorded(name: str, call: Callable[..., Any], *args: object) -> Any:
    torch: Any = loaded_torch()
    with torch.profiler.record_function(f"lampwork::{name}"):
        return call(*args)
