"""Lowers a call whose callee is known: a builtin, an operator, a Python function or a class."""

from __future__ import annotations

import dataclasses
import inspect
from abc import ABCMeta
from collections.abc import Sequence
from functools import wraps
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, UnionType
from typing import Any, Union, get_args, get_origin
from weakref import WeakKeyDictionary

import torch
from torch.nn.utils import rnn

from lampwork.errors import CompileError
from lampwork.frontend.lowering.builder import NO_KEYWORDS, UNKNOWN, Builder, Keywords
from lampwork.frontend.lowering.function import ANY_ARGUMENTS, Default, Function
from lampwork.frontend.python import (
    members,
    prelude,
    prelude_control,
    prelude_masked,
    prelude_modules,
)
from lampwork.frontend.python.builtin_calls import LOWERINGS, RESTATED, Lowering, positional
from lampwork.frontend.python.queries import is_query, query
from lampwork.frontend.python.source import (
    Origin,
    fixed_or_read,
    function_of,
    function_origin,
    is_torchs,
    new_function,
    origin_of,
    with_defaults,
)
from lampwork.hosts.torch import internals
from lampwork.hosts.torch.dynamo import traces_its_arguments
from lampwork.hosts.torch.schemas import (
    NO_REDUCTION,
    kind_of_callable,
    makes_tensors_of_numbers,
    omits_reduction,
)
from lampwork.hosts.torch.torchscript import is_torchscript
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import COND, Kind
from lampwork.ir.types import ANY
from lampwork.ops.builtins.objects import Bound

_refusals: WeakKeyDictionary[Function, str] = WeakKeyDictionary()


def call_known(
    builder: Builder, callee: object, args: Sequence[Value], named: Keywords = NO_KEYWORDS
) -> Value:
    if isinstance(callee, Function):
        return callee.call(builder, args, named)
    if isinstance(callee, MethodType):
        receiver = fixed_or_read(builder, callee.__self__)
        return call_known(builder, callee.__func__, [receiver, *args], named)
    if is_torchscript(callee):
        return builder.call_method(builder.constant(callee), "__call__", *args, named=named)
    callee = restated(callee)
    result = None
    if lowering := _LOWERINGS.get(id(callee)):
        result = lowering(builder, args, named)
    elif traces_its_arguments(callee):
        _refuse_closures(builder, callee.__name__, [*args, *named.values()])
    elif is_query(callee):
        result = query(builder, callee, args, named)
    elif kind := kind_of_callable(callee):
        gives_tensor = isinstance(callee, BuiltinFunctionType) or makes_tensors_of_numbers(callee)
        written_as = "function" if gives_tensor else ""
        if isinstance(callee, BuiltinFunctionType) and omits_reduction(kind, len(args), named):
            named = {**named, "reduction": builder.constant(NO_REDUCTION)}
        result = members.torch_call(builder, kind, args, named, written_as)
    elif isinstance(callee, FunctionType):
        result = _call_function(builder, callee, args, named)
    elif isinstance(callee, type):
        result = _construct(builder, callee, args, named)
    elif isinstance(callee, MethodDescriptorType) and args:
        name = callee.__name__
        if callee.__objclass__ is internals.TensorBase and members.is_operator_method(name):
            result = members.tensor_method(builder, args[0], name, args[1:], named)
    return result or call_python(builder, callee, args, named)


def _refuse_closures(builder: Builder, name: str, args: Sequence[Value]) -> None:
    for value in args:
        is_record = value.node.kind == Kind.NAMED_TUPLE
        known = builder.known(value.node.inputs[0] if is_record else value)
        if isinstance(known, Function) or (is_record and issubclass(known, Bound)):
            builder.refuse(
                f"`{name}` reads the Python of the function that it is given, and this has none",
                "Define that function at the top of a module, or use torch.compile.",
            )


def restated(callee: object) -> Any:
    """The prelude's function that stands in for it, or else the callee itself."""
    return _RESTATED.get(id(callee)) or internals.without_script_if_tracing(callee)


def call_python(
    builder: Builder, callee: object, args: Sequence[Value], named: Keywords = NO_KEYWORDS
) -> Value:
    if not callable(callee):
        return builder.mistake(f"a {type(callee).__name__} cannot be called", TypeError)
    return builder.emit(Kind.PYTHON_OP, *args, named=named, function=callee)


