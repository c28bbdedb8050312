"""The tensors that the caller can change between a forward and its backward.

Autograd notices a change in place to a tensor that eager saves, which is called watched here. It
does not notice one through `.data` or NumPy, and eager's backward then reads the new values. So
that ours gives the same, it reads a visible tensor itself only where eager's does, and elsewhere
takes a copy. Where the two cannot be told apart, a checksum makes any change an error.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from lampwork.autodiff import EagerSaves, Saves
from lampwork.autodiff.dependence import maker, root
from lampwork.autodiff.reverse import Visited
from lampwork.autodiff.steps import Steps, aliases, is_constructor, operands_of
from lampwork.autodiff.writer import CALL, LAY_OUT, Writer
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import TensorType


@dataclass
class Watched:
    """The visible tensors that eager saves for some backward."""

    tensors: dict[Value, None] = field(default_factory=dict)
    # Eager holds the tensor, and sees its `.data` assigned; or holds a view, and does not.
    held: set[Value] = field(default_factory=set)
    viewed: set[Value] = field(default_factory=set)
    misread: set[Value] = field(default_factory=set)  # Our backward reads it where eager does not.


class Visible:
    def __init__(
        self,
        graph: Graph,
        steps: Steps,
        varied: set[Value],
        escaping: Sequence[Value],
        saves: Saves,
    ) -> None:
        self.graph, self.steps, self.varied = graph, steps, varied
        self._saves, self._aliases = saves, aliases(graph, steps)
        self.saved_by_eager: Callable[[Node], EagerSaves | None] = cache(self._ask_eager)
        self._escaping = {root(y, self._aliases) for y in escaping} - set(graph.inputs)
        # An update in place ends in a copy that eager does not make.
        self._owners = {x: x for x in (*graph.inputs, *self._escaping)}
        for y in self._escaping:
            while (step := steps.get(node := maker(y))) is not None and step.name == LAY_OUT:
                self._owners.setdefault(x := operands_of(node.inputs)[0], self._owners[y])
                y = x

    def _ask_eager(self, node: Node) -> EagerSaves | None:
        step = self.steps[node]
        tracked = [n for n, x in enumerate(operands_of(node.inputs)) if x in self.varied]
        return None if step.kind == CALL else self._saves(step, tracked)

    def is_in_result(self, value: Value) -> bool:
        return root(value, self._aliases) in self._escaping

    def memory_of(self, value: Value) -> Value | None:
        """The visible tensor whose memory a value shares."""
        owner = root(value, self._aliases)
        is_visible = isinstance(value.type, TensorType) and self._owners.get(owner) is owner
        return owner if is_visible else None

    def _in_eager(self, value: Value) -> Value | None:
        """The visible tensor whose memory it shares in eager, in the first step of any loop."""
        value = root(value, self._aliases)
        loop = value.node.block.owner if value.node.block else None
        if loop is not None and value.node.kind == Kind.PARAM:
            return self._in_eager(loop.inputs[value.node.outputs.index(value) + 1])
        return self._owners.get(value)

    def watched(self, visited: Visited) -> Watched:
        found = Watched()
        for node, reads in visited.items():
            values = [*operands_of(node.inputs), *self.steps[node].outputs]
            owners = {n: x for n, x in enumerate(map(self._in_eager, values)) if x is not None}
            if not owners:
                continue
            if (saves := self.saved_by_eager(node)) is None:
                found.tensors.update((owners[n], None) for n in reads if n in owners)
                continue
            for n in sorted(owners.keys() & saves.places):
                found.tensors[owners[n]] = None
                is_held = n in saves.held and values[n] is owners[n]
                (found.held if is_held else found.viewed).add(owners[n])
            # What eager saved of the operator's own making, ours may compute from the operands.
            count = len(self.steps[node].operands)
            skips_result = any(n >= count and n not in reads for n in saves.places)
            for n in (n for n in reads if self.memory_of(values[n])):
                if n not in saves.places or skips_result or saves.keeps_work_on(n):
                    found.misread.add(owners[n])
        found.misread |= found.held & found.viewed & set(self.graph.inputs)
        return found

    def read_by(self, nodes: Iterable[Node]) -> set[Value]:
        """The visible tensors whose elements these nodes read."""
        values = (x for node in nodes for x in self._contents_read(node))
        return {owner for x in values if (owner := self.memory_of(x))}

    def _contents_read(self, node: Node) -> list[Value]:
        operands = operands_of(node.inputs)
        return [operands[n] for n in self.steps[node].read] if node in self.steps else []

    @contextmanager
    def read_through_copies(self, watched: Collection[Value]) -> Iterator[None]:
        """Meanwhile the forward computes from copies of these, and so will whatever repeats it.
        Copies that nothing comes to use are dead code."""
        copies: dict[Value, Value] = {}
        uses: list[tuple[Node, int, Value]] = []
        for node in self.graph.nodes():
            read = [x for x in self._contents_read(node) if self.memory_of(x) in watched]
            for user, position in _uses_by(node, read):
                if (x := user.inputs[position]) not in copies:
                    copies[x] = Writer(user, node.source).emit("aten::clone", x, type=x.type)
                uses.append((user, position, x))
                user.set_input(position, copies[x])
        yield
        for user, position, x in uses:
            user.set_input(position, x)


def _uses_by(node: Node, values: Collection[Value]) -> Iterator[tuple[Node, int]]:
    for position, x in enumerate(list(node.inputs)):
        if x in values:
            yield node, position
        elif is_constructor(x.node):
            yield from _uses_by(x.node, values)
