"""Graphs as text, in TorchScript's syntax. `ir/parser.py` reads it back."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lampwork.errors import Source
from lampwork.ir.graph import Block, Graph, Node, Value, is_dim_or_dtype
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import identifier, print_constant, print_literal, print_type


class TextSource(Source):
    """A place in IR text. Errors cite it, but it is not printed back into the text."""

    __slots__ = ()

    def called_from(self, caller: Source | None) -> Source:
        return replace(self, caller=super().called_from(caller).caller)


def print_graph(graph: Graph) -> str:
    """The graph, then each graph that it calls, as `with @name = graph(...)`."""
    callees = _Callees()
    parts = [_Printer(graph, callees).text()]
    for callee in callees.queue:
        parts.append(f"with @{callees.names[callee]} = {_Printer(callee, callees).text()}")
    return "".join(parts)


def print_nodes(graph: Graph, nodes: Iterable[Node]) -> list[str]:
    """The first line of each node, with the names that `print_graph` gives to values."""
    printer = _Printer(graph, _Callees())
    return [printer.statement(node).lstrip(" =") for node in nodes]


class _Names:
    """Hands out names, adding or raising a numeric suffix to keep them apart."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.reserved = set(reserved)
        self.taken: set[str] = set()
        self.suffixes: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        stem = "" if wanted.isdigit() or not wanted else re.sub(r"\.\d+$", "", wanted) + "."
        while not name or name in self.taken or (name != wanted and name in self.reserved):
            self.suffixes[stem] = self.suffixes.get(stem, 0) + 1
            name = f"{stem}{self.suffixes[stem]}"
        self.taken.add(name)
        return name


class _Callees:
    def __init__(self) -> None:
        self.queue: list[Graph] = []
        self.names: dict[Graph, str] = {}
        self._unique = _Names()

    def name(self, graph: Graph) -> str:
        if graph not in self.names:
            self.names[graph] = self._unique.claim(identifier(graph.name) or "function")
            self.queue.append(graph)
        return self.names[graph]


def _values(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    for node in graph.walk():
        yield from node.outputs
        for block in node.blocks:
            yield from block.inputs


class _Printer:
    def __init__(self, graph: Graph, callees: _Callees) -> None:
        self.graph, self.callees = graph, callees
        wanted = {value: identifier(value.name) for value in _values(graph)}
        unique = _Names(wanted.values())
        self.names = {value: unique.claim(name) for value, name in wanted.items()}
        self.lines: list[str] = []

    def text(self) -> str:
        self.lines.append("graph(" + self.definitions(self.graph.inputs, ",\n      ") + "):")
        self.block(self.graph, "  ", "return")
        return "\n".join(self.lines) + "\n"

    def use(self, value: Value) -> str:
        # A broken graph must print too: that is when it is most wanted.
        return f"%{self.names.get(value, '<undefined>')}"

    def definitions(self, values: Iterable[Value], separator: str = ", ") -> str:
        return separator.join(f"{self.use(value)} : {print_type(value.type)}" for value in values)

    def block(self, block: Block, indent: str, exit_word: str) -> None:
        for node in block.nodes():
            self.lines.append(indent + self.statement(node) + _location(node.source))
            for number, nested in enumerate(node.blocks):
                self.lines.append(f"{indent}  block{number}({self.definitions(nested.inputs)}):")
                self.block(nested, indent + "    ", "->")
        self.lines.append(f"{indent}{exit_word} ({', '.join(map(self.use, block.outputs))})")

    def statement(self, node: Node) -> str:
        keywords = ("dim",) if is_dim_or_dtype(node) else node.keywords
        prefixes = [""] * (len(node.inputs) - len(keywords)) + [f"{name}=" for name in keywords]
        uses = (p + self.use(value) for p, value in zip(prefixes, node.inputs, strict=False))
        call = f"{node.kind}{self.attributes(node)}({', '.join(uses)})"
        return f"{self.definitions(node.outputs)} = {call}"

    def attributes(self, node: Node) -> str:
        fields = []
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                fields.append(f"{name}=@{self.callees.name(value)}")
            elif node.kind != Kind.CONSTANT or name != "value" or len(node.outputs) != 1:
                fields.append(f"{name}={print_literal(value)}")
            elif value is not None:
                fields.append(f"value={print_constant(value, node.output.type)}")
        return f"[{', '.join(fields)}]" if fields else ""


def _location(source: Source | None) -> str:
    if source is None or isinstance(source, TextSource):
        return ""
    file = " ".join(os.path.basename(source.file).split())
    return f" # {file or '<unknown>'}:{source.line}:{source.column}"