def compiled_form(function: FunctionType) -> Function | None:
    """None if it is to run in Python."""
    if is_left_to_python(function) or function_origin(function) is Origin.RUNTIME:
        return None
    compiled = function_of(function)
    if compiled not in _refusals:
        try:
            compiled.compile()
        except CompileError as error:
            where = f" ({error.source})" if error.source else ""
            _refusals[compiled] = str(error).partition("\n")[0] + where
    return None if compiled in _refusals else compiled


def entry_form(function: FunctionType) -> Function | None:
    """What the user has asked to compile does so or raises, unless a decorator is in the way."""
    if (stand_in := restated(function)) is not function:
        copy = function_of(stand_in).private_copy()
        copy.origin = function.__code__
        return copy
    if isinstance(getattr(function, "__wrapped__", None), FunctionType) or is_torchs(function):
        compiled = compiled_form(function)
        return compiled.private_copy() if compiled else None
    compiled = new_function(function, is_entry=True)
    compiled.compile()
    return compiled


def only_in_python(function: FunctionType) -> Function:
    @wraps(function)
    def spread(args: Sequence[object], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def build(graph: Graph) -> None:
        inputs = [graph.add_input(ANY, name) for name in ANY_ARGUMENTS.parameters]
        graph.set_outputs([call_python(Builder(graph), spread, inputs)])

    return Function(function.__name__, ANY_ARGUMENTS, build)


def modifier_of(function: object) -> str:
    """What a decorator of `torch.jit` has said of it, such as "ignore", "unused" or "export"."""
    return str(getattr(function, "_torchscript_modifier", "")).partition(" ")[0]


def is_left_to_python(function: FunctionType) -> bool:
    """A library marks as unused what TorchScript cannot compile, and calls it from code that was
    never meant for TorchScript. So there the mark means nothing."""
    modifier = modifier_of(function)
    if modifier == "unused":
        return is_torchs(function) or function_origin(function) is not Origin.LIBRARY
    # torch's quantized layers mark a `forward` that TorchScript replaces by its overloads.
    return modifier in ("ignore", "_drop") and not function.__module__.startswith("torch.ao.nn.")


def is_marked_by_user(function: object) -> bool:
    """Whether the user wants Python to run it. A library marks what TorchScript cannot compile."""
    if not isinstance(function, FunctionType):
        return False
    return is_left_to_python(function) and function_origin(function) is Origin.USER


def _call_function(
    builder: Builder, function: FunctionType, args: Sequence[Value], named: Keywords
) -> Value | None:
    if modifier_of(function) == "unused" and is_left_to_python(function):
        message = f"`{function.__name__}` is marked @torch.jit.unused, and cannot be called"
        return builder.raise_error(message, RuntimeError)
    if function_origin(function) is Origin.USER and "<locals>" not in function.__qualname__:
        builder.assume(function, "__code__", function.__code__)
    if compiled := compiled_form(function):
        return compiled.call(builder, args, named)
    result = call_python(builder, function, args, named)
    if function_origin(function) is not Origin.RUNTIME and not is_left_to_python(function):
        result.node.attributes["reason"] = _refusals[function_of(function)]
    return result


def _construct(builder: Builder, cls: Any, args: Sequence[Value], named: Keywords) -> Value | None:
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        if cls is rnn.PackedSequence:
            checked = call_known(builder, internals.packed_sequence_fields, args, named)
            return builder.emit(
                Kind.NAMED_TUPLE, builder.constant(cls), *builder.unpack(checked, 4)
            )
        if not cls.__new__.__module__.startswith("namedtuple_"):
            return None
        fields = _bind_fields(builder, cls, args, named)
        return builder.emit(Kind.NAMED_TUPLE, builder.constant(cls), *fields.values())
    is_plain = type(cls) in (type, ABCMeta) and cls.__new__ is object.__new__
    is_runtimes = origin_of(cls.__module__) is Origin.RUNTIME and cls is not torch.autocast
    if not is_plain or issubclass(cls, torch.nn.Module) or is_runtimes:
        return None
    initialiser = cls.__init__
    builder.assume(cls, "__init__", initialiser, is_guarded=isinstance(initialiser, FunctionType))
    code = getattr(initialiser, "__code__", None)
    is_generated = dataclasses.is_dataclass(cls) and code and code.co_filename == "<string>"
    if is_generated:
        return _construct_dataclass(builder, cls, args, named)
    instance = builder.emit(Kind.CREATE_OBJECT, builder.constant(cls))
    call_known(builder, initialiser, [instance, *args], named)
    return instance


def _construct_dataclass(
    builder: Builder, cls: Any, args: Sequence[Value], named: Keywords
) -> Value | None:
    fields = dataclasses.fields(cls)
    given = inspect.signature(cls).parameters
    only_for_init = [name for name in given if name not in {field.name for field in fields}]
    if not set(only_for_init) <= cls.__dataclass_fields__.keys():
        return None
    factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
    values = _bind_fields(builder, cls, args, named, factories)
    instance = builder.emit(Kind.CREATE_OBJECT, builder.constant(cls))
    for name in (field.name for field in fields if field.init or field.name in factories):
        value = values.get(name) or call_known(builder, factories[name], [])
        builder.node(Kind.SET_ATTR, instance, value, name=name)
    if hasattr(cls, "__post_init__"):
        call_known(builder, cls.__post_init__, [instance, *map(values.__getitem__, only_for_init)])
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


def _getattr(builder: Builder, args: Sequence[Value], named: Keywords) -> Value | None:
    if len(args) != 2:
        return call_known(builder, prelude.attribute_or, args, named)
    if isinstance(name := builder.known(args[1]), str):
        return builder.get_attribute(args[0], name)
    return builder.call_method(builder.emit(Kind.ATTRIBUTE, *args), "__call__")


def _jit_isinstance(builder: Builder, value: Value, wanted: Value) -> Value | None:
    known = [builder.known(item) for item in builder.known_items(wanted) or [wanted]]
    if len(known) == 1 and isinstance(known[0], type):
        return builder.operator(Kind.ISINSTANCE, value, wanted)
    if (pattern := _pattern(Union, known)) is None:
        return None
    return call_known(builder, prelude.conforms, [value, builder.constant(pattern)])


def _pattern(origin: object, parts: Sequence[object]) -> tuple[Any, ...] | None:
    """A generic type as `prelude.conforms` takes it, or None if only torch can judge by it."""
    inner = [
        ("class", part) if isinstance(part, type) else _pattern(get_origin(part), get_args(part))
        for part in parts
    ]
    name = {list: "list", dict: "dict", tuple: "tuple", Union: "any", UnionType: "any"}.get(origin)
    return (name, *inner) if name and inner and None not in inner else None


def _fork(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    """The call is made at once, and its result is its own future."""
    if (callee := builder.known(args[0])) is not UNKNOWN:
        return call_known(builder, callee, args[1:], named)
    return builder.call_method(args[0], "__call__", *args[1:], named=named)


def _either_side(builder: Builder, pred: Value, first: Value, second: Value, args: Value) -> Value:
    def side(function: Value) -> Value:
        return builder.call_method(builder.emit(Kind.APPLY, function, args, none), "__call__")

    none = builder.keyword_dict({})
    result = builder.choose(builder.truth(pred), lambda: side(first), lambda: side(second))
    result.node.written_as = COND
    return result


def _are_distinct(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    query = prelude_modules.are_distinct
    return builder.emit(Kind.PYTHON_OP, *args, function=query, query="identity")


def _has_no_repeats(builder: Builder, pairs: Value) -> Value:
    """A file has no Python to ask, and takes the way that is right for either answer."""
    restatement: Any = prelude_modules.has_no_repeats
    answer = function_of(restatement).call(builder, [pairs], {})
    answer.node.attributes["saved_as"] = False
    return answer


def _with_neutral_elements(builder: Builder, args: Sequence[Value], named: Keywords) -> Value:
    """It is given a function only for that function's name, which a model file would not keep."""
    name = builder.constant(builder.known(args[0]).__name__)
    return call_known(builder, prelude_masked.with_neutral_elements, [name, *args[1:]], named)


_CALLING_OTHERS: dict[Any, Lowering] = {
    internals.with_neutral_elements: _with_neutral_elements,
    prelude_modules.are_distinct: _are_distinct,
    prelude_modules.has_no_repeats: positional(1, _has_no_repeats),
    prelude_control.either_side: positional(4, _either_side),
    getattr: _getattr,
    torch.jit.isinstance: positional(2, _jit_isinstance),
    torch.jit.fork: _fork,
}
# Keyed by identity, since a callee need not be hashable.
_LOWERINGS = {id(callee): lowering for callee, lowering in (LOWERINGS | _CALLING_OTHERS).items()}
_RESTATED = {id(callee): function for callee, function in RESTATED.items()} | {
    id(torch.cond): prelude_control.cond,
    id(torch.while_loop): prelude_control.while_loop,
}
