"""Remembers a call without keeping its arguments alive, for `save` to follow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lampwork.frontend.constants import is_immutable
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.dtypes import CPU
from lampwork.ir.literals import is_array, type_of_array

# The positional and keyword arguments, with types for tensors and UNKNOWN for objects.
Example = tuple[Sequence[object], Mapping[str, object]]

_MOST_ITEMS, _DEEPEST = 32, 2


def example_of(args: Sequence[object], named: Mapping[str, object]) -> Example:
    return [*map(_outline, args)], {name: _outline(value) for name, value in named.items()}


def _outline(value: object, depth: int = 0) -> object:
    if is_array(value):
        tensor = type_of_array(value)
        is_plain = tensor.dtype is not None and tensor.device == CPU
        return tensor if is_plain and min(tensor.strides or (0,)) >= 0 else UNKNOWN  # type: ignore[type-var, operator]
    if not isinstance(value, list | tuple | dict):
        return constant_form(value) if is_immutable(value) else UNKNOWN
    if type(value) not in (list, tuple, dict) or len(value) > _MOST_ITEMS or depth == _DEEPEST:
        return UNKNOWN
    if not isinstance(value, dict):
        return type(value)(_outline(item, depth + 1) for item in value)
    if not all(type(key) in (str, int) for key in value):
        return UNKNOWN
    return {key: _outline(item, depth + 1) for key, item in value.items()}
