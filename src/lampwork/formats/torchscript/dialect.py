"""The language of an archive's code, where `torch.NAME` is the operator `aten::NAME`.

It can reach only allowed operators, the archive's own definitions, and the attributes and methods
of instances of the archive's own classes.
"""

from __future__ import annotations

import ast
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from enum import Enum
from typing import Any

from lampwork.formats.allowed import is_allowed, refuse_if_reached, takes_a_function_or_file
from lampwork.formats.torchscript import restated
from lampwork.frontend.lowering import expressions, statements, syntax
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.compiler import Compiler, Entered, Text
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.iterations import Iteration, over_range, over_sequence
from lampwork.frontend.lowering.result_types import NUMBERS, annotated_type
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, FLOAT, INT, SCALAR, TENSOR, NamedType, list_of
from lampwork.ops.builtins.objects import is_special

# Added before parsing to an attribute whose name is one of Python's keywords.
KEYWORD_SUFFIX = "__keyword"

_NAMED_NUMBERS = {"inf": math.inf, "nan": math.nan, "infj": complex(0, math.inf)}
_FUNCTIONS = {
    "int": "aten::Int", "float": "aten::Float", "bool": "aten::Bool", "str": "aten::str",
    "sorted": "aten::sorted", "print": Kind.PRINT, "len": "aten::len",
}  # fmt: skip
_IMPLICIT_CONVERSIONS = {INT: "aten::Int", FLOAT: "aten::Float", SCALAR: "aten::ScalarImplicit"}
_CLASSES: dict[str, object] = {
    "Tensor": TENSOR, "int": int, "float": float, "bool": bool, "str": str, "complex": complex,
    "NoneType": type(None), "Device": Device, "List": list, "list": list, "Tuple": tuple,
    "tuple": tuple, "Dict": dict, "dict": dict,
}  # fmt: skip
_ENUM_KEYWORDS: dict[str, Any] = {"dtype": DType, "layout": Layout, "memory_format": MemoryFormat}
_LIST_RESULTS = frozenset(
    f"aten::{name}"
    for name in ("chunk", "split", "split_with_sizes", "unbind", "meshgrid", "broadcast_tensors")
)
_PROMOTING = frozenset(
    f"aten::{name}"
    for name in (
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "floor_divide",
        "remainder",
        "lt",
        "le",
        "gt",
        "ge",
    )
)
_WRAPPING = ("aten::add", "aten::sub", "aten::mul", "aten::neg", "aten::__lshift__")
_ROOTS = ("__torch__", "CONSTANTS", "torch", "ops", restated.MODULE)


class Definitions(ABC):
    version: int
    constants: Sequence[Any]

    @abstractmethod
    def find(self, name: str) -> type | Function | None: ...


class ArchiveBuilder(Builder):
    def has_builtin_type(self, value: Value) -> bool:
        return True

    def sequence(self, value: Value) -> Value:
        return value

    def unpackable(self, value: Value) -> Value:
        if value.type == TENSOR and value.node.kind.startswith("aten::"):
            value.type = ANY  # So the operator has several results.
        return value

    def tensor_operator(self, kind: str, args: Sequence[Value], named: Keywords) -> Value:
        result = super().tensor_operator(kind, args, named)
        result.type = list_of(TENSOR) if kind in _LIST_RESULTS else TENSOR
        return result


