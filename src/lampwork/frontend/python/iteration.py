"""What Python's `for` goes through: sequences that may change meanwhile, and iterators of them."""

from __future__ import annotations

import ast
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.iterations import (
    Column,
    Iteration,
    Use,
    over_range,
    over_sequence,
    over_slices,
)
from lampwork.frontend.lowering.result_types import name_of
from lampwork.frontend.python.call_syntax import method_call
from lampwork.frontend.python.calls import call_known
from lampwork.frontend.python.laziness import VIEWS
from lampwork.frontend.python.names import callee_of
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL

if TYPE_CHECKING:
    from lampwork.frontend.python.dialect import PythonCompiler

# Nothing else can reach a list that one of these has just made.
_NEW_SEQUENCES = frozenset(
    {Kind.LIST_CONSTRUCT, "aten::list", "aten::sorted", Kind.RANGE, Kind.TUPLE, Kind.SIZE}
)


def iteration(compiler: PythonCompiler, node: ast.expr) -> Iteration:
    with compiler.at(node):
        return _over_call(compiler, node) or _over_value(compiler, compiler.expression(node))


def _over_call(compiler: PythonCompiler, node: ast.expr) -> Iteration | None:
    if not isinstance(node, ast.Call) or any(isinstance(a, ast.Starred) for a in node.args):
        return None
    callee, named = callee_of(compiler, node), {word.arg: word.value for word in node.keywords}
    match node.func, node.args, [*named]:
        case _, bounds, [] if callee is range:
            return over_range(compiler.builder, [compiler.expression(bound) for bound in bounds])
        case _, [_, *_], [] | ["start"] if callee is enumerate:
            return _enumerate(compiler, *node.args, *named.values())
        case _, [_, *_], [] | ["strict"] if callee is zip:
            strict = named.get("strict", ast.Constant(False))
            if isinstance(strict, ast.Constant):
                return _zip(compiler, node.args, bool(strict.value))
        case _, [function, _, *_], [] if callee is map:
            return _map(compiler, compiler.expression(function), node.args[1:])
        case _, [test, items], [] if callee is filter:
            return _filter(compiler, compiler.expression(test), iteration(compiler, items))
        case _, [items], [] if callee is iter:
            return iteration(compiler, items)
        case _, [items], [] if callee is reversed:
            if callee_of(compiler, items) is range and (forward := _over_call(compiler, items)):
                return _backwards(compiler, forward)
            return _reversed(compiler, compiler.expression(items))
        case ast.Attribute(attr="unbind"), _, _:
            return over_slices(compiler.builder, compiler.expression(node))
        case ast.Attribute(owner, name), [], [] if name in VIEWS:
            if callee_of(compiler, owner) is not super:
                return _over_view(compiler, compiler.expression(owner), name)
    return None


def _over_value(compiler: PythonCompiler, value: Value) -> Iteration:
    is_new = value.node.kind in _NEW_SEQUENCES and not value.name
    is_fixed = (
        name_of(value.type) in ("Tensor", "Tuple", "str") and value not in compiler.builder.guesses
    )
    return over_sequence(compiler.builder, value, origin=None if is_new or is_fixed else value)


def _over_view(compiler: PythonCompiler, owner: Value, name: str) -> Iteration:
    """A dict's values are read when their turn comes, since the body may assign to them."""
    builder, scope = compiler.builder, compiler.scope
    entries = over_sequence(compiler.builder, method_call(compiler, owner, name), origin=owner)
    if name == "keys":
        return entries

    def is_a(cls: type) -> Value:
        return builder.emit(Kind.HAS_TYPE, owner, builder.constant(cls), type=BOOL)

    is_dict = scope.choose(is_a(dict), lambda: scope.true, lambda: is_a(OrderedDict))
    keys = scope.choose(is_dict, lambda: builder.operator("aten::keys", owner), lambda: owner)

    def present(counter: Value) -> Value:
        key = builder.emit("aten::__getitem__", keys, counter)
        value = builder.emit("aten::__getitem__", owner, key)
        return builder.tuple([key, value]) if name == "items" else value

    def entry(counter: Value) -> Value:
        arms = lambda: present(counter), lambda: _only(entries, counter)
        return builder.guess(scope.choose(is_dict, *arms))

    return replace(entries, visit=lambda counter, use: use(entry(counter)))


