"""Lowers a call whose callee is known: a builtin, an operator, a Python function or a class."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import math
import operator
import warnings
from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, UnionType
from typing import Any, Union, get_args, get_origin
from weakref import WeakSet

import torch
from torch.nn.utils import rnn

from lampwork.errors import CompileError
from lampwork.frontend import members, prelude, prelude_attention
from lampwork.frontend.builder import NO_KEYWORDS, UNKNOWN, Builder, Keywords
from lampwork.frontend.function import ANY_ARGUMENTS, Default, Function
from lampwork.frontend.python_source import (
    Origin,
    fixed_or_read,
    function_of,
    function_origin,
    origin_of,
    with_defaults,
)
from lampwork.frontend.result_types import NUMBERS
from lampwork.frontend.torch_operators import kind_of_callable
from lampwork.ir.dtypes import Device
from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import ANY, BOOL, FLOAT, INT, TENSOR
from lampwork.ops.builtins_scalars import MATH_FUNCTIONS

# Gives None for a form of the call that only Python can make.
Lowering = Callable[[Builder, Sequence[Value], Keywords], Value | None]

_REAL_VALUED = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "tanh")
_uncompilable: WeakSet[Function] = WeakSet()


def call_known(
    builder: Builder, callee: Any, args: Sequence[Value], named: Keywords = NO_KEYWORDS
) -> Value:
    if isinstance(callee, Function):
        return callee.call(builder, args, named)
    if isinstance(callee, MethodType):
        receiver = fixed_or_read(builder, callee.__self__)
        return call_known(builder, callee.__func__, [receiver, *args], named)
    callee = restated(callee)
    result = None
    if lowering := _LOWERINGS.get(id(callee)):
        result = lowering(builder, args, named)
    elif kind := kind_of_callable(callee):
        written_as = "function" if isinstance(callee, BuiltinFunctionType) else ""
        result = members.torch_call(builder, kind, args, named, written_as)
    elif isinstance(callee, FunctionType):
        result = _call_function(builder, callee, args, named)
    elif isinstance(callee, type):
        result = _construct(builder, callee, args, named)
    elif isinstance(callee, MethodDescriptorType) and args:
        name = callee.__name__
        if callee.__objclass__ is torch._C.TensorBase and members.is_operator_method(name):
            result = members.tensor_method(builder, args[0], name, args[1:], named)
    return result or call_python(builder, callee, args, named)


def restated(callee: Any) -> Any:
    """The prelude's function that stands in for it, or else the callee itself."""
    return _RESTATED.get(id(callee), callee)


def call_python(
    builder: Builder, callee: Any, args: Sequence[Value], named: Keywords = NO_KEYWORDS
) -> Value:
    if not callable(callee):
        builder.refuse(f"a {type(callee).__name__} cannot be called")
    return builder.emit("prim::PythonOp", *args, named=named, function=callee)


def compiled_form(function: FunctionType) -> Function | None:
    """None if it is to run in Python. The user's own code compiles or raises."""
    origin = function_origin(function)
    if origin is Origin.RUNTIME or modifier_of(function) in ("ignore", "unused", "_drop"):
        return None
    compiled = function_of(function)
    if compiled in _uncompilable:
        return None
    wrapped = getattr(function, "__wrapped__", None)
    try:
        compiled.compile()
        if isinstance(wrapped, FunctionType) and compiled.holds_refusal():
            raise CompileError("a branch of it cannot be compiled")
    except CompileError:
        if origin is Origin.USER:
            if not isinstance(wrapped, FunctionType):
                raise
            compiled_form(wrapped)  # TorchScript leaves out the decorator. Here it runs in Python.
        _uncompilable.add(compiled)
        return None
    return compiled


