"""Says which of a variant's guards a call fails, in the user's own names."""

from __future__ import annotations

import ast
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

from lampwork.errors import NotNative
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.expr import INDEX, Expr, Var, const, substitute
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.hints import exact_hint
from lampwork.ops.symbolic.scalars import MAX_SIZE
from lampwork.runtime import arrays
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.python_code import FILE_NAME

_TEST = re.compile(r"if not \((.*)\): break")
_ASSIGNMENT = re.compile(r"(v\d+) = (.*)")
_NAME = re.compile(r"\b[acv]\d+\b")
# How guards reach into a module, which the user writes as one attribute.
_TABLE = re.compile(r"(?:\.__dict__\['|\.)_(?:parameters|buffers|modules)(?:'\])?\['(\w+)'\]")
# How far a call is from a variant, by what differs. It picks the variant to compare a call with.
_NEAR, _OTHER_SIZE, _OTHER_KIND, _OTHER_VALUE = 1, 2, 10, 1000


class Failure(NamedTuple):
    text: str
    distance: float


class _Parameter(NamedTuple):
    name: str  # In the guards' code.
    symbol: Buffer | Var
    requires_grad: bool | None


class Guards:
    """All that a variant tests, in Python and in native code. It holds none of the arguments."""

    def __init__(self, inputs: Inputs, lines: Sequence[str], conditions: str | None) -> None:
        """`conditions` is a loop program with the guards on symbols, or empty if there are none.
        It is None for a variant that has no native code."""
        self._lines, self._globals = tuple(lines), inputs.code.globals
        self.conditions = conditions
        self._parameters = [
            _Parameter(p.name, p.symbol, inputs.required_grad.get(p.symbol))
            for p in inputs.parameters * (conditions is not None)
        ]

    def accept(self, args: Sequence[object]) -> bool:
        """Whether the variant would take the call, which is not made."""
        return next(self.failures(args, ()), None) is None

    def parameters_for(self, args: Sequence[object]) -> list[object]:
        """What native code would be given, in a call that the variant takes."""
        self._run(scope := self._scope(args))
        return [scope.get(parameter.name) for parameter in self._parameters]

    def __getstate__(self) -> dict[str, object]:
        """Symbols cannot be pickled, so `conditions` must have them."""
        assert self.conditions
        parameters = [(name, None, grad) for name, _, grad in self._parameters]
        kept = {name: vars(self)[name] for name in ("_lines", "_globals", "conditions")}
        return kept | {"_parameters": [*map(_Parameter._make, parameters)]}

    def _scope(self, args: Sequence[object]) -> dict[str, Any]:
        return self._globals | {f"a{n}": x for n, x in enumerate(args)}

    def failures(self, args: Sequence[object], names: Sequence[str]) -> Iterator[Failure]:
        """`names` are those of the arguments."""
        speller = _Speller(self._lines, scope := self._scope(args), names)
        if (passed := self._run(scope)) < len(self._lines):
            yield Failure(
                speller.failure(self._lines[passed]), _OTHER_VALUE * (1 + 1 / (1 + passed))
            )
            return
        parameters, conditions = self._native
        symbols, are_bound = _Symbols(), True
        # A parameter that is not a variable of the guards is made afresh for each call.
        for parameter in (p for p in parameters if p.name in scope):
            name, value = speller.spell(parameter.name), scope[parameter.name]
            for failure in islice(symbols.bind(parameter, name, value), 1):
                are_bound = False
                yield failure
        if are_bound:
            yield from islice(filter(None, map(symbols.failure, conditions)), 1)

    @cached_property
    def _steps(self) -> list[tuple[CodeType, bool]]:
        """Each line, and whether it is a test."""
        tests = map(_TEST.fullmatch, self._lines)
        return [
            (compile(test[1] if test else line, FILE_NAME, "eval" if test else "exec"), bool(test))
            for line, test in zip(self._lines, tests, strict=True)
        ]

    def _run(self, scope: dict[str, Any]) -> int:
        """How many of the lines pass."""
        for number, (code, is_test) in enumerate(self._steps):
            try:
                if not eval(code, scope) and is_test:
                    return number
            except (AttributeError, LookupError):
                return number
        return len(self._lines)

    @cached_property
    def _native(self) -> tuple[list[_Parameter], Sequence[Expr]]:
        """The parameters, and the guards on their symbols."""
        if not self.conditions:
            return self._parameters, ()
        from lampwork.ir.loops.parser import parse_program

        program = parse_program(self.conditions)
        pairs = zip(self._parameters, program.parameters, strict=True)
        return [parameter._replace(symbol=symbol) for parameter, symbol in pairs], program.guards


