"""The static types of graph values.

They are what a reader sees and what passes consult. Native code trusts none of them: it is built
from the arguments of a call, behind guards.
"""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.dtypes import Device, DType


@dataclass(frozen=True, slots=True)
class NamedType:
    """Any type but a tensor's: `int`, `List` of something, a class's qualified name."""

    name: str
    parameters: tuple[Type, ...] = ()


@dataclass(frozen=True, slots=True)
class TensorType:
    """None stands for unknown. A negative size is a symbol: equal symbols are equal sizes."""

    dtype: DType | None = None
    sizes: tuple[int | None, ...] | None = None
    strides: tuple[int | None, ...] | None = None
    device: Device | None = None
    requires_grad: bool | None = None


Type = NamedType | TensorType

TENSOR = TensorType()
INT = NamedType("int")
FLOAT = NamedType("float")
BOOL = NamedType("bool")
SCALAR = NamedType("Scalar")
STR = NamedType("str")
NONE = NamedType("NoneType")
DEVICE = NamedType("Device")
FUNCTION = NamedType("Function")
ANY = NamedType("Any")


def list_of(element: Type) -> NamedType:
    return NamedType("List", (element,))


def tuple_of(*elements: Type) -> NamedType:
    return NamedType("Tuple", elements)


def optional(element: Type) -> NamedType:
    return NamedType("Optional", (element,))


def dict_of(key: Type, value: Type) -> NamedType:
    return NamedType("Dict", (key, value))


def type_of_constant(value: object) -> Type:
    match value:
        case None:
            return NONE
        case bool():
            return BOOL
        case int():
            return INT
        case float():  # NumPy's float64 is one too, but follows other rules.
            return FLOAT if type(value) is float else ANY
        case str():
            return STR
        case Device():
            return DEVICE
        case tuple():
            return tuple_of(*map(type_of_constant, value))
        case list():
            kinds = set(map(type_of_constant, value)) or {INT}
            return list_of(kinds.pop() if len(kinds) == 1 else ANY)
    return ANY
