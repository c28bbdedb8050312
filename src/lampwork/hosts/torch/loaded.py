"""Questions about torch that can be asked without importing it.

While torch is not loaded, none of its objects or settings can exist.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ops.host_library import HostLibrary
from lampwork.ops.torch_size import Size

if TYPE_CHECKING:
    import torch

TorchTensor: TypeAlias = "torch.Tensor"
HostTensor: TypeAlias = "np.ndarray | torch.Tensor"

# What is to be done if it is lampwork that imports torch, and not the user.
after_loading_torch: set[Callable[[], None]] = set()


def loaded_torch() -> ModuleType | None:
    return sys.modules.get("torch")


def is_torch_loaded() -> bool:
    return sys.modules.get("torch") is not None


def load_torch() -> bool:
    """Import torch if it is installed, and say whether it is."""
    was_loaded = is_torch_loaded()
    with suppress(ImportError):
        import_module("torch")
    while after_loading_torch and is_torch_loaded() and not was_loaded:
        after_loading_torch.pop()()
    return is_torch_loaded()


def is_torch_tensor(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


def is_parameter(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.nn.Parameter)


def is_module(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.nn.Module)


def assigns_ordinarily(cls: type) -> bool:
    """Whether a class sets attributes as any object does, or as any module does."""
    torch = loaded_torch()
    return cls.__setattr__ in (object.__setattr__, torch and torch.nn.Module.__setattr__)


def is_grad_enabled() -> bool:
    torch = loaded_torch()
    return torch is not None and bool(torch.is_grad_enabled())


def set_grad_enabled(mode: bool) -> None:
    if torch := loaded_torch():
        torch.set_grad_enabled(mode)


def with_gradients() -> AbstractContextManager[object]:
    torch = loaded_torch()
    return torch.enable_grad() if torch else nullcontext()


def without_gradients() -> AbstractContextManager[object]:
    torch = loaded_torch()
    return torch.no_grad() if torch else nullcontext()


def torch_settings() -> tuple[str, str] | None:
    """What of torch's shapes compiled code, for the keys of the disk cache."""
    torch = loaded_torch()
    return (str(torch.__version__), str(torch.get_default_dtype())) if torch else None


def default_dtype() -> DType:
    if not (torch := loaded_torch()):
        return DType.FLOAT32
    return DType[str(torch.get_default_dtype()).removeprefix("torch.").upper()]


def is_operator(value: object) -> bool:
    """Whether it is one of `torch.ops`, a namespace of them, or what `custom_op` gives."""
    return type(value).__module__ in ("torch._ops", "torch._library.custom_ops")


def is_tensor_metaclass(cls: type) -> bool:
    """Whether it is the class of `torch.Tensor`, or of `nn.Parameter`."""
    return cls.__module__ in ("torch._C", "torch.nn.parameter")


def is_exported_program(value: object) -> bool:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(value, export.ExportedProgram)


class TorchLibrary(HostLibrary):
    def tensor_classes(self) -> tuple[type, ...]:
        torch = loaded_torch()
        return (torch.Tensor,) if torch else ()

    def our_classes(self, cls: object) -> type | tuple[type, ...] | None:
        if not (torch := loaded_torch()):
            return None
        ours: dict[object, type | tuple[type, ...]] = {
            torch.dtype: DType,
            torch.device: Device,
            torch.layout: Layout,
            torch.memory_format: MemoryFormat,
            torch.Size: (Size, torch.Size),
        }
        return ours.get(cls)

    def is_generator(self, value: object) -> bool:
        torch = loaded_torch()
        return torch is not None and type(value) is torch.Generator

    def linear_algebra_error(self) -> type[Exception]:
        torch = loaded_torch()
        return torch.linalg.LinAlgError if torch else RuntimeError
