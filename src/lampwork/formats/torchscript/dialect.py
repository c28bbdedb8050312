"""The language of an archive's code, where `torch.NAME` is the operator `aten::NAME`.

It can reach only allowed operators, the archive's own definitions, and the attributes and methods
of instances of the archive's own classes.
"""

from __future__ import annotations

import ast
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from enum import Enum

from lampwork.formats.classes import ArchiveClass
from lampwork.formats.torchscript import restated
from lampwork.formats.torchscript.annotations import converted, is_instance
from lampwork.formats.torchscript.operators import Operators, keep_messages_native
from lampwork.formats.torchscript.syntax import KEYWORD_SUFFIX
from lampwork.frontend.lowering import expressions, statements, syntax
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.compiler import Compiler, Entered, Text
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.iterations import Iteration, over_range, over_sequence
from lampwork.frontend.lowering.result_types import annotated_type
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, FLOAT, INT, SCALAR, STR, TENSOR, NamedType, list_of
from lampwork.ops.builtins.objects import is_special

_NAMED_NUMBERS = {
    "inf": math.inf, "nan": math.nan, "infj": complex(0, math.inf), "nanj": complex(0, math.nan),
}  # fmt: skip
_FUNCTIONS = {
    "int": "aten::Int", "float": "aten::Float", "bool": "aten::Bool", "str": "aten::str",
    "complex": "aten::Complex", "sorted": "aten::sorted", "print": Kind.PRINT, "len": "aten::len",
}  # fmt: skip
_IMPLICIT_CONVERSIONS = {INT: "aten::Int", FLOAT: "aten::Float", SCALAR: "aten::ScalarImplicit"}
_LIST_RESULTS = frozenset(
    f"aten::{name}"
    for name in ("chunk", "split", "split_with_sizes", "unbind", "meshgrid", "broadcast_tensors")
)
_ROOTS = ("__torch__", "CONSTANTS", "torch", "ops", restated.MODULE)


class Definitions(ABC):
    version: int
    constants: Sequence[object]
    # The constants that have become attributes of a class's one instance, with their names.
    adopted: Mapping[tuple[type, int], str]
    is_trusted: bool  # Its code comes from this process, and may use any operator.

    @abstractmethod
    def find(self, name: str) -> type | Function | None: ...

    def named_class(self, annotation: ast.expr) -> type | None:
        found = self.find(_qualified_name(annotation))
        return found if isinstance(found, type) else None

    def restatement(self, name: str) -> Function:
        function = self.find(f"{restated.MODULE}.{name}")
        assert isinstance(function, Function)
        return function


class ArchiveBuilder(Builder):
    def has_builtin_type(self, value: Value) -> bool:
        return True

    def sequence(self, value: Value) -> Value:
        return value

    def item(self, container: Value, index: Value) -> Value:
        if container.type == STR:
            return self.emit("torchscript::__getitem__", container, index, type=STR)
        return super().item(container, index)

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
        self.cls: type[ArchiveClass] = ArchiveClass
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
        match node:
            case ast.FunctionDef(name):
                self.forked[name] = node
            case ast.AnnAssign(ast.Name(name), ast.Attribute(), ast.Subscript(container, key)):
                # Only an item of a `ModuleList` or a `ModuleDict` is printed with its type.
                compiler.scope.write(name, _child(compiler, container, key))
            case _:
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
    compiler: ArchiveCompiler, definition: ast.FunctionDef, cls: type[ArchiveClass] | None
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
    keep_messages_native(builder.graph)


def lower_entry(compiler: ArchiveCompiler, definition: ast.FunctionDef, body: Function) -> None:
    """A function that converts arguments from Python to their declared types, and calls `body`."""
    builder, find = compiler.builder, compiler.dialect.definitions.named_class
    with compiler.at(definition):
        args = [
            converted(builder, builder.graph.add_input(ANY, given.arg), given.annotation, find)
            for given in syntax.parameters_of(definition)
        ]
        builder.graph.set_outputs([builder.emit(Kind.CALL_FUNCTION, *args, graph=body.graph)])


def _variable(compiler: ArchiveCompiler, name: str) -> Value:
    scope = compiler.scope
    if name in _NAMED_NUMBERS and name not in scope.variables:
        return compiler.builder.constant(_NAMED_NUMBERS[name])
    return scope.read(name)


def _qualified_name(node: ast.expr) -> str:
    """A global's name, or "" for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name) and node.id in _ROOTS:
        return ".".join([node.id, *reversed(parts)])
    return ""


def _dotted(compiler: ArchiveCompiler, node: ast.expr) -> str:
    """The same, unless a variable hides the global."""
    name = _qualified_name(node)
    return "" if name.partition(".")[0] in compiler.scope.variables else name


def _attribute(compiler: ArchiveCompiler, node: ast.Attribute) -> Value:
    builder = compiler.builder
    if not (dotted := _dotted(compiler, node)):
        return compiler.dialect.member(compiler, compiler.expression(node.value), node.attr)
    owner, _, last = dotted.rpartition(".")
    dialect = compiler.dialect
    constants = dialect.definitions.constants
    if owner == "CONSTANTS" and last[1:].isdecimal() and int(last[1:]) < len(constants):
        name = dialect.definitions.adopted.get((dialect.cls, int(last[1:])))
        if name and dialect.receiver is not None:
            return dialect.member(compiler, dialect.receiver, name)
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


def _child(compiler: ArchiveCompiler, container: ast.expr, key: ast.expr) -> Value:
    builder, parent = compiler.builder, _object(compiler, compiler.expression(container))
    name_of_child = compiler.dialect.definitions.restatement("child_name")
    name = name_of_child.call(builder, [parent, compiler.expression(key)], {})
    owner = builder.emit(Kind.ARCHIVE_OWNER, parent, name)
    return builder.call_method(builder.emit(Kind.ATTRIBUTE, owner, name), "__call__")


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
    builder, find = compiler.builder, compiler.dialect.definitions.named_class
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
            return is_instance(builder, compiler.expression(value), annotation, find)
        case "fork", [ast.Name(function)] if function in compiler.dialect.forked:
            return _fork(compiler, compiler.dialect.forked.pop(function))
        case _, args if name in _FUNCTIONS:
            return _call_operator(compiler, _FUNCTIONS[name], [*map(compiler.expression, args)], {})
    builder.refuse(f"an archive may not call `{name}`")


def _fork(compiler: ArchiveCompiler, definition: ast.FunctionDef) -> Value:
    """The body runs at once, and its result is its own future."""
    *body, last = definition.body
    if not isinstance(last, ast.Return) or last.value is None:
        compiler.builder.refuse("a forked function must end by returning a value")
    statements.block(compiler, body)
    return compiler.expression(last.value)


def _call_global(compiler: ArchiveCompiler, dotted: str, node: ast.Call) -> Value:
    builder = compiler.builder
    match dotted.split("."):
        case ["torch", name] | ["torch", "autograd", "grad" | "backward" as name]:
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
    builder, definitions = compiler.builder, compiler.dialect.definitions
    if kind == Kind.RAISE:
        builder.node(kind, *[*args, builder.constant(None), builder.constant(None)][:2])
        compiler.scope.leave_by_error()
        return builder.constant(None)
    restatement = definitions.restatement if compiler.text else None
    operators = Operators(builder, definitions.version, definitions.is_trusted, restatement)
    return operators.call(kind, args, named)
