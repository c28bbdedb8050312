"""What is known of a value in every run of a graph. A number of known type is just that type."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.literals import is_array, type_of_array
from lampwork.ir.schema import kind_of_constant
from lampwork.ir.types import (
    ANY,
    BOOL,
    FLOAT,
    INT,
    TENSOR,
    NamedType,
    TensorType,
    Type,
    list_of,
    tuple_of,
    type_of_constant,
)

NATIVE_DTYPES = frozenset(dtype for dtype in DType if dtype.is_native and dtype >= 0)
NUMBER_TYPES = (INT, FLOAT, BOOL)
# Nested containers are forgotten past this many items, so that `t = (t, t)` stays cheap.
_MOST_NESTED_ITEMS = 1024
_DEEPEST_NESTING = 8


@dataclass(frozen=True, slots=True)
class Known:
    """A constant. `1`, `1.0` and `True` are three, as `0.0` and `-0.0` are two."""

    value: Any = field(compare=False)
    key: tuple[type, Any] = field(init=False)

    def __post_init__(self) -> None:
        spelled = repr(self.value) if type(self.value) in (float, complex, slice) else self.value
        object.__setattr__(self, "key", (type(self.value), spelled))


@dataclass(frozen=True, slots=True)
class Dim:
    """An int equal to the size `SS(symbol)`."""

    symbol: int


@dataclass(frozen=True, slots=True)
class TensorFact:
    """`dtypes` are those that it may have. With several, it may be a Python number instead."""

    type: TensorType = TENSOR
    dtypes: frozenset[DType] = NATIVE_DTYPES

    @staticmethod
    def of(type: TensorType) -> TensorFact:
        return TensorFact(type, NATIVE_DTYPES if type.dtype is None else frozenset((type.dtype,)))

    def with_dtype(self, dtype: DType) -> TensorFact:
        return TensorFact(replace(self.type, dtype=dtype), frozenset((dtype,)))


@dataclass(frozen=True, slots=True)
class Items:
    """A tuple, or a list that nothing changes."""

    container: type
    items: tuple[Fact, ...]
    weight: int = field(compare=False, default=0)
    depth: int = field(compare=False, default=1)


Fact = Known | Dim | TensorFact | Items | NamedType
NEVER = NamedType("Never")  # The fact of a placeholder that no run uses.


def is_atom(value: object) -> bool:
    """Whether a constant is a number, a string, a dtype, a slice of numbers or the like."""
    if isinstance(value, slice):
        return all(map(kind_of_constant, (value.start, value.stop, value.step)))
    return value is ... or bool(kind_of_constant(value))


def items_of(container: type, items: tuple[Fact, ...]) -> Fact:
    nested = [item for item in items if isinstance(item, Items)]
    weight = sum(item.weight for item in nested)
    depth = 1 + max((item.depth for item in nested), default=0)
    if weight > _MOST_NESTED_ITEMS or depth > _DEEPEST_NESTING:
        return ANY
    return Items(container, items, weight + len(items), depth)


def fact_of_constant(value: object, depth: int = 0) -> Fact:
    if is_atom(value):
        return Known(value)
    if type(value) in (list, tuple) and isinstance(value, (list, tuple)):
        # Only the outermost list is made afresh. Anyone might change one inside it.
        if depth < (1 if isinstance(value, list) else _DEEPEST_NESTING):
            return items_of(type(value), tuple(fact_of_constant(v, depth + 1) for v in value))
    elif is_array(value):
        return TensorFact.of(type_of_array(value))
    return ANY


def fact_of_type(type: Type) -> Fact:
    if isinstance(type, TensorType):
        return TensorFact.of(type)
    return type if type in NUMBER_TYPES else ANY


def is_constant(fact: Fact) -> bool:
    return all(map(is_constant, fact.items)) if isinstance(fact, Items) else isinstance(fact, Known)


def constant_of(fact: Fact) -> Any:
    if isinstance(fact, Items):
        return fact.container(map(constant_of, fact.items))
    assert isinstance(fact, Known)
    return fact.value


def type_of(fact: Fact) -> Type:
    match fact:
        case TensorFact():
            return fact.type
        case Known():
            return type_of_constant(fact.value)
        case Dim():
            return INT
        case Items() if fact.container is tuple:
            return tuple_of(*map(type_of, fact.items))
        case Items():
            kinds = {TENSOR if isinstance(f, TensorFact) else type_of(f) for f in fact.items}
            return list_of(kinds.pop() if len(kinds) == 1 else ANY)
    return ANY if fact is NEVER else fact


def is_number(fact: Fact) -> bool:
    return not isinstance(fact, (TensorFact, Items)) and type_of(fact) in NUMBER_TYPES


def widen(fact: Fact) -> Fact:
    """The fact with no constant left in it."""
    if isinstance(fact, Items):
        return ANY
    return fact if isinstance(fact, TensorFact) else fact_of_type(type_of(fact))


def join(a: Fact, b: Fact) -> Fact:
    """What holds of a value of which either may hold."""
    if a is NEVER or b is NEVER or a == b:
        return b if a is NEVER else a
    if isinstance(a, TensorFact) and isinstance(b, TensorFact):
        s, t = a.type, b.type
        common = TensorType(
            _common(s.dtype, t.dtype),
            _common_each(s.sizes, t.sizes),
            _common_each(s.strides, t.strides),
            _common(s.device, t.device),
            _common(s.requires_grad, t.requires_grad),
        )
        return TensorFact(common, a.dtypes | b.dtypes)
    if isinstance(a, Items) and isinstance(b, Items):
        alike = a.container is b.container and len(a.items) == len(b.items)
        return items_of(a.container, tuple(map(join, a.items, b.items))) if alike else ANY
    return widen(a) if widen(a) == widen(b) else ANY


def _common(a: object, b: object) -> Any:
    return a if a == b else None


def _common_each(a: tuple[Any, ...] | None, b: tuple[Any, ...] | None) -> Any:
    return None if a is None or b is None or len(a) != len(b) else tuple(map(_common, a, b))


def has_known_layout(type: TensorType) -> bool:
    return type.sizes is not None and type.strides is not None and None not in type.strides


def have_same_sizes(a: TensorType, b: TensorType) -> bool:
    return a.sizes is not None and a.sizes == b.sizes and None not in a.sizes
