"""Reads a file's graphs, and confines them: each use of an object is checked to be of its own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from lampwork.errors import Source
from lampwork.formats.allowed import refuse_if_reached, takes_a_function_or_file
from lampwork.formats.guards import GUARDS, guarded
from lampwork.formats.lamp.vocabulary import is_allowed
from lampwork.formats.nesting import DEEPEST_NESTING
from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import PYTHON, Kind
from lampwork.ir.scanner import Scanner
from lampwork.ir.types import Type
from lampwork.ir.verify import structural_fault
from lampwork.ops.builtins.objects import is_special

Item = TypeVar("Item")
# A part of the file's JSON, of any shape until `typed` or an indexing error says otherwise.
Json = Any
Watcher = Callable[[], None]

_UNDEFINED = "it is malformed: something is used that is not defined"
_LONGEST_UNDERLINE = 10_000
_FIELD_OF = {
    Kind.CONSTANT: "value", Kind.CALL_FUNCTION: "graph", Kind.CALL_METHOD: "name",
    Kind.GET_ATTR: "name", Kind.SET_ATTR: "name",
}  # fmt: skip


def typed(value: object, cls: type[Item]) -> Item:
    if type(value) is not cls:
        raise ValueError(f"it is malformed: a {type(value).__name__} stands for a {cls.__name__}")
    return value


def names(value: object) -> tuple[str, ...]:
    return tuple(typed(name, str) for name in typed(value, list))


def at(table: Sequence[Item], position: object) -> Item:
    if not 0 <= (index := typed(position, int)) < len(table):
        raise ValueError(_UNDEFINED)
    return table[index]


class Graphs:
    def __init__(
        self, program: Json, value: Callable[[object], object], on_edit: Watcher | None = None
    ) -> None:
        """`value` gives what a reference stands for. With `on_edit` the file is known to be sound,
        so a graph is read only when it is wanted. That is called if one is then edited."""
        self._value, self._on_edit = value, on_edit
        self._program = program
        self._graphs: dict[int, Graph] = {}
        self._builder, self._depth = Builder(Graph("")), 0

    @cached_property
    def _types(self) -> list[Type]:
        return [Scanner(text, "a type").type() for text in names(self._program["types"])]

    @cached_property
    def _lines(self) -> list[Source]:
        return [_source(*line) for line in self._program["lines"]]

    def read_all(self) -> None:
        """Each may use only those before it."""
        for position, entry in enumerate(typed(self._program["graphs"], list)):
            self._graphs[position] = self._read(entry)

    def at(self, position: Json) -> Graph:
        if (graph := self._graphs.get(typed(position, int))) is None:
            if self._on_edit is None:
                raise ValueError(_UNDEFINED)
            outer, self._depth = (self._builder, self._depth), 0
            graph = self._graphs[position] = self._read(self._program["graphs"]()[position])
            self._builder, self._depth = outer
            graph.watchers[self._on_edit] = None
        return graph

    def _read(self, entry: Json) -> Graph:
        self._builder = Builder(graph := Graph(typed(entry["name"], str)))
        graph.believes_inputs = typed(entry.get("checks_inputs", False), bool)
        self._block(graph, entry, [])
        return graph

    def _block(self, block: Block, entry: Json, values: list[Value | None]) -> None:
        if self._depth > DEEPEST_NESTING:
            raise ValueError(f"its blocks nest more than {DEEPEST_NESTING} deep")
        self._depth += 1
        first = len(values)
        self._define(block.head, entry["inputs"], values)
        with self._builder.inside(block):
            for node in entry["nodes"]:
                self._node(node, values)
        block.set_outputs(_uses(entry["outputs"], values))
        values[first:] = [None] * (len(values) - first)
        self._depth -= 1

    def _define(self, node: Node, definitions: Json, values: list[Value | None]) -> None:
        for type, name in definitions:
            values.append(node.add_output(at(self._types, type), sys.intern(typed(name, str))))

    def _node(self, entry: Json, values: list[Value | None]) -> None:
        kind, builder = sys.intern(typed(entry["op"], str)), self._builder
        builder.source = at(self._lines, entry["line"]) if "line" in entry else None
        if not is_allowed(kind):
            if "blocks" in entry:
                raise ValueError(f"it is malformed: `{kind}` has blocks")
            values += [refuse_if_reached(builder, kind)] * len(entry["outputs"])
            return
        facts: dict[str, Any] = {}
        if field := _FIELD_OF.get(kind):
            facts[field] = self._fact(field, entry[field])
        inputs = _uses(entry["inputs"], values)
        keywords = names(entry.get("keywords", []))
        if takes_a_function_or_file(kind, keywords):
            raise ValueError(f"a file may not pass a function or a file to `{kind}`")
        if kind in GUARDS:
            values += self._guarded(kind, inputs, keywords, len(entry["outputs"]))
            return
        if kind in _CHECKED:
            if len(keywords) > (len(inputs) - 1) * (kind == Kind.CALL_METHOD):
                raise ValueError(f"it is malformed: {kind} has too many keywords")
            inputs[0] = _CHECKED[kind](builder, facts.get("name"), *inputs)
        node = builder.node(kind, *inputs, **facts)
        node.keywords, node.written_as = keywords, typed(entry.get("written_as", ""), str)
        if entry.get("compares_as_python") is True:
            node.written_as = PYTHON
        for block in entry.get("blocks", ()):
            self._block(node.add_block(), block, values)
        self._define(node, entry["outputs"], values)
        if fault := structural_fault(node):
            raise ValueError(f"it is malformed: {fault}")

    def _guarded(
        self, kind: str, inputs: Sequence[Value], keywords: Sequence[str], count: int
    ) -> Sequence[Value]:
        """`count` is that of the node's outputs."""
        first_named = max(len(inputs) - len(keywords), 0)
        named = dict(zip(keywords, inputs[first_named:], strict=True))
        result = guarded(self._builder, kind, inputs[:first_named], named)
        return self._builder.unpack(result, count) if count > 1 else [result] * count

    def _fact(self, field: str, given: object) -> object:
        if field == "graph":
            return self.at(given)
        return self._value(given) if field == "value" else sys.intern(typed(given, str))


