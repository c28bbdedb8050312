"""Which Python values may be fixed when compiling."""

from __future__ import annotations

from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType

from lampwork.frontend.lowering.function import Function
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.loaded import is_operator
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.ir.dtypes import Device
from lampwork.ir.types import TensorType
from lampwork.ops.symbolic.closures import Closure

_IDENTIFIED = (
    FunctionType,
    BuiltinFunctionType,
    MethodDescriptorType,
    type,
    ModuleType,
    Function,
    Closure,
)
_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), type(...), Enum, Device)


def is_identified(value: object) -> bool:
    """Whether calling `value` depends on which object it is, and not only on its type."""
    return isinstance(value, _IDENTIFIED) or is_operator(value) or is_torchscript(value)


def is_closure(value: object) -> bool:
    """Whether it is a function that may hold data, and that its module does not keep."""
    if not isinstance(value, FunctionType) or value.__globals__.get(value.__name__) is value:
        return False
    return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__)


def is_definition(value: object) -> bool:
    """Whether a global that holds `value` is taken to hold it for good."""
    is_type = type(value).__module__ == "typing" or isinstance(value, TensorType)
    return is_type or is_identified(value)


def is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(is_immutable(item) or is_definition(item) for item in value)
    return isinstance(from_torch(value), _IMMUTABLE)
