"""Calls and attributes on Python's own values, tensors and `nn.Module`s, for `resolve`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np
import torch

from lampwork.frontend.constants import is_identified
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import Compiled, Function
from lampwork.frontend.python import members, prelude
from lampwork.frontend.python.calls import call_known, call_python, compiled_form, restated
from lampwork.frontend.python.queries import CACHED, query
from lampwork.frontend.python.source import Origin, fixed_or_read, function_origin, origin_of
from lampwork.hosts.torch import internals
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.ir.containers import is_disguised_tuple_class
from lampwork.ir.dtypes import Device, DType
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TENSOR
from lampwork.ops.builtins.iteration import Pulled
from lampwork.ops.builtins.objects import Bound, new_bound_class

MISSING: Any = object()
_CONTAINERS = {
    list: "List",
    tuple: "Tuple",
    dict: "Dict",
    str: "str",
    range: "Tuple",
    frozenset: "Set",
}
_DTYPE_PROPERTIES = {
    "is_floating_point": Kind.IS_FLOATING_DTYPE,
    "is_complex": Kind.IS_COMPLEX_DTYPE,
}
_LEFT_TO_TORCH = ("__enter__", "__exit__", "to_complex", "to_real")
_SET_TESTS = ("__contains__", "__len__", "issubset", "issuperset", "isdisjoint")
_TUPLE_READERS = ("__iter__", "__len__", "__getitem__", "__contains__", "index", "count")
_CLASS_SLOT = vars(object)["__class__"]
_MODULE_CALL = torch.nn.Module.__call__


def call(
    builder: Builder,
    receiver: object,
    this: Value,
    name: str,
    args: Sequence[Value],
    named: Keywords,
    own: Function | None,
) -> Value:
    builder.compares_as_python = True
    if name == "__hasattr__":
        return _has_attribute(builder, receiver, this, args[0])
    if name.endswith("="):  # The setter of a property.
        setter = class_member(type(receiver), name[:-1])
        _assume_member(builder, type(receiver), name[:-1], setter)
        return call_known(builder, setter.fset, [this, *args])
    if name.startswith("super("):
        return _call_inherited(builder, receiver, this, name, args, named)
    if receiver is TENSOR:
        return _call_tensor(builder, this, name, args, named)
    if is_identified(receiver) and not (name == "__call__" and is_torchscript(receiver)):
        if name == "__call__":
            return call_known(builder, receiver, args, named)
        if name == "__iter__":
            return call_python(builder, Pulled, [this])
        if name in _PROTOCOL_FUNCTIONS:  # A class may also have one of the name, for its instances.
            return call_python(builder, _PROTOCOL_FUNCTIONS[name], [this, *args])
        return builder.call_method(
            builder.get_attribute(this, name), "__call__", *args, named=named
        )
    if isinstance(receiver, Device | DType) and name in _LEFT_TO_TORCH:
        return call_python(builder, _call_by_name, [this, builder.constant(name), *args])
    if name == "__call__" and isinstance(receiver, MethodType):
        function, owner = (builder.get_attribute(this, part) for part in ("__func__", "__self__"))
        return builder.call_method(function, "__call__", owner, *args, named=named)
    if name == "__call__" and type(receiver) is functools.partial:
        return call_known(builder, prelude.call_partial, [this, *args], named)
    return _call_object(builder, type(receiver), this, name, args, named, own)


def has_ordinary_call(cls: type) -> bool:
    """Whether it is a class of modules whose call runs their hooks and `forward`, and no more."""
    return class_member(cls, "__call__") is _MODULE_CALL


def is_for_eager_only(cls: type) -> bool:
    """Whether it is a class of modules that gives TorchScript something else to compile, and whose
    own `forward` needs Python. What that calls may not work where `is_scripting()` is true."""
    forward = class_member(cls, "forward") if hasattr(cls, "__prepare_scriptable__") else None
    compiled = compiled_form(forward) if isinstance(forward, FunctionType) else None
    calls = (x for x in compiled.graph.nodes() if x.kind == Kind.PYTHON_OP) if compiled else ()
    return any("query" not in call.attributes for call in calls)


def class_member(cls: type, name: str) -> Any:
    order = list(cls.__mro__)
    if name.startswith("super("):
        after = [base for base in order if name.startswith(members.super_prefix(base))]
        order, name = order[order.index(after[0]) + 1 :] if after else [], name.rpartition(".")[2]
    return next((vars(base)[name] for base in order if name in vars(base)), MISSING)


def _call_inherited(
    builder: Builder,
    receiver: object,
    this: Value,
    name: str,
    args: Sequence[Value],
    named: Keywords,
) -> Value:
    cls = (
        torch.Tensor
        if receiver is TENSOR
        else receiver
        if isinstance(receiver, type)
        else type(receiver)
    )
    if (member := class_member(cls, name)) is MISSING:
        return builder.raise_error(f"there is no attribute {name}", AttributeError)
    _assume_member(builder, cls, name, member)
    if getattr(member, "__objclass__", None) is tuple and member.__name__ in _TUPLE_READERS:
        return builder.call_method(_plain(builder, cls, this), member.__name__, *args)
    return _call_member(builder, cls, member, this, args, named, None)


def _call_tensor(
    builder: Builder, this: Value, name: str, args: Sequence[Value], named: Keywords
) -> Value:
    if name == "__iter__":
        return this
    if name in members.PROTOCOLS:
        return _protocol(builder, name, this, args)
    if members.is_operator_method(name):
        return members.tensor_method(builder, this, name, args, named)
    if name == "type" and len(args) == 1 and not named:
        is_dtype = builder.operator(Kind.ISINSTANCE, args[0], builder.constant(DType))
        return builder.choose(
            is_dtype,
            lambda: builder.operator("aten::to", this, *args),
            lambda: call_python(builder, torch.Tensor.type, [this, *args]),
        )
    if callable(method := getattr(torch.Tensor, name, None)) and name != "__call__":
        # Torch calls a hook later, so it must get a closure as a Python function.
        lower = call_python if name.endswith("_hook") else call_known
        return lower(builder, method, [this, *args], named)
    return call_python(builder, _call_by_name, [this, builder.constant(name), *args], named)


def _plain(builder: Builder, cls: type, this: Value) -> Value:
    """The items that a subclass of `tuple` really holds, whatever its own methods say."""
    is_disguised = issubclass(cls, tuple) and is_disguised_tuple_class(cls)
    return query(builder, _items_of_tuple, [this]) if is_disguised else this


def _items_of_tuple(value: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(tuple.__iter__(value))


def _protocol(builder: Builder, name: str, this: Value, args: Sequence[Value]) -> Value:
    result = builder.emit(members.PROTOCOLS[name], this, *args)
    return builder.constant(None) if name in ("__setitem__", "__delitem__") else result


def _assume_member(builder: Builder, cls: type, name: str, member: object) -> None:
    """Looking it up on `cls` at each call also finds one that a subclass is given later."""
    if name.startswith("super("):
        name = name.rpartition(".")[2]
        cls = next(base for base in cls.__mro__ if vars(base).get(name) is member)
    if isinstance(member, classmethod):
        builder.assume(cls, f"{name}.__func__", member.__func__)
    elif (found := getattr(cls, name, None)) is getattr(cls, name, None):
        builder.assume(cls, name, found, is_guarded=member is not _MODULE_CALL)


def _call_by_name(receiver: object, name: str, /, *args: object, **kwargs: object) -> object:
    callee: Any = receiver if name == "__call__" else getattr(receiver, name)
    return callee(*args, **kwargs)


def _call_object(
    builder: Builder,
    cls: type,
    this: Value,
    name: str,
    args: Sequence[Value],
    named: Keywords,
    own: Function | None,
) -> Value:
    member = class_member(cls, name)
    member = _MODULE_CALL if internals.only_calls_module(cls, member) else member
    if isinstance(member, FunctionType | staticmethod | classmethod | Compiled):
        _assume_member(builder, cls, name, member)
    if isinstance(member, Compiled):
        member = vars(member).get("_lampwork_target", member)
    is_python = isinstance(member, FunctionType | staticmethod | classmethod | Function)
    container = next((kind for base, kind in _CONTAINERS.items() if issubclass(cls, base)), None)
    if container and not (is_python and cls.__module__.partition(".")[0] != "lampwork"):
        this = _plain(builder, cls, this) if name in _TUPLE_READERS else this
        if name == "__iter__" and container == "Set":
            return builder.operator("aten::list", this)
        if name == "__iter__":
            return builder.operator("aten::keys", this) if container == "Dict" else this
        if name in members.PROTOCOLS:
            return _protocol(builder, name, this, args)
        if name in members.CONTAINER_METHODS[container] and "key" not in named:
            return members.container_method(builder, this, name, args, named)
        if name == "numel" and cls.__name__ == "Size":
            return builder.emit(Kind.PRODUCT, this)
    if name in _SET_TESTS and cls in (set, frozenset):
        return query(builder, getattr(cls, name), [this, *args])
    if isinstance(member, CACHED) or (name == "__call__" and issubclass(cls, (CACHED, np.ufunc))):
        operands = [this, builder.constant(name), *args]
        return query(builder, _call_by_name, operands, named, may_act=True)
    if name == "__iter__":
        if not is_python or issubclass(cls, Iterator):
            return call_python(builder, Pulled, [this])
        return builder.sequence(_call_member(builder, cls, member, this, args, named, None))
    if name in members.PROTOCOLS and not is_python:
        lower = query if cls is MappingProxyType else call_python
        return lower(builder, _PROTOCOL_FUNCTIONS[name], [this, *args])
    if not is_python:
        if name != "__call__" and (member is MISSING or not callable(member)):
            callee = builder.get_attribute(this, name)
            return builder.call_method(callee, "__call__", *args, named=named)
        result = call_python(builder, _call_by_name, [this, builder.constant(name), *args], named)
        result.node.attributes["title"] = f"{cls.__name__}.{name}"
        return result

    def by_class() -> Value:
        if name == "forward" and is_for_eager_only(cls):
            return call_python(builder, member, [this, *args], named)
        is_own_call = name == "__call__" and member is not _MODULE_CALL
        return _call_member(builder, cls, member, this, args, named, None if is_own_call else own)

    if name.startswith("__") or not cls.__dictoffset__ or container:
        return by_class()
    return _unless_overridden(
        builder,
        this,
        name,
        lambda f: builder.call_method(f, "__call__", *args, named=named),
        by_class,
    )


def _unless_overridden(
    builder: Builder,
    this: Value,
    name: str,
    by_instance: Callable[[Value], Value],
    by_class: Callable[[], Value],
) -> Value:
    operands = builder.get_attribute(this, "__dict__"), builder.constant(name)
    return builder.choose(
        builder.operator("aten::__contains__", *operands),
        lambda: by_instance(builder.emit("aten::__getitem__", *operands)),
        by_class,
    )


_PROTOCOL_FUNCTIONS: dict[str, Any] = {
    "__len__": len,
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
    "__delitem__": operator.delitem,
    "__contains__": operator.contains,
}


def _call_member(
    builder: Builder,
    cls: type,
    member: object,
    this: Value,
    args: Sequence[Value],
    named: Keywords,
    own: Function | None,
) -> Value:
    if member is _MODULE_CALL:
        return _call_module(builder, cls, this, args, named, own)
    if isinstance(member, staticmethod):
        return call_known(builder, member.__func__, args, named)
    if isinstance(member, classmethod):
        return call_known(builder, member.__func__, [builder.constant(cls), *args], named)
    if own and isinstance(member, FunctionType) and own.origin:
        builder.assume(member, "__code__", member.__code__, function_origin(member) is Origin.USER)
        own = own if own.origin is member.__code__ else None
    return call_known(builder, own or member, [this, *args], named)


def _call_module(
    builder: Builder,
    cls: type,
    this: Value,
    args: Sequence[Value],
    named: Keywords,
    own: Function | None,
) -> Value:
    def forward() -> Value:
        return _call_object(builder, cls, this, "forward", args, named, own)

    def bound_forward() -> Value:
        if own is None:
            return builder.bound_method(this, "forward")
        return builder.emit(
            Kind.NAMED_TUPLE, builder.constant(new_bound_class("partial", own)), this
        )

    def with_hooks() -> Value:
        callee = _unless_overridden(builder, this, "forward", lambda f: f, bound_forward)
        operands = [this, callee, builder.tuple(args), builder.keyword_dict(named)]
        return call_known(builder, prelude.call_with_hooks, operands)

    return builder.choose(
        call_known(builder, prelude.has_hooks_for_python, [this]),
        lambda: call_python(builder, _MODULE_CALL, [this, *args], named),
        lambda: builder.choose(
            call_known(builder, prelude.has_forward_hooks, [this]), with_hooks, forward
        ),
    )


def _has_attribute(builder: Builder, receiver: object, this: Value, name: Value) -> Value:
    cls = torch.Tensor if receiver is TENSOR else type(receiver)
    fallback = class_member(cls, "__getattr__")
    is_module = fallback is torch.nn.Module.__getattr__
    if is_identified(receiver) or isinstance(receiver, Bound):
        return query(builder, hasattr, [this, name])
    if (hasattr(cls, "__slots__") and cls.__slots__ != () and not issubclass(cls, tuple)) or (
        fallback is not MISSING and not is_module
    ):
        return query(builder, hasattr, [this, name])

    def on_instance() -> Value:
        if receiver is TENSOR:
            return call_python(builder, hasattr, [this, name])
        if not cls.__dictoffset__ or issubclass(cls, tuple):
            return builder.constant(False)
        holds = prelude.module_holds_attribute if is_module else prelude.holds_attribute
        return call_known(builder, holds, [this, name])

    on_class = builder.operator("aten::__contains__", builder.constant(frozenset(dir(cls))), name)
    return builder.choose(on_class, lambda: builder.constant(True), on_instance)


def _class_of(builder: Builder, cls: type, this: Value) -> Value | None:
    if cls.__module__.startswith("lampwork."):  # It stands for something of torch's or Python's.
        return call_python(builder, type, [this])
    return builder.constant(cls) if class_member(cls, "__class__") is _CLASS_SLOT else None


def _through_descriptor(
    builder: Builder, cls: type, this: Value, name: str, member: Any
) -> Value | None:
    """Such as a lazy property, which the instance's own attribute hides once it has one."""
    get = restated(type(member).__get__)
    is_programs = origin_of(cls.__module__) is not Origin.RUNTIME and cls.__dictoffset__
    if not is_programs or hasattr(type(member), "__set__") or compiled_form(get) is None:
        return None

    def computed() -> Value:
        return call_known(
            builder, get, [fixed_or_read(builder, member), this, builder.constant(cls)]
        )

    return _unless_overridden(builder, this, name, lambda value: value, computed)