def _uses(positions: Json, values: Sequence[Value | None]) -> list[Value]:
    used = [at(values, position) for position in positions]
    if None in used:
        raise ValueError("it is malformed: a value is used outside its block")
    return used  # type: ignore[return-value]


def _source(file: object, line: object, function: object, text: object, *span: object) -> Source:
    start, end = (min(max(typed(column, int), 0), _LONGEST_UNDERLINE) for column in span)
    file, function, text = names([file, function, text])
    return Source(file, typed(line, int), function, text, start, end)


def _callee(builder: Builder, name: str | None, receiver: Value, *_: Value) -> Value:
    check = Kind.ARCHIVE_CALLABLE if name in (None, "__call__") else Kind.ARCHIVE_OBJECT
    return builder.emit(check, receiver, type=receiver.type)


def _read_from(builder: Builder, name: str | None, owner: Value, *computed: Value) -> Value:
    wanted = computed[0] if name is None else builder.constant(name)
    return builder.emit(Kind.ARCHIVE_OWNER, owner, wanted, type=owner.type)


def _assigned_to(builder: Builder, name: str | None, owner: Value, *others: Value) -> Value:
    if name is None or is_special(name):
        owner = _read_from(builder, name, owner, *others)
    return builder.emit(Kind.ARCHIVE_OBJECT, owner, type=owner.type)


# For each node that can reach into an object, what its first input is replaced by.
_CHECKED: dict[str, Callable[..., Value]] = {
    Kind.CALL_METHOD: _callee, Kind.APPLY: _callee,
    Kind.GET_ATTR: _read_from, Kind.ATTRIBUTE: _read_from,
    Kind.SET_ATTR: _assigned_to, Kind.ASSIGN: _assigned_to,
}  # fmt: skip
