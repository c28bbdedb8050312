"""Specialises a program that needs gradients, and notes what each of its operators does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

from lampwork.autodiff.writer import CALL
from lampwork.ir.containers import copied, map_parts
from lampwork.ir.expr import Reduce, Reduction, as_expr, post_order
from lampwork.ir.graph import Block, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import (
    Define,
    Draw,
    Statement,
    Update,
    buffers_read,
    buffers_written,
    walk,
)
from lampwork.ir.schema import Parameter
from lampwork.ops.derivatives import PULLBACK, depends_on
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, Leaf, leaves

_CONSTRUCTORS = (
    Kind.LIST_CONSTRUCT,
    Kind.TUPLE_CONSTRUCT,
    Kind.SLICE,
    Kind.NAMED_TUPLE,
    Kind.DICT_CONSTRUCT,
)


def is_constructor(node: Node) -> bool:
    """Whether a node only spells out an argument. A specialised graph has one for each use."""
    return node.kind in _CONSTRUCTORS and "native" not in node.attributes


def operands_of(values: Sequence[Value]) -> list[Value]:
    """The tensors, run-time numbers and native lists in some arguments, in order."""
    found = []
    for value in values:
        if is_constructor(value.node):
            found += operands_of(value.node.inputs)
        elif value.node.kind != Kind.CONSTANT:
            found.append(value)
    return found


class _Hole:
    """The class itself stands for an operand among the arguments of a call."""


class OperatorCall(NamedTuple):
    """A call of an operator, but for its operands."""

    kind: str
    arguments: Abstract

    def bind(self, operands: Sequence[Abstract]) -> Abstract:
        """Its positional and keyword arguments."""
        return _refilled(self.arguments, iter(operands))

    def run(self, *operands: Abstract) -> list[Tensor]:
        args, kwargs = self.bind(operands)
        return [x for x in leaves(table.call(self.kind, *args, **kwargs)) if isinstance(x, Tensor)]


def _refilled(value: Abstract, fresh: Iterator[Abstract]) -> Abstract:
    """A copy with other operands, which later changes to the program's lists leave alone."""

    def refill(part: Abstract) -> Abstract:
        return next(fresh) if part is _Hole or isinstance(part, (Tensor, Sym, NativeList)) else part

    return map_parts(copied(value, {}), refill)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.rank == b.rank and all(map(same, a.shape, b.shape))


def anonymous(value: Abstract) -> Abstract:
    """With tensors that are each a new object, and that do not keep the caller's alive."""
    fresh = (
        replace(x, grad_sources=frozenset()) if isinstance(x, Tensor) else x for x in leaves(value)
    )
    return _refilled(value, fresh)


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a tensor operator, with the symbolic values that it was specialised for."""

    kind: str
    args: Sequence[Abstract]
    kwargs: Mapping[str, Abstract]
    results: Sequence[Tensor]
    outputs: Sequence[Value]  # The graph's name for each result.
    statements: Sequence[Statement]
    is_tracked: bool  # Whether grad mode was on.

    @property
    def name(self) -> str:
        """The operator, or what a closure stands for."""
        return str(self.args[-1].name) if self.kind == CALL else self.kind

    @cached_property
    def operands(self) -> list[Leaf]:
        return leaves((self.args, self.kwargs))

    @cached_property
    def call(self) -> OperatorCall:
        return OperatorCall(self.kind, _refilled((self.args, self.kwargs), repeat(_Hole)))

    def defined(self, node: Node) -> dict[int, Value]:
        """Its outputs, but for operands that it hands back, as `broadcast_tensors` may."""
        operands = set(operands_of(node.inputs))
        return {k: y for k, y in enumerate(self.outputs) if y not in operands}

    def viewed(self, result: int) -> int | None:
        """The operand whose memory a result shares."""
        found = [n for n, x in self.tensors.items() if x.buffer is self.results[result].buffer]
        return found[min(result, len(found) - 1)] if found else None

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        return {n: x for n, x in enumerate(self.operands) if isinstance(x, Tensor)}

    @cached_property
    def is_complex(self) -> bool:
        return any(x.is_paired for x in (*self.tensors.values(), *self.results))

    @cached_property
    def parameters(self) -> dict[int, Parameter]:
        """For each tensor that is an argument by itself, the parameter that takes it."""
        operator, arguments = table.resolve(self.kind, self.args, self.kwargs)
        pairs = list(zip(operator.schema.parameters, arguments, strict=True))
        return {n: p for n, x in self.tensors.items() for p, argument in pairs if argument is x}

    @cached_property
    def written(self) -> list[int]:
        """The operands that it changes."""
        buffers = {s.buffer for s in walk(list(self.statements)) if isinstance(s, Update)}
        changed = [n for n, x in self.tensors.items() if x.buffer in buffers]
        return [n for n in changed if n in self.parameters and self.parameters[n].written]

    @cached_property
    def draws(self) -> bool:
        """Whether it takes random numbers, and so may be run only once."""
        return any(isinstance(s, Draw) for s in walk(list(self.statements)))

    @cached_property
    def read(self) -> list[int]:
        """The operands whose elements it looks at."""
        buffers = {buffer for s in walk(list(self.statements)) for buffer in buffers_read(s)}
        return [n for n, x in self.tensors.items() if x.buffer in buffers]

    def sources(self, result: int) -> list[int]:
        """The operands to which a result passes its gradient."""
        if not self.is_tracked or not self.results[result].dtype.is_inexact or self._is_flat:
            return []
        viewed = self.viewed(result)
        candidates = range(len(self.operands)) if viewed is None else [viewed]
        return [n for n in candidates if depends_on(self.name, result, n)]

    @cached_property
    def _is_flat(self) -> bool:
        """Whether it is a derivative that is zero throughout, which eager gives no history."""
        if not self.name.startswith(PULLBACK):
            return False
        tensors = [*self.tensors.values(), *self.results]
        # A product with an empty side reads nothing either.
        if any(same(x.count, 0) for x in tensors) and not all(
            _alike(x, tensors[0]) for x in tensors
        ):
            return False
        return not self.read

    @cached_property
    def reductions(self) -> set[Reduction]:
        bodies = (p.body for s in self.statements if isinstance(s, Define) for p in s.pieces)
        return {x.kind for x in post_order(bodies) if isinstance(x, Reduce) and x.dtype.is_floating}

    @property
    def is_cheap(self) -> bool:
        """Whether it fuses into whatever reads its results."""
        writers = (s for s in walk(list(self.statements)) if buffers_written(s))
        # A normalisation sums its rows while they are in cache, but a plain sum is small to keep.
        sizes = {as_expr(x.count) for x in (self.results[0], *list(self.tensors.values())[:1])}
        is_in_cache = self.reductions == {Reduction.SUM} and len(sizes) == 1
        return (is_in_cache or not self.reductions) and all(
            isinstance(s, Define) and s.pieces for s in writers
        )


Steps = dict[Node, Step]


def aliases(graph: Block, steps: Steps, with_detached: bool = True) -> dict[Value, Value]:
    """For each view or new name of a tensor, that tensor."""
    found = {}
    for node in graph.walk():
        if node.kind == "aten::requires_grad_":
            found[node.output] = node.inputs[0]
        elif (step := steps.get(node)) is not None and not step.written:
            for k, y in step.defined(node).items():
                if (n := step.viewed(k)) is not None and (with_detached or step.sources(k)):
                    found[y] = operands_of(node.inputs)[n]
    return found
