"""The mutable SSA graph: blocks of nodes, and values with use lists.

Control flow is TorchScript's:

    %y = prim::If(%condition)               two blocks without inputs, each returning %y's value
    %z = prim::Loop(%trips, %go, %initial)  one block, (%i, %carried) -> (%go_on, %next)

Every edit costs time in proportion to what it touches, and tells `Graph.watchers`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lampwork.errors import Source
from lampwork.ir.assumptions import Assumptions
from lampwork.ir.kinds import Kind
from lampwork.ir.types import INT, Type, optional, type_of_constant


class Value:
    """The output of a node, or the input of a block (whose `node` is the block's `head`)."""

    __slots__ = ("name", "node", "type", "uses")

    def __init__(self, node: Node, type: Type, name: str = "") -> None:
        self.node = node
        self.type = type
        self.name = name  # Only a suggestion to the printer, which makes names unique.
        self.uses: dict[tuple[Node, int], None] = {}  # An ordered set of (user, input position).

    def replace_uses(self, other: Value) -> None:
        for user, position in list(self.uses):
            user.set_input(position, other)


class Node:
    """One operation. Its last `len(keywords)` inputs are passed by those names."""

    __slots__ = (
        "attributes", "block", "blocks", "infallible", "inputs", "keywords", "kind", "method",
        "next", "outputs", "previous", "source", "written_as",
    )  # fmt: skip

    def __init__(
        self,
        kind: str,
        inputs: Iterable[Value] = (),
        types: Iterable[Type] = (),
        source: Source | None = None,
        keywords: Sequence[str] = (),
        **attributes: Any,
    ) -> None:
        self.kind = kind
        self.source = source
        self.keywords = tuple(keywords)
        self.attributes = attributes
        self.infallible = False  # Set where inference has shown that the node cannot raise.
        # "function" or "method", where the kind is also that of one of Python's operators.
        self.written_as = ""
        self.method = ""  # The tensor's method that was written, which a subclass may override.
        self.block: Block | None = None
        self.previous = self.next = self
        self.blocks: list[Block] = []
        self.inputs: list[Value] = []  # Changed only by `set_input` and `set_inputs`.
        self.outputs = [Value(self, type) for type in types]
        self.set_inputs(inputs)

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    def touch(self) -> None:
        """Record an edit. Call it after changing `kind` or `attributes` directly."""
        if self.block is not None:
            while self.block.graph.watchers:
                self.block.graph.watchers.popitem()[0]()

    def set_inputs(self, inputs: Iterable[Value]) -> None:
        inputs = list(inputs)
        for position, value in enumerate(self.inputs):
            del value.uses[self, position]
        self.inputs = inputs
        for position, value in enumerate(inputs):
            value.uses[self, position] = None
        self.touch()

    def set_input(self, position: int, value: Value) -> None:
        del self.inputs[position].uses[self, position]
        self.inputs[position] = value
        value.uses[self, position] = None
        self.touch()

    def add_output(self, type: Type, name: str = "") -> Value:
        self.outputs.append(Value(self, type, name))
        self.touch()
        return self.outputs[-1]

    def add_block(self) -> Block:
        """A new nested block. The node must be in a graph already."""
        assert self.block is not None
        self.blocks.append(Block(self.block.graph, self))
        return self.blocks[-1]

    def move_before(self, anchor: Node) -> Node:
        """Put this node before `anchor`, taking it from wherever it was."""
        self._unlink()
        self.block, self.previous, self.next = anchor.block, anchor.previous, anchor
        anchor.previous.next = self
        anchor.previous = self
        self.touch()
        return self

    def remove(self) -> None:
        """Take the node out of the graph, and drop every use that it or its blocks make."""
        for block in self.blocks:
            for node in block.walk():
                for inner in (node, *(nested.tail for nested in node.blocks)):
                    inner.set_inputs(())
            block.tail.set_inputs(())
        self.set_inputs(())
        self._unlink()
        self.block = None

    def _unlink(self) -> None:
        self.previous.next, self.next.previous = self.next, self.previous
        self.previous = self.next = self

    def copy_before(self, anchor: Node, values: dict[Value, Value]) -> Node:
        """Copy this node and its blocks, renaming through `values` and adding to it."""
        inputs = (values.get(value, value) for value in self.inputs)
        copy = Node(self.kind, inputs, (), self.source, self.keywords).move_before(anchor)
        copy.attributes, copy.infallible = dict(self.attributes), self.infallible
        copy.written_as, copy.method = self.written_as, self.method
        for block in self.blocks:
            copy.add_block().fill_from(block, values)
        for output in self.outputs:
            values[output] = copy.add_output(output.type, output.name)
        return copy


class Block:
    """Nodes in order. The `head` defines the inputs, and the `tail` uses the outputs."""

    __slots__ = ("graph", "head", "owner", "tail")

    def __init__(self, graph: Graph, owner: Node | None) -> None:
        self.graph = graph
        self.owner = owner
        self.head, self.tail = Node(Kind.PARAM), Node(Kind.RETURN)
        self.head.block = self.tail.block = self
        self.head.next = self.head.previous = self.tail
        self.tail.next = self.tail.previous = self.head

    @property
    def inputs(self) -> list[Value]:
        return self.head.outputs

    @property
    def outputs(self) -> list[Value]:
        return self.tail.inputs

    def nodes(self) -> list[Node]:
        """A snapshot, so the caller may edit the block while going through it."""
        nodes = []
        node = self.head.next
        while node is not self.tail:
            nodes.append(node)
            node = node.next
        return nodes

    def walk(self) -> Iterator[Node]:
        """Every node, each before those nested in it. Nodes removed meanwhile are skipped."""
        for node in self.nodes():
            if node.block is not None:
                yield node
            if node.block is not None:
                for block in node.blocks:
                    yield from block.walk()

    def add_input(self, type: Type, name: str = "") -> Value:
        return self.head.add_output(type, name)

    def set_outputs(self, values: Iterable[Value]) -> None:
        self.tail.set_inputs(values)

    def append(self, node: Node) -> Node:
        return node.move_before(self.tail)

    def fill_from(self, other: Block, values: dict[Value, Value]) -> None:
        """Make this empty block a copy of `other`."""
        for value in other.inputs:
            values[value] = self.add_input(value.type, value.name)
        for node in other.nodes():
            node.copy_before(self.tail, values)
        self.set_outputs(values.get(value, value) for value in other.outputs)


class Graph(Block):
    """The outermost block. Each of its `watchers` is called once, at the next edit."""

    __slots__ = ("__weakref__", "assumptions", "believes_inputs", "name", "overridable", "watchers")

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.believes_inputs = False
        self.assumptions = Assumptions()
        # Torch's function that it was made from, if `__torch_function__` may stand in for it.
        self.overridable: Callable[..., Any] | None = None
        self.watchers: dict[Callable[[], None], None] = {}
        super().__init__(self, None)

    def believe_inputs(self) -> None:
        """From now on the body may rely on its inputs' types, so every call must check them."""
        self.believes_inputs = True

    def copy(self) -> Graph:
        graph = Graph(self.name)
        graph.believes_inputs = self.believes_inputs
        graph.fill_from(self, {})
        return graph

    def __str__(self) -> str:
        from lampwork.ir.printer import print_graph

        return print_graph(self)

    __repr__ = __str__


def constant(value: object, source: Source | None = None, type: Type | None = None) -> Node:
    """A `prim::Constant`, not yet in any block."""
    return Node(Kind.CONSTANT, (), [type or type_of_constant(value)], source, value=value)


def is_dim_or_dtype(node: Node) -> bool:
    """Whether a reduction's one further argument is an int passed by position. That is a dim in a
    graph, as in Python, but a dtype in TorchScript's text."""
    is_bare = node.kind in ("aten::sum", "aten::mean", "aten::prod") and not node.keywords
    return is_bare and len(node.inputs) == 2 and node.inputs[1].type in (INT, optional(INT))


def split_arguments(
    node: Node, read: Callable[[Value], Any] = lambda value: value
) -> tuple[list[Any], dict[str, Any]]:
    """A node's inputs, each passed through `read`, as positional and keyword arguments."""
    arguments = [read(value) for value in node.inputs]
    count = len(arguments) - len(node.keywords)
    return arguments[:count], dict(zip(node.keywords, arguments[count:], strict=True))
