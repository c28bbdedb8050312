"""Builtins that build and test values of any type, and the callable values that they make."""

from __future__ import annotations

import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from enum import Enum
from functools import cache
from types import FunctionType, MethodType, UnionType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lampwork.errors import NotNative
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TensorType
from lampwork.ops import host_library
from lampwork.ops.builtins.scalars import Table, wrap_int
from lampwork.ops.quantized_values import Quantized
from lampwork.ops.symbolic.host_objects import OperatorResults
from lampwork.ops.symbolic.scalars import Sym
from lampwork.system.weak_cache import WeakCache

_PACKAGES_OPEN_TO_FILES = ("builtins", "collections", "lampwork", "numbers")


class Bound(tuple[Any, ...]):
    """Something to call, with the values that it holds as items.

    What the call does is a fact about the subclass, so dispatch needs only the value's type:

        closure    detail: a Function       items: the captured variables
        partial    detail: a Function       items: its first arguments
        method     detail: a name           items: the receiver
        apply      detail: count, keywords  items: the callee and all its arguments
        attribute  detail: a name           items: the object to read it from
        assign     detail: a name           items: the object and the value
        handled    detail: none             items: a `try`'s classes and handler, an error's class
                                                   and message
    """

    __slots__ = ()
    how: ClassVar[str]
    detail: ClassVar[Any]
    # Runs one that has been handed to Python. Only the layer that runs graphs can, so it sets this.
    run: ClassVar[Callable[..., Any]]
    __hash__ = tuple.__hash__

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return Bound.run(self, args, kwargs)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if self.how == "closure":
            return self is other
        is_alike = isinstance(other, Bound) and type(other) is type(self)
        return is_alike and all(map(operator.is_, self, other))  # type: ignore[call-overload]

    def __ne__(self, other: object) -> bool:
        return not self == other


def new_bound_class(how: str, detail: object) -> type[Bound]:
    return type(how, (Bound,), {"__slots__": (), "how": how, "detail": detail})


_named_classes = cache(new_bound_class)
_closure_classes: WeakCache[type[Bound]] = WeakCache()


def bound_class(how: str, detail: Hashable) -> type[Bound]:
    if how in ("closure", "partial"):  # The detail is a function, which may hold tensors.
        return _closure_classes.get((how, id(detail)), lambda: new_bound_class(how, detail))
    return _named_classes(how, detail)


class ArchiveObject:
    """The base of the classes that an archive defines: all that its code may look inside."""

    __slots__ = ()
    __methods__: ClassVar[dict[str, Any]] = {}
    __getters__: ClassVar[dict[str, Any]] = {}
    # For the twin of a live TorchScript module: the members that Python's code reaches through it.
    __live_methods__: ClassVar[Collection[str]] = ()
    __live_data__: ClassVar[Collection[str]] = ()


class HasGraph:
    """The base of the functions that have graphs, which a file's code may therefore call."""


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Limits(NamedTuple):
    """What `torch.finfo` and `torch.iinfo` give."""

    bits: int
    min: float
    max: float
    eps: float | None = None
    tiny: float | None = None
    smallest_normal: float | None = None


def _float_limits(dtype: DType) -> Limits:
    if dtype is DType.BFLOAT16:
        largest, eps, tiny = (2 - 2.0**-7) * 2.0**127, 2.0**-7, 2.0**-126
    else:
        info = np.finfo(dtype.name.lower())
        largest, eps, tiny = float(info.max), float(info.eps), float(info.tiny)
    return Limits(8 * dtype.itemsize, -largest, largest, eps, tiny, tiny)


def _integer_limits(dtype: DType) -> Limits:
    if not dtype.is_integer:
        raise TypeError(f"torch.iinfo() requires an integer type, not {dtype}")
    return Limits(8 * dtype.itemsize, *dtype.limits)


