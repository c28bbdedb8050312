"""Turns what the compiler has made into bytes, and back into the objects of another process."""

from __future__ import annotations

import io
import marshal
import pickle
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.runtime.cache.keys import ATOMS, NODE_FACTS, RECORDS, Catalogue, Unkeyable

_NUMBERS_AND_TEXTS = ATOMS | {bool, float, complex}
_CONTAINERS = frozenset({tuple, list, dict, set, slice, range, *RECORDS})
# Classes whose instances only hold data. Any other object must be one that the catalogue can find.
_DATA = frozenset(
    f"lampwork.{name}"
    for name in (
        "autodiff.Joint",
        "autodiff.View",
        "ops.symbolic.closures.Closure",
        "ops.symbolic.host_calls.Site",
    )
)


def dumps(product: object, catalogue: Catalogue, own_graphs: Collection[Graph]) -> bytes:
    """`own_graphs` are those that the compiler made, which are stored whole. Raises Unkeyable."""
    _Pickler(file := io.BytesIO(), catalogue, own_graphs).dump(product)
    return file.getvalue()


def loads(content: bytes, catalogue: Catalogue) -> Any:
    """The content is as trusted as the machine code in it."""

    find = cache(lambda reference: catalogue.find(marshal.loads(reference)))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: bytes) -> Any:
            return find(reference)

    return Unpickler(io.BytesIO(content)).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, catalogue: Catalogue, graphs: Collection[Graph]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._catalogue, self._graphs = catalogue, graphs
        self._references: dict[int, tuple[object, bytes]] = {}

    def persistent_id(self, x: object) -> bytes | None:
        """None for what pickle may copy."""
        if type(x) in _NUMBERS_AND_TEXTS or (x not in self._catalogue and self._is_copied(x)):
            return None
        if id(x) not in self._references:
            reference: Any = self._catalogue.reference(x)
            self._references[id(x)] = x, marshal.dumps(reference)
        return self._references[id(x)][1]

    def _is_copied(self, x: object) -> bool:
        kind = type(x)
        if kind in _CONTAINERS or isinstance(x, NotNative):
            return True
        if isinstance(x, tuple):
            return kind.__module__ != "torch"
        return x in self._graphs if kind is Graph else f"{kind.__module__}.{kind.__name__}" in _DATA

    def reducer_override(self, x: object) -> Any:
        if is_dataclass(x) and not isinstance(x, type):
            return type(x), tuple(getattr(x, field.name) for field in fields(x))
        if isinstance(x, tuple):
            return _record, (type(x), tuple(x))
        if isinstance(x, NotNative):
            nodes = map(self._node, (x.culprit, x.node))
            return _refusal, (type(x), str(x), x.source, x.is_in_branch, *nodes)
        if isinstance(x, Graph):
            return _graph, (x.name, x.believes_inputs, _flattened(x, {}))
        return NotImplemented

    def _node(self, node: Node | None) -> object:
        """Of one that the compiler has made, only enough to report it."""
        return node if node is None or self._catalogue.has_part(node) else (node.kind, node.source)


def _record(cls: Any, items: tuple[object, ...]) -> object:
    return tuple.__new__(cls, items)


def _refusal(
    cls: type[NotNative], text: str, source: Any, is_in_branch: bool, *nodes: Any
) -> NotNative:
    refusal = cls.__new__(cls, text)
    refusal.source, refusal.is_in_branch = source, is_in_branch
    refusal.culprit, refusal.node = (
        Node(node[0], source=node[1]) if type(node) is tuple else node for node in nodes
    )
    return refusal


def _flattened(block: Block, numbers: dict[Value, int]) -> Any:
    """As lists. Pickle would follow the links from node to node by recursion."""

    def defined(values: list[Value]) -> list[Any]:
        numbers.update((value, len(numbers)) for value in values)
        return [(value.type, value.name) for value in values]

    def used(values: list[Value]) -> list[int]:
        if not all(value in numbers for value in values):
            raise Unkeyable("a graph uses a value of another's")
        return [numbers[value] for value in values]

    def flat(node: Node) -> Any:
        facts = [getattr(node, slot) for slot in NODE_FACTS]
        operands, blocks = used(node.inputs), [_flattened(x, numbers) for x in node.blocks]
        return facts, node.attributes, operands, blocks, defined(node.outputs)

    return defined(block.inputs), [*map(flat, block.nodes())], used(block.outputs)


def _graph(name: str, believes_inputs: bool, flattened: Any) -> Graph:
    graph = Graph(name)
    graph.believes_inputs = believes_inputs
    _fill(graph, flattened, [])
    return graph


def _fill(block: Block, flattened: Any, values: list[Value]) -> None:
    inputs, nodes, outputs = flattened
    values += [block.add_input(*each) for each in inputs]
    for facts, attributes, operands, blocks, results in nodes:
        node = block.append(Node("", [values[number] for number in operands]))
        for slot, fact in zip(NODE_FACTS, facts, strict=True):
            setattr(node, slot, fact)
        node.attributes = attributes
        for inner in blocks:
            _fill(node.add_block(), inner, values)
        values += [node.add_output(*each) for each in results]
    block.set_outputs(values[number] for number in outputs)
