"""Lowers the expressions that both dialects have."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.compiler import Compiler, D
from lampwork.frontend.lowering.result_types import NUMBERS, name_of
from lampwork.frontend.lowering.tensor_views import basic_view
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import NONE, STR, TENSOR

BINARY: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv",
    ast.Mod: "remainder", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "__and__",
    ast.BitOr: "__or__", ast.BitXor: "__xor__", ast.LShift: "__lshift__", ast.RShift: "__rshift__",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Is: "__is__", ast.IsNot: "__isnot__",
}  # fmt: skip
_UNARY = {ast.USub: "neg", ast.UAdd: "positive", ast.Invert: "bitwise_not"}
_CONVERSIONS = {ord("r"): Kind.REPR, ord("s"): "aten::str", ord("a"): Kind.ASCII}

Syntax = TypeVar("Syntax")
Result = TypeVar("Result")


def lower(compiler: Compiler[D], node: ast.expr) -> Value:
    builder = compiler.builder
    match node:
        case ast.Constant(literal):
            return builder.constant(literal)
        case ast.BinOp():
            return _binary_chain(compiler, node)
        case ast.UnaryOp(ast.Not(), operand):
            return builder.negate(condition(compiler, operand))
        case ast.UnaryOp(operator, operand):
            value = compiler.expression(operand)
            if isinstance(operator, ast.USub) and type(builder.known(value)) in (int, float):
                return builder.constant(-builder.known(value))
            return builder.operator(f"aten::{_UNARY[type(operator)]}", value)
        case ast.BoolOp(operator, operands):
            return _short_circuit(compiler, operator, operands, as_condition=False)
        case ast.Compare(left, operators, operands):
            return _compare(compiler, compiler.expression(left), operators, operands)
        case ast.IfExp(test, then, otherwise):
            sides = arms(compiler, test, compiler.expression, then, otherwise)
            return compiler.scope.choose(condition(compiler, test), *sides)
        case ast.Tuple(items):
            values = spread(compiler, items)
            if isinstance(values, Value):
                return builder.operator(Kind.TUPLE, values)
            return builder.tuple(values)
        case ast.List(items):
            values = spread(compiler, items)
            return values if isinstance(values, Value) else builder.list(values)
        case ast.Dict(keys, items):
            return _dict_display(compiler, keys, items)
        case ast.Subscript(container, index):
            return subscript(compiler, compiler.expression(container), compiler.expression(index))
        case ast.Slice():
            return builder.emit(Kind.SLICE, *_bounds(compiler, node))
        case ast.JoinedStr(parts):
            return _formatted(compiler, parts)
    compiler.unsupported(node)


def condition(compiler: Compiler[D], node: ast.expr) -> Value:
    with compiler.at(node):
        if isinstance(node, ast.BoolOp):
            return _short_circuit(compiler, node.op, node.values, as_condition=True)
        return compiler.builder.truth(compiler.expression(node))


def spread(compiler: Compiler[D], items: Sequence[ast.expr]) -> Sequence[Value] | Value:
    """The items one by one, or as a list where a starred item has no fixed length."""
    builder = compiler.builder
    values: list[Value] = []
    whole = None
    for item in items:
        if not isinstance(item, ast.Starred):
            values.append(compiler.expression(item))
        elif (known := builder.known_items(starred := compiler.expression(item.value))) is not None:
            values += known
        else:
            whole = _concatenate(compiler, whole, builder.list(values)) if values else whole
            whole = _concatenate(
                compiler, whole, builder.operator("aten::list", builder.sequence(starred))
            )
            values = []
    if whole and values:
        return _concatenate(compiler, whole, builder.list(values))
    return whole or values


def _concatenate(compiler: Compiler[D], first: Value | None, second: Value) -> Value:
    return compiler.builder.operator("aten::add", first, second) if first else second


def _dict_display(
    compiler: Compiler[D], keys: Sequence[ast.expr | None], items: Sequence[ast.expr]
) -> Value:
    builder = compiler.builder
    pairs = [
        (compiler.expression(key) if key else None, compiler.expression(item))
        for key, item in zip(keys, items, strict=True)
    ]
    if all(keys):
        return builder.dict([key for key, _ in pairs if key], [item for _, item in pairs])
    result = builder.dict([], [])
    for key, item in pairs:
        builder.operator("aten::update", result, builder.dict([key], [item]) if key else item)
    return result


def _binary_chain(compiler: Compiler[D], node: ast.expr) -> Value:
    """A loop down the left operands, because a sum of many terms is a deep tree."""
    chain = []
    while isinstance(node, ast.BinOp):
        chain.append(node)
        node = node.left
    value = compiler.expression(node)
    for link in reversed(chain):
        with compiler.at(link):
            value = binary(compiler, link.op, value, compiler.expression(link.right))
    return value


def binary(compiler: Compiler[D], operator: ast.operator, left: Value, right: Value) -> Value:
    builder = compiler.builder
    template, fields = builder.known(left), builder.known_items(right)
    if isinstance(operator, ast.Mod) and isinstance(template, str) and "{}" not in template:
        if fields is None and builder.is_sure(right, *NUMBERS, STR):
            fields = [right]
        # A tensor prints differently under `%s` and `{}`.
        codes = [piece[:1] for piece in template.split("%")[1:]]
        plain = {"d": NUMBERS, "s": (*NUMBERS, STR)}
        pairs = zip(codes, fields or (), strict=False)
        fits = all(builder.is_sure(field, *plain.get(code, ())) for code, field in pairs)
        if fields and fits and len(codes) == len(fields):
            fields = [
                builder.operator("aten::Int", field) if code == "d" else field
                for code, field in zip(codes, fields, strict=True)
            ]
            template = template.replace("%d", "{}").replace("%s", "{}")
            return builder.operator("aten::format", builder.constant(template), *fields)
    return compiler.dialect.operator(compiler, f"aten::{BINARY[type(operator)]}", left, right)


def _short_circuit(
    compiler: Compiler[D], operator: ast.boolop, operands: Sequence[ast.expr], as_condition: bool
) -> Value:
    builder = compiler.builder
    evaluate = partial(condition, compiler) if as_condition else compiler.expression
    is_and = isinstance(operator, ast.And)

    def combine(value: Value, operand: ast.expr) -> Value:
        test = builder.truth(value)
        settled = builder.constant(not is_and) if test is value else value
        sides = (lambda: evaluate(operand), lambda: settled)
        return compiler.scope.choose(test, *(sides if is_and else sides[::-1]))

    value = evaluate(operands[0])
    for operand in operands[1:]:
        value = combine(value, operand)
    return value


def _compare(
    compiler: Compiler[D], left: Value, operators: Sequence[ast.cmpop], operands: Sequence[ast.expr]
) -> Value:
    builder = compiler.builder
    operator, operand = operators[0], operands[0]
    if isinstance(operator, ast.In | ast.NotIn):
        right = compiler.expression(operand)
        if builder.has_builtin_type(right):
            result = builder.operator("aten::__contains__", right, left)
        else:
            result = builder.truth(builder.call_method(right, "__contains__", left))
        result = builder.negate(result) if isinstance(operator, ast.NotIn) else result
    else:
        right = compiler.expression(operand)
        constants = UNKNOWN is not builder.known(left) and right.type == NONE
        if isinstance(operator, ast.Is | ast.IsNot) and constants and right not in builder.guesses:
            result = builder.constant((left.type == NONE) == isinstance(operator, ast.Is))
        else:
            result = compiler.dialect.operator(
                compiler, f"aten::{BINARY[type(operator)]}", left, right
            )
    if len(operators) == 1:
        return result
    rest = operators[1:], operands[1:]
    return compiler.scope.choose(
        builder.truth(result), lambda: _compare(compiler, right, *rest), lambda: result
    )


def _formatted(compiler: Compiler[D], parts: Sequence[ast.expr]) -> Value:
    builder = compiler.builder
    template, fields = "", []
    for part in parts:
        if isinstance(part, ast.Constant) and "{" not in str(part.value):
            template += str(part.value)
            continue
        field = compiler.expression(part.value if isinstance(part, ast.FormattedValue) else part)
        if isinstance(part, ast.FormattedValue):
            if part.conversion in _CONVERSIONS:
                field = builder.operator(_CONVERSIONS[part.conversion], field)
            if part.format_spec:
                field = builder.operator(
                    Kind.FORMAT_VALUE, field, compiler.expression(part.format_spec)
                )
        template += "{}"
        fields.append(field)
    text = builder.constant(template)
    return builder.operator("aten::format", text, *fields) if fields else text


def _bounds(compiler: Compiler[D], node: ast.Slice) -> Sequence[Value]:
    bounds = (node.lower, node.upper, node.step)
    return [
        compiler.expression(bound) if bound else compiler.builder.constant(None) for bound in bounds
    ]


def arms(
    compiler: Compiler[D],
    test: ast.expr,
    lower_side: Callable[[Syntax], Result],
    then: Syntax,
    otherwise: Syntax,
) -> tuple[Callable[[], Result], Callable[[], Result]]:
    def arm(outcome: bool) -> Result:
        with compiler.dialect.under(compiler, test, outcome):
            return lower_side(then if outcome else otherwise)

    return partial(arm, True), partial(arm, False)


def subscript(compiler: Compiler[D], container: Value, index: Value) -> Value:
    builder = compiler.builder
    if builder.is_sure(container, TENSOR) and (view := basic_view(builder, container, index)):
        return view
    items, position = builder.known_items(container), builder.known(index)
    if items is not None and type(position) is int and -len(items) <= position < len(items):
        return items[position]
    if index.node.kind == Kind.SLICE and name_of(container.type) in ("List", "str"):
        part = builder.emit("aten::__getitem__", container, index, type=container.type)
        return builder.guess(part) if container in builder.guesses else part
    return item_of(compiler, container, index)


def item_of(compiler: Compiler[D], container: Value, index: Value) -> Value:
    builder = compiler.builder
    if builder.has_builtin_type(container):
        return builder.item(container, index)
    return builder.call_method(container, "__getitem__", index)
