"""Writes the specialised graph: the nodes that are left once everything known has been folded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lampwork.errors import NotNative, Source
from lampwork.ir import types
from lampwork.ir.dtypes import CPU
from lampwork.ir.expr import Expr
from lampwork.ir.graph import Block, Graph, Node, Value, constant
from lampwork.ir.kinds import Kind
from lampwork.ops.symbolic.emission import Text
from lampwork.ops.symbolic.joins import UNDEFINED
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Size, Sym
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, Leaf, leaf_key, leaves

Names = dict[object, tuple[Leaf, Value]]


class Recorder:
    def __init__(self, name: str) -> None:
        self.graph = Graph(name)
        self.block: Block = self.graph
        self.source: Source | None = None
        self.inputs: list[Leaf] = []  # What each of the graph's inputs stands for.
        self._scopes: list[Names] = [{}, {}]  # The inputs, and then each open block's.
        self._symbols: dict[Expr, int] = {}

    @contextmanager
    def inside(self, block: Block, names: Names | None = None) -> Iterator[Names]:
        outer, self.block = self.block, block
        self._scopes.append({} if names is None else names)
        try:
            yield self._scopes[-1]
        finally:
            self.block = outer
            self._scopes.pop()

    @property
    def is_in_branch(self) -> bool:
        """Whether a branch that is decided at run time holds the current block."""
        block: Block | None = self.block
        while block and block.owner and block.owner.kind != Kind.IF:
            block = block.owner.block
        return bool(block and block.owner)

    def checkpoint(self) -> Callable[[], None]:
        """A function that removes what is added to the current block from now on."""
        end, names = self.block.tail, self._scopes[-1]
        last, count = end.previous, len(names)

        def forget() -> None:
            while end.previous is not last:
                end.previous.remove()
            while len(names) > count:
                names.popitem()

        return forget

    def splice(self, block: Block, names: Names) -> None:
        """Move a nested block's nodes to the end of the current one."""
        for node in block.nodes():
            self.block.append(node)
        self._scopes[-1].update(names)

    def find(self, leaf: Leaf) -> Value | None:
        key = leaf_key(leaf)
        return next((scope[key][1] for scope in reversed(self._scopes) if key in scope), None)

    def name(self, leaf: Leaf, value: Value) -> None:
        self._scopes[-1][leaf_key(leaf)] = leaf, value

    def adopt(self, value: Abstract, name: str = "") -> Abstract:
        """Make inputs of the tensors and numbers in something that comes from the caller."""
        for leaf in leaves(value):
            if leaf_key(leaf) not in self._scopes[0]:
                added = self.graph.add_input(self.type_of(leaf), name)
                self._scopes[0][leaf_key(leaf)] = leaf, added
                self.inputs.append(leaf)
        return value

    def add(
        self,
        kind: str,
        args: Sequence[Abstract],
        kwargs: Mapping[str, Abstract] | None = None,
        **attributes: Any,
    ) -> Node:
        kwargs = kwargs or {}
        made: dict[int, Value] = {}
        inputs = [self.value(arg, made) for arg in (*args, *kwargs.values())]
        return self.block.append(Node(kind, inputs, (), self.source, tuple(kwargs), **attributes))

    def add_return(self, results: Sequence[Abstract]) -> None:
        if self.block is self.graph:
            made: dict[int, Value] = {}
            self.graph.set_outputs([self.value(result, made) for result in results])
        else:
            self.add(Kind.EARLY_RETURN, results)

    def add_result(self, node: Node, result: Abstract, name: str = "") -> None:
        """Give `node` an output, and name what is new in it."""
        value = node.add_output(self.type_of(result), name)
        if isinstance(result, (Tensor, Sym, NativeList)):
            if self.find(result) is None:
                self.name(result, value)
        elif self.is_new(result):
            if not isinstance(result, (list, tuple)):
                raise NotNative(f"it makes a {type(result).__name__} of run-time values")
            kind = Kind.LIST_UNPACK if isinstance(result, list) else Kind.TUPLE_UNPACK
            unpack = self.block.append(Node(kind, [value], (), self.source))
            unpack.infallible = True
            for item in result:
                self.add_result(unpack, item)

    def is_new(self, result: Abstract) -> bool:
        return any(self.find(leaf) is None for leaf in leaves(result))

    def value(self, x: Abstract, made: dict[int, Value] | None = None) -> Value:
        """`x` as a value of the graph. `made` keeps one list from becoming two."""
        made = {} if made is None else made
        if isinstance(x, (Tensor, Sym, NativeList)):
            if (found := self.find(x)) is None:
                raise NotNative("a value is needed outside the branch or loop that made it")
            return found
        if id(x) not in made:
            kind, items = _construction(x)
            inputs = [self.value(item, made) for item in items]
            node = (
                Node(kind, inputs, [self.type_of(x)], self.source)
                if kind
                else constant(x, self.source)
            )
            node.infallible = True
            if not isinstance(x, (list, dict)):
                return self.block.append(node).output
            made[id(x)] = self.block.append(node).output
        return made[id(x)]

    def type_of(self, x: Abstract) -> types.Type:
        if isinstance(x, Tensor):
            strides = tuple(stride if isinstance(stride, int) else None for stride in x.strides)
            return types.TensorType(x.dtype, tuple(map(self._size, x.shape)), strides, CPU, False)
        if isinstance(x, Sym):
            return types.NamedType(kind_of(x))
        if isinstance(x, tuple):
            return types.tuple_of(*map(self.type_of, x))
        if isinstance(x, (list, NativeList)):
            items = x if isinstance(x, list) else [x.element]
            kinds = {
                types.TENSOR if isinstance(item, Tensor) else self.type_of(item) for item in items
            }
            return types.list_of(kinds.pop() if len(kinds) == 1 else types.ANY)
        return types.STR if isinstance(x, Text) else types.type_of_constant(x)

    def _size(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return self._symbols.setdefault(size.expr, -2 - len(self._symbols))


def _construction(x: Abstract) -> tuple[str, Sequence[Abstract]]:
    """The node that builds a value and its inputs; no kind if a constant will do."""
    if x is UNDEFINED:
        return Kind.UNINITIALIZED, ()
    if isinstance(x, list):
        return Kind.LIST_CONSTRUCT, x
    if isinstance(x, dict):
        return Kind.DICT_CONSTRUCT, [part for item in x.items() for part in item]
    if isinstance(x, Text):
        return "aten::format", (x.template, *x.arguments)
    if isinstance(x, slice) and leaves(x):
        return Kind.SLICE, (x.start, x.stop, x.step)
    if isinstance(x, tuple):
        return (Kind.TUPLE_CONSTRUCT, x) if type(x) is tuple else (Kind.NAMED_TUPLE, (type(x), *x))
    return "", ()
