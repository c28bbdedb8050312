"""The language of an archive's code, where `torch.NAME` is the operator `aten::NAME`.

It can reach only allowed operators, the archive's own definitions, and the attributes and methods
of instances of the archive's own classes.
"""

from __future__ import annotations

import ast
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from lampwork.formats.allowed import is_allowed, refuse_if_reached, takes_a_function_or_file
from lampwork.formats.torchscript import restated
from lampwork.frontend.lowering import scopes
from lampwork.frontend.lowering.builder import Keywords
from lampwork.frontend.lowering.expressions import Text
from lampwork.frontend.lowering.function import Function
from lampwork.frontend.lowering.result_types import NUMBERS, annotated_type
from lampwork.frontend.lowering.statements import Iteration, Statements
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


class ArchiveCompiler(Statements):
    def __init__(self, graph: Graph, text: Text | None, definitions: Definitions) -> None:
        super().__init__(graph, text)
        self._definitions = definitions
        self._receiver: Value | None = None
        self._class: Any = None
        self._forked: dict[str, ast.FunctionDef] = {}

    def lower_definition(self, definition: ast.FunctionDef, cls: type | None) -> None:
        with self.at(definition):
            for parameter in scopes.parameters_of(definition):
                value = self.graph.add_input(annotated_type(parameter.annotation), parameter.arg)
                if value.type == FLOAT:  # TorchScript takes an int here, and makes it a float.
                    value = self.operator("aten::Float", value)
                self.write(parameter.arg, self.guess(value))
            if cls and (definition.args.posonlyargs or definition.args.args):
                self._receiver, self._class = self.graph.inputs[0], cls
                self._receiver.type = NamedType(f"{cls.__module__}.{cls.__name__}")
            self.finish(definition.body)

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

    def name(self, name: str) -> Value:
        if name in _NAMED_NUMBERS and name not in self.variables:
            return self.constant(_NAMED_NUMBERS[name])
        return self.read(name)

    def _dotted(self, node: ast.expr) -> str:
        """A global's qualified name, or "" for any other expression."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in _ROOTS and node.id not in self.variables:
            return ".".join([node.id, *reversed(parts)])
        return ""

    def attribute(self, node: ast.Attribute) -> Value:
        if not (dotted := self._dotted(node)):
            return self.member(self.expression(node.value), node.attr)
        owner, _, last = dotted.rpartition(".")
        constants = self._definitions.constants
        if owner == "CONSTANTS" and last[1:].isdecimal() and int(last[1:]) < len(constants):
            value = self.constant(constants[int(last[1:])])
            value.type = TENSOR if hasattr(self.known(value), "shape") else value.type
            return value
        if isinstance(function := self._definitions.find(dotted), Function):
            return self.constant(function)
        cls = self._definitions.find(owner)
        if isinstance(cls, type) and issubclass(cls, Enum) and last in cls.__members__:
            return self.constant(cls[last])
        self.refuse(f"the archive does not define `{dotted}`")

    def _object(self, value: Value) -> Value:
        if value is self._receiver or value.node.kind == Kind.CREATE_OBJECT:
            return value
        return self.emit(Kind.ARCHIVE_OBJECT, value, type=value.type)

    def _attribute_name(self, name: str) -> str:
        if is_special(name):
            self.refuse(f"an archive may not use the attribute `{name}`")
        return name.removesuffix(KEYWORD_SUFFIX)

    def member(self, owner: Value, name: str) -> Value:
        value = self.get_attribute(self._object(owner), name := self._attribute_name(name))
        if owner is self._receiver:
            value.type = self._class.__types__.get(name, ANY)
        return self.guess(value)

    def set_member(self, owner: Value, name: str, value: Value) -> None:
        self.node(Kind.SET_ATTR, self._object(owner), value, name=self._attribute_name(name))

    def enter(self, manager: ast.expr) -> tuple[Value, Callable[[], object]]:
        return self.enter_object(self._object(self.expression(manager)))

    def iteration(self, node: ast.expr) -> Iteration:
        match node:
            case ast.Call(ast.Name("range"), args):
                return self.over_range([self.expression(arg) for arg in args])
        return self.over_sequence(self.expression(node))

    def statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.FunctionDef):
            self._forked[node.name] = node
        else:
            super().statement(node)

    def call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Name) and node.func.id not in self.variables:
            return self._call_builtin(node.func.id, node)
        if dotted := self._dotted(node.func):
            return self._call_global(dotted, node)
        if not isinstance(node.func, ast.Attribute):
            if not isinstance(function := self.known(self.expression(node.func)), Function):
                self.refuse("an archive may call only its own functions")
            return function.call(self, *self._arguments(node))
        receiver, name = self.expression(node.func.value), node.func.attr
        if name == "tolist" and not node.args:
            return self.emit("aten::tolist", receiver)
        args, named = self._arguments(node)
        if receiver is self._receiver and name in self._class.__methods__:
            return Function.call(self._class.__methods__[name], self, [receiver, *args], named)
        return self.call_method(self._object(receiver), name, *args, named=named)

    def _arguments(self, node: ast.Call) -> tuple[Sequence[Value], Keywords]:
        args = [self.expression(arg) for arg in node.args]
        return args, {str(keyword.arg): self.expression(keyword.value) for keyword in node.keywords}

    def _call_builtin(self, name: str, node: ast.Call) -> Value:
        match name, node.args:
            case "annotate", [annotation, syntax]:
                type, value = annotated_type(annotation), self.expression(syntax)
                if type in _IMPLICIT_CONVERSIONS and value.type != type:
                    return self.operator(_IMPLICIT_CONVERSIONS[type], value)
                return self.annotate(value, type)
            case "unchecked_cast", [annotation, syntax]:
                type = annotated_type(annotation)
                return self.guess(
                    self.emit(Kind.UNCHECKED_CAST, self.expression(syntax), type=type)
                )
            case "uninitialized", [annotation]:
                return self.uninitialized(annotated_type(annotation))
            case "getattr", [owner, ast.Constant(str(attribute))]:
                return self.member(self.expression(owner), attribute)
            case "isinstance", [value, annotation]:
                return self._is_instance(self.expression(value), annotation)
            case "fork", [ast.Name(function)] if function in self._forked:
                return self._fork(self._forked.pop(function))
            case _, args if name in _FUNCTIONS:
                return self.operator(_FUNCTIONS[name], *map(self.expression, args))
        self.refuse(f"an archive may not call `{name}`")

    def _fork(self, definition: ast.FunctionDef) -> Value:
        """The body runs at once, and its result is its own future."""
        *body, last = definition.body
        if not isinstance(last, ast.Return) or last.value is None:
            self.refuse("a forked function must end by returning a value")
        self.statements(body)
        return self.expression(last.value)

    def _is_instance(self, value: Value, annotation: ast.expr) -> Value:
        cls: object = None
        match annotation:
            case ast.Tuple([first, *rest]):
                others = ast.Tuple(rest) if len(rest) > 1 else (rest or [first])[0]
                arms = (lambda: self.true, lambda: self._is_instance(value, others))
                return self.choose(self._is_instance(value, first), *arms)
            case ast.Subscript(ast.Name("List") as kind, item):
                arms = (lambda: self._starts_with(value, item), lambda: self.false)
                return self.choose(self._is_instance(value, kind), *arms)
            case ast.Name(name) | ast.Subscript(ast.Name(name)):
                cls = _CLASSES.get(name)
            case ast.Attribute():
                cls = self._definitions.find(self._dotted(annotation))
        if cls is None or isinstance(cls, Function):
            self.refuse("this type cannot be tested for")
        return self.operator(Kind.ISINSTANCE, value, self.constant(cls))

    def _starts_with(self, items: Value, annotation: ast.expr) -> Value:
        """A list has no element type here, so its first item speaks for it."""
        return self.choose(
            self.truth(self.length(items)),
            lambda: self._is_instance(self.item(items, self.constant(0)), annotation),
            lambda: self.true,
        )

    def _call_global(self, dotted: str, node: ast.Call) -> Value:
        match dotted.split("."):
            case ["torch", name] | ["torch", "autograd", "grad" as name]:
                return self._call_operator(f"aten::{name}", *self._arguments(node))
            case ["ops", namespace, name]:
                return self._call_operator(f"{namespace}::{name}", *self._arguments(node))
        owner, _, last = dotted.rpartition(".")
        found = self._definitions.find(dotted)
        if isinstance(found, Function):
            return found.call(self, *self._arguments(node))
        if (
            found
            and issubclass(found, tuple)
            and len(node.args) == len(vars(found.__mro__[1])["_fields"])
        ):
            return self.emit(Kind.NAMED_TUPLE, self.constant(found), *self._arguments(node)[0])
        cls = self._definitions.find(owner)
        if last == "__new__" and isinstance(cls, type) and not issubclass(cls, tuple | Enum):
            return self.emit(Kind.CREATE_OBJECT, self.constant(cls))
        self.refuse(f"the archive does not define `{dotted}`")

    def _call_operator(self, kind: str, args: Sequence[Value], named: Keywords) -> Value:
        if kind in _PROMOTING and len(args) >= 2:
            args = [args[0], self._as_number(args[1]), *args[2:]]
            if kind in ("aten::add", "aten::mul") and len(args) == 2 and args[1].type == TENSOR:
                args = [self._as_number(args[0]), args[1]] if not named else args
        if kind == "aten::__lshift__" and [arg.type for arg in args] == [INT, INT]:
            count = self.known(args[1])
            if type(count) is int and 0 <= count < 63:  # Native code can wrap a product.
                kind, args = "aten::mul", [args[0], self.constant(1 << count)]
        if function := self._restatement(kind, args, named):
            return function.call(self, args, named)
        if not is_allowed(kind):
            return refuse_if_reached(self, kind)
        if takes_a_function_or_file(kind, named):
            self.refuse(f"an archive may not pass a function or a file to `{kind}`")
        if kind == Kind.RAISE:
            self.node(kind, *[*args, self.constant(None), self.constant(None)][:2])
            self.leave_by_error()
            return self.constant(None)
        if kind == "aten::device" and len(args) == 1 and self.known(args[0]) == "cpu":
            return self.constant(Device("cpu"))
        named = {name: self._as_enum(name, value) for name, value in named.items()}
        result = self.operator("aten::abs" if kind == Kind.ABS else kind, *args, named=named)
        if kind in ("aten::size", "aten::stride") and result.type != INT:
            return self.emit("aten::list", result, type=result.type, fresh=True)
        if kind in _WRAPPING and result.type in (INT, SCALAR, ANY):
            return self.guess(self.emit(Kind.WRAP_INT, result, type=result.type))
        return result

    def _as_number(self, value: Value) -> Value:
        """Tracing saves the 2.5 of `x * 2.5` as a tensor, which still promotes as a number."""
        known = self.known(value)
        is_scalar = value.type == TENSOR and getattr(known, "ndim", None) == 0
        if is_scalar and str(known.dtype).removeprefix("torch.") in ("float64", "int64"):
            return self.constant(known.item())
        return value

    def _as_enum(self, keyword: str, value: Value) -> Value:
        members = {int(member): member for member in _ENUM_KEYWORDS.get(keyword, ())}
        number = self.known(value)
        return (
            self.constant(members[number]) if type(number) is int and number in members else value
        )

    def _restatement(self, kind: str, args: Sequence[Value], named: Keywords) -> Function | None:
        name, last_version = restated.OPERATORS.get(kind, ("", 0))
        is_restatement = self.text is None
        if self._definitions.version > last_version or is_restatement:
            return None
        first = args[0].type if args else ANY
        if kind.startswith("aten::div") and (named or first in NUMBERS):
            return None
        if "out" in named or (kind == "aten::pow" and first in (TENSOR, FLOAT)):
            return None
        function = self._definitions.find(f"{restated.MODULE}.{name}")
        assert isinstance(function, Function)
        return function
