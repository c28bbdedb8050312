"""Reads graphs from text: what `ir/printer.py` writes, and what TorchScript prints."""

from __future__ import annotations

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from lampwork.errors import Source
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Block, Graph, Node, Value, is_dim_or_dtype
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import Elided
from lampwork.ir.scanner import NAME, Scanner, as_declared
from lampwork.ir.types import TENSOR, Type
from lampwork.ir.verify import structural_fault

DEEPEST_BLOCK = 100

_VALUE = re.compile(r"%([\w.]+)")
_KIND = re.compile(r"\w+::\w+")
_KEYWORD = re.compile(r"(\w+)\s*=")
_BLOCK = re.compile(r"block[0-9]+\s*\(")
_PYTHON_CALL = re.compile(r"\^[^(\n]*\(.*?\)(?=(?:\[[^\]\n]*\])?\((?:%|\)))")
_CALLEE = re.compile(r"@[\w.]+|\w+::\w+")
_SCOPE = re.compile(r", scope: [^#\n]*")
_LOCATION = re.compile(r"[ \t]*# ([^\n]+):([0-9]{1,9}):([0-9]{1,9})[ \t\r]*$", re.MULTILINE)
_TAKES_TRACED_NUMBERS = ("aten::add", "aten::sub", "aten::mul", "aten::div", "aten::floor_divide")
# TorchScript numbers the kind of a node that holds a graph, and prints that graph afterwards.
_HOLDS_GRAPH = re.compile(r"(prim::\w+)_[0-9]+")


def parse_ir(text: str, file: str = "<ir>") -> Graph:
    """The graph that `text` describes. A `ParseError` gives the line and column of a fault."""
    if not isinstance(text, str):
        raise TypeError(f"parse_ir takes the text of a graph, not a {type(text).__name__}")
    return _Parser(text, file).parse()


def _is_traced_number(value: Value) -> bool:
    """A trace spells `x * 0.5` with a 0-dim Double, which would promote where a number does not.

    Only the dtype that it gives for the result tells the two apart.
    """
    array = value.node.attributes["value"]
    if not isinstance(array, np.ndarray) or array.ndim or not value.uses:
        return False
    dtype = DType.from_numpy(array.dtype)
    return dtype in (DType.INT64, DType.FLOAT64) and all(
        position == 1
        and user.kind in _TAKES_TRACED_NUMBERS
        and all(getattr(output.type, "dtype", None) not in (None, dtype) for output in user.outputs)
        for user, position in value.uses
    )


