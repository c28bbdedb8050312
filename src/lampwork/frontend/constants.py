"""Which Python values may be fixed when compiling."""

from __future__ import annotations

from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType

from lampwork.frontend.lowering.function import Function
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.ir.dtypes import Device
from lampwork.ir.types import TensorType

_IDENTIFIED = (FunctionType, BuiltinFunctionType, MethodDescriptorType, type, ModuleType, Function)
_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), type(...), Enum, Device)


def is_identified(value: object) -> bool:
    """Whether calling `value` depends on which object it is, and not only on its type."""
    is_operator = type(value).__module__ == "torch._ops"
    return isinstance(value, _IDENTIFIED) or is_operator or is_torchscript(value)


def is_definition(value: object) -> bool:
    """Whether a global that holds `value` is taken to hold it for good."""
    is_type = type(value).__module__ == "typing" or isinstance(value, TensorType)
    return is_type or is_identified(value)


def is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(is_immutable(item) or is_definition(item) for item in value)
    return isinstance(from_torch(value), _IMMUTABLE)