def _backwards(compiler: PythonCompiler, forward: Iteration) -> Iteration:
    builder = compiler.builder
    last = builder.operator("aten::sub", forward.columns[0].items, builder.constant(1))
    return replace(
        forward, visit=lambda at, use: forward.visit(builder.operator("aten::sub", last, at), use)
    )


def _reversed(compiler: PythonCompiler, items: Value) -> Iteration:
    """A list is read as the loop goes. Anything else has its own way to be reversed."""
    builder, scope = compiler.builder, compiler.scope
    if name_of(items.type) in ("Tensor", "Tuple", "str") and items not in builder.guesses:
        return over_sequence(compiler.builder, call_known(builder, reversed, [items]))
    is_list = builder.emit(Kind.HAS_TYPE, items, builder.constant(list), type=BOOL)
    sequence = scope.choose(is_list, lambda: items, lambda: call_known(builder, reversed, [items]))
    length = builder.operator("aten::len", sequence)

    def visit(counter: Value, use: Use) -> None:
        last = builder.operator("aten::sub", length, builder.constant(1))
        back = builder.operator("aten::sub", last, counter)
        use(builder.item(sequence, scope.choose(is_list, lambda: back, lambda: counter)))

    return Iteration([Column(length, sequence)], visit)


def _enumerate(
    compiler: PythonCompiler, items: ast.expr, start: ast.expr | None = None
) -> Iteration:
    builder = compiler.builder
    inner = iteration(compiler, items)
    first = compiler.expression(start) if start else None

    def numbered(counter: Value, item: Value) -> Value:
        position = builder.operator("aten::add", first, counter) if first else counter
        return builder.tuple([position, item])

    return _changed(inner, numbered)


def _zip(
    compiler: PythonCompiler, columns: Sequence[ast.expr], is_strict: bool = False
) -> Iteration:
    inner = [iteration(compiler, column) for column in columns]
    return Iteration(
        [column for one in inner for column in one.columns],
        lambda counter, use: use(compiler.builder.tuple([_only(one, counter) for one in inner])),
        is_strict or any(one.is_strict for one in inner),
    )


def _map(compiler: PythonCompiler, function: Value, columns: Sequence[ast.expr]) -> Iteration:
    if len(columns) == 1:
        return _changed(iteration(compiler, columns[0]), lambda _, x: _call(compiler, function, x))
    rows = _zip(compiler, columns)
    return _changed(
        rows, lambda _, row: _call(compiler, function, *compiler.builder.unpack(row, len(columns)))
    )


def _filter(compiler: PythonCompiler, test: Value, inner: Iteration) -> Iteration:
    builder = compiler.builder

    def if_kept(item: Value, use: Use) -> None:
        verdict = item if builder.known(test) is None else _call(compiler, test, item)
        compiler.scope.branch(builder.truth(verdict), lambda: use(item), lambda: None)

    return replace(inner, visit=lambda at, use: inner.visit(at, lambda x: if_kept(x, use)))


def _call(compiler: PythonCompiler, function: Value, *args: Value) -> Value:
    builder = compiler.builder
    if (known := builder.known(function)) is not UNKNOWN:
        return call_known(builder, known, args)
    return builder.call_method(function, "__call__", *args)


def _changed(inner: Iteration, change: Callable[[Value, Value], Value]) -> Iteration:
    """`change` is given the counter and the item."""
    return replace(inner, visit=lambda at, use: inner.visit(at, lambda x: use(change(at, x))))


def _only(iteration: Iteration, counter: Value) -> Value:
    """The item of an iteration that skips none."""
    found: list[Value] = []
    iteration.visit(counter, found.append)
    return found[0]
