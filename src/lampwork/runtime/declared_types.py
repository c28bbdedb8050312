"""Checks arguments against the types that a graph's inputs declare, which passes have believed."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from lampwork.ir.dtypes import Device
from lampwork.ir.graph import Graph
from lampwork.ir.literals import is_array, print_type, type_of_array
from lampwork.ir.types import TENSOR, NamedType, TensorType, Type

_CLASSES: dict[str, Any] = {
    "int": numbers.Integral,
    "float": numbers.Real,
    "bool": bool,
    "str": str,
    "NoneType": type(None),
    "List": (list, tuple),
    "Tuple": tuple,
    "Dict": dict,
}


class ArgumentError(TypeError, RuntimeError):
    """An argument that contradicts the type declared for its input."""


def check_arguments(graph: Graph, args: Sequence[Any]) -> None:
    """Raise `ArgumentError` unless the arguments have the types that the inputs declare."""
    if len(args) != len(graph.inputs):
        raise ArgumentError(f"the graph takes {len(graph.inputs)} arguments, but got {len(args)}")
    symbols: dict[int, int] = {}
    for position, (value, argument) in enumerate(zip(graph.inputs, args, strict=True)):
        if not _fits(argument, value.type, symbols):
            given = is_array(argument) and print_type(type_of_array(argument))
            bound = "".join(f", where SS({symbol}) is {size}" for symbol, size in symbols.items())
            raise ArgumentError(
                f"argument {position} is declared as `%{value.name} : {print_type(value.type)}`"
                f"{bound}, but got {given or type(argument).__name__}"
            )


def _fits(argument: Any, declared: Type, symbols: dict[int, int]) -> bool:
    match declared:
        case TensorType() if declared == TENSOR:
            return True  # An unannotated parameter prints as this, and takes anything.
        case TensorType():
            return is_array(argument) and _tensor_fits(type_of_array(argument), declared, symbols)
        case NamedType("Optional", [element]):
            return argument is None or _fits(argument, element, symbols)
        case NamedType(name) if not isinstance(argument, _CLASSES.get(name, object)):
            return False
        case NamedType("List", [element]):
            return all(_fits(item, element, symbols) for item in argument)
        case NamedType("Tuple", elements):
            pairs = zip(argument, elements, strict=False)
            return len(argument) == len(elements) and all(_fits(*pair, symbols) for pair in pairs)
    return True


def _tensor_fits(actual: TensorType, declared: TensorType, symbols: dict[int, int]) -> bool:
    if declared.dtype not in (None, actual.dtype):
        return False
    if actual.device and declared.device not in (None, actual.device, Device(actual.device.type)):
        return False
    if declared.sizes is None:
        return True
    sizes: Any = actual.sizes
    if sizes is None or len(sizes) != len(declared.sizes):
        return False
    for size, expected in zip(sizes, declared.sizes, strict=True):
        if expected is not None and expected < 0:
            expected = symbols.setdefault(expected, size)
        if expected not in (None, size):
            return False
    # The stride of a dim of size 1, or of an empty tensor, leads nowhere.
    strides = zip(sizes, actual.strides or (), declared.strides or (), strict=False)
    return 0 in sizes or all(size == 1 or want in (None, have) for size, have, want in strides)
