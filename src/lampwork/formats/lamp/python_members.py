"""What a Python object or class holds that a file must hold too."""

from __future__ import annotations

import dataclasses
import functools
from argparse import Namespace
from contextlib import nullcontext
from enum import Enum, Flag
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from lampwork.frontend.python import prelude, prelude_autocast
from lampwork.frontend.python.objects import MISSING, class_member
from lampwork.frontend.python.source import Origin, function_origin, origin_of
from lampwork.hosts.torch import storages
from lampwork.ir.dtypes import DType
from lampwork.ops.builtins.objects import is_special

_OPEN_CLASSES = (Namespace, nullcontext, *prelude_autocast.CLASSES)


def hooks_of(module: torch.nn.Module) -> str:
    if module._backward_hooks or module._backward_pre_hooks or prelude.has_hooks_for_python(module):
        return "others"
    return "forward" if prelude.has_forward_hooks(module) else ""


def operator_method(cls: type, name: str) -> object:
    """MISSING where the class that stands for it in the file already behaves alike."""
    member = class_member(cls, name)
    if issubclass(cls, tuple) and not fields_of(cls):
        return member if isinstance(member, FunctionType) else MISSING
    if issubclass(cls, tuple | Enum) and not issubclass(cls, Flag):
        return member if is_users(member) and member.__closure__ is None else MISSING
    if name == "__str__" and member is object.__str__:
        member, name = class_member(cls, "__repr__"), "__repr__"
    is_frozen = name == "__setattr__" and dataclasses.is_dataclass(cls)
    is_ordinary = member is None or member is vars(object).get(name) or is_frozen
    is_namespace = cls in (SimpleNamespace, functools.partial) and name == "__setattr__"
    return MISSING if is_ordinary or is_namespace else member


def is_users(member: object) -> bool:
    return isinstance(member, FunctionType) and function_origin(member) is Origin.USER


def is_third_partys(member: object) -> bool:
    is_librarys = isinstance(member, FunctionType) and function_origin(member) is Origin.LIBRARY
    return is_librarys and not member.__module__.startswith("torch.")


def is_method_member(member: object) -> bool:
    is_bound = callable(member) and hasattr(type(member), "__get__")
    return is_bound or isinstance(member, classmethod)


def fields_of(cls: type) -> tuple[str, ...]:
    return getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ())


def is_plain_tensor(real: object) -> bool:
    if isinstance(real, np.ndarray):
        return DType.from_numpy(real.dtype) is not None
    return storages.is_plain(real)


def is_open(cls: type) -> bool:
    """Whether its instances are their attributes and no more. Any other is saved empty."""
    if issubclass(cls, torch.nn.Module | SimpleNamespace | functools.partial | tuple | Enum):
        return True
    is_programs = origin_of(cls.__module__) is not Origin.RUNTIME or cls in _OPEN_CLASSES
    is_plain = cls.__new__ is object.__new__
    return is_plain and (is_programs or cls.__module__ == prelude.__name__)


def attributes_of(real: object) -> dict[str, Any]:
    members = (item for base in type(real).__mro__ for item in vars(base).items())
    slots = [name for name, member in members if type(member) is MemberDescriptorType]
    found = {name: getattr(real, name) for name in slots if hasattr(real, name)}
    found |= getattr(real, "__dict__", {})
    if isinstance(real, torch.nn.RNNBase):  # See `prelude.flat_weights`.
        pairs = zip(real._flat_weight_refs, real._flat_weights, strict=True)
        is_edited = any(reference and reference() is not weight for reference, weight in pairs)
        is_kept = is_edited and not real._weights_have_changed()
        found |= {"_flat_weight_refs": [], "_flat_weights": real._flat_weights if is_kept else None}
    return {name: value for name, value in found.items() if not is_special(name)}
