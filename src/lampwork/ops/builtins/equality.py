"""Equality as Python has it, where a dtype, a layout or a memory format is not its number.

Ours equal their numbers, as TorchScript's do. A node that is `written_as` Python tells them apart.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.ir.containers import map_parts
from lampwork.ir.dtypes import DType, Layout, MemoryFormat

COMPARING = frozenset(f"aten::{name}" for name in ("__contains__", "index", "count", "eq", "ne"))
KEYED = frozenset(
    f"aten::{name}"
    for name in ("__getitem__", "get", "__contains__", "_set_item", "Delete", "pop", "setdefault")
)
TESTS_EQUALITY = COMPARING | KEYED

CODES = (DType, Layout, MemoryFormat)
_NUMBERS = frozenset(int(code) for kind in CODES for code in kind)


@dataclass(frozen=True, slots=True)
class Apart:
    """Stands for a value, and equals only what stands for the same one."""

    text: str

    def __repr__(self) -> str:
        return self.text


def told_apart(args: Sequence[object]) -> list[Any]:
    """Arguments to compare, in which no dtype, layout or memory format equals a number."""
    return [map_parts(arg, _unnumbered) for arg in args]


def _unnumbered(value: object) -> object:
    return Apart(repr(value)) if isinstance(value, CODES) else value


def is_mistaken_key(keys: Collection[object], key: object) -> bool:
    """Whether looking it up finds a key that Python would not."""
    if not isinstance(key, (int, float)) or key not in _NUMBERS or key not in keys:
        return False
    equal = (other for other in keys if isinstance(other, int | float) and other == key)
    return _unnumbered(next(equal, key)) != _unnumbered(key)