class _Speller:
    """Rewrites the guards' code in the user's terms. Without `names`, nobody will read it."""

    def __init__(self, lines: Sequence[str], scope: Mapping[str, Any], names: Sequence[str]):
        self._lines, self._scope, self._names = lines, scope, names

    @cached_property
    def _definitions(self) -> dict[str, str]:
        return {m[1]: m[2] for m in map(_ASSIGNMENT.fullmatch, self._lines) if m}

    def spell(self, code: str) -> str:
        return _TABLE.sub(r".\1", _NAME.sub(self._meaning, code)) if self._names else code

    def _meaning(self, match: re.Match[str]) -> str:
        name = match[0]
        if name in self._definitions:
            return self.spell(self._definitions[name])
        if name[0] == "a" and int(name[1:]) < len(self._names):
            return self._names[int(name[1:])]
        return _shown(self._scope[name]) if name in self._scope else name

    def failure(self, line: str) -> str:
        if not self._names:
            return line
        if not (test := _TEST.fullmatch(line)):
            return f"{self.spell(line.partition(' = ')[2])} no longer exists"
        node = ast.parse(test[1], mode="eval").body
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
            node = next((part for part in node.values if not self._value(part)), node)
        match node:
            case ast.Compare(left, [ast.Is() | ast.Eq()], [right]) if _is_constant(right):
                was, now = (_shown(self._value(side)) for side in (right, left))
                change = "has been replaced" if was == now else f"was {was} and is now {now}"
                return f"{self.spell(ast.unparse(left))} {change}"
        return f"`{self.spell(ast.unparse(node))}` no longer holds"

    def _value(self, node: ast.expr) -> object:
        with suppress(AttributeError, LookupError):
            return eval(ast.unparse(node), dict(self._scope))
        return None


def _is_constant(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id[0] == "c")


def _shown(value: object) -> str:
    if is_tensor(value):
        return "a tensor"
    return str(value.__name__) if hasattr(value, "__name__") else reprlib.repr(value)


def _changed(name: str, was: object, now: object, distance: float) -> Failure:
    return Failure(f"{name} was {was} and is now {now}", distance)


class _Symbols:
    """Gives symbols the values that a call has for them, as native code does."""

    def __init__(self) -> None:
        self._values: dict[Var, Expr] = {}
        self._names: dict[Var, str] = {}

    def bind(self, parameter: _Parameter, name: str, value: Any) -> Iterator[Failure]:
        """Only the first failure may be taken."""
        symbol, requires_grad = parameter.symbol, parameter.requires_grad
        if isinstance(symbol, Var):
            yield from self._match(name, symbol, value)
            return
        try:
            array = arrays.describe(value)
        except NotNative as refusal:
            yield Failure(f"for {name}, {refusal}", _OTHER_KIND)
            return
        if array is None or array.dtype is not symbol.dtype:
            now = array.dtype.name.lower() if array else "a tensor that native code cannot read"
            yield _changed(name, symbol.dtype.name.lower(), now, _OTHER_KIND)
            return
        if len(array.shape) != len(symbol.shape):
            yield _changed(f"{name}.ndim", len(symbol.shape), len(array.shape), _OTHER_KIND)
        if requires_grad is not None and requires_grad != value.requires_grad:
            yield _changed(f"{name}.requires_grad", requires_grad, not requires_grad, _OTHER_KIND)
        for dim, (expected, size) in enumerate(zip(symbol.shape, array.shape, strict=True)):
            yield from self._match(f"{name}.size({dim})", expected, size)
        for dim, (expected, stride) in enumerate(zip(symbol.strides, array.strides, strict=True)):
            yield from self._match(f"{name}.stride({dim})", expected, stride)

    def _match(self, name: str, expected: Expr, actual: float) -> Iterator[Failure]:
        if isinstance(expected, Var) and expected not in self._values:
            self._values[expected], self._names[expected] = const(actual, expected.dtype), name
            if expected.dtype is INDEX and not expected.low <= actual <= expected.high:
                most = "or more" if expected.high >= MAX_SIZE else f"to {expected.high}"
                yield _changed(name, f"{expected.low} {most}", actual, _NEAR)
        elif (known := self._evaluate(expected)) not in (None, actual):
            was = known if expected.is_const else f"equal to {self._spell(expected)}"
            yield _changed(name, was, actual, _OTHER_SIZE)

    def failure(self, condition: Expr) -> Failure | None:
        """One that cannot be evaluated is on addresses, and is taken to hold."""
        if self._evaluate(condition) in (None, True):
            return None
        symbols = sorted(condition.free, key=self._names.__getitem__)
        now = " and ".join(f"{self._names[x]} is {self._evaluate(x)}" for x in symbols)
        return Failure(f"`{self._spell(condition)}` no longer holds, since {now}", _NEAR)

    def _evaluate(self, x: Expr) -> object:
        if x.free <= self._values.keys():
            with suppress(NotNative):
                return exact_hint(substitute(x, self._values) if x.free else x)
        return None

    def _spell(self, x: Expr) -> str:
        from lampwork.ir.expr.printer import ExpressionPrinter

        printer = ExpressionPrinter()
        printer.names.update(self._names.items())
        return "; ".join([printer.expression(x), *printer.lines])