def _isinstance(value: Any, classes: Any) -> bool:
    """`classes` is a class, `TENSOR`, or a tuple of those. A tensor may be given as `TENSOR`."""
    classes = classes.__args__ if isinstance(classes, UnionType) else classes
    if isinstance(classes, tuple):
        return any(_isinstance(value, one) for one in classes)
    value = value.integers if type(value) is Quantized else value
    tensors = host_library.library.tensor_classes()
    classes = host_library.library.our_classes(classes) or classes
    if isinstance(classes, TensorType) or classes in tensors:
        return isinstance(value, (TensorType, np.ndarray, *tensors))
    if isinstance(value, TensorType) and isinstance(classes, type) and issubclass(classes, tensors):
        raise NotNative(f"whether a tensor is a {classes.__name__} is not guarded")
    if isinstance(value, TensorType) and type(classes) is not type:
        if type(classes).__module__ == "torch":
            raise NotNative(f"whether a tensor is a {classes.__name__} is for torch to say")
        return issubclass((*tensors, np.ndarray)[0], classes)
    if isinstance(value, Bound) and Bound not in getattr(classes, "__mro__", ()):
        return issubclass(MethodType if value.how == "method" else FunctionType, classes)
    if isinstance(value, (DType, Layout, MemoryFormat)):
        return classes in (type(value), object)
    if isinstance(value, classes):
        return True
    if isinstance(value, OperatorResults) and classes.__module__ == "torch.return_types":
        return bool(type(value).__name__ == classes.__name__)
    if original := getattr(type(value), "_lampwork_stands_for", None):
        return issubclass(original, classes)
    is_callers = not isinstance(value, ArchiveObject)
    return is_callers and any(_is_namesake(cls, classes) for cls in type(value).__mro__)


def _has_type(value: object, cls: object) -> bool:
    return type(value) is cls or _is_namesake(type(value), cls)


def _is_namesake(cls: type, saved: Any) -> bool:
    """A class in a file stands for the one that it was saved from, and has only its name."""
    is_saved = isinstance(saved, type) and issubclass(saved, ArchiveObject)
    return is_saved and cls.__name__ == saved.__name__ and cls is not TensorType


def _has_value(value: Any, expected: Any) -> Any:
    """Whether no program could tell the two apart, as it can 1 from True, and 0.0 from -0.0."""
    if isinstance(value, Sym):
        return type(expected) in (bool, int, float) and value == expected
    if type(value) is not type(expected):
        return False
    if isinstance(value, tuple):
        return len(value) == len(expected) and all(map(_has_value, value, expected))
    return repr(value) == repr(expected) if isinstance(value, float) else bool(value == expected)


class Blueprint(NamedTuple):
    """An object as it is to be made, without running any code of its class."""

    cls: type
    attributes: dict[str, Any]
    items: list[Any] | dict[Any, Any] | None  # What it holds as a list or a dict, if it is one.


def build_object(cls: Any, attributes: dict[str, Any], items: Any) -> Any:
    base: Any = next(base for base in cls.__mro__ if base in (OrderedDict, dict, list, object))
    instance = base.__new__(cls)
    package = cls.__module__.partition(".")[0]
    is_open_to_files = isinstance(instance, ArchiveObject) or package in _PACKAGES_OPEN_TO_FILES
    for name, value in attributes.items():
        # NumPy would take `__array_interface__` for the address of some memory.
        if is_open_to_files and (type(name) is not str or is_special(name)):
            raise TypeError(f"a file may not use the attribute `{name}`")
        object.__setattr__(instance, name, value)
    if base is list:
        list.extend(instance, items)
    elif base is not object:
        for key, value in items.items():
            base.__setitem__(instance, key, value)
    return instance


def _device(kind: Any, index: Any = None) -> Device:
    if isinstance(kind, Device):
        return kind
    if isinstance(kind, str):
        return Device.parse(kind) if index is None else Device(kind, index)
    return Device("cuda", kind)


def _apply(callee: Any, args: Any, kwargs: dict[str, Any]) -> Bound:
    return bound_class("apply", (len(args), tuple(kwargs)))((callee, *args, *kwargs.values()))


def _archive_object(value: object) -> Any:
    if not isinstance(value, ArchiveObject):
        raise TypeError("a file may use the attributes and methods of its own classes only")
    return value


