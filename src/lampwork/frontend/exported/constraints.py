"""The tests that an exported program makes of its inputs: those of torch's own module, and no more.

So a dtype is not tested, and a dynamic size may be 0 or 1 unless its least value is above 2.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from lampwork.errors import GuardFailed
from lampwork.frontend.exported.numbers import on_numbers
from lampwork.frontend.exported.trees import Path, require, spelled
from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TENSOR

_REFUSAL = "the program was not exported for these inputs: "
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_",
    ast.BitOr: "or_", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Not: "not",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip


@dataclass(frozen=True)
class Dynamic:
    """A size or an int that may vary, as `factor * symbol + offset`."""

    symbol: str
    factor: int = 1
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.factor}*n{self.offset:+}".removeprefix("1*").removesuffix("+0")

    @staticmethod
    def parse(text: str) -> Dynamic | None:
        """From SymPy's `str` or `srepr`. None if it has another form; guards then cover it."""
        try:
            terms = _terms(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError):
            return None
        offset = terms.pop("", 0)
        return Dynamic(*terms.popitem(), offset) if len(terms) == 1 else None


def _terms(node: ast.expr) -> dict[str, int]:
    """The factor of each symbol in a linear expression. The constant is that of ""."""
    match node:
        case ast.Constant(int(number)):
            return {"": number}
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return {name: 1}
        case ast.Call(ast.Name("Integer"), [inner]):
            return _terms(inner)
        case ast.UnaryOp(ast.USub(), inner):
            return _product({"": -1}, _terms(inner))
        case ast.BinOp(a, ast.Sub(), b):
            return _sum(_terms(a), _product({"": -1}, _terms(b)))
        case ast.BinOp(a, ast.Add(), b) | ast.Call(ast.Name("Add"), [a, b]):
            return _sum(_terms(a), _terms(b))
        case ast.BinOp(a, ast.Mult(), b) | ast.Call(ast.Name("Mul"), [a, b]):
            return _product(*sorted(map(_terms, (a, b)), key=lambda terms: [*terms] != [""]))
    raise ValueError


def _sum(a: dict[str, int], b: dict[str, int]) -> dict[str, int]:
    return {name: a.get(name, 0) + b.get(name, 0) for name in a | b}


def _product(number: dict[str, int], terms: dict[str, int]) -> dict[str, int]:
    if [*number] != [""]:
        raise ValueError
    return {name: number[""] * factor for name, factor in terms.items()}


@dataclass(frozen=True)
class Sizes:
    """Those of a tensor. None stands for any."""

    each: Sequence[int | Dynamic | None]


# What a leaf must be: a tensor, an int that may vary, a constant, or (for None) anything.
Expected = Sizes | Dynamic | float | str | None
Range = tuple[int | None, int | None]


@dataclass(frozen=True)
class Constraints:
    leaves: Sequence[Expected]
    ranges: Mapping[Dynamic | None, Range]
    guards: Sequence[str]  # Python expressions in which `L['x']` is the argument `x`.


def emit_checks(builder: Builder, constraints: Constraints, leaves: Mapping[Path, Value]) -> None:
    checks = _Checks(builder, constraints.ranges)
    for (path, value), expected in zip(leaves.items(), constraints.leaves, strict=True):
        if isinstance(expected, Sizes):
            checks.tensor(spelled(path), value, expected.each)
        else:
            checks.number(spelled(path), value, expected)
    guards = _Guards(builder, leaves)
    for text in constraints.guards:
        try:
            holds = builder.truth(guards.value(ast.parse(text, mode="eval").body))
        except (SyntaxError, LookupError):
            builder.raise_error(f"the program's guard `{text:.200}` is not understood", GuardFailed)
        else:
            message = partial(builder.constant, f"{_REFUSAL}it needs {text}")
            require(builder, holds, message, GuardFailed)


