"""Which Python values may be fixed when compiling, and torch's dtypes and devices as ours."""

from __future__ import annotations

import sys
from enum import Enum
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from lampwork.frontend.function import Function
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.types import TensorType

_IDENTIFIED = (FunctionType, BuiltinFunctionType, MethodDescriptorType, type, ModuleType, Function)
_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), type(...), Enum, Device)


def is_identified(value: object) -> bool:
    """Whether calling `value` depends on which object it is, and not only on its type."""
    return isinstance(value, _IDENTIFIED) or type(value).__module__ == "torch._ops"


def is_definition(value: object) -> bool:
    """Whether a global that holds `value` is taken to hold it for good."""
    is_type = type(value).__module__ == "typing" or isinstance(value, TensorType)
    return is_type or is_identified(value)


def is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(is_immutable(item) or is_definition(item) for item in value)
    return isinstance(from_torch(value), _IMMUTABLE)


def from_torch(value: Any) -> Any:
    """Our dtype, device, layout or memory format for torch's. Anything else is left as it is."""
    kind = type(value)
    if kind.__module__ != "torch":
        return value
    if kind.__name__ == "device":
        return Device(value.type, value.index)
    return _our_enums().get(value, value) if kind.__name__ in _ENUMS else value


def constant_form(value: object) -> object:
    if isinstance(value, tuple | frozenset) and type(value) in (tuple, frozenset):
        return type(value)(map(constant_form, value))
    return from_torch(value)


_ENUMS: dict[str, type[Enum]] = {"dtype": DType, "layout": Layout, "memory_format": MemoryFormat}


@cache
def _our_enums() -> dict[object, Enum]:
    torch = sys.modules["torch"]
    members = (member for kind in _ENUMS.values() for member in kind if member is not DType.INDEX)
    return {getattr(torch, member.name.lower()): member for member in members}