class Archive:
    """The dialect, with what it knows of the function that is being lowered."""

    def __init__(self, definitions: Definitions) -> None:
        self.definitions = definitions
        self.receiver: Value | None = None
        self.cls: Any = None
        self.forked: dict[str, ast.FunctionDef] = {}

    def compiler(self, graph: Graph, text: Text | None) -> ArchiveCompiler:
        return Compiler(ArchiveBuilder(graph), self, text)

    def expression(self, compiler: ArchiveCompiler, node: ast.expr) -> Value:
        match node:
            case ast.Name(name):
                return _variable(compiler, name)
            case ast.Attribute():
                return _attribute(compiler, node)
            case ast.Call():
                return _call(compiler, node)
        return expressions.lower(compiler, node)

    def statement(self, compiler: ArchiveCompiler, node: ast.stmt) -> None:
        if isinstance(node, ast.FunctionDef):
            self.forked[node.name] = node
        else:
            statements.lower(compiler, node)

    def operator(self, compiler: ArchiveCompiler, kind: str, left: Value, right: Value) -> Value:
        return compiler.builder.operator(kind, left, right)

    def bind(self, compiler: ArchiveCompiler, name: str, value: Value) -> None:
        compiler.scope.write(name, value)

    def member(self, compiler: ArchiveCompiler, owner: Value, name: str) -> Value:
        checked, name = _object(compiler, owner), _attribute_name(compiler, name)
        value = compiler.builder.get_attribute(checked, name)
        if owner is self.receiver:
            value.type = self.cls.__types__.get(name, ANY)
        return compiler.builder.guess(value)

    def set_member(self, compiler: ArchiveCompiler, owner: Value, name: str, value: Value) -> None:
        checked, name = _object(compiler, owner), _attribute_name(compiler, name)
        compiler.builder.node(Kind.SET_ATTR, checked, value, name=name)

    def iteration(self, compiler: ArchiveCompiler, node: ast.expr) -> Iteration:
        match node:
            case ast.Call(ast.Name("range"), args):
                return over_range(compiler.builder, [compiler.expression(arg) for arg in args])
        return over_sequence(compiler.builder, compiler.expression(node))

    def enter(self, compiler: ArchiveCompiler, manager: ast.expr) -> Entered:
        return statements.enter_object(compiler, _object(compiler, compiler.expression(manager)))

    def under(self, compiler: ArchiveCompiler, test: ast.expr, outcome: bool) -> nullcontext[None]:
        return nullcontext()


ArchiveCompiler = Compiler[Archive]


def lower_definition(
    compiler: ArchiveCompiler, definition: ast.FunctionDef, cls: type | None
) -> None:
    builder = compiler.builder
    with compiler.at(definition):
        for parameter in syntax.parameters_of(definition):
            value = builder.graph.add_input(annotated_type(parameter.annotation), parameter.arg)
            if value.type == FLOAT:  # TorchScript takes an int here, and makes it a float.
                value = builder.operator("aten::Float", value)
            compiler.scope.write(parameter.arg, builder.guess(value))
        if cls and (definition.args.posonlyargs or definition.args.args):
            compiler.dialect.receiver, compiler.dialect.cls = builder.graph.inputs[0], cls
            compiler.dialect.receiver.type = NamedType(f"{cls.__module__}.{cls.__name__}")
        statements.finish(compiler, definition.body)


def _variable(compiler: ArchiveCompiler, name: str) -> Value:
    scope = compiler.scope
    if name in _NAMED_NUMBERS and name not in scope.variables:
        return compiler.builder.constant(_NAMED_NUMBERS[name])
    return scope.read(name)


