"""Copies of the NumPy arguments that torch cannot share, for a call that may fall back on it.

One copy serves the whole call, so that its views alias it, and is written back if it has changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lampwork.hosts.torch.values import holds_array, is_shareable
from lampwork.ir.containers import parts, with_children
from lampwork.runtime.arrays import tidied


def call_with_stand_ins(function: Callable[[Sequence[Any]], Any], args: Sequence[object]) -> Any:
    if not holds_array(args):
        return function(args)
    arrays = {id(part): part for part in parts(args) if isinstance(part, np.ndarray)}
    lent = [x for x in arrays.values() if x.dtype.kind in "biufc" and not is_shareable(x)]
    if not lent:
        return function(args)
    copies = {id(array): tidied(array) for array in lent}
    originals = {id(copies[id(array)]): array for array in lent}
    before = {key: copy.tobytes() for key, copy in copies.items()}
    try:
        return _swapped(function(_swapped(args, copies)), originals)
    finally:
        _swapped(args, originals)
        for array in lent:
            others = [other for other in arrays.values() if other is not array]
            _write_back(array, copies[id(array)], before[id(array)], others)


def _write_back(array: np.ndarray, copy: np.ndarray, old: bytes, others: list[np.ndarray]) -> None:
    is_written = copy.tobytes() != old
    if not is_written and tidied(array).tobytes() == old:
        return
    if any(np.shares_memory(array, other) for other in others):
        raise ValueError("an array that is written overlaps one that torch can only take a copy of")
    if is_written:
        if not array.flags.writeable:
            raise ValueError("this writes to a NumPy array that is read-only")
        array[...] = copy


def _swapped(value: object, replacements: dict[int, np.ndarray]) -> Any:
    """Lists and dicts are changed in place, since the caller must see what is done to them."""
    if isinstance(value, list | dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _swapped(item, replacements)) is not item:
                value[key] = new
    elif isinstance(value, tuple):
        return with_children(value, [_swapped(item, replacements) for item in value])
    return replacements.get(id(value), value)
