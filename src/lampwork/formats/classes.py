"""The classes that a model file defines. Their methods are graphs, kept in tables."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum, StrEnum
from typing import Any, ClassVar

from lampwork.ir.types import Type
from lampwork.ops.builtins.objects import ArchiveObject, is_special

# The compiler tells torch's own tuples by these.
_RESERVED_FIELDS = frozenset({"n_fields", "is_operator_result"})
_TABLES = ("__types__", "__constants__", "__methods__", "__getters__", "__setters__")


class ArchiveClass(ArchiveObject):
    __types__: ClassVar[dict[str, Type]]
    __constants__: ClassVar[dict[str, object]] = {}
    __parameters__: ClassVar[Sequence[str]] = ()
    __buffers__: ClassVar[Sequence[str]] = ()
    __transient_buffers__: ClassVar[Sequence[str]] = ()
    __forward_pre_hooks__: ClassVar[Sequence[str]] = ()
    __forward_hooks__: ClassVar[Sequence[str]] = ()


class ArchiveModule(ArchiveClass):
    pass


class ArchiveEnum(ArchiveObject, Enum):
    """A member equals its namesake in the caller's own class of the same name."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ArchiveObject) or not isinstance(other, Enum):
            return self is other
        return (type(other).__name__, other._name_) == (type(self).__name__, self._name_)

    __hash__ = Enum.__hash__


# Each kind's base, and the class that is mixed into it. A more special kind comes first.
ENUM_KINDS: dict[str, tuple[Any, type | None]] = {
    "IntEnum": (IntEnum, ArchiveObject),
    "StrEnum": (StrEnum, ArchiveObject),
    "int Enum": (ArchiveEnum, int),
    "str Enum": (ArchiveEnum, str),
    "Enum": (ArchiveEnum, None),
}


def object_class(
    name: str, module: str, bases: Sequence[type], is_module: bool, facts: Mapping[str, object]
) -> type[ArchiveClass]:
    """It inherits only what `isinstance` sees: its tables of members are its own."""
    root = ArchiveModule if is_module else ArchiveClass
    tables: dict[str, object] = {key: {} for key in _TABLES}
    return type(name, (*bases, root), {**tables, "__module__": module, **facts})


def check_hooks(cls: type[ArchiveClass]) -> None:
    if not {*cls.__forward_pre_hooks__, *cls.__forward_hooks__} <= cls.__methods__.keys():
        raise ValueError(f"{cls.__name__} names a missing hook")


def enum_kind(cls: type) -> str:
    bases = (IntEnum, StrEnum, int, str, Enum)
    return next(k for k, base in zip(ENUM_KINDS, bases, strict=True) if issubclass(cls, base))


def enum_class(
    name: str, module: str, members: Mapping[str, object], kind: str = "Enum"
) -> type[Enum]:
    if any(is_special(key) or key[0] == key[-1] == "_" for key in members):
        raise ValueError(f"a member of {name} has a name that is reserved")
    base, mixed_in = ENUM_KINDS[kind]
    cls: type[Enum] = base(name, dict(members), module=module, type=mixed_in)
    return cls


def record_class(
    name: str, module: str, fields: Sequence[str], defaults: Sequence[object] = ()
) -> type[tuple[object, ...]]:
    if not _RESERVED_FIELDS.isdisjoint(fields):
        raise ValueError(f"a field of {name} has a name that is reserved")
    base = namedtuple("Fields", fields, rename=True, defaults=defaults)  # type: ignore[misc]
    return type(name, (base, ArchiveObject), {"__slots__": (), "__module__": module})