def _dotted(compiler: ArchiveCompiler, node: ast.expr) -> str:
    """A global's qualified name, or "" for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name) and node.id in _ROOTS and node.id not in compiler.scope.variables:
        return ".".join([node.id, *reversed(parts)])
    return ""


def _attribute(compiler: ArchiveCompiler, node: ast.Attribute) -> Value:
    builder = compiler.builder
    if not (dotted := _dotted(compiler, node)):
        return compiler.dialect.member(compiler, compiler.expression(node.value), node.attr)
    owner, _, last = dotted.rpartition(".")
    constants = compiler.dialect.definitions.constants
    if owner == "CONSTANTS" and last[1:].isdecimal() and int(last[1:]) < len(constants):
        value = builder.constant(constants[int(last[1:])])
        value.type = TENSOR if hasattr(builder.known(value), "shape") else value.type
        return value
    if isinstance(function := compiler.dialect.definitions.find(dotted), Function):
        return builder.constant(function)
    cls = compiler.dialect.definitions.find(owner)
    if isinstance(cls, type) and issubclass(cls, Enum) and last in cls.__members__:
        return builder.constant(cls[last])
    builder.refuse(f"the archive does not define `{dotted}`")


def _object(compiler: ArchiveCompiler, value: Value) -> Value:
    if value is compiler.dialect.receiver or value.node.kind == Kind.CREATE_OBJECT:
        return value
    return compiler.builder.emit(Kind.ARCHIVE_OBJECT, value, type=value.type)


def _attribute_name(compiler: ArchiveCompiler, name: str) -> str:
    if is_special(name):
        compiler.builder.refuse(f"an archive may not use the attribute `{name}`")
    return name.removesuffix(KEYWORD_SUFFIX)


def _call(compiler: ArchiveCompiler, node: ast.Call) -> Value:
    builder = compiler.builder
    if isinstance(node.func, ast.Name) and node.func.id not in compiler.scope.variables:
        return _call_builtin(compiler, node.func.id, node)
    if dotted := _dotted(compiler, node.func):
        return _call_global(compiler, dotted, node)
    if not isinstance(node.func, ast.Attribute):
        if not isinstance(function := builder.known(compiler.expression(node.func)), Function):
            builder.refuse("an archive may call only its own functions")
        return function.call(builder, *_arguments(compiler, node))
    receiver, name = compiler.expression(node.func.value), node.func.attr
    if name == "tolist" and not node.args:
        return builder.emit("aten::tolist", receiver)
    args, named = _arguments(compiler, node)
    if receiver is compiler.dialect.receiver and name in compiler.dialect.cls.__methods__:
        return Function.call(
            compiler.dialect.cls.__methods__[name], builder, [receiver, *args], named
        )
    return builder.call_method(_object(compiler, receiver), name, *args, named=named)


def _arguments(compiler: ArchiveCompiler, node: ast.Call) -> tuple[Sequence[Value], Keywords]:
    args = [compiler.expression(arg) for arg in node.args]
    return args, {str(keyword.arg): compiler.expression(keyword.value) for keyword in node.keywords}


def _call_builtin(compiler: ArchiveCompiler, name: str, node: ast.Call) -> Value:
    builder = compiler.builder
    match name, node.args:
        case "annotate", [annotation, operand]:
            type, value = annotated_type(annotation), compiler.expression(operand)
            if type in _IMPLICIT_CONVERSIONS and value.type != type:
                return builder.operator(_IMPLICIT_CONVERSIONS[type], value)
            return builder.annotate(value, type)
        case "unchecked_cast", [annotation, operand]:
            type = annotated_type(annotation)
            return builder.guess(
                builder.emit(Kind.UNCHECKED_CAST, compiler.expression(operand), type=type)
            )
        case "uninitialized", [annotation]:
            return builder.uninitialized(annotated_type(annotation))
        case "getattr", [owner, ast.Constant(str(attribute))]:
            return compiler.dialect.member(compiler, compiler.expression(owner), attribute)
        case "isinstance", [value, annotation]:
            return _is_instance(compiler, compiler.expression(value), annotation)
        case "fork", [ast.Name(function)] if function in compiler.dialect.forked:
            return _fork(compiler, compiler.dialect.forked.pop(function))
        case _, args if name in _FUNCTIONS:
            return builder.operator(_FUNCTIONS[name], *map(compiler.expression, args))
    builder.refuse(f"an archive may not call `{name}`")


def _fork(compiler: ArchiveCompiler, definition: ast.FunctionDef) -> Value:
    """The body runs at once, and its result is its own future."""
    *body, last = definition.body
    if not isinstance(last, ast.Return) or last.value is None:
        compiler.builder.refuse("a forked function must end by returning a value")
    statements.block(compiler, body)
    return compiler.expression(last.value)


def _is_instance(compiler: ArchiveCompiler, value: Value, annotation: ast.expr) -> Value:
    builder, scope = compiler.builder, compiler.scope
    cls: object = None
    match annotation:
        case ast.Tuple([first, *rest]):
            others = ast.Tuple(rest) if len(rest) > 1 else (rest or [first])[0]
            arms = (lambda: scope.true, lambda: _is_instance(compiler, value, others))
            return scope.choose(_is_instance(compiler, value, first), *arms)
        case ast.Subscript(ast.Name("List") as kind, item):
            arms = (lambda: _starts_with(compiler, value, item), lambda: scope.false)
            return scope.choose(_is_instance(compiler, value, kind), *arms)
        case ast.Name(name) | ast.Subscript(ast.Name(name)):
            cls = _CLASSES.get(name)
        case ast.Attribute():
            cls = compiler.dialect.definitions.find(_dotted(compiler, annotation))
    if cls is None or isinstance(cls, Function):
        builder.refuse("this type cannot be tested for")
    return builder.operator(Kind.ISINSTANCE, value, builder.constant(cls))


def _starts_with(compiler: ArchiveCompiler, items: Value, annotation: ast.expr) -> Value:
    """A list has no element type here, so its first item speaks for it."""
    builder, scope = compiler.builder, compiler.scope
    return scope.choose(
        builder.truth(builder.length(items)),
        lambda: _is_instance(compiler, builder.item(items, builder.constant(0)), annotation),
        lambda: scope.true,
    )


def _call_global(compiler: ArchiveCompiler, dotted: str, node: ast.Call) -> Value:
    builder = compiler.builder
    match dotted.split("."):
        case ["torch", name] | ["torch", "autograd", "grad" as name]:
            return _call_operator(compiler, f"aten::{name}", *_arguments(compiler, node))
        case ["ops", namespace, name]:
            return _call_operator(compiler, f"{namespace}::{name}", *_arguments(compiler, node))
    owner, _, last = dotted.rpartition(".")
    found = compiler.dialect.definitions.find(dotted)
    if isinstance(found, Function):
        return found.call(builder, *_arguments(compiler, node))
    if (
        found
        and issubclass(found, tuple)
        and len(node.args) == len(vars(found.__mro__[1])["_fields"])
    ):
        return builder.emit(
            Kind.NAMED_TUPLE, builder.constant(found), *_arguments(compiler, node)[0]
        )
    cls = compiler.dialect.definitions.find(owner)
    if last == "__new__" and isinstance(cls, type) and not issubclass(cls, tuple | Enum):
        return builder.emit(Kind.CREATE_OBJECT, builder.constant(cls))
    builder.refuse(f"the archive does not define `{dotted}`")


def _call_operator(
    compiler: ArchiveCompiler, kind: str, args: Sequence[Value], named: Keywords
) -> Value:
    builder = compiler.builder
    if kind in _PROMOTING and len(args) >= 2:
        args = [args[0], _as_number(compiler, args[1]), *args[2:]]
        if kind in ("aten::add", "aten::mul") and len(args) == 2 and args[1].type == TENSOR:
            args = [_as_number(compiler, args[0]), args[1]] if not named else args
    if kind == "aten::__lshift__" and [arg.type for arg in args] == [INT, INT]:
        count = builder.known(args[1])
        if type(count) is int and 0 <= count < 63:  # Native code can wrap a product.
            kind, args = "aten::mul", [args[0], builder.constant(1 << count)]
    if function := _restatement(compiler, kind, args, named):
        return function.call(builder, args, named)
    if not is_allowed(kind):
        return refuse_if_reached(builder, kind)
    if takes_a_function_or_file(kind, named):
        builder.refuse(f"an archive may not pass a function or a file to `{kind}`")
    if kind == Kind.RAISE:
        builder.node(kind, *[*args, builder.constant(None), builder.constant(None)][:2])
        compiler.scope.leave_by_error()
        return builder.constant(None)
    if kind == "aten::device" and len(args) == 1 and builder.known(args[0]) == "cpu":
        return builder.constant(Device("cpu"))
    named = {name: _as_enum(compiler, name, value) for name, value in named.items()}
    result = builder.operator("aten::abs" if kind == Kind.ABS else kind, *args, named=named)
    if kind in ("aten::size", "aten::stride") and result.type != INT:
        return builder.emit("aten::list", result, type=result.type, fresh=True)
    if kind in _WRAPPING and result.type in (INT, SCALAR, ANY):
        return builder.guess(builder.emit(Kind.WRAP_INT, result, type=result.type))
    return result


def _as_number(compiler: ArchiveCompiler, value: Value) -> Value:
    """Tracing saves the 2.5 of `x * 2.5` as a tensor, which still promotes as a number."""
    builder = compiler.builder
    known = builder.known(value)
    is_scalar = value.type == TENSOR and getattr(known, "ndim", None) == 0
    if is_scalar and str(known.dtype).removeprefix("torch.") in ("float64", "int64"):
        return builder.constant(known.item())
    return value


def _as_enum(compiler: ArchiveCompiler, keyword: str, value: Value) -> Value:
    builder = compiler.builder
    members = {int(member): member for member in _ENUM_KEYWORDS.get(keyword, ())}
    number = builder.known(value)
    return builder.constant(members[number]) if type(number) is int and number in members else value


def _restatement(
    compiler: ArchiveCompiler, kind: str, args: Sequence[Value], named: Keywords
) -> Function | None:
    name, last_version = restated.OPERATORS.get(kind, ("", 0))
    is_restatement = compiler.text is None
    if compiler.dialect.definitions.version > last_version or is_restatement:
        return None
    first = args[0].type if args else ANY
    if kind.startswith("aten::div") and (named or first in NUMBERS):
        return None
    if "out" in named or (kind == "aten::pow" and first in (TENSOR, FLOAT)):
        return None
    function = compiler.dialect.definitions.find(f"{restated.MODULE}.{name}")
    assert isinstance(function, Function)
    return function
