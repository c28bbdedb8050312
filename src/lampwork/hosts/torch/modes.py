"""The modes in which torch's operators mean something else, so that native code must stand back."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

AUTOCAST_DEVICES = ("CPU", "CUDA", "XPU", "IPU", "HPU", "XLA", "MTIA", "PrivateUse1")

is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled
is_inference_mode_enabled: Callable[[], bool] = torch.is_inference_mode_enabled
get_default_dtype: Callable[[], torch.dtype] = torch.get_default_dtype


def _private_test(name: str) -> Callable[[], object]:
    """torch has no public test for these modes. One that cannot be asked about is taken to be
    active, which costs speed and never an answer."""
    test: Callable[[], object] = getattr(torch._C, name, lambda: True)
    return test


_function_mode_count = _private_test("_len_torch_function_stack")
is_any_autocast_on = _private_test("_is_any_autocast_enabled")
_OTHER_MODES = {
    "a torch dispatch mode is active": _private_test("_len_torch_dispatch_stack"),
    "a torch.func transform is active": _private_test("_are_functorch_transforms_active"),
    "torch is tracing": _private_test("_is_tracing"),
}


def _only_chooses_the_cpu() -> bool:
    """`torch.set_default_device("cpu")` and `with torch.device("cpu")` are function modes too."""
    try:
        mode = torch._C._get_function_stack_at(0)
        return type(mode) is torch.utils._device.DeviceContext and mode.device.type == "cpu"
    except AttributeError:
        return False


def active_mode() -> str | None:
    """Why operators do not have their ordinary meaning on this thread, if they do not."""
    return "autocast is on" if is_any_autocast_on() else foreign_mode()


def foreign_mode() -> str | None:
    """Likewise, among the modes that native code cannot follow."""
    for reason, test in _OTHER_MODES.items():
        if test():
            return reason
    count = _function_mode_count()
    if count and not (count == 1 and _only_chooses_the_cpu()):
        return "a torch function mode is active"
    return None


def is_in_forward_mode() -> bool:
    return bool(getattr(forward_ad, "_current_level", 0) >= 0)


def outside_forward_mode(constant: Callable[[object], str]) -> str:
    """The opposite of `is_in_forward_mode()` as Python text, since a guard cannot afford a call."""
    return f"{constant(forward_ad)}._current_level < 0"
