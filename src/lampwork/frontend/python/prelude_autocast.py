"""`torch.autocast`, restated so that its block is two nodes of the graph."""

from __future__ import annotations

from typing import Any

import torch

from lampwork.hosts.torch.autocast import enter_block, leave_block
from lampwork.hosts.torch.modes import is_any_autocast_on


def initialise(
    self: Any, device_type: Any, dtype: Any = None, enabled: Any = True, cache_enabled: Any = None
) -> None:
    """torch judges these when the block is entered, if they are not the usual ones."""
    self.device = device_type
    self.fast_dtype = torch.get_autocast_dtype(device_type) if dtype is None else dtype
    self._enabled = enabled
    self._cache_enabled = True if cache_enabled is None else cache_enabled


def enter(self: Any) -> Any:
    enter_block(self.device, self.fast_dtype, self._enabled, self._cache_enabled)
    return self


def leave(self: Any, exc_type: Any, exc_val: Any, exc_tb: Any) -> bool:
    leave_block(None)
    return False


def on_cpu(enabled: Any = True, dtype: Any = torch.bfloat16, cache_enabled: Any = True) -> Any:
    return torch.autocast("cpu", dtype, enabled, cache_enabled)


def on_cuda(enabled: Any = True, dtype: Any = torch.float16, cache_enabled: Any = True) -> Any:
    return torch.autocast("cuda", dtype, enabled, cache_enabled)


def is_enabled_on_cpu() -> Any:
    return torch.is_autocast_enabled("cpu")


def is_enabled_anywhere() -> Any:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def dtype_on_cpu() -> Any:
    return torch.get_autocast_dtype("cpu")


def dtype_on_cuda() -> Any:
    return torch.get_autocast_dtype("cuda")


CLASSES = (torch.autocast, torch.cpu.amp.autocast, torch.cuda.amp.autocast)
RESTATED: dict[Any, Any] = {
    torch.autocast.__init__: initialise,
    **{cls.__enter__: enter for cls in CLASSES},
    **{cls.__exit__: leave for cls in CLASSES},
    torch.cpu.amp.autocast: on_cpu,
    torch.cuda.amp.autocast: on_cuda,
    torch.is_autocast_cpu_enabled: is_enabled_on_cpu,
    is_any_autocast_on: is_enabled_anywhere,
    torch.get_autocast_cpu_dtype: dtype_on_cpu,
    torch.get_autocast_gpu_dtype: dtype_on_cuda,
}
