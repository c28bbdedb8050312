"""What a call becomes, for each builtin and library function that has no source to compile."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import logging
import math
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.result_types import NUMBERS
from lampwork.frontend.python import (
    prelude,
    prelude_attention,
    prelude_autocast,
    prelude_modules,
)
from lampwork.hosts.torch import autocast, internals
from lampwork.ir.dtypes import Device
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, TENSOR
from lampwork.ops.builtins.scalars import MATH_FUNCTIONS

# Gives None for a form of the call that only Python can make.
Lowering = Callable[[Builder, Sequence[Value], Keywords], Value | None]

_REAL_VALUED = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "tanh")


def _as(kind: str, *counts: int, keywords: Sequence[str] = ()) -> Lowering:
    """One builtin, for calls with one of these numbers of arguments (or any number)."""

    def lower(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
        fits = (not counts or len(args) in counts) and set(named) <= set(keywords)
        return builder.operator(kind, *args, named=named) if fits else None

    return lower


def _over_items(kind: str, keywords: Sequence[str] = ()) -> Lowering:
    """A builtin whose only argument, if it has just one, is iterated."""

    def lower(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
        if not set(named) <= set(keywords):
            return None
        args = [builder.sequence(args[0])] if len(args) == 1 else args
        return builder.operator(kind, *args, named=named)

    return lower


def positional(count: int, lower: Callable[..., Value | None]) -> Lowering:
    return lambda b, args, named: lower(b, *args) if len(args) == count and not named else None


def _always(value: object) -> Lowering:
    return lambda builder, args, named: builder.constant(value)


def _conversion(convert: type, kind: str) -> Lowering:
    def lower(builder: Builder, value: Value) -> Value:
        known = builder.known(value)
        if isinstance(known, int | float | str):
            try:
                return builder.constant(convert(known))
            except (ValueError, OverflowError):
                pass  # It is raised again, with its line, if the code runs.
        return builder.operator(kind, value)

    return positional(1, lower)


def _math(name: str, builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    def number(value: Value) -> Value:
        if builder.is_sure(value, *NUMBERS):
            return value
        # `math.sqrt` of a tensor is a float, where `aten::sqrt` would give a tensor.
        is_tensor = _is_tensor(builder, value)
        return builder.choose(
            is_tensor, lambda: builder.operator("aten::Float", value), lambda: value
        )

    if named:
        return None
    type = INT if name in ("ceil", "floor", "trunc") else FLOAT if name in _REAL_VALUED else ANY
    return builder.emit(f"aten::{name}", *map(number, args), type=type)


def _float_power(builder: Builder, *args: Value) -> Value:
    return builder.operator("aten::pow", *(builder.operator("aten::Float", arg) for arg in args))


def _list(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    return _over_items("aten::list")(builder, args, named) if args else builder.list([])


def _reversed(builder: Builder, items: Value) -> Value:
    def flipped() -> Value:
        return builder.emit("aten::flip", items, builder.constant((0,)), type=TENSOR)

    def listed() -> Value:
        return builder.operator(Kind.REVERSED, builder.sequence(items))

    if builder.has_builtin_type(items) and items not in builder.guesses:
        return flipped() if items.type == TENSOR else listed()
    return builder.guess(builder.choose(_is_tensor(builder, items), flipped, listed))


def _dict(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if not args:
        return builder.keyword_dict(named)
    return None if named else builder.operator("aten::dict", *args)


def _ordered_dict(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if (items := _dict(builder, args, named)) is None:
        return None
    return builder.emit(Kind.OBJECT, builder.constant(OrderedDict), builder.keyword_dict({}), items)


def _null_context(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if named or len(args) > 1:
        return None
    manager = builder.emit(Kind.CREATE_OBJECT, builder.constant(contextlib.nullcontext))
    builder.node(Kind.SET_ATTR, manager, *(args or [builder.constant(None)]), name="enter_result")
    return manager


def _setattr(builder: Builder, *args: Value) -> Value:
    return builder.call_method(builder.emit(Kind.ASSIGN, *args), "__call__")


def _hasattr(builder: Builder, owner: Value, name: Value) -> Value:
    if inspect.ismodule(builder.known(owner)) and isinstance(builder.known(name), str):
        return builder.constant(hasattr(builder.known(owner), builder.known(name)))
    result = builder.call_method(owner, "__hasattr__", name)
    result.type = BOOL
    return result


def _is_tensor(builder: Builder, value: Value) -> Value:
    return builder.operator(Kind.ISINSTANCE, value, builder.constant(torch.Tensor))


def _hash(builder: Builder, value: Value) -> Value:
    """A tensor's is its identity, which is no operator's business."""
    return builder.choose(
        _is_tensor(builder, value),
        lambda: builder.emit(Kind.PYTHON_OP, value, type=INT, function=hash),
        lambda: builder.operator("aten::hash", value),
    )


def _device(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if len(args) == 1 and builder.known(args[0]) in ("cpu", "cuda", "meta"):
        return builder.constant(Device(builder.known(args[0])))
    return _as("aten::device", 1, 2)(builder, args, named)


def _set_grad_enabled(builder: Builder, mode: Value) -> Value:
    return builder.operator("aten::set_grad_enabled", builder.truth(mode))


def _size(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    items = _list(builder, args, named) if len(args) < 2 else None
    return builder.operator(Kind.SIZE, items) if items else None


def _is_tensor_like(builder: Builder, value: Value) -> Value:
    has_hook = partial(_hasattr, builder, value, builder.constant("__torch_function__"))
    return builder.choose(_is_tensor(builder, value), lambda: builder.constant(True), has_hook)


def _as_tensor(kind: str) -> Lowering:
    return lambda b, args, named: b.emit(kind, *args, named=named, type=TENSOR)


_OPERATOR_NAMES = {
    **{name: name for name in ("add", "sub", "mul", "floordiv", "pow", "matmul", "neg")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"truediv": "div", "mod": "remainder", "index": "IntImplicit", "getitem": "__getitem__"},
}
_NEVER_TRUE = (
    torch.overrides.has_torch_function,
    torch.overrides.has_torch_function_unary,
    torch.overrides.has_torch_function_variadic,
    torch.compiler.is_compiling,
)
# torch.jit's functions are told by identity, to stand in for them. None of them is called.
LOWERINGS: dict[Any, Lowering] = {
    len: positional(1, Builder.length),
    bool: positional(1, Builder.truth),
    int: _conversion(int, "aten::Int"),
    **dict.fromkeys((float, torch.sym_float), _conversion(float, "aten::Float")),
    str: _as("aten::str", 1),
    repr: _as(Kind.REPR, 1),
    format: _as(Kind.FORMAT_VALUE, 1, 2),
    abs: _as("aten::abs", 1),
    pow: _as("aten::pow", 2),
    round: _as(Kind.ROUND, 1, 2),
    divmod: _as("aten::divmod", 2),
    range: _as(Kind.RANGE, 1, 2, 3),
    slice: _as(Kind.SLICE, 1, 2, 3),
    isinstance: _as(Kind.ISINSTANCE, 2),
    print: _as(Kind.PRINT, keywords=("sep", "end", "flush")),
    min: _over_items(Kind.MIN),
    max: _over_items(Kind.MAX),
    tuple: _over_items(Kind.TUPLE),
    sorted: _over_items("aten::sorted", ("reverse",)),
    reversed: positional(1, _reversed),
    iter: positional(1, lambda builder, items: _list(builder, [items], {})),
    itertools.repeat: positional(2, lambda b, item, n: b.operator("aten::mul", b.list([item]), n)),
    frozenset: _over_items(Kind.FROZENSET),
    type: positional(1, lambda builder, value: builder.get_attribute(value, "__class__")),
    contextlib.nullcontext: _null_context,
    list: _list,
    dict: _dict,
    OrderedDict: _ordered_dict,
    setattr: positional(3, _setattr),
    hasattr: positional(2, _hasattr),
    prelude.rows_of: _as(Kind.ZIP, 2),
    prelude.has_class: _as(Kind.HAS_TYPE, 2),
    object.__init__: _always(None),
    math.prod: _over_items(Kind.PRODUCT, ("start",)),
    math.pow: positional(2, _float_power),
    warnings.warn: _as("aten::warn", 1, 2, 3, keywords=("category", "stacklevel")),
    torch.is_tensor: positional(1, _is_tensor),
    torch.device: _device,
    torch.Size: _size,
    torch.overrides.is_tensor_like: positional(1, _is_tensor_like),
    torch.finfo: _as(Kind.FINFO, 1),
    torch.iinfo: _as(Kind.IINFO, 1),
    torch.tensor: _as_tensor("aten::tensor"),
    torch.as_tensor: _as_tensor("aten::as_tensor"),
    torch.is_grad_enabled: _as("aten::is_grad_enabled", 0),
    torch.is_autocast_enabled: _as(Kind.IS_AUTOCAST_ENABLED, 0, 1),
    torch.get_autocast_dtype: _as(Kind.AUTOCAST_DTYPE, 1),
    autocast.enter_block: _as(Kind.ENTER_AUTOCAST),
    autocast.leave_block: _as(Kind.EXIT_AUTOCAST),
    torch.set_grad_enabled: positional(1, _set_grad_enabled),
    torch.jit.is_scripting: _always(True),
    torch.jit.is_tracing: _always(False),
    internals.tracing_state: _always(None),
    **dict.fromkeys(_NEVER_TRUE, _always(False)),
    **{builtin: _as(f"aten::{builtin.__name__}", 1) for builtin in (ord, chr, bin, hex, oct)},
    hash: positional(1, _hash),
    **{getattr(math, name): partial(_math, name) for name in MATH_FUNCTIONS},
    **{getattr(operator, name): _as(f"aten::{kind}") for name, kind in _OPERATOR_NAMES.items()},
}
RESTATED: dict[Any, Any] = {
    **prelude_autocast.RESTATED,
    sum: prelude.total,
    callable: prelude.is_callable,
    functools.reduce: prelude.reduced,
    functools.cached_property.__get__: prelude.cached_value,
    logging.Logger.debug: prelude.log_debug,
    logging.Logger.info: prelude.log_info,
    logging.Logger.warning: prelude.log_warning,
    any: prelude.any_true,
    all: prelude.all_true,
    zip: prelude.zipped,
    enumerate: prelude.enumerated,
    torch.autograd.grad: prelude.autograd_grad,
    torch.broadcast_shapes: prelude.broadcast_shapes,
    torch.einsum: prelude.einsum,
    torch.jit.wait: prelude.waited,
    torch.get_default_dtype: prelude.default_dtype,
    internals.check: prelude.check,
    internals.assert_true: prelude.assert_true,
    internals.is_all_true: prelude.is_all_true,
    internals.infer_size: prelude.broadcast_shapes,
    internals.unwrap_optional: prelude.unwrap_optional,
    torch.Tensor.new_tensor: prelude.new_tensor,
    internals.fused_attention: prelude_attention.attention,
    internals.fused_encoder_layer: prelude_attention.encoder_layer,
    torch.nn.TransformerEncoder.forward: prelude_attention.encoder,
    Mapping.__contains__: prelude.mapping_contains,
    Mapping.get: prelude.mapping_get,
    **{getattr(torch.nn.Module, f.__name__): f for f in prelude_modules.GENERATORS},
    torch.nn.Sequential.__getitem__: prelude.child_at,
    torch.nn.ModuleList.__getitem__: prelude.child_at,
}