def only_in_python(function: FunctionType) -> Function:
    @wraps(function)
    def spread(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def build(graph: Graph) -> None:
        inputs = [graph.add_input(ANY, name) for name in ANY_ARGUMENTS.parameters]
        graph.set_outputs([call_python(Builder(graph), spread, inputs)])

    return Function(function.__name__, ANY_ARGUMENTS, build)


def modifier_of(function: object) -> str:
    """What a decorator of `torch.jit` has said of it, such as "ignore", "unused" or "export"."""
    return str(getattr(function, "_torchscript_modifier", "")).partition(" ")[0]


def _call_function(
    builder: Builder, function: FunctionType, args: Sequence[Value], named: Keywords
) -> Value | None:
    if modifier_of(function) == "unused":
        message = f"`{function.__name__}` is marked @torch.jit.unused, and cannot be called"
        return builder.raise_error(message, RuntimeError)
    try:
        compiled = compiled_form(function)
    except CompileError as error:
        raise CompileError(str(error), builder.source) if builder.source else error from None
    return compiled.call(builder, args, named) if compiled else None


def _construct(builder: Builder, cls: Any, args: Sequence[Value], named: Keywords) -> Value | None:
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        if cls is rnn.PackedSequence:
            checked = call_known(builder, rnn._packed_sequence_init_args, args, named)
            return builder.emit("py::record", builder.constant(cls), *builder.unpack(checked, 4))
        if not cls.__new__.__module__.startswith("namedtuple_"):
            return None
        fields = _bind_fields(builder, cls, args, named)
        return builder.emit("py::record", builder.constant(cls), *fields.values())
    is_plain = type(cls) in (type, ABCMeta) and cls.__new__ is object.__new__
    is_torchs = cls.__module__.startswith("torch.") or issubclass(cls, torch.nn.Module)
    if not is_plain or is_torchs or origin_of(cls.__module__) is Origin.RUNTIME:
        return None
    initialiser = cls.__init__
    is_generated = dataclasses.is_dataclass(cls) and initialiser.__code__.co_filename == "<string>"
    if is_generated:
        return _construct_dataclass(builder, cls, args, named)
    instance = builder.emit("prim::CreateObject", builder.constant(cls))
    call_known(builder, initialiser, [instance, *args], named)
    return instance


def _construct_dataclass(
    builder: Builder, cls: Any, args: Sequence[Value], named: Keywords
) -> Value | None:
    fields = dataclasses.fields(cls)
    if [*inspect.signature(cls).parameters] != [field.name for field in fields if field.init]:
        return None
    factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
    values = _bind_fields(builder, cls, args, named, factories)
    instance = builder.emit("prim::CreateObject", builder.constant(cls))
    for name in (field.name for field in fields if field.init or field.name in factories):
        value = values.get(name) or call_known(builder, factories[name], [])
        builder.node("prim::SetAttr", instance, value, name=name)
    if hasattr(cls, "__post_init__"):
        call_known(builder, cls.__post_init__, [instance])
    return instance


def _bind_fields(
    builder: Builder, cls: type, args: Sequence[Value], named: Keywords, left_out: Any = ()
) -> dict[str, Value]:
    try:
        bound = with_defaults(inspect.signature(cls)).bind(*args, **named)
    except TypeError as error:
        builder.refuse(f"{cls.__name__}(): {error}")
    bound.apply_defaults()
    return {
        name: value.emit(builder, ()) if isinstance(value, Default) else value
        for name, value in bound.arguments.items()
        if not (isinstance(value, Default) and name in left_out)
    }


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


def _positional(count: int, lower: Callable[..., Value | None]) -> Lowering:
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

    return _positional(1, lower)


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
        return builder.operator("py::reversed", builder.sequence(items))

    if builder.has_builtin_type(items) and items not in builder.guesses:
        return flipped() if items.type == TENSOR else listed()
    return builder.guess(builder.choose(_is_tensor(builder, items), flipped, listed))


def _dict(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if not args:
        return builder.keyword_dict(named)
    return None if named else builder.operator("aten::dict", *args)


def _getattr(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if len(args) != 2:
        return call_known(builder, prelude.attribute_or, args, named)
    if isinstance(name := builder.known(args[1]), str):
        return builder.get_attribute(args[0], name)
    return builder.call_method(builder.emit("py::attribute", *args), "__call__")


def _setattr(builder: Builder, *args: Value) -> Value:
    return builder.call_method(builder.emit("py::assign", *args), "__call__")


def _hasattr(builder: Builder, owner: Value, name: Value) -> Value:
    if inspect.ismodule(builder.known(owner)) and isinstance(builder.known(name), str):
        return builder.constant(hasattr(builder.known(owner), builder.known(name)))
    result = builder.call_method(owner, "__hasattr__", name)
    result.type = BOOL
    return result


def _is_tensor(builder: Builder, value: Value) -> Value:
    return builder.operator("prim::isinstance", value, builder.constant(torch.Tensor))


def _jit_isinstance(builder: Builder, value: Value, wanted: Value) -> Value | None:
    known = [builder.known(item) for item in builder.known_items(wanted) or [wanted]]
    if len(known) == 1 and isinstance(known[0], type):
        return builder.operator("prim::isinstance", value, wanted)
    if (pattern := _pattern(Union, known)) is None:
        return None
    return call_known(builder, prelude.conforms, [value, builder.constant(pattern)])


def _pattern(origin: Any, parts: Sequence[Any]) -> tuple[Any, ...] | None:
    """A generic type as `prelude.conforms` takes it, or None if only torch can judge by it."""
    inner = [
        ("class", part) if isinstance(part, type) else _pattern(get_origin(part), get_args(part))
        for part in parts
    ]
    name = {list: "list", dict: "dict", tuple: "tuple", Union: "any", UnionType: "any"}.get(origin)
    return (name, *inner) if name and inner and None not in inner else None


def _device(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if len(args) == 1 and builder.known(args[0]) in ("cpu", "cuda", "meta"):
        return builder.constant(Device(builder.known(args[0])))
    return _as("aten::device", 1, 2)(builder, args, named)


def _set_grad_enabled(builder: Builder, mode: Value) -> Value:
    return builder.operator("aten::set_grad_enabled", builder.truth(mode))


def _fork(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    """The call is made at once, and its result is its own future."""
    if (callee := builder.known(args[0])) is not UNKNOWN:
        return call_known(builder, callee, args[1:], named)
    return builder.call_method(args[0], "__call__", *args[1:], named=named)


def _size(builder: Builder, items: Value) -> Value:
    return builder.operator("py::Size", builder.operator("aten::list", builder.sequence(items)))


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
_BY_CALLEE: dict[Any, Lowering] = {
    len: _positional(1, Builder.length),
    bool: _positional(1, Builder.truth),
    int: _conversion(int, "aten::Int"),
    float: _conversion(float, "aten::Float"),
    str: _as("aten::str", 1),
    repr: _as("py::repr", 1),
    format: _as("py::format_value", 1, 2),
    abs: _as("aten::abs", 1),
    pow: _as("aten::pow", 2),
    round: _as("py::round", 1, 2),
    divmod: _as("aten::divmod", 2),
    range: _as("py::range", 1, 2, 3),
    slice: _as("py::slice", 1, 2, 3),
    isinstance: _as("prim::isinstance", 2),
    print: _as("prim::Print", keywords=("sep", "end", "flush")),
    min: _over_items("prim::min"),
    max: _over_items("prim::max"),
    tuple: _over_items("py::tuple"),
    sorted: _over_items("aten::sorted", ("reverse",)),
    reversed: _positional(1, _reversed),
    iter: _positional(1, lambda builder, items: _list(builder, [items], {})),
    itertools.repeat: _positional(2, lambda b, item, n: b.operator("aten::mul", b.list([item]), n)),
    list: _list,
    dict: _dict,
    getattr: _getattr,
    setattr: _positional(3, _setattr),
    hasattr: _positional(2, _hasattr),
    prelude.rows_of: _as("py::zip", 2),
    prelude.has_class: _as("py::has_type", 2),
    object.__init__: _always(None),
    math.prod: _over_items("py::product", ("start",)),
    math.pow: _positional(2, _float_power),
    warnings.warn: _as("aten::warn", 1, 2, 3, keywords=("category", "stacklevel")),
    torch.is_tensor: _positional(1, _is_tensor),
    torch.device: _device,
    torch.Size: _positional(1, _size),
    torch.finfo: _as("py::finfo", 1),
    torch.iinfo: _as("py::iinfo", 1),
    torch.tensor: _as_tensor("aten::tensor"),
    torch.as_tensor: _as_tensor("aten::as_tensor"),
    torch.is_grad_enabled: _as("aten::is_grad_enabled", 0),
    torch.is_autocast_enabled: _as("py::is_autocast_enabled", 0, 1),
    torch.set_grad_enabled: _positional(1, _set_grad_enabled),
    torch.jit.is_scripting: _always(True),
    torch.jit.is_tracing: _always(False),
    torch._C._get_tracing_state: _always(None),
    torch.jit.isinstance: _positional(2, _jit_isinstance),
    torch.jit.fork: _fork,
    **dict.fromkeys(_NEVER_TRUE, _always(False)),
    **{builtin: _as(f"aten::{builtin.__name__}", 1) for builtin in (ord, chr, bin, hex, oct, hash)},
    **{getattr(math, name): partial(_math, name) for name in MATH_FUNCTIONS},
    **{getattr(operator, name): _as(f"aten::{kind}") for name, kind in _OPERATOR_NAMES.items()},
}
_RESTATED_BY_CALLEE: dict[Any, Any] = {
    sum: prelude.total,
    any: prelude.any_true,
    all: prelude.all_true,
    zip: prelude.zipped,
    enumerate: prelude.enumerated,
    torch.autograd.grad: prelude.autograd_grad,
    torch.broadcast_shapes: prelude.broadcast_shapes,
    torch.einsum: prelude.einsum,
    torch.jit.wait: prelude.waited,
    torch.get_default_dtype: prelude.default_dtype,
    torch._check: prelude.check,
    torch._assert: prelude.assert_true,
    torch.Tensor.new_tensor: prelude.new_tensor,
    torch._native_multi_head_attention: prelude_attention.attention,
    torch._transformer_encoder_layer_fwd: prelude_attention.encoder_layer,
    torch.nn.Module.children: prelude.children,
    torch.nn.Module.named_children: prelude.named_children,
    torch.nn.Sequential.__getitem__: prelude.child_at,
    torch.nn.ModuleList.__getitem__: prelude.child_at,
}
# Keyed by identity, since a callee need not be hashable.
_LOWERINGS = {id(callee): lowering for callee, lowering in _BY_CALLEE.items()}
_RESTATED = {id(callee): function for callee, function in _RESTATED_BY_CALLEE.items()}