class _Checks:
    def __init__(self, builder: Builder, ranges: Mapping[Dynamic | None, Range]) -> None:
        self.builder, self.ranges = builder, ranges
        self.first: dict[str, tuple[Dynamic, str, Value]] = {}  # Where each symbol was first met.

    def operator(self, name: str, *operands: object) -> Value:
        values = (x if isinstance(x, Value) else self.builder.constant(x) for x in operands)
        return self.builder.operator(f"aten::{name}", *values)

    def require(self, holds: Value, name: str, value: Value, wanted: str) -> None:
        before, after = f"{_REFUSAL}{name} is ", f", and must be {wanted}"
        message = partial(self.operator, "format", "{}{}{}", before, value, after)
        require(self.builder, holds, message, GuardFailed)

    def tensor(self, name: str, x: Value, sizes: Sequence[int | Dynamic | None]) -> None:
        if not sizes:  # A number may do as well.
            return
        builder = self.builder
        is_tensor = builder.operator(Kind.ISINSTANCE, x, builder.constant(TENSOR))
        message = partial(builder.constant, f"the program takes a tensor for `{name}`")
        require(builder, is_tensor, message, TypeError)
        rank = self.operator("dim", x)
        self.require(self.operator("ge", rank, len(sizes)), f"{name}.dim()", rank, str(len(sizes)))
        for dim, size in enumerate(sizes):
            self.number(f"{name}.shape[{dim}]", self.operator("size", x, dim), size)

    def number(self, name: str, value: Value, expected: Dynamic | float | str | None) -> None:
        if isinstance(expected, Dynamic):
            self.dynamic(name, value, expected)
        elif isinstance(expected, float) and math.isnan(expected):
            self.require(self.operator("ne", value, value), name, value, "nan")
        elif expected is not None:
            self.require(self.operator("eq", value, expected), name, value, repr(expected))

    def dynamic(self, name: str, value: Value, own: Dynamic) -> None:
        least, most = self.ranges.get(own, (None, None))
        if least is not None and least > 2:
            self.require(self.operator("ge", value, least), name, value, f"at least {least}")
        if most is not None:
            self.require(self.operator("le", value, most), name, value, f"at most {most}")
        other, its_name, its_value = self.first.setdefault(own.symbol, (own, name, value))
        if its_name == name:
            return
        if other == own:
            self.require(self.operator("eq", value, its_value), name, value, f"equal to {its_name}")
            return
        ours = self.operator("mul", self.operator("sub", value, own.offset), other.factor)
        theirs = self.operator("mul", self.operator("sub", its_value, other.offset), own.factor)
        wanted = f"{own} where {its_name} is {other}"
        self.require(self.operator("eq", ours, theirs), name, value, wanted)


class _Guards:
    """Lowers the text of a guard, which is never executed. Anything unknown is a `LookupError`."""

    def __init__(self, builder: Builder, leaves: Mapping[Path, Value]) -> None:
        self.builder = builder
        by_position = {("flat_args", n): value for n, value in enumerate(leaves.values())}
        self.leaves: dict[Path, Value] = {**by_position, **leaves}  # type: ignore[dict-item]

    def value(self, node: ast.expr) -> Value:
        builder = self.builder
        match node:
            case ast.Constant(int() | float() | str() as constant):
                return builder.constant(constant)
            case ast.Name("inf" as name) | ast.Attribute(ast.Name("math"), "inf" | "nan" as name):
                return builder.constant(float(name))
            case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]):
                return self.call(_OPERATORS[type(operator)], [a, b])
            case ast.UnaryOp(unary, a):
                return self.call(_OPERATORS[type(unary)], [a])
            case ast.BoolOp(connective, operands):
                kind = "aten::__and__" if isinstance(connective, ast.And) else "aten::__or__"
                truths = (builder.truth(self.value(operand)) for operand in operands)
                return reduce(partial(builder.operator, kind), truths)
            case ast.IfExp(test, a, b):
                return self.call("ite", [test, a, b])
            case ast.Subscript(ast.Call(ast.Attribute(x, "size" | "stride" as name), []), dim):
                return builder.operator(f"aten::{name}", self.value(x), self.value(dim))
            case ast.Call(ast.Attribute(x, "storage_offset" | "item" as name), []):
                return builder.operator(f"aten::{name}", self.value(x))
            case ast.Call(function, args):
                return self.call(ast.unparse(function), args)
        return self.leaf(_path(node))

    def call(self, function: str, args: Sequence[ast.expr]) -> Value:
        if (result := on_numbers(self.builder, function, [*map(self.value, args)])) is None:
            raise LookupError(function)
        return result

    def leaf(self, path: Path) -> Value:
        """The exporter names an item of `*args` or `**kwargs`, which is a parameter by now."""
        if path in self.leaves:
            return self.leaves[path]
        group, item, rest = path[0], path[1], path[2:]
        return self.leaves[f"{group}_{item}" if isinstance(item, int) else item, *rest]


def _path(node: ast.expr) -> Path:
    match node:
        case ast.Name("L"):
            return ()
        case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
            return *_path(owner), key
    raise LookupError(type(node).__name__)
