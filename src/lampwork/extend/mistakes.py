"""Runs a definition, holds it to its signature, and reports its mistakes at its own lines."""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import CodeType

from lampwork.errors import CompileError, NotNative, Source
from lampwork.ir.expr import Expr, Var, as_expr, terms
from lampwork.ir.expr.buffers import Buffer, Origin, loads_in
from lampwork.ir.loops.program import Define, Statement, Update, walk
from lampwork.ir.schema import Parameter, Schema
from lampwork.ops.symbolic.emission import Failure, current, decided, require
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import leaves
from lampwork.ops.toolkit.arguments import equal_shapes
from lampwork.ops.toolkit.mutation import check_writable, may_share

Function = Callable[..., object]
Given = list[tuple[Parameter, Tensor]]  # Each tensor among the arguments, with its parameter.
_PACKAGE = Path(__file__).parents[1]


class Mistake(Exception):
    """What a function did or gave is not what its signature says."""


def source_of(function: Function) -> Source | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _line_of(code, code.co_firstlineno) if code else None


def _line_of(code: CodeType, line: int) -> Source:
    text = linecache.getline(code.co_filename, line).rstrip()
    return Source(code.co_filename, line, code.co_name, text)


@contextmanager
def _reporting(what: str, function: Function) -> Iterator[None]:
    try:
        yield
    except (NotNative, Failure):
        raise
    except Exception as error:
        source = source_of(function)
        for frame, line in traceback.walk_tb(error.__traceback__):
            file = Path(frame.f_code.co_filename)
            if not file.is_relative_to(_PACKAGE) and file.name != "contextlib.py":
                source = _line_of(frame.f_code, line)
        cause = error if isinstance(error, Mistake) else f"raised {type(error).__name__}: {error}"
        caller = current().source
        source = replace(source, caller=caller) if source else caller
        raise CompileError(f"{what} {cause}", source) from error


def checked_definition(schema: Schema, function: Function) -> Function:
    def define(*arguments: object) -> object:
        pairs = zip(schema.parameters, arguments, strict=True)
        given = [(p, x) for p, value in pairs for x in leaves(value) if isinstance(x, Tensor)]
        _require_apart(given)
        block = current().block
        start = len(block)
        with _reporting(f"the definition of `{schema.name}`", function):
            result = function(*arguments)
            _check_results(schema.results, result, given)
            _check_writes(block[start:], given)
            _check_addresses(block[start:], given)
        return result

    return define


def checked_pullback(schema: Schema, function: Function) -> Function:
    def pullback(gradients: object, results: object, *arguments: object) -> object:
        named = {p.name: value for p, value in zip(schema.parameters, arguments, strict=True)}
        with _reporting(f"the pullback of `{schema.name}`", function):
            found = function(gradients, results, *arguments)
            if not isinstance(found, dict):
                raise Mistake("must give a dict of gradients, by the names of the parameters")
            for name, gradient in found.items():
                if not isinstance(x := named.get(name), Tensor):
                    raise Mistake(f"gives a gradient for `{name}`, which is not a tensor argument")
                fits = isinstance(gradient, Tensor) and equal_shapes(gradient.shape, x.shape)
                if decided(fits) is False:
                    raise Mistake(f"must give `{name}` a gradient that is a tensor of its shape")
        return found

    return pullback


def _require_apart(given: Given) -> None:
    """What a kernel makes of overlapping arguments depends on its order, which only it knows."""
    for position, (parameter, target) in enumerate(given):
        if parameter.written:
            check_writable(target)
            others = (x for n, (_, x) in enumerate(given) if n != position)
            is_apart = not any(may_share(target, other) for other in others)
            require(is_apart, "a tensor that it writes may overlap another argument")


def _check_results(declared: Sequence[Parameter], result: object, given: Given) -> None:
    results = (result,) if len(declared) == 1 else () if result is None else result
    if not isinstance(results, tuple) or len(results) != len(declared):
        wanted = f"a tuple of {len(declared)} results" if declared else "None"
        raise Mistake(f"must give {wanted}, as its signature says")
    fresh: set[Buffer] = set()
    for part, value in zip(declared, results, strict=True):
        if not part.accepts(value, kind_of):
            wanted = part.type + "[]" * part.is_list
            raise Mistake(f"gives a {type(value).__name__} where its signature says {wanted}")
        for x in (x for x in leaves(value) if isinstance(x, Tensor)):
            owners = [p for p, argument in given if argument.buffer is x.buffer]
            if owners and not any(p.alias and p.alias == part.alias for p in owners):
                raise Mistake(
                    f"gives a result that shares memory with `{owners[0].name}`. "
                    "Clone it, or mark both as `Tensor(a)` in the signature"
                )
            if not part.alias and x.buffer in fresh:
                raise Mistake("gives two results that share memory. Clone one of them")
            fresh.add(x.buffer)


def _check_writes(statements: list[Statement], given: Given) -> None:
    written = {s.buffer for s in walk(statements) if isinstance(s, Update)}
    for parameter, x in given:
        if x.buffer in written and not parameter.written:
            name = parameter.name
            raise Mistake(f"writes to `{name}`, which its signature must mark as `Tensor(a!)`")


def _check_addresses(statements: list[Statement], given: Given) -> None:
    """Find an access that is sure to leave its tensor, as an index that is off by one does."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for _, x in given:
        first, last = x.address(*[0] * x.rank), x.address(*(n - 1 for n in x.shape))
        low, high = spans.get(x.buffer, (first.low, last.high))
        spans[x.buffer] = min(low, first.low), max(high, last.high)
    for statement in statements:
        if isinstance(statement, Define) and statement.buffer.origin is Origin.TEMPORARY:
            spans[statement.buffer] = 0, as_expr(statement.buffer.size).high - 1
        for buffer, address in _accesses(statement):
            if buffer in spans and _has_exact_range(address):
                low, high = spans[buffer]
                if low <= high and (address.low < low or address.high > high):
                    raise Mistake("uses an index that is outside its tensor")


def _accesses(statement: Statement) -> list[tuple[Buffer, Expr]]:
    """Those of a statement that is sure to run."""
    if isinstance(statement, Define):
        pieces = [piece for piece in statement.pieces if _are_visited(piece.axes)]
        return [(x.buffer, x.address) for x in loads_in(*(piece.body for piece in pieces))]
    if isinstance(statement, Update) and _are_visited(statement.axes):
        reads = [(x.buffer, x.address) for x in loads_in(statement.address, statement.value)]
        return [(statement.buffer, statement.address), *reads]
    return []


def _are_visited(axes: Sequence[Expr]) -> bool:
    return all(isinstance(a, Var) and a.extent.is_const and a.extent.low > 0 for a in axes)


def _has_exact_range(address: Expr) -> bool:
    return all(len(factors) <= 1 and _are_visited(factors) for factors in terms(address))