def _archive_callable(value: object) -> Any:
    if not isinstance(value, Bound | HasGraph | ArchiveObject):
        raise TypeError("a file may call its own functions only")
    return value


def _archive_owner(value: object, name: object) -> Any:
    if type(name) is not str or is_special(name):
        raise TypeError(f"a file may not use the attribute `{name}`")
    return value if name in declared_fields(type(value)) else _archive_object(value)


def declared_fields(cls: type) -> Collection[str]:
    """The attributes of a record, a dataclass or a slice, which are data and nothing else."""
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ())
    if issubclass(cls, Enum):
        return "name", "value"
    return ("start", "stop", "step") if cls is slice else getattr(cls, "__dataclass_fields__", ())


def _declares(value: object, name: str) -> bool:
    """Every object of a file's answers `__hasattr__`."""
    is_method = isinstance(value, ArchiveObject) and name in (*value.__methods__, "__hasattr__")
    return is_method or name in declared_fields(type(value))


def use_member(kind: str, receiver: object, *args: object, **kwargs: object) -> Any:
    """Do to an object what was written, where the front end took it for a tensor."""
    name = kind.partition("::")[2]
    attribute = SPELLED_AS_ATTRIBUTE.get(kind)
    if attribute and not args and not kwargs and hasattr(receiver, attribute):
        if attribute != name and callable(getattr(receiver, name, None)):
            raise TypeError(
                f"cannot tell `.{attribute}` from `.{name}()` on a {type(receiver).__name__}: "
                "annotate the parameter that holds it"
            )
        return getattr(receiver, attribute)
    if isinstance(receiver, ArchiveObject):
        raise TypeError(f"`{name}` was compiled for a tensor: annotate what holds this object")
    return getattr(receiver, name)(*args, **kwargs)


SPELLED_AS_ATTRIBUTE = {
    "aten::size": "shape",
    "aten::dim": "ndim",
    **{f"prim::{name}": name for name in ("dtype", "device", "data", "requires_grad", "is_cuda")},
}

STRUCTURE: Table = {
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    Kind.ISINSTANCE: _isinstance,
    Kind.UNCHECKED_CAST: lambda value: value,
    Kind.WRAP_INT: wrap_int,
    Kind.DICT_CONSTRUCT: lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    Kind.ENUM_NAME: operator.attrgetter("name"),
    Kind.ENUM_VALUE: operator.attrgetter("value"),
    Kind.HAS_TYPE: _has_type,
    Kind.DECLARES: _declares,
    Kind.HAS_VALUE: _has_value,
    Kind.OBJECT: build_object,
    Kind.SLICE: slice,
    Kind.NAMED_TUPLE: lambda cls, *items: tuple.__new__(cls, items),
    Kind.APPLY: _apply,
    Kind.ATTRIBUTE: lambda owner, name: bound_class("attribute", name)((owner,)),
    Kind.ASSIGN: lambda owner, name, value: bound_class("assign", name)((owner, value)),
    Kind.ARCHIVE_OBJECT: _archive_object,
    Kind.ARCHIVE_CALLABLE: _archive_callable,
    Kind.ARCHIVE_OWNER: _archive_owner,
}

ATTRIBUTES: Table = {
    "aten::device": _device,
    Kind.DEVICE_TYPE: operator.attrgetter("type"),
    Kind.DEVICE_INDEX: operator.attrgetter("index"),
    Kind.FINFO: _float_limits,
    Kind.IINFO: _integer_limits,
    Kind.IS_FLOATING_DTYPE: operator.attrgetter("is_floating"),
    Kind.IS_COMPLEX_DTYPE: lambda dtype: "COMPLEX" in dtype.name,
}


def warn(message: Any, category: Any = None, stacklevel: int = 1) -> None:
    # TorchScript passes a stack level where Python passes the category.
    warnings.warn(message, category if isinstance(category, type) else None, stacklevel=2)


EFFECTS: Table = {
    Kind.PRINT: print,
    Kind.ENTER_TRY: lambda classes, handler: None,
    Kind.EXIT_TRY: lambda: None,
    "aten::warn": warn,
}