class _Parser(Scanner):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.scope: dict[str, Value] = {}
        self.references: list[tuple[Node, str, str, int]] = []  # Attributes that name a graph.

    def parse(self) -> Graph:
        main = self.graph("")
        callees: dict[str, Graph] = {}
        while self.accept("with"):
            start = self.position
            label = self.read(_CALLEE, "a graph's name, such as `@helper`")
            if label.startswith("@") and label in callees:
                self.fail(f"{label} is already defined", start)
            self.expect("=")
            callees[label] = self.graph(label.removeprefix("@"))
        if self.position < len(self.text):
            self.expected("the end of the text")
        self.link(callees)
        return main

    def link(self, callees: dict[str, Graph]) -> None:
        calls: TopologicalSorter[Graph] = TopologicalSorter()
        for node, attribute, label, position in self.references:
            if label not in callees:
                self.fail(f"{label} is not defined", position)
            assert node.block is not None
            node.attributes[attribute] = callees[label]
            calls.add(node.block.graph, callees[label])
            if fault := structural_fault(node):
                self.fail(fault, position)
        try:
            calls.prepare()
        except CycleError as error:
            looping = error.args[1][0]
            position = next(at for _, _, label, at in self.references if callees[label] is looping)
            self.fail(f"@{looping.name} calls itself", position)

    def graph(self, name: str) -> Graph:
        graph = Graph(name)
        self.expect("graph")
        self.expect("(")
        self.block(graph, "return", 0)
        for node in graph.walk():
            if node.kind == Kind.CONSTANT and _is_traced_number(node.output):
                node.attributes["value"] = node.attributes["value"].item()
        return graph

    def block(self, block: Block, exit_word: str, depth: int) -> None:
        if depth > DEEPEST_BLOCK:
            self.fail(f"blocks may be nested at most {DEEPEST_BLOCK} deep")
        outer = len(self.scope)
        self.define(block.head, self.items(self.definition, ")"))
        self.expect(":")
        while not self.accept(exit_word):
            if not self.sees("%") and not self.sees("="):
                self.expected(f"a node or `{exit_word}`")
            self.node(block, depth)
        self.expect("(")
        block.set_outputs(self.items(self.use, ")"))
        while len(self.scope) > outer:
            self.scope.popitem()

    def definition(self) -> tuple[str, Type, int]:
        start = self.position
        name = self.read(_VALUE, "a value, such as `%x`")[1:]
        return name, self.type() if self.accept(":") else TENSOR, start

    def define(self, node: Node, definitions: list[tuple[str, Type, int]]) -> None:
        for name, type, position in definitions:
            if name in self.scope:
                self.fail(f"%{name} is already defined", position)
            self.scope[name] = node.add_output(type, name)

    def use(self) -> Value:
        start = self.position
        name = self.read(_VALUE, "a value, such as `%x`")[1:]
        return self.scope.get(name) or self.fail(f"%{name} is not defined here", start)

    def node(self, block: Block, depth: int) -> None:
        outputs = self.items(self.definition, "=")
        start = self.position
        node = block.append(self.operation())
        while self.match(_BLOCK):
            self.block(node.add_block(), "->", depth + 1)
        self.define(node, outputs)
        if node.kind == Kind.CONSTANT and len(outputs) == 1:
            self.finish_constant(node, start)
        if fault := structural_fault(node):
            self.fail(fault, start)

    def operation(self) -> Node:
        start = self.position
        if python := self.match(_PYTHON_CALL):
            name = re.sub(r"\W", "_", python[0][1:].partition("(")[0])
            node = Node(Kind.PYTHON_OP, function=Elided(f"<{name}>"))
        else:
            node = Node(self.read(_KIND, "an operator, such as `aten::add`"))
        node.source = self.source(start, self.consumed - start)
        if holder := _HOLDS_GRAPH.fullmatch(node.kind):
            self.references.append((node, "Subgraph", node.kind, start))
            node.kind = holder[1]
        if self.accept("["):
            self.items(lambda: self.attribute(node), "]")
        self.expect("(")
        keywords: dict[str, None] = {}
        node.set_inputs(self.items(lambda: self.argument(keywords), ")"))
        node.keywords = tuple(keywords)
        if is_dim_or_dtype(node):
            node.keywords = ("dtype",)
        self.match(_SCOPE)
        if place := _LOCATION.match(self.text, self.consumed):
            node.source = Source(place[1], int(place[2]), column=int(place[3]))
        return node

    def argument(self, keywords: dict[str, None]) -> Value:
        start = self.position
        if keyword := self.match(_KEYWORD):
            if keyword[1] in keywords:
                self.fail(f"`{keyword[1]}` is given twice", start)
            keywords[keyword[1]] = None
        elif keywords:
            self.fail("a positional argument follows a keyword argument")
        return self.use()

    def attribute(self, node: Node) -> None:
        name = self.read(NAME, "an attribute's name")
        self.expect("=")
        start = self.position
        if self.sees("@"):
            node.attributes[name] = None  # Keeps its place in the order until it is linked.
            self.references.append((node, name, self.read(_CALLEE, "a graph's name"), start))
        else:
            node.attributes[name] = self.literal(types=name != "value")

    def finish_constant(self, node: Node, start: int) -> None:
        attributes: dict[str, Any] = node.attributes
        if "name" in attributes and "value" not in attributes:
            # TorchScript prints only the name of a function.
            name = re.sub(r"\W", "_", str(attributes.pop("name")))
            attributes["value"] = Elided(f"<{name}>")
        try:
            attributes["value"] = as_declared(attributes.get("value"), node.output.type)
        except (TypeError, ValueError, OverflowError) as error:
            self.fail(f"this constant does not fit its type: {error}", start)
