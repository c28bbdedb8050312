"""Works out facts for a whole graph from the types of its inputs, the only ones it believes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from lampwork.hosts.torch.loaded import default_dtype
from lampwork.ir.declared_types import believed_inputs
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Block, Graph, Node, Value, split_arguments
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, INT, TENSOR, TensorType
from lampwork.ops.builtins.table import is_misread
from lampwork.ops.symbolic.table import overloads
from lampwork.passes.analysis.aliases import Aliases, Callees
from lampwork.passes.analysis.behaviour import (
    CONSTRUCTS,
    IDENTITY_TESTS,
    PURE,
    UNPACKS,
    Behaviour,
    aten,
    kind_of_value,
)
from lampwork.passes.analysis.evaluate import UNKNOWN, Call, Outcome, evaluate
from lampwork.passes.analysis.facts import (
    NEVER,
    Dim,
    Fact,
    Items,
    Known,
    TensorFact,
    fact_of_constant,
    fact_of_type,
    is_constant,
    is_number,
    items_of,
    join,
    type_of,
)

# What a loop carries is given up on if it still changes after this many passes over the body.
_MOST_ROUNDS = 4
# Functions that each call the next twice, with new arguments, would take exponential time.
_MOST_CALLS = 4096
# Random operators have no definition, but their results are typed as those of these.
_TYPED_LIKE = {
    **dict.fromkeys(aten("rand randn"), "aten::zeros"),
    **dict.fromkeys(aten("rand_like randn_like"), "aten::zeros_like"),
}
_DROPOUTS = aten("dropout feature_dropout alpha_dropout feature_alpha_dropout")
_NEVER_RAISE = frozenset({Kind.CONSTANT, Kind.UNINITIALIZED, *CONSTRUCTS, *IDENTITY_TESTS})


class Analysis(Aliases):
    """All that passes may rely on. It stays true while they make only rewrites that keep values.

    In a `specialised` graph every declared type is exact, and so is each node's `infallible`.
    `assumed` gives the behaviour of operators that the caller vouches for. `call` is the
    analysis of a graph that calls this one, and the arguments that it passes. The default dtype
    may be another by the time that the graph runs, so only types for show use `current_default`.
    """

    def __init__(
        self,
        graph: Graph,
        specialised: bool = False,
        assumed: Mapping[str, Behaviour] = MappingProxyType({}),
        call: tuple[Analysis, tuple[Fact, ...]] | None = None,
        current_default: bool = False,
    ) -> None:
        super().__init__(graph, specialised, assumed, call[0]._callees if call else Callees())
        if not specialised and not call:
            graph.watchers[graph.believe_inputs] = None  # Any edit from here on may rest on them.
        given = call[1] if call else (fact_of_type(value.type) for value in graph.inputs)
        self.facts: dict[Value, Fact] = dict(zip(graph.inputs, given, strict=True))
        self._calls: dict[tuple[Graph, tuple[Fact, ...]], Outcome] = call[0]._calls if call else {}
        self._default_dtype: DType | None = default_dtype() if current_default else None
        self._infallible: dict[Node, bool] = {}
        self._past_reshaping = False
        self._infer_block(graph)
        self._past_reshaping = True

    def fact(self, value: Value) -> Fact:
        """What holds of a value for as long as it lives."""
        fact = self.facts.get(value, ANY)
        may_change = isinstance(fact, Items) and (fact.container is list or fact.depth > 1)
        if may_change and value in self.mutated:
            return ANY
        if self._past_reshaping and self.may_be_reshaped(value):
            if isinstance(fact, TensorFact):
                return TensorFact(TensorType(fact.type.dtype, device=fact.type.device), fact.dtypes)
            if isinstance(fact, Items) and not is_constant(fact):
                return ANY
        return fact

    def tensor_type(self, value: Value) -> TensorType:
        fact = self.fact(value)
        return fact.type if isinstance(fact, TensorFact) else TENSOR

    def known(self, value: Value, default: object = None) -> object:
        """The value itself, if it is the same number, string or the like in every run."""
        fact = self.fact(value)
        return fact.value if isinstance(fact, Known) else default

    def is_immutable(self, value: Value) -> bool:
        fact = self.fact(value)
        return isinstance(fact, Known) or is_number(fact)

    def call(self, node: Node, kind: str = "") -> Call:
        """The node's arguments as facts, passed to its own operator or to another."""
        seen: dict[Value, int] = {}
        firsts = tuple(seen.setdefault(value, n) for n, value in enumerate(node.inputs))
        facts = tuple(map(self.fact, node.inputs))
        if is_misread(node, node.inputs, lambda value: not self.is_immutable(value)):
            kind = Kind.PYTHON_OP
        return Call(kind or node.kind, facts, node.keywords, firsts, self._default_dtype)

    def arguments(self, node: Node) -> dict[str, Any]:
        """A Value or a default for each parameter of the node's operator; empty if none fits."""
        for operator in overloads(node.kind):
            schema = operator.schema
            if (bound := schema.bind(*split_arguments(node), kind_of_value)) is not None:
                return {p.name: value for p, value in zip(schema.parameters, bound, strict=True)}
        return {}

    def keeps_dtype(self, node: Node, x: Value, kind: str = "") -> bool:
        """Whether the node, or `kind` in its place, gives the dtype of `x`, whichever that is."""
        call, fact = self.call(node, kind), self.fact(x)
        if not isinstance(fact, TensorFact):
            return False
        for dtype in fact.dtypes:
            result = evaluate(
                call.with_argument(node.inputs.index(x), fact.with_dtype(dtype))
            ).result
            if not isinstance(result, TensorFact) or result.type.dtype is not dtype:
                return False
        return True

    def is_pure(self, node: Node) -> bool:
        """Whether the node, which must have no blocks, only computes a result or raises."""
        return self.behaviour(node).is_pure

    def is_infallible(self, node: Node) -> bool:
        """Whether it cannot raise where it stands."""
        return node.kind in _NEVER_RAISE or node.infallible or self._infallible.get(node, False)

    def is_speculatable(self, node: Node) -> bool:
        """Whether it cannot raise even ahead of the branches and checks that precede it."""
        if node.kind in _NEVER_RAISE or self._infallible.get(node, False):
            return True
        return self.specialised and node.infallible and evaluate(self.call(node)).infallible

    def _infer_block(self, block: Block) -> None:
        for node in block.nodes():
            if node.kind == Kind.CONSTANT:
                self.facts[node.output] = fact_of_constant(node.attributes["value"])
            elif node.kind == Kind.IF:
                self._infer_if(node)
            elif node.kind == Kind.LOOP:
                self._infer_loop(node)
            else:
                self._past_reshaping |= self.behaviour(node).reshapes
                for nested in node.blocks:
                    self._infer_block(nested)
                self._record(node, self._outcome(node))

    def _infer_if(self, node: Node) -> None:
        for block in node.blocks:
            self._infer_block(block)
        condition = self.fact(node.inputs[0])
        taken = [node.blocks[not condition.value]] if isinstance(condition, Known) else node.blocks
        for position, output in enumerate(node.outputs):
            first, last = (self.fact(taken[end].outputs[position]) for end in (0, -1))
            self.facts[output] = self._or_declared(join(first, last), output)

    def _infer_loop(self, node: Node) -> None:
        (body,) = node.blocks
        counter, *carried = body.inputs
        self.facts[counter] = INT
        if self._reshaped and not self._past_reshaping:
            self._past_reshaping = any(self.behaviour(inner).reshapes for inner in body.walk())
        if self.specialised:
            self.facts.update((v, fact_of_type(v.type)) for v in (*carried, *node.outputs))
            self._infer_block(body)
            return
        # Starting from what an earlier visit found keeps nested loops from taking exponential time.
        self._widen(carried, node.inputs[2:])
        for round_ in range(_MOST_ROUNDS + 1):
            if round_ == _MOST_ROUNDS:
                self.facts.update(dict.fromkeys(carried, ANY))
            self._infer_block(body)
            if not self._widen(carried, body.outputs[1:]):
                break
        results = body.outputs[1:] if self.is_sure_to_run(node) else carried
        self.facts.update(zip(node.outputs, map(self.fact, results), strict=True))

    def is_sure_to_run(self, loop: Node) -> bool:
        trips = self.known(loop.inputs[0])
        return isinstance(trips, int) and trips > 0 and self.known(loop.inputs[1]) is True

    def _widen(self, targets: Iterable[Value], sources: Iterable[Value]) -> bool:
        before = {target: self.facts.get(target, NEVER) for target in targets}
        after = dict(zip(before, map(join, before.values(), map(self.fact, sources)), strict=True))
        self.facts.update(after)
        return after != before

    def _outcome(self, node: Node) -> Outcome:
        kind = node.kind
        if kind == Kind.UNINITIALIZED:
            return Outcome(NEVER, True)
        if kind in CONSTRUCTS:
            container = list if kind == Kind.LIST_CONSTRUCT else tuple
            return Outcome(items_of(container, tuple(map(self.fact, node.inputs))), True)
        facts = [self.fact(value) for value in node.inputs]
        match kind, facts:
            case Kind.UNCHECKED_CAST, [fact]:
                return Outcome(fact, True)
            case Kind.LIST_UNPACK | Kind.TUPLE_UNPACK, [Items(items=items) as fact]:
                return Outcome(fact, True) if len(items) == len(node.outputs) else UNKNOWN
            case Kind.CALL_FUNCTION, _ if self._callees.behaviour(node):
                return self._call_outcome(self._callees.body(node), tuple(facts))
            case "aten::Int", [_] if (size := self._traced_int(node.inputs[0])) is not None:
                return Outcome(size, True)
            case "aten::len", [Items(items=items)]:
                return Outcome(Known(len(items)), True)
            case "aten::__getitem__" | Kind.TUPLE_INDEX, [Items(items=items), Known(int(index))]:
                return Outcome(items[index], True) if -len(items) <= index < len(items) else UNKNOWN
            case "aten::__is__" | "aten::__isnot__", [a, b]:
                same = _are_identical(a, b)
                return Outcome(BOOL if same is None else Known(same == (kind == "aten::__is__")))
            case "aten::__not__" | "aten::Bool", [fact] if is_number(fact) and not is_constant(
                fact
            ):
                return Outcome(BOOL, True)
        if facts and all(map(self.is_immutable, node.inputs)) and self.behaviour(node).stores:
            self._behaviours[node] = PURE  # `n += 1` makes a new number.
        if kind in _TYPED_LIKE and not self.specialised:
            result = evaluate(self.call(node, _TYPED_LIKE[kind])).result
            return UNKNOWN if result is NEVER else Outcome(result)
        gives_numbers = self._plain.issuperset(node.outputs)
        if self.specialised and not (gives_numbers and all(map(is_constant, facts))):
            return UNKNOWN

        outcome = evaluate(self.call(node)) if facts else UNKNOWN
        if outcome.result is NEVER or outcome.result == ANY:
            return Outcome(self._without_definition(node))
        return outcome

    def _without_definition(self, node: Node) -> Fact:
        """What is known of a result even where no definition can be run."""
        first, behaviour = self.fact(node.inputs[0]) if node.inputs else ANY, self.behaviour(node)
        if not isinstance(first, TensorFact) or first.type.dtype is None or len(node.outputs) != 1:
            return ANY
        if node.kind in _DROPOUTS:
            return TensorFact.of(replace(first.type, strides=None))
        returns_target = node.kind.endswith("_") and behaviour.shared == behaviour.written == (0,)
        return first if returns_target else ANY

    def _traced_int(self, value: Value) -> Fact | None:
        """The int that a tensor was made from, which is how a trace passes a size along."""
        made = value.node
        if made.kind != Kind.NUM_TO_TENSOR or value in self.mutated or len(made.inputs) != 1:
            return None
        fact = self.fact(made.inputs[0])
        return fact if type_of(fact) == INT else None

    def _call_outcome(self, callee: Graph, arguments: tuple[Fact, ...]) -> Outcome:
        if believed_inputs(callee):
            return UNKNOWN  # The call checks and converts its arguments.
        if (callee, arguments) not in self._calls and len(self._calls) < _MOST_CALLS:
            for_show = self._default_dtype is not None
            inner = Analysis(callee, call=(self, arguments), current_default=for_show)
            infallible = all(n.kind == Kind.IF or inner.is_infallible(n) for n in callee.walk())
            self._calls[callee, arguments] = Outcome(inner.fact(callee.outputs[0]), infallible)
        return self._calls.get((callee, arguments), UNKNOWN)

    def _record(self, node: Node, outcome: Outcome) -> None:
        self._infallible[node] = outcome.infallible
        result, outputs = outcome.result, node.outputs
        results: Iterable[Fact] = [result] * len(outputs)
        if len(outputs) != 1 or node.kind in UNPACKS:
            fits = isinstance(result, Items) and len(result.items) == len(outputs)
            results = result.items if isinstance(result, Items) and fits else [ANY] * len(outputs)
            self._infallible[node] &= fits
        for output, fact in zip(outputs, results, strict=True):
            if fact == ANY and (number := self.behaviour(node).number) is not None:
                fact = fact_of_type(number)
            self.facts[output] = self._or_declared(fact, output)

    def _or_declared(self, fact: Fact, value: Value) -> Fact:
        if self.specialised and not isinstance(fact, (Known, Items)):
            return fact_of_type(value.type)
        return TensorFact() if fact == ANY and isinstance(value.type, TensorType) else fact


def _are_identical(a: Fact, b: Fact) -> bool | None:
    """The outcome of `a is b`, where one of them is None, True or False."""
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Known) and (one.value is None or isinstance(one.value, bool)):
            if isinstance(other, Known):
                return one == other
            is_tensor = isinstance(other, TensorFact) and other.type.dtype is not None
            if is_tensor or isinstance(other, (Items, Dim)):
                return False
    return None