def attribute(builder: Builder, receiver: object, this: Value, name: str) -> Value | None:
    if receiver is TENSOR:
        if name in members.TENSOR_ATTRIBUTES:
            return members.tensor_attribute(builder, this, name)
        if callable(getattr(torch.Tensor, name, None)) and name != "__class__":
            return builder.bound_method(this, name)
        return call_python(builder, getattr, [this, builder.constant(name)])
    if isinstance(receiver, DType) and name in _DTYPE_PROPERTIES:
        return builder.emit(_DTYPE_PROPERTIES[name], this)
    if name == "__class__":
        return _class_of(builder, type(receiver), this)
    if isinstance(receiver, Bound):  # Python's own method or function is asked.
        return query(builder, getattr, [this, builder.constant(name)])
    is_super = name.startswith("super(")
    member = class_member(type(receiver), name)
    if isinstance(member, property) and isinstance(member.fget, FunctionType):
        is_data = function_origin(member.fget) is Origin.RUNTIME and not is_super
        if is_data:
            return None
        _assume_member(builder, type(receiver), name, member)
        return call_known(builder, member.fget, [this])
    if isinstance(getattr(type(member), "__get__", None), FunctionType) and not is_super:
        return _through_descriptor(builder, type(receiver), this, name, member)
    is_method = isinstance(member, FunctionType | staticmethod | classmethod)
    if is_method or (callable(member) and isinstance(receiver, tuple(_CONTAINERS))):
        return builder.bound_method(this, name)
    return fixed_or_read(builder, member) if is_super and member is not MISSING else None
