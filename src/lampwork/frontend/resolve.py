"""Run-time dispatch: the graph that a `prim::CallMethod` or a `prim::GetAttr` stands for.

The interpreter and the specialiser both come here, so they cannot disagree. An answer depends only
on the receiver's type, or on its identity where `is_identified`. Everything else that matters is
read by nodes of the graph, where it can be guarded.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any, cast

from lampwork.frontend import torchscript
from lampwork.frontend.constants import is_closure, is_identified
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import COMPILING, Compiled, Function
from lampwork.frontend.lowering.prune import prune
from lampwork.frontend.lowering.result_types import name_of
from lampwork.frontend.torchscript import FROM_PYTHON
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.containers import is_disguised_tuple
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, NONE, TENSOR, TensorType
from lampwork.ops.builtins.objects import ArchiveObject, Bound, declared_fields, is_special
from lampwork.system.weak_cache import WeakCache

__all__ = ["is_identified", "resolve_attribute", "resolve_call"]

_GRAPHS_KEPT = 16384
# Each entry holds its receiver's identity alive, so that the `id` in its key is not reused.
_resolved: dict[tuple[object, ...], tuple[Graph | None, object]] = {}
_resolved_closures: WeakCache[Graph] = WeakCache()
forget_resolved = _resolved.clear


def resolve_call(
    receiver: object,
    name: str,
    count: int,
    keywords: Sequence[str] = (),
    own: Function | None = None,
) -> Graph:
    """A graph of (receiver, *count positional, *keyword values) that makes the call.

    `own` stands in for a module's method of that name, or for its `forward` under `__call__`.
    """

    def build(receiver: object) -> Graph:
        builder, this = _adapter(name, receiver)
        args = [builder.guess(builder.graph.add_input(ANY)) for _ in range(count)]
        named = {key: builder.guess(builder.graph.add_input(ANY, key)) for key in keywords}
        return _finish(builder, _call(builder, receiver, this, name, args, named, own))

    if (closure := _closure_behind(receiver)) is not None:
        key = weakref.ref(closure), name, count, tuple(keywords), own and weakref.ref(own)
        return _cached_weakly(key, partial(build, receiver))
    graph = _cached(receiver, (name, count, tuple(keywords), own), build)
    assert graph is not None
    return graph


def resolve_attribute(receiver: object, name: str) -> Graph | None:
    """A graph of the receiver that computes the attribute, or None if it is plain data."""

    def build(receiver: object) -> Graph | None:
        builder, this = _adapter(name, receiver)
        result = _attribute(builder, receiver, this, name)
        return _finish(builder, result) if result else None

    return _cached(receiver, (name,), build)


def _closure_behind(receiver: object) -> object:
    """What stands for it in a key, if its graph holds whatever some function has captured."""
    if isinstance(receiver, Bound):
        return type(receiver) if isinstance(receiver.detail, Function) else None
    return receiver if isinstance(receiver, Function) or is_closure(receiver) else None


def _cached_weakly(key: Hashable, build: Callable[[], Graph]) -> Graph:
    def build_alone() -> Graph:
        with COMPILING:
            return build()

    if (graph := _resolved_closures.get(key, build_alone)).assumptions.bindings_hold():
        return graph
    _resolved_closures.discard(key)
    return _resolved_closures.get(key, build_alone)


def _cached(
    receiver: object, request: tuple[object, ...], build: Callable[[Any], Graph | None]
) -> Graph | None:
    identity: object = type(receiver)
    if isinstance(receiver, TensorType) or is_tensor(receiver):
        identity = receiver = TENSOR
    elif is_identified(receiver):
        identity = receiver
    key = (id(identity), identity is receiver, *request)
    entry = _resolved.get(key)
    if entry is None or (entry[0] and not entry[0].assumptions.bindings_hold()):
        with COMPILING:
            if len(_resolved) > _GRAPHS_KEPT:
                _resolved.clear()
            if type(identity) is FunctionType:  # A lambda may be made for each call.
                identity = weakref.ref(identity, lambda _: _resolved.pop(key, None))
            entry = _resolved[key] = build(receiver), identity
    return entry[0]


def _adapter(name: str, receiver: object) -> tuple[Builder, Value]:
    builder = Builder(Graph(name))
    return builder, builder.graph.add_input(TENSOR if receiver is TENSOR else ANY, "self")


def _finish(builder: Builder, result: Value) -> Graph:
    builder.graph.set_outputs([result])
    prune(builder.graph)
    return builder.graph


def _call(
    builder: Builder,
    receiver: object,
    this: Value,
    name: str,
    args: Sequence[Value],
    named: Keywords,
    own: Function | None,
) -> Value:
    if isinstance(receiver, Function) and name == "__call__":
        return receiver.call(builder, args, named)
    if isinstance(receiver, Compiled):
        return receiver._lampwork_lower_call(builder, this, name, args, named)
    if isinstance(receiver, ArchiveObject):
        is_entry = own is not None or name.startswith(FROM_PYTHON)
        name = name.removeprefix(FROM_PYTHON)
        return _call_archive(builder, type(receiver), this, name, args, named, is_entry)
    if isinstance(receiver, Bound) and name == "__call__":
        return _call_bound(builder, receiver, builder.unpack(this, len(receiver)), args, named)
    if is_torchscript(receiver) and (
        made := torchscript.call(builder, receiver, name, args, named)
    ):
        return made
    from lampwork.frontend.python import objects

    return objects.call(builder, receiver, this, name, args, named, own)


def _call_bound(
    builder: Builder, bound: Bound, items: Sequence[Value], args: Sequence[Value], named: Keywords
) -> Value:
    detail = bound.detail
    match bound.how:
        case "closure":
            return cast(Function, detail).call(builder, args, named, items)
        case "partial":
            return cast(Function, detail).call(builder, [*items, *args], named)
        case "method":
            return builder.call_method(items[0], detail, *args, named=named)
        case "apply":
            count, keywords = detail
            named = dict(zip(keywords, items[1 + count :], strict=True))
            return builder.call_method(items[0], "__call__", *items[1 : 1 + count], named=named)
        case "attribute":
            return builder.get_attribute(items[0], detail)
    builder.node(Kind.SET_ATTR, *items, name=detail)
    return builder.constant(None)


def _call_archive(
    builder: Builder,
    cls: Any,
    this: Value,
    name: str,
    args: Sequence[Value],
    named: Keywords,
    is_entry: bool,
) -> Value:
    methods: dict[str, Function] = cls.__methods__
    if name == "__hasattr__":
        return _archive_has_attribute(builder, cls, this, *args)
    if name.endswith("=") and (setter := getattr(cls, "__setters__", {}).get(name[:-1])):
        return cast(Function, setter).call(builder, [this, *args], named)
    wanted = "forward" if name == "__call__" and name not in methods else name
    if (method := methods.get(wanted)) is None:
        if is_special(wanted):
            return builder.raise_error(f"{cls.__name__} has no method `{wanted}`", AttributeError)
        callee = builder.emit(Kind.ARCHIVE_CALLABLE, builder.get_attribute(this, wanted))
        return builder.call_method(callee, "__call__", *args, named=named)
    method = (method.entry or method) if is_entry else method
    if wanted == name or not hasattr(cls, "__forward_hooks__"):
        return method.call(builder, [this, *args], named)
    # TorchScript's hooks have static types, so what each returns is known here.
    for hook in cls.__forward_pre_hooks__:
        result = methods[hook].call(builder, [this, builder.tuple(args)], {})
        if result.type != NONE:
            args = (
                builder.unpack(result, len(args)) if name_of(result.type) == "Tuple" else [result]
            )
    output = method.call(builder, [this, *args], named)
    for hook in cls.__forward_hooks__:
        result = methods[hook].call(builder, [this, builder.tuple(args), output], {})
        output = output if result.type == NONE else result
    return output


def _archive_has_attribute(builder: Builder, cls: Any, this: Value, name: Value) -> Value:
    members = {*cls.__methods__, *cls.__getters__, *getattr(cls, "__constants__", ())}
    names = builder.constant(frozenset({*members, *declared_fields(cls)}))
    on_class = builder.operator("aten::__contains__", names, name)
    if issubclass(cls, tuple):
        return on_class

    def on_instance() -> Value:
        return builder.operator("aten::__contains__", builder.get_attribute(this, "__dict__"), name)

    return builder.choose(on_class, lambda: builder.constant(True), on_instance)


def _attribute(builder: Builder, receiver: object, this: Value, name: str) -> Value | None:
    cls: Any = type(receiver)
    if isinstance(receiver, Compiled):
        if name.startswith("_lampwork_"):
            return None
        return builder.get_attribute(builder.get_attribute(this, "_lampwork_target"), name)
    if not is_disguised_tuple(receiver) and name in (
        fields := [*declared_fields(cls)] if receiver is not TENSOR else []
    ):
        if not isinstance(receiver, tuple):
            return None
        return builder.emit(Kind.TUPLE_INDEX, this, builder.constant(fields.index(name)))
    if isinstance(receiver, ArchiveObject):
        if getter := cls.__getters__.get(name):
            return cast(Function, getter).call(builder, [this], {})
        if name in cls.__methods__:
            return builder.bound_method(this, name)
        if isinstance(receiver, tuple | Enum) and callable(getattr(cls, name, None)):
            return builder.raise_error(f"a file may not use Python's method `{name}`", TypeError)
        return None
    if is_torchscript(receiver):
        return torchscript.attribute(builder, receiver, this, name)
    if is_identified(receiver):
        return None
    from lampwork.frontend.python import objects

    return objects.attribute(builder, receiver, this, name)
