"""Appends nodes to a graph, and lowers Python's protocols as far as static types allow.

A static type is either *sure* or a *guess*. A lowering chosen on a guess must still be right for
every other type, if slower. Where nothing is known, `prim::CallMethod` leaves it to run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NoReturn

from lampwork.errors import CompileError, Source
from lampwork.frontend.lowering import result_types
from lampwork.frontend.lowering.result_types import element_type, join, name_of, without_none
from lampwork.ir.assumptions import Binding
from lampwork.ir.graph import Block, Graph, Node, Value, constant
from lampwork.ir.kinds import PYTHON, Kind
from lampwork.ir.types import ANY, BOOL, INT, TENSOR, Type, dict_of, list_of, tuple_of
from lampwork.ops.builtins.equality import TESTS_EQUALITY
from lampwork.ops.builtins.objects import bound_class

UNKNOWN: Any = object()
NO_KEYWORDS: Mapping[str, Value] = MappingProxyType({})
Keywords = Mapping[str, Value]

_INDEXABLE = ("Tensor", "List", "Tuple", "str")
TUPLE_VIEWS = (Kind.SIZE, Kind.TUPLE)


class Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.block: Block = graph
        self.source: Source | None = None
        self.guesses: set[Value] = set()
        self.compares_as_python = False  # Or else a dtype equals its number.
        self.refuses_mistakes = True
        self._constants: dict[object, Value] = {}
        self._last_constant = graph.head

    def refuse(self, message: str, remedy: str = "") -> NoReturn:
        raise CompileError(message, self.source, remedy)

    def mistake(self, message: str, error: type[Exception], remedy: str = "") -> Value:
        """Code that is sure to raise `error` if it is reached, which it may never be."""
        if self.refuses_mistakes and self.source:
            self.refuse(message, remedy)
        result = self.raise_error(message, error)
        result.node.previous.attributes["is_mistake"] = True
        return result

    def assume(self, holder: object, path: str, value: object, is_guarded: bool = True) -> None:
        """The graph is right only while this attribute of `holder` is `value`."""
        binding = Binding(holder, (*path.split("."),), value, is_guarded)
        self.graph.assumptions.bindings[id(holder), binding.path] = binding

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def node(
        self, kind: str, *inputs: Value, named: Keywords = NO_KEYWORDS, **facts: object
    ) -> Node:
        node = Node(kind, (*inputs, *named.values()), (), self.source, tuple(named))
        node.attributes = facts
        if self.compares_as_python and kind in TESTS_EQUALITY:
            node.written_as = PYTHON
        return self.block.append(node)

    def emit(
        self,
        kind: str,
        *inputs: Value,
        type: Type = ANY,
        named: Keywords = NO_KEYWORDS,
        **facts: object,
    ) -> Value:
        return self.node(kind, *inputs, named=named, **facts).add_output(type)

    def constant(self, value: object) -> Value:
        """Constants are pooled at the top of the graph, so equal ones are one value."""
        key = (type(value), repr(value)) if type(value) in (int, float, str) else id(value)
        if key not in self._constants:
            node = constant(value, self.source).move_before(self._last_constant.next)
            self._constants[key], self._last_constant = node.output, node
        return self._constants[key]

    def uninitialized(self, type: Type = ANY) -> Value:
        return self.emit(Kind.UNINITIALIZED, type=type)

    def known(self, value: Value) -> Any:
        """The value of a constant, or UNKNOWN."""
        return value.node.attributes["value"] if value.node.kind == Kind.CONSTANT else UNKNOWN

    def guess(self, value: Value) -> Value:
        self.guesses.add(value)
        return value

    def is_sure(self, value: Value, *types: Type) -> bool:
        return value.type in types and value not in self.guesses

    def operator(self, kind: str, *args: Value, named: Keywords = NO_KEYWORDS) -> Value:
        """A builtin or a tensor operator, with the best type that can be given to it."""
        operands = (*args, *named.values())
        type = result_types.builtin_result(kind, [value.type for value in operands])
        if type is None:
            return self.tensor_operator(kind, args, named)
        result = self.emit(kind, *args, named=named, type=type)
        settled = kind in result_types.FIXED or kind == "aten::size" or name_of(type) == "List"
        if type == TENSOR and any(self.is_sure(value, TENSOR) for value in operands):
            settled = True
        return result if settled or self.guesses.isdisjoint(operands) else self.guess(result)

    def tensor_operator(self, kind: str, args: Sequence[Value], named: Keywords) -> Value:
        return self.guess(self.emit(kind, *args, named=named, type=TENSOR))

    def call_method(
        self, receiver: Value, name: str, *args: Value, named: Keywords = NO_KEYWORDS
    ) -> Value:
        return self.emit(Kind.CALL_METHOD, receiver, *args, named=named, name=name)

    def get_attribute(self, owner: Value, name: str) -> Value:
        return self.emit(Kind.GET_ATTR, owner, name=name)

    def bound_method(self, receiver: Value, name: str) -> Value:
        return self.emit(Kind.NAMED_TUPLE, self.constant(bound_class("method", name)), receiver)

    def inline(self, graph: Graph, inputs: Sequence[Value] = ()) -> Value:
        """Copy in a graph that has one output."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes():
            node.copy_before(self.block.tail, values)
        return values[graph.outputs[0]]

    def raise_error(self, message: str, error: type[Exception]) -> Value:
        """Raise when run. The result stands for the value that is never made."""
        self.node(Kind.RAISE, self.constant(message), self.error_class(error))
        return self.uninitialized()

    def error_class(self, cls: type[BaseException]) -> Value:
        """As `prim::RaiseException` takes it: one of Python's own by name, as in TorchScript."""
        is_named = cls.__module__ == "builtins" and issubclass(cls, Exception)
        return self.constant(f"builtins.{cls.__name__}" if is_named else cls)

    def choose(self, condition: Value, *arms: Callable[[], Value]) -> Value:
        """The value of the first arm if `condition` holds, and otherwise of the second."""
        if (known := self.known(condition)) is not UNKNOWN:
            return arms[0 if known else 1]()
        node = self.node(Kind.IF, condition)
        for arm in arms:
            with self.inside(node.add_block()):
                self.block.set_outputs([arm()])
        first, second = (block.outputs[0] for block in node.blocks)
        return self.guess(node.add_output(join(first.type, second.type)))

    def tuple(self, items: Sequence[Value]) -> Value:
        type = tuple_of(*(_shallow(item.type) for item in items))
        return self.emit(Kind.TUPLE_CONSTRUCT, *items, type=type)

    def list(self, items: Sequence[Value]) -> Value:
        return self.emit(Kind.LIST_CONSTRUCT, *items, type=list_of(_common_type(items)))

    def dict(self, keys: Sequence[Value], values: Sequence[Value]) -> Value:
        items = (item for pair in zip(keys, values, strict=True) for item in pair)
        type = dict_of(_common_type(keys), _common_type(values))
        return self.emit(Kind.DICT_CONSTRUCT, *items, type=type)

    def keyword_dict(self, named: Keywords) -> Value:
        return self.dict([self.constant(name) for name in named], [*named.values()])

    def known_items(self, value: Value) -> Sequence[Value] | None:
        """The items of a tuple that was built in this graph."""
        if value.node.kind == Kind.TUPLE_CONSTRUCT:
            return value.node.inputs
        known = self.known(value)
        return [self.constant(item) for item in known] if type(known) is tuple else None

    def underlying(self, value: Value) -> Value:
        """The sizes or chunks that `value` is a copy of, for a reader that cannot tell."""
        is_unshared = value.node.kind == "aten::list" and not value.name
        if (value.node.kind in TUPLE_VIEWS or is_unshared) and "fresh" in value.node.attributes:
            return value.node.inputs[0]
        return value

    def truth(self, value: Value) -> Value:
        known = self.known(value)
        if isinstance(known, (int, float, str, type(None))):
            return self.constant(bool(known))
        return value if self.is_sure(value, BOOL) else self.operator("aten::Bool", value)

    def negate(self, condition: Value) -> Value:
        known = self.known(condition)
        if known is UNKNOWN:
            return self.operator("aten::__not__", condition)
        return self.constant(not known)

    def has_builtin_type(self, value: Value) -> bool:
        return name_of(without_none(value.type)) in (*_INDEXABLE, "Dict")

    def length(self, value: Value) -> Value:
        if self.has_builtin_type(value):
            return self.operator("aten::len", self.underlying(value))
        length = self.call_method(value, "__len__")
        length.type = INT
        return length

    def sequence(self, value: Value) -> Value:
        """Something with a length and items by position, holding what iterating `value` gives."""
        if value not in self.guesses:
            if name_of(value.type) in _INDEXABLE:
                return self.underlying(value)
            if name_of(value.type) == "Dict":
                return self.operator("aten::keys", value)
        sequence = self.call_method(value, "__iter__")
        if name_of(value.type) in _INDEXABLE:
            sequence.type = value.type
        return self.guess(sequence)

    def unpackable(self, value: Value) -> Value:
        """What `a, b = value` takes its items from."""
        is_call = value.node.kind.startswith("aten::") and value.node.kind != "aten::__getitem__"
        is_sequence = is_call or "fresh" in value.node.attributes or name_of(value.type) == "Tuple"
        return value if is_sequence else self.sequence(value)

    def annotate(self, value: Value, type: Type) -> Value:
        """Give a declared type to a new container, or to a value of which nothing is known."""
        if value.node.kind in (Kind.LIST_CONSTRUCT, Kind.DICT_CONSTRUCT):
            if name_of(type) == name_of(value.type):
                value.type = type
        elif value.type == ANY and value.node.kind in (
            Kind.CALL_FUNCTION,
            Kind.CALL_METHOD,
            Kind.GET_ATTR,
        ):
            self.guess(value).type = type
        return value

    def item(self, container: Value, index: Value) -> Value:
        """`container[index]`, for a builtin container or a tensor."""
        if self.is_sure(index, INT):
            if self.is_sure(container, TENSOR):
                zero = self.constant(0)
                return self.emit("aten::select", container, zero, index, type=TENSOR)
            container = self.underlying(container)
        type = without_none(container.type)
        by_position = index.type == INT or name_of(type) in ("Tensor", "Dict")
        type = element_type(type, self.known(index)) if by_position else ANY
        kind = Kind.TUPLE_INDEX if self._is_tuple(container) else "aten::__getitem__"
        item = self.emit(kind, container, index, type=type)
        sure = self.is_sure(container, TENSOR) or container.node.kind == "aten::size"
        return item if sure else self.guess(item)

    def unpack(self, value: Value, count: int) -> Sequence[Value]:
        items = self.known_items(value)
        if items is not None and len(items) == count:
            return items
        kind = Kind.TUPLE_UNPACK if name_of(value.type) == "Tuple" else Kind.LIST_UNPACK
        node = self.node(kind, value := self.underlying(value))
        items = [node.add_output(element_type(value.type, i)) for i in range(count)]
        if value.node.kind != "aten::size":
            self.guesses.update(items)
        return items

    def _is_tuple(self, value: Value) -> bool:
        return name_of(value.type) == "Tuple" and value not in self.guesses


def _common_type(values: Sequence[Value]) -> Type:
    types = {_shallow(value.type) for value in values}
    return types.pop() if len(types) == 1 else ANY


def _shallow(type: Type, levels: int = 2) -> Type:
    """`t = (t, t)` repeated would otherwise double the type each time."""
    parameters = getattr(type, "parameters", ())
    if parameters and (levels == 0 or any(_shallow(p, levels - 1) != p for p in parameters)):
        return ANY
    return type
