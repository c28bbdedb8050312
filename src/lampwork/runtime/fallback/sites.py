"""Inline caches: for each node, the function that runs it on operands of the types it has met."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any, Protocol

from lampwork.frontend.constants import is_identified
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.hosts.torch.loaded import is_grad_enabled, is_module, is_torch_loaded, is_torch_tensor
from lampwork.hosts.torch.values import is_plain, is_tensor, to_operand
from lampwork.ir.assumptions import current
from lampwork.ir.containers import children
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins.table import find_builtin, is_misread
from lampwork.ops.torch_size import Size
from lampwork.runtime.fallback.container_dtypes import as_taken, builtin_for_types
from lampwork.runtime.fallback.interpreter import STRUCTURAL, Environment
from lampwork.runtime.python_code import PythonCode

Function = Callable[..., Any]
# A site may give these nodes' results with torch's dtypes and devices, which `take` then converts.
TAKING = frozenset(
    {
        Kind.GET_ATTR, Kind.PYTHON_OP, Kind.TUPLE_UNPACK, Kind.LIST_UNPACK, Kind.TUPLE_INDEX,
        "aten::__getitem__", "aten::get", "aten::pop",
    }
)  # fmt: skip
# Classes may be made as the program runs, and a cache must not keep them all alive.
_MOST_TYPES, _MOST_TYPES_TAKEN = 16, 1024


class Callee(Protocol):
    run: Function  # Takes a graph's inputs, and gives its result.


class Walker(Protocol):
    """The interpreter whose meaning a cached function must keep."""

    has_private_weights: bool
    compiles_parts: bool = False  # Whether it looks for native regions in what it is given.

    def evaluate(self, node: Node, env: Environment) -> Any: ...
    def callee(self, graph: Graph) -> Callee: ...


taken_as_they_are: set[type] = set()


def take(value: object) -> object:
    """`as_taken`, which also notes the types that generated code need not ask about again."""
    kind = type(value)
    is_kept = not isinstance(value, tuple) and (is_tensor(value) or kind.__module__ != "torch")
    if is_kept and len(taken_as_they_are) < _MOST_TYPES_TAKEN:
        taken_as_they_are.add(kind)
    return as_taken(value)


def deciding_values(node: Node, spelled: Container[Value]) -> Iterator[Value]:
    """The values whose types are a site's key: its operands, or the items of those that are lists,
    tuples or slices `spelled` out for it."""
    for value in node.inputs:
        if value in spelled:
            yield from deciding_values(value.node, spelled)
        elif value.node.kind != Kind.CONSTANT:
            yield value


def _is_settled(spelled: Container[Value], value: Value, real: object) -> bool:
    """Whether every value with the same key is passed to torch as this one is."""
    if value in spelled:
        return all(map(partial(_is_settled, spelled), value.node.inputs, children(real)))
    is_container = isinstance(real, (list, tuple, dict, slice)) and type(real) is not Size
    return value.node.kind == Kind.CONSTANT or not is_container


class Site(dict[Hashable, Function]):
    """Looking up new types gives a function that runs the node in the general way, and learns."""

    def __init__(self, walker: Walker, node: Node, spelled: Container[Value]) -> None:
        self.walker, self.node, self.spelled = walker, node, spelled

    def __missing__(self, key: Hashable) -> Function:
        return partial(self._learn, key) if len(self) < _MOST_TYPES else self._general

    def _general(self, /, *args: object, **kwargs: object) -> Any:
        env = dict(zip(self.node.inputs, (*args, *kwargs.values()), strict=True))
        return self.walker.evaluate(self.node, env)

    def _learn(self, key: Hashable, /, *args: object, **kwargs: object) -> Any:
        pairs = zip(self.node.inputs, (*args, *kwargs.values()), strict=True)
        is_settled = all(_is_settled(self.spelled, *pair) for pair in pairs)
        result = self._general(*args, **kwargs)
        self[key] = self._shortcut(args, kwargs, is_settled) or self._general
        return result

    def _shortcut(
        self, args: Sequence[object], kwargs: dict[str, Any], is_settled: bool
    ) -> Function | None:
        node, operands = self.node, [*args, *kwargs.values()]
        if is_torch_loaded() and any(is_tensor(x) and not is_torch_tensor(x) for x in operands):
            return None  # What an array means depends on the call.
        if node.kind in STRUCTURAL:
            return self._structural(operands)
        if is_misread(node, operands, is_tensor):
            return None
        if node.written_as != "function" and (builtin := find_builtin(node.kind, args, is_tensor)):
            if builtin.effect and self.walker.has_private_weights:
                return None
            if node.kind == Kind.HAS_ITEM:
                return builtin.function
            are_fixed = all(value.node.kind == Kind.CONSTANT for value in node.inputs[1:])
            return builtin_for_types(node, builtin, args, are_fixed) if not kwargs else None
        if not is_torch_loaded() or not all(is_plain(x) for x in operands if is_tensor(x)):
            return None
        operators = import_module("lampwork.hosts.torch.operators")
        if not is_settled:
            return lambda *args, **kwargs: operators.run(node.kind, args, kwargs)
        converted = {name: to_operand(value) for name, value in kwargs.items()}
        run: Function = operators.runner(node.kind, [*map(to_operand, args)], converted)
        if all(to_operand(x) is x for x in operands):
            return run
        return lambda *args, **kwargs: run(
            *map(to_operand, args), **{name: to_operand(x) for name, x in kwargs.items()}
        )

    def _structural(self, operands: Sequence[object]) -> Function | None:
        node, is_public = self.node, not self.walker.has_private_weights
        # What is called on a function, a class or a module depends on which one it is.
        is_by_type = bool(operands) and (
            node.inputs[0].node.kind == Kind.CONSTANT or not is_identified(operands[0])
        )
        match node.kind:
            case Kind.GET_ATTR if is_by_type:
                if graph := resolve_attribute(operands[0], name := node.attributes["name"]):
                    return self._calling(graph)
                return attrgetter(name) if is_public and name.isidentifier() else None
            case Kind.CALL_METHOD if is_by_type:
                return self._method(operands, node.attributes["name"])
            case Kind.CALL_FUNCTION:
                graph = node.attributes["graph"]
                graph = current(graph, graph.assumptions.describes(operands, is_tensor))
                if not graph.overridable:
                    return self._calling(graph)
                overrides = import_module("lampwork.runtime.fallback.overrides")
                is_overridden, call = overrides.override_test(operands), self._calling(graph)
                return lambda *args: (self._general if is_overridden(args) else call)(*args)
            case "aten::is_grad_enabled":
                return is_grad_enabled
            case Kind.TUPLE_UNPACK | Kind.LIST_UNPACK if type(operands[0]) in (tuple, list, Size):
                count = len(node.outputs)
                return lambda items: items if len(items) == count else self._general(items)
            case Kind.LIST_CONSTRUCT if all(map(is_plain, operands)):
                return lambda *items: [*items]
            case Kind.PYTHON_OP if is_public and all(
                is_plain(x) or isinstance(x, type) for x in operands
            ):
                function: Function = node.attributes["function"]
                return function
        return None

    def _method(self, operands: Sequence[object], name: str) -> Function:
        receiver, keywords, walker = operands[0], self.node.keywords, self.walker

        def calling(name: str) -> Function:
            count = len(operands) - len(keywords) - 1
            return self._calling(resolve_call(receiver, name, count, keywords))

        general = calling(name)
        is_direct = not (walker.compiles_parts or walker.has_private_weights)
        if name != "__call__" or not is_direct or not is_module(receiver):
            return general
        modules = import_module("lampwork.runtime.fallback.modules")
        return modules.module_call(operands, general, partial(calling, "forward")) or general

    def _calling(self, graph: Graph) -> Function:
        """As native code does, it tests on each call only the bindings that ask for that."""
        code, keywords = PythonCode(), self.node.keywords
        tests = [code.holds(b) for b in graph.assumptions.bindings.values() if b.is_guarded]
        count = len(self.node.inputs) - len(keywords)
        given = "".join(f"a{n}, " for n in range(count)) + ("**named" if keywords else "")
        passed = given.replace("**named", "*named.values()")
        lines = [
            f"def call({given.replace('**', '/, **')}):",
            f" try: holds = {' and '.join(tests) or True}",
            " except (AttributeError, KeyError): holds = False",
            f" if holds: return {code.constant(self.walker.callee(graph))}.run({passed})",
            f" {code.constant(self)}.clear()",
            f" return {code.constant(self._general)}({given})",
        ]
        call: Function = code.define(lines, "call")
        return call
