"""What Python's `for` goes through: sequences that may change meanwhile, and iterators of them."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace

from lampwork.frontend.lowering.builder import UNKNOWN
from lampwork.frontend.lowering.result_types import name_of
from lampwork.frontend.lowering.statements import Column, Iteration, Use
from lampwork.frontend.python.calls import call_known
from lampwork.frontend.python.laziness import VIEWS
from lampwork.frontend.python.nesting import Nesting
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL

# Nothing else can reach a list that one of these has just made.
_NEW_SEQUENCES = frozenset(
    {Kind.LIST_CONSTRUCT, "aten::list", "aten::sorted", Kind.RANGE, Kind.TUPLE, Kind.SIZE}
)


class Iterating(Nesting):
    @abstractmethod
    def callee_of(self, node: ast.expr) -> object: ...

    @abstractmethod
    def method_call(self, receiver: Value, name: str) -> Value: ...

    def iteration(self, node: ast.expr) -> Iteration:
        with self.at(node):
            return self._over_call(node) or self._over_value(self.expression(node))

    def _over_call(self, node: ast.expr) -> Iteration | None:
        if not isinstance(node, ast.Call) or any(isinstance(a, ast.Starred) for a in node.args):
            return None
        callee, named = self.callee_of(node), {word.arg: word.value for word in node.keywords}
        match node.func, node.args, [*named]:
            case _, bounds, [] if callee is range:
                return self.over_range([self.expression(bound) for bound in bounds])
            case _, [_, *_], [] | ["start"] if callee is enumerate:
                return self._enumerate(*node.args, *named.values())
            case _, [_, *_], [] | ["strict"] if callee is zip:
                strict = named.get("strict", ast.Constant(False))
                if isinstance(strict, ast.Constant):
                    return self._zip(node.args, bool(strict.value))
            case _, [function, _, *_], [] if callee is map:
                return self._map(self.expression(function), node.args[1:])
            case _, [test, items], [] if callee is filter:
                return self._filter(self.expression(test), self.iteration(items))
            case _, [items], [] if callee is iter:
                return self.iteration(items)
            case _, [items], [] if callee is reversed:
                if self.callee_of(items) is range and (forward := self._over_call(items)):
                    return self._backwards(forward)
                return self._reversed(self.expression(items))
            case ast.Attribute(attr="unbind"), _, _:
                return self.over_slices(self.expression(node))
            case ast.Attribute(owner, name), [], [] if name in VIEWS:
                if self.callee_of(owner) is not super:
                    return self._over_view(self.expression(owner), name)
        return None

    def _over_value(self, value: Value) -> Iteration:
        is_new = value.node.kind in _NEW_SEQUENCES and not value.name
        is_fixed = name_of(value.type) in ("Tensor", "Tuple", "str") and value not in self.guesses
        return self.over_sequence(value, origin=None if is_new or is_fixed else value)

    def _over_view(self, owner: Value, name: str) -> Iteration:
        """A dict's values are read when their turn comes, since the body may assign to them."""
        entries = self.over_sequence(self.method_call(owner, name), origin=owner)
        if name == "keys":
            return entries

        def is_a(cls: type) -> Value:
            return self.emit(Kind.HAS_TYPE, owner, self.constant(cls), type=BOOL)

        is_dict = self.choose(is_a(dict), lambda: self.true, lambda: is_a(OrderedDict))
        keys = self.choose(is_dict, lambda: self.operator("aten::keys", owner), lambda: owner)

        def present(counter: Value) -> Value:
            key = self.emit("aten::__getitem__", keys, counter)
            value = self.emit("aten::__getitem__", owner, key)
            return self.tuple([key, value]) if name == "items" else value

        def entry(counter: Value) -> Value:
            arms = lambda: present(counter), lambda: _only(entries, counter)
            return self.guess(self.choose(is_dict, *arms))

        return replace(entries, visit=lambda counter, use: use(entry(counter)))

    def _backwards(self, forward: Iteration) -> Iteration:
        last = self.operator("aten::sub", forward.columns[0].items, self.constant(1))
        return replace(
            forward, visit=lambda at, use: forward.visit(self.operator("aten::sub", last, at), use)
        )

    def _reversed(self, items: Value) -> Iteration:
        """A list is read as the loop goes. Anything else has its own way to be reversed."""
        if name_of(items.type) in ("Tensor", "Tuple", "str") and items not in self.guesses:
            return self.over_sequence(call_known(self, reversed, [items]))
        is_list = self.emit(Kind.HAS_TYPE, items, self.constant(list), type=BOOL)
        sequence = self.choose(is_list, lambda: items, lambda: call_known(self, reversed, [items]))
        length = self.operator("aten::len", sequence)

        def visit(counter: Value, use: Use) -> None:
            last = self.operator("aten::sub", length, self.constant(1))
            back = self.operator("aten::sub", last, counter)
            use(self.item(sequence, self.choose(is_list, lambda: back, lambda: counter)))

        return Iteration([Column(length, sequence)], visit)

    def _enumerate(self, items: ast.expr, start: ast.expr | None = None) -> Iteration:
        inner = self.iteration(items)
        first = self.expression(start) if start else None

        def numbered(counter: Value, item: Value) -> Value:
            position = self.operator("aten::add", first, counter) if first else counter
            return self.tuple([position, item])

        return _changed(inner, numbered)

    def _zip(self, columns: Sequence[ast.expr], is_strict: bool = False) -> Iteration:
        inner = [self.iteration(column) for column in columns]
        return Iteration(
            [column for one in inner for column in one.columns],
            lambda counter, use: use(self.tuple([_only(one, counter) for one in inner])),
            is_strict or any(one.is_strict for one in inner),
        )

    def _map(self, function: Value, columns: Sequence[ast.expr]) -> Iteration:
        if len(columns) == 1:
            return _changed(self.iteration(columns[0]), lambda _, x: self._call(function, x))
        rows = self._zip(columns)
        return _changed(rows, lambda _, row: self._call(function, *self.unpack(row, len(columns))))

    def _filter(self, test: Value, inner: Iteration) -> Iteration:
        def if_kept(item: Value, use: Use) -> None:
            verdict = item if self.known(test) is None else self._call(test, item)
            self.branch(self.truth(verdict), lambda: use(item), lambda: None)

        return replace(inner, visit=lambda at, use: inner.visit(at, lambda x: if_kept(x, use)))

    def _call(self, function: Value, *args: Value) -> Value:
        if (known := self.known(function)) is not UNKNOWN:
            return call_known(self, known, args)
        return self.call_method(function, "__call__", *args)


def _changed(inner: Iteration, change: Callable[[Value, Value], Value]) -> Iteration:
    """`change` is given the counter and the item."""
    return replace(inner, visit=lambda at, use: inner.visit(at, lambda x: use(change(at, x))))


def _only(iteration: Iteration, counter: Value) -> Value:
    """The item of an iteration that skips none."""
    found: list[Value] = []
    iteration.visit(counter, found.append)
    return found[0]
