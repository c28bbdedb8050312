"""Lowers expressions. What a name, an attribute or a call means is left to each dialect."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from lampwork.errors import Source
from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.flow import Flow
from lampwork.frontend.lowering.result_types import NUMBERS, name_of
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import INT, NONE, STR, TENSOR

BINARY: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv",
    ast.Mod: "remainder", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "__and__",
    ast.BitOr: "__or__", ast.BitXor: "__xor__", ast.LShift: "__lshift__", ast.RShift: "__rshift__",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Is: "__is__", ast.IsNot: "__isnot__",
}  # fmt: skip
_UNARY = {ast.USub: "neg", ast.UAdd: "positive", ast.Invert: "bitwise_not"}
_CONVERSIONS = {ord("r"): Kind.REPR, ord("s"): "aten::str", ord("a"): Kind.ASCII}

_EAGER = "Move it to a function marked @torch.jit.ignore, which runs in Python."
_UNSUPPORTED = {
    "Try": ("`try`", f"Test for the condition with `if`. Or: {_EAGER}"),
    "Yield": ("`yield`", "Build a list and return it."),
    "YieldFrom": ("`yield from`", "Build a list and return it."),
    "Global": ("`global`", "Keep state in an attribute of a module."),
    "ClassDef": ("a class definition", "Define the class outside the function."),
    "Match": ("`match`", "Use `if` and `elif`."),
    "Set": ("a set", "Use a list, or the keys of a dict."),
    "SetComp": ("a set", "Use a list, or the keys of a dict."),
}

Syntax = TypeVar("Syntax")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Text:
    """The source that a syntax tree was parsed from. Its first line is line `offset + 1`."""

    file: str
    lines: Sequence[str]
    offset: int = 0


class Expressions(Flow, ABC):
    def __init__(self, graph: Graph, text: Text | None) -> None:
        """Nodes lowered without a `text` take the location of whatever calls them."""
        super().__init__(graph)
        self.text = text

    @abstractmethod
    def name(self, name: str) -> Value: ...

    @abstractmethod
    def attribute(self, node: ast.Attribute) -> Value: ...

    @abstractmethod
    def call(self, node: ast.Call) -> Value: ...

    @contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        outer = self.source
        if text := self.text:
            line = text.lines[node.lineno - 1].rstrip()
            end = (node.end_col_offset or 0) if node.end_lineno == node.lineno else len(line)
            number = node.lineno + text.offset
            self.source = Source(text.file, number, self.graph.name, line, node.col_offset, end)
        try:
            yield
        finally:
            self.source = outer

    def unsupported(self, node: ast.AST) -> Value:
        kind = type(node).__name__
        what, remedy = _UNSUPPORTED.get(kind, (f"this syntax ({kind})", _EAGER))
        self.refuse(f"{what} is not supported in compiled code", remedy)

    def expression(self, node: ast.expr) -> Value:
        with self.at(node):
            return self.lower_expression(node)

    def lower_expression(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(literal):
                return self.constant(literal)
            case ast.Name(name):
                return self.name(name)
            case ast.Attribute():
                return self.attribute(node)
            case ast.Call():
                return self.call(node)
            case ast.BinOp():
                return self._binary_chain(node)
            case ast.UnaryOp(ast.Not(), operand):
                return self.negate(self.condition(operand))
            case ast.UnaryOp(operator, operand):
                value = self.expression(operand)
                if isinstance(operator, ast.USub) and type(self.known(value)) in (int, float):
                    return self.constant(-self.known(value))
                return self.operator(f"aten::{_UNARY[type(operator)]}", value)
            case ast.BoolOp(operator, operands):
                return self._short_circuit(operator, operands, as_condition=False)
            case ast.Compare(left, operators, operands):
                return self._compare(self.expression(left), operators, operands)
            case ast.IfExp(test, then, otherwise):
                arms = self.arms(test, self.expression, then, otherwise)
                return self.choose(self.condition(test), *arms)
            case ast.Tuple(items):
                values = self.spread(items)
                if isinstance(values, Value):
                    return self.operator(Kind.TUPLE, values)
                return self.tuple(values)
            case ast.List(items):
                values = self.spread(items)
                return values if isinstance(values, Value) else self.list(values)
            case ast.Dict(keys, items):
                return self._dict_display(keys, items)
            case ast.Subscript(container, index):
                return self.subscript(self.expression(container), index)
            case ast.Slice():
                return self.emit(Kind.SLICE, *self._bounds(node))
            case ast.JoinedStr(parts):
                return self._formatted(parts)
        return self.unsupported(node)

    def condition(self, node: ast.expr) -> Value:
        with self.at(node):
            if isinstance(node, ast.BoolOp):
                return self._short_circuit(node.op, node.values, as_condition=True)
            return self.truth(self.expression(node))

    def spread(self, items: Sequence[ast.expr]) -> Sequence[Value] | Value:
        """The items one by one, or as a list where a starred item has no fixed length."""
        values: list[Value] = []
        whole = None
        for item in items:
            if not isinstance(item, ast.Starred):
                values.append(self.expression(item))
            elif (known := self.known_items(starred := self.expression(item.value))) is not None:
                values += known
            else:
                whole = self._concatenate(whole, self.list(values)) if values else whole
                whole = self._concatenate(
                    whole, self.operator("aten::list", self.sequence(starred))
                )
                values = []
        if whole and values:
            return self._concatenate(whole, self.list(values))
        return whole or values

    def _concatenate(self, first: Value | None, second: Value) -> Value:
        return self.operator("aten::add", first, second) if first else second

    def _dict_display(self, keys: Sequence[ast.expr | None], items: Sequence[ast.expr]) -> Value:
        pairs = [
            (self.expression(key) if key else None, self.expression(item))
            for key, item in zip(keys, items, strict=True)
        ]
        if all(keys):
            return self.dict([key for key, _ in pairs if key], [item for _, item in pairs])
        result = self.dict([], [])
        for key, item in pairs:
            self.operator("aten::update", result, self.dict([key], [item]) if key else item)
        return result

    def _binary_chain(self, node: ast.expr) -> Value:
        """A loop down the left operands, because a sum of many terms is a deep tree."""
        chain = []
        while isinstance(node, ast.BinOp):
            chain.append(node)
            node = node.left
        value = self.expression(node)
        for link in reversed(chain):
            with self.at(link):
                value = self.binary(link.op, value, self.expression(link.right))
        return value

    def binary(self, operator: ast.operator, left: Value, right: Value) -> Value:
        template, fields = self.known(left), self.known_items(right)
        if isinstance(operator, ast.Mod) and isinstance(template, str) and "{}" not in template:
            if fields is None and self.is_sure(right, *NUMBERS, STR):
                fields = [right]
            # A tensor prints differently under `%s` and `{}`.
            codes = [piece[:1] for piece in template.split("%")[1:]]
            plain = {"d": NUMBERS, "s": (*NUMBERS, STR)}
            pairs = zip(codes, fields or (), strict=False)
            fits = all(self.is_sure(field, *plain.get(code, ())) for code, field in pairs)
            if fields and fits and len(codes) == len(fields):
                fields = [
                    self.operator("aten::Int", field) if code == "d" else field
                    for code, field in zip(codes, fields, strict=True)
                ]
                template = template.replace("%d", "{}").replace("%s", "{}")
                return self.operator("aten::format", self.constant(template), *fields)
        return self.operator(f"aten::{BINARY[type(operator)]}", left, right)

    def _short_circuit(
        self, operator: ast.boolop, operands: Sequence[ast.expr], as_condition: bool
    ) -> Value:
        lower = self.condition if as_condition else self.expression
        is_and = isinstance(operator, ast.And)

        def combine(value: Value, operand: ast.expr) -> Value:
            test = self.truth(value)
            settled = self.constant(not is_and) if test is value else value
            arms = (lambda: lower(operand), lambda: settled)
            return self.choose(test, *(arms if is_and else arms[::-1]))

        value = lower(operands[0])
        for operand in operands[1:]:
            value = combine(value, operand)
        return value

    def _compare(
        self, left: Value, operators: Sequence[ast.cmpop], operands: Sequence[ast.expr]
    ) -> Value:
        operator, operand = operators[0], operands[0]
        if isinstance(operator, ast.In | ast.NotIn):
            if isinstance(operand, ast.Set):
                operand = ast.copy_location(ast.Tuple(operand.elts), operand)
            right = self.expression(operand)
            if self.has_builtin_type(right):
                result = self.operator("aten::__contains__", right, left)
            else:
                result = self.truth(self.call_method(right, "__contains__", left))
            result = self.negate(result) if isinstance(operator, ast.NotIn) else result
        else:
            right = self.expression(operand)
            constants = UNKNOWN is not self.known(left) and right.type == NONE
            if isinstance(operator, ast.Is | ast.IsNot) and constants and right not in self.guesses:
                result = self.constant((left.type == NONE) == isinstance(operator, ast.Is))
            else:
                result = self.operator(f"aten::{BINARY[type(operator)]}", left, right)
        if len(operators) == 1:
            return result
        rest = operators[1:], operands[1:]
        return self.choose(self.truth(result), lambda: self._compare(right, *rest), lambda: result)

    def _formatted(self, parts: Sequence[ast.expr]) -> Value:
        template, fields = "", []
        for part in parts:
            if isinstance(part, ast.Constant) and "{" not in str(part.value):
                template += str(part.value)
                continue
            field = self.expression(part.value if isinstance(part, ast.FormattedValue) else part)
            if isinstance(part, ast.FormattedValue):
                if part.conversion in _CONVERSIONS:
                    field = self.operator(_CONVERSIONS[part.conversion], field)
                if part.format_spec:
                    field = self.operator(
                        Kind.FORMAT_VALUE, field, self.expression(part.format_spec)
                    )
            template += "{}"
            fields.append(field)
        text = self.constant(template)
        return self.operator("aten::format", text, *fields) if fields else text

    def _bounds(self, node: ast.Slice) -> Sequence[Value]:
        bounds = (node.lower, node.upper, node.step)
        return [self.expression(bound) if bound else self.constant(None) for bound in bounds]

    def arms(
        self, test: ast.expr, lower: Callable[[Syntax], Result], then: Syntax, otherwise: Syntax
    ) -> tuple[Callable[[], Result], Callable[[], Result]]:
        def arm(outcome: bool) -> Result:
            with self.under(test, outcome):
                return lower(then if outcome else otherwise)

        return partial(arm, True), partial(arm, False)

    def under(self, test: ast.expr, outcome: bool) -> AbstractContextManager[None]:
        """The setting in which the side of an `if` for this outcome is lowered."""
        return nullcontext()

    def subscript(self, container: Value, syntax: ast.expr) -> Value:
        index = self.expression(syntax)
        if self.is_sure(container, TENSOR) and (view := self._basic_view(container, index)):
            return view
        items, position = self.known_items(container), self.known(index)
        if items is not None and type(position) is int and -len(items) <= position < len(items):
            return items[position]
        if index.node.kind == Kind.SLICE and name_of(container.type) in ("List", "str"):
            part = self.emit("aten::__getitem__", container, index, type=container.type)
            return self.guess(part) if container in self.guesses else part
        return self.index(container, index)

    def index(self, container: Value, index: Value) -> Value:
        if self.has_builtin_type(container):
            return self.item(container, index)
        return self.call_method(container, "__getitem__", index)

    def _basic_view(self, tensor: Value, index: Value) -> Value | None:
        """Indexing by ints, slices, None and `...`, as one view after another."""
        items = self.known_items(index) if index.node.kind == Kind.TUPLE_CONSTRUCT else [index]
        assert items is not None
        ellipses = [at for at, item in enumerate(items) if self.known(item) is Ellipsis]
        if len(ellipses) > 1 or len(items) == len(ellipses):
            return None
        for item in items:
            parts = item.node.inputs if item.node.kind == Kind.SLICE else [item]
            if self.known(item) is not Ellipsis and not all(
                self.is_sure(p, INT, NONE) for p in parts
            ):
                return None
        split = ellipses[0] if ellipses else len(items)
        before, after = items[:split], items[split + 1 :]
        if before and after:
            return None  # Counting from both ends would miss that there are too many indices.
        dim = 0
        for item in before:
            tensor = self._view(tensor, dim, item)
            dim += item.type != INT
        dim = -1
        for item in reversed(after):
            tensor = self._view(tensor, dim, item)
            dim -= item.type != INT
        return tensor

    def _view(self, tensor: Value, dim: int, item: Value) -> Value:
        if item.node.kind == Kind.SLICE:
            start, stop, step = item.node.inputs
            step = self.constant(1) if step.type == NONE else step
            return self.emit(
                "aten::slice", tensor, self.constant(dim), start, stop, step, type=TENSOR
            )
        if item.type == NONE:
            return self.emit("aten::unsqueeze", tensor, self.constant(dim), type=TENSOR)
        return self.emit("aten::select", tensor, self.constant(dim), item, type=TENSOR)
