"""Checks arguments against the types that a graph's inputs declare, which passes have believed."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from lampwork.errors import GuardFailed
from lampwork.ir.dtypes import Device
from lampwork.ir.graph import Graph
from lampwork.ir.literals import is_array, print_type, type_of_array
from lampwork.ir.types import BOOL, FLOAT, INT, TENSOR, NamedType, TensorType, Type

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


class ArgumentError(TypeError, GuardFailed):
    """An argument that contradicts the type declared for its input. A trace is then made again."""


def believed_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs whose types the graph's body may have come to rely on."""
    types = [value.type for value in graph.inputs] if graph.believes_inputs else []
    return [
        position
        for position, type in enumerate(types)
        if type in (INT, FLOAT, BOOL) or (isinstance(type, TensorType) and type != TENSOR)
    ]


def checked_arguments(graph: Graph, args: Sequence[Any], positions: Iterable[int]) -> list[Any]:
    """`args`, once those at `positions` are checked, and made floats where declared so."""
    checked = list(args)
    symbols: dict[int, int] = {}
    for position in positions:
        value, argument = graph.inputs[position], args[position]
        if not fits(argument, value.type, symbols):
            given = is_array(argument) and print_type(type_of_array(argument))
            bound = "".join(f", where SS({symbol}) is {size}" for symbol, size in symbols.items())
            raise ArgumentError(
                f"argument {position} is declared as `%{value.name} : {print_type(value.type)}`"
                f"{bound}, but got {given or type(argument).__name__}"
            )
        if value.type == FLOAT:
            checked[position] = float(argument)
    return checked


def refuse_contradiction(
    graph: Graph, is_tensor: Callable[[object], bool], *args: object
) -> NoReturn:
    position, *_ = graph.assumptions.contradicted(args, is_tensor)
    name, declared = graph.inputs[position].name, graph.assumptions.annotations[position]
    raise TypeError(
        f"argument {position} is declared as `%{name} : {print_type(declared)}`, but got "
        f"{type(args[position]).__name__}. An edited graph takes only what it declares."
    )


def fits(argument: object, declared: Type, symbols: dict[int, int]) -> bool:
    match declared:
        case TensorType() if declared == TENSOR:
            return True  # An unannotated parameter prints as this, and takes anything.
        case TensorType():
            return is_array(argument) and tensor_fits(type_of_array(argument), declared, symbols)
        case NamedType("Optional", [element]):
            return argument is None or fits(argument, element, symbols)
        case NamedType(name) if not isinstance(argument, _CLASSES.get(name, object)):
            return False
        case NamedType("List", [element]):
            return all(fits(item, element, symbols) for item in argument)
        case NamedType("Tuple", elements):
            pairs = zip(argument, elements, strict=False)
            return len(argument) == len(elements) and all(fits(*pair, symbols) for pair in pairs)
    return True


def tensor_fits(actual: TensorType, declared: TensorType, symbols: dict[int, int]) -> bool:
    """`symbols` gains the size that each stands for. Those of `actual` may be symbolic."""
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
        if expected is not None and size != expected:
            return False
    # The stride of a dim of size 1, or of an empty tensor, leads nowhere.
    strides = zip(sizes, actual.strides or (), declared.strides or (), strict=False)
    return all(want is None or size == 1 or have == want for size, have, want in strides) or (
        0 in sizes
    )
