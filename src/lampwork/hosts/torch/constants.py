"""torch's dtypes, devices, layouts and memory formats as ours."""

from __future__ import annotations

import sys
from enum import Enum
from functools import cache
from typing import Any

from lampwork.ir.containers import children, with_children
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat


def from_torch(value: Any) -> Any:
    """Our dtype, device, layout or memory format for torch's. Anything else is left as it is."""
    kind = type(value)
    if kind.__module__ != "torch":
        return value
    if kind.__name__ == "device":
        return Device(value.type, value.index)
    return _our_enums().get(value, value) if kind.__name__ in _ENUMS else value


def constant_form(value: object) -> Any:
    """`from_torch`, inside tuples and frozen sets too. A list or dict may be the user's, and so
    keeps torch's objects."""
    if isinstance(value, (tuple, frozenset)):
        return with_children(value, [*map(constant_form, children(value))])
    return from_torch(value) if type(value).__module__ == "torch" else value


_ENUMS: dict[str, type[Enum]] = {"dtype": DType, "layout": Layout, "memory_format": MemoryFormat}


@cache
def _our_enums() -> dict[object, Enum]:
    torch = sys.modules["torch"]
    members = (member for kind in _ENUMS.values() for member in kind if member is not DType.INDEX)
    return {getattr(torch, member.name.lower()): member for member in members}
