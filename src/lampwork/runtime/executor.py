"""Runs a graph: natively where it can, and through the interpreter where it cannot.

A whole graph is one region. If a node stops that from compiling, the interpreter takes that node,
and what lies before and after it are regions in their turn, compiled for the values that they meet.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakMethod

from lampwork.errors import CompileError
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.passes.specialise import Fragment
from lampwork.passes.specialise.values import NeedsTorch
from lampwork.runtime.arrays import host_of
from lampwork.runtime.binding import Host
from lampwork.runtime.interpreter import Environment, Interpreter
from lampwork.runtime.regions import Region
from lampwork.runtime.variants import Variant
from lampwork.runtime.weights import PrivateWeights

# While this is set, each variant that is run is appended to it.
observed: ContextVar[list[Variant] | None] = ContextVar("observed", default=None)

# Nodes that are not worth compiling unless something else is compiled with them.
_TRIVIAL = frozenset(
    {
        "prim::Constant",
        "prim::Uninitialized",
        "prim::GetAttr",
        "prim::ListConstruct",
        "prim::TupleConstruct",
    }
    | {"prim::TupleUnpack", "prim::DictConstruct", "py::slice", "aten::format"}
)


class Executor:
    """`call` is rebound to the variant that last ran, so a repeated call goes straight to it."""

    def __init__(self, graph: Graph, weights: PrivateWeights | None = None) -> None:
        self.graph, self.weights = graph, weights
        reset = WeakMethod(self._reset)
        self._on_stale: Callable[[], None] = lambda: (reset() or (lambda: None))()
        self._reset()

    def _reset(self) -> None:
        self.call: Callable[..., Any] = self.dispatch
        self._whole: Region | None = None
        self._mixed = _Mixed(self.weights, self._on_stale)

    def dispatch(self, *args: Any) -> Any:
        if len(args) != len(self.graph.inputs):
            raise TypeError(f"expected {len(self.graph.inputs)} arguments, but got {len(args)}")
        region = self._region()
        variant, result = region.run(args)
        if variant.refusal is None:
            _observe(variant)
            if region is self._whole:
                self.call = variant.entry(self.dispatch)
            return result
        walker = self._mixed
        if isinstance(variant.refusal, NeedsTorch):
            _observe(variant)
            walker = self._mixed.plain
        without_grad = host_of(args) is Host.NUMPY and "torch" in sys.modules
        with sys.modules["torch"].no_grad() if without_grad else nullcontext():
            result = walker.call(self.graph, args)
        if self.weights is not None:
            self.weights.hand_out(result)
        return result

    def _region(self) -> Region:
        if (region := self._whole) is None:
            region = self._whole = Region(
                Fragment.of(self.graph), self.weights, self._on_stale, is_public=True
            )
            self.graph.watchers[self._on_stale] = None
        return region

    def graph_for(self, *args: Any) -> Graph:
        """The graph as compiled for these arguments; as written, if not all of it is native."""
        return self._region().compile(args).graph or self.graph


def _observe(variant: Variant) -> None:
    if (variants := observed.get()) is not None:
        variants.append(variant)


class _Plain(Interpreter):
    """The interpreter, telling private weights what it takes from them."""

    def __init__(self, weights: PrivateWeights | None) -> None:
        self.weights = weights

    def get_attribute(self, owner: Any, name: str) -> Any:
        value = super().get_attribute(owner, name)
        if self.weights is not None:
            self.weights.hand_out(value, into_objects=False)
        return value

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if self.weights is not None:
            self.weights.note_write(owner, name)
            self.weights.hand_out(value)
        super().set_attribute(owner, name, value)

    def call_python(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self.weights is not None:
            self.weights.hand_out((args, kwargs))
        return super().call_python(function, args, kwargs)


class _Mixed(_Plain):
    """Runs as much of each block natively as it can."""

    def __init__(self, weights: PrivateWeights | None, on_stale: Callable[[], None]) -> None:
        super().__init__(weights)
        self.plain, self._on_stale = _Plain(weights), on_stale
        self._regions: dict[tuple[Node, Node], Region | None] = {}

    def run_block(self, block: Block, env: Environment) -> None:
        block.graph.watchers[self._on_stale] = None
        self._run_between(block.head.next, block.tail, env)

    def _run_between(self, first: Node, end: Node, env: Environment) -> None:
        while first is not end:
            if (first, end) not in self._regions:
                fragment = _fragment(first, end)
                is_trivial = all(node.kind in _TRIVIAL for node in fragment.nodes)
                self._regions[first, end] = (
                    None if is_trivial else Region(fragment, self.weights, self._on_stale)
                )
            if (region := self._regions[first, end]) is None:
                self._interpret(self, first, end, env)
                return
            variant, results = region.run([env[value] for value in region.fragment.inputs])
            refusal = variant.refusal
            if refusal is None:
                _observe(variant)
                env.update(zip(region.fragment.outputs, results, strict=True))
                return
            if isinstance(refusal, NeedsTorch):
                _observe(variant)
                self._interpret(self.plain, first, end, env)
                return
            obstacle: Node = refusal.node or first
            self._run_between(first, obstacle, env)
            if refusal.culprit is obstacle:
                _observe(variant)
            try:
                self.run_node(obstacle, env)
            except Exception as error:
                # The verdict may be owed to a bad argument, and must not slow the good ones.
                region.discard(variant)
                if isinstance(error, CompileError) and refusal.culprit is obstacle:
                    error.add_note(f"It is not native because {refusal}.")
                raise
            first = obstacle.next

    @staticmethod
    def _interpret(walker: Interpreter, node: Node, end: Node, env: Environment) -> None:
        while node is not end:
            walker.run_node(node, env)
            node = node.next


def _fragment(first: Node, end: Node) -> Fragment:
    nodes = []
    while first is not end:
        nodes.append(first)
        first = first.next
    inside: dict[Node, None] = {}
    for node in nodes:
        inside[node] = None
        for inner in (n for block in node.blocks for n in block.walk()):
            inside[inner] = None
    for block in [block for node in inside for block in node.blocks]:
        inside.update({block.head: None, block.tail: None})
    inputs: dict[Value, None] = {
        v: None for node in inside for v in node.inputs if v.node not in inside
    }
    outputs = [
        v for node in nodes for v in node.outputs if any(user not in inside for user, _ in v.uses)
    ]
    assert end.block is not None
    return Fragment(end.block.graph.name, list(inputs), nodes, outputs)
