"""Runs a graph of which some nodes are not native.

The interpreter takes such a node, and what lies before and after it are regions in their turn,
compiled for the values that they meet.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lampwork.autodiff import NeedsAutograd
from lampwork.autograd.setting import call_with_autograd
from lampwork.dispatch.fast import Fast
from lampwork.dispatch.learning import Learner
from lampwork.dispatch.regions import Fallbacks, Region, Watchers
from lampwork.dispatch.restarting import Restarter
from lampwork.errors import CompileError, Source
from lampwork.hosts.numpy.foreign import call_on_arrays, is_foreign
from lampwork.hosts.torch.loaded import (
    is_torch_loaded,
    is_torch_tensor,
    without_gradients,
)
from lampwork.hosts.torch.values import is_tensor, to_torch
from lampwork.ir.fragment import Fragment
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY
from lampwork.ops.numpy_code import arrays_are_numpys
from lampwork.ops.symbolic.emission import FEW
from lampwork.ops.symbolic.host_calls import Site
from lampwork.ops.symbolic.host_objects import NeedsProfile, NeedsTorch, TooSmall
from lampwork.runtime.arrays import host_of
from lampwork.runtime.fallback.container_dtypes import as_taken
from lampwork.runtime.fallback.generation import Delegated, Walked
from lampwork.runtime.fallback.host_calls import Made
from lampwork.runtime.fallback.interpreter import Environment, Interpreter
from lampwork.runtime.fallback.stand_ins import call_with_stand_ins
from lampwork.runtime.guards.symbols import ENDLESS_PATIENCE, Patience
from lampwork.runtime.native.binding import Host
from lampwork.runtime.variants import Function, Variant, observe, observed
from lampwork.runtime.weights.ownership import PrivateWeights

# Nodes that are not worth compiling unless something else is compiled with them.
_TRIVIAL = frozenset(
    {
        Kind.CONSTANT, Kind.UNINITIALIZED, Kind.GET_ATTR, Kind.LIST_CONSTRUCT,
        Kind.TUPLE_CONSTRUCT, Kind.TUPLE_UNPACK, Kind.DICT_CONSTRUCT, Kind.SLICE,
        "aten::format",
    }
)  # fmt: skip
# After an obstacle a region has at most this many nodes, and each next one twice as many. Were all
# the rest of a block tried each time, the cost would be its length times its obstacles.
_LOOKAHEAD = 256
# A list that keeps changing passes through many regions, and each finds that out for itself.
# One that an interpreted loop has filled may be very long, and each item costs 1 ms to compile.
_PATIENCE = Patience(lengths=1, texts=2, items=256)


class Refused(NamedTuple):
    """Nodes that are left to torch, or to a learner, in the calls that `variant` has refused."""

    first: Node
    end: Node
    region: Region  # It starts at `first`.
    variant: Variant


# A region that was native, a node that was not, or the rest of a block.
Step = Region | Walked | Refused


def _reached_from(source: Source | None, variant: Variant) -> Variant:
    return replace(variant, caller=variant.caller.called_from(source) if variant.caller else source)


class Mixed(Fast):
    """Runs as much of each block natively as it can."""

    compiles_parts = True

    def __init__(
        self,
        weights: PrivateWeights | None,
        watchers: Watchers,
        regions: dict[Any, Region | None],
        fallbacks: Fallbacks,
    ) -> None:
        super().__init__(weights)
        self.plain, self._watchers, self._fallbacks = Fast(weights), watchers, fallbacks
        # By first node, end and greatest length, or by an operator that is compiled alone.
        # None where it is quicker to interpret them all.
        self.regions = regions
        self._plans: dict[Block, list[Step]] = {}  # How each was last run.

    def forget(self) -> None:
        """Drop the plans, whose regions are gone."""
        self._plans.clear()
        for callee in list(self._callees.values()):
            callee.forget()

    def run_in_parts(self, graph: Graph, variant: Variant, args: Sequence[object]) -> Any:
        """Make a call that `variant` has refused."""
        return call_with_stand_ins(partial(self._run_in_parts, graph, variant), args)

    def shortcut(
        self, graph: Graph, variant: Variant, args: Sequence[object], miss: Function
    ) -> Function | None:
        """What `run_in_parts` comes to for the calls that pass the variant's guards with arguments
        of these types, if those need no converting. Other calls go to `miss`."""
        refusal, types = variant.refusal, tuple(map(type, args))
        if self.weights is not None or isinstance(refusal, (NeedsAutograd, NeedsProfile)):
            return None
        if not is_torch_loaded() or any(map(_may_need_converting, args)):
            return None
        callee = (self.plain if isinstance(refusal, NeedsTorch) else self).callee(graph)
        guards, are_numpys = variant.entry(lambda *_: None), arrays_are_numpys.get()

        def call(*args: object) -> Any:
            if tuple(map(type, args)) == types and guards(*args) and observed.get() is None:
                token = arrays_are_numpys.set(are_numpys)
                try:
                    return to_torch(callee.run(*args))
                finally:
                    arrays_are_numpys.reset(token)
            return miss(*args)

        return call

    def _run_in_parts(self, graph: Graph, variant: Variant, args: Sequence[object]) -> Any:
        if isinstance(variant.refusal, NeedsAutograd):
            observe(variant)
            return call_with_autograd(self.plain, graph, args, variant.refusal)
        walker = self._walker_for(variant) or self
        with without_gradients() if host_of(args) is Host.NUMPY else nullcontext():
            result = walker.call(graph, args)
        if self.weights is not None:
            self.weights.hand_out(result)
        return result

    def _walker_for(self, variant: Variant) -> Interpreter | None:
        """What runs all that a variant has refused, if it is no use compiling parts of that."""
        if not isinstance(variant.refusal, (NeedsTorch, NeedsProfile)):
            return None
        observe(variant)
        is_learning = isinstance(variant.refusal, NeedsProfile)
        return Learner(self._fallbacks.profile, self) if is_learning else self.plain

    def resume(
        self, site: Site, operands: Sequence[object], result: object, live: Sequence[object]
    ) -> Any:
        return Learner(self._fallbacks.profile, self).resume(site, operands, result, live)

    def restart(self, graph: Graph, args: Sequence[object], made: Sequence[Made]) -> Any:
        walker = Restarter(self._fallbacks.profile, self, made)
        result = call_on_arrays(partial(call_with_stand_ins, partial(walker.call, graph)), args)
        if self.weights is not None:
            self.weights.hand_out(result)
        return result

    def run_graph(self, graph: Graph, args: Sequence[object]) -> Any:
        """Only a walk says which variants it runs."""
        run = super().run_graph if observed.get() is None else self.walk_graph
        return run(graph, args)

    def run_block(self, block: Block, env: Environment) -> None:
        block.graph.watchers[self._watchers.of_graphs] = None
        plan = self._run_between(block.head.next, block.tail, env)
        if self._plans.get(block) != plan:
            self._plans[block] = plan
            self.callee(block.graph).plan_changed()

    def plan(self, block: Block) -> Iterable[Delegated | Walked]:
        if (steps := self._plans.get(block)) is None:
            return (
                [_delegated(block.nodes(), partial(self.run_block, block))] if block.nodes() else []
            )
        return map(self._generated_step, steps)

    def _generated_step(self, step: Step) -> Delegated | Walked:
        if isinstance(step, Walked):
            return step
        if isinstance(step, Refused):
            return self._generated_refusal(step)
        nodes = step.fragment.nodes
        in_parts = _delegated(nodes, partial(self._run_between, nodes[0], nodes[-1].next))

        def run(*args: object) -> Any:
            variant, results = step.run(args)
            return in_parts.otherwise(*args) if variant.refusal else results

        return in_parts._replace(holder=step, otherwise=run)

    def _generated_refusal(self, step: Refused) -> Delegated:
        first, end, region, variant = step
        anew = _delegated(
            nodes := list(_between(first, end)), partial(self._run_between, first, end)
        )
        if not isinstance(variant.refusal, NeedsTorch):
            return anew
        callee = self.plain.callee(_as_graph(nodes, anew.inputs, anew.outputs))
        guards = variant.entry(lambda *_: None)
        places = [anew.inputs.index(value) for value in region.fragment.inputs]

        def run(*args: object) -> Any:
            is_refused = guards(*map(args.__getitem__, places))
            return (callee.run if is_refused else anew.otherwise)(*args)

        return anew._replace(otherwise=run)

    def run_operator(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, object]) -> Any:
        """Without torch, one that needs a constant is compiled for each, however many there are."""
        if not is_torch_loaded():
            if node.kind == "aten::tolist" and args[0].dtype.kind in "bif":
                return args[0].tolist()
            if (region := self.regions.get(node)) is None:
                fragment = Fragment("operator", [*dict.fromkeys(node.inputs)], [node], node.outputs)
                region = Region(fragment, self.weights, self._watchers, patience=ENDLESS_PATIENCE)
                self.regions[node] = region
            env = dict(zip(node.inputs, [*args, *kwargs.values()], strict=True))
            variant, results = region.run([env[value] for value in region.fragment.inputs])
            if variant.refusal is None:
                observe(variant)
                return results[0] if len(results) == 1 else results
        return super().run_operator(node, args, kwargs)

    def _run_between(self, first: Node, end: Node, env: Environment) -> list[Step]:
        """Run these nodes, and say how that was done."""
        most, steps = sys.maxsize, list[Step]()
        while first is not end:
            if _walks_sequence(first, env):
                steps += _interpret(self, first, first.next, env)
                first = first.next
                continue
            if (region := self._region(first, end, most, env)) is None:
                return steps + _interpret(self, first, end, env)
            fragment = region.fragment
            variant, results = region.run([env[value] for value in fragment.inputs])
            following = fragment.nodes[-1].next
            if variant.refusal is None:
                observe(variant)
                env.update(zip(fragment.outputs, results, strict=True))
                steps.append(region)
                first, most = following, min(2 * most, sys.maxsize)
            elif isinstance(variant.refusal, TooSmall):
                steps += _interpret(self.plain, first, following, env)
                first = following
            elif (walker := self._walker_for(variant)) is not None:
                for node in _between(first, end):
                    walker.run_node(node, env)
                if isinstance(walker, Learner):
                    walker.let_go(env)
                return [*steps, Refused(first, end, region, variant)]
            else:
                obstacle: Node = variant.refusal.node or first
                steps += self._run_between(first, obstacle, env)
                self._run_obstacle(obstacle, region, variant, env)
                steps.append(Walked(obstacle, self))
                first, most = obstacle.next, _LOOKAHEAD
        return steps

    def _region(self, first: Node, end: Node, most: int, env: Environment) -> Region | None:
        try:
            return self.regions[first, end, most]
        except KeyError:
            region = None
            if not all(node.kind in _TRIVIAL for node in _between(first, end)):
                ahead = itertools.islice(_between(first, end), most)
                nodes = list(itertools.takewhile(lambda n: not _walks_sequence(n, env), ahead))
                fragment = Fragment.of_nodes(nodes)
                region = Region(
                    fragment, self.weights, self._watchers, False, _PATIENCE, self._fallbacks
                )
            return self.regions.setdefault((first, end, most), region)

    def _run_obstacle(self, node: Node, region: Region, variant: Variant, env: Environment) -> None:
        refusal, start = variant.refusal, len(observed.get() or [])
        assert refusal is not None
        try:
            self.run_node(node, env)
        except Exception as error:
            variant.has_raised_at_first |= not variant.has_run
            if isinstance(error, CompileError) and refusal.culprit is node:
                error.add_note(f"It is not native because {refusal}.")
            raise
        else:
            # The verdict may be owed to a bad argument, and must not slow the good ones.
            if variant.has_raised_at_first:
                region.discard(variant)
        finally:
            variant.has_run = True
            # A refusal further in names the cause better, if there is one.
            inner = (observed.get() or [])[start:]
            if inner and (variants := observed.get()):
                variants[start:] = [_reached_from(node.source, other) for other in inner]
            if refusal.culprit is node or not any(other.refusal for other in inner):
                observe(variant)


def _may_need_converting(argument: object) -> bool:
    is_array = is_foreign(argument) or (is_tensor(argument) and not is_torch_tensor(argument))
    return (
        is_array or isinstance(argument, (list, tuple, dict)) or as_taken(argument) is not argument
    )


def _walks_sequence(node: Node, env: Environment) -> bool:
    """Whether a node is part of a loop over a long list or tuple that already exists. A region
    that held it would guard every item, and be compiled again for every index."""
    items = env.get(node.inputs[0]) if node.inputs else None
    if not isinstance(items, (list, tuple)) or len(items) <= FEW:
        return False
    if node.kind in ("aten::__getitem__", Kind.TUPLE_INDEX):
        return node.inputs[1].node.kind not in (Kind.CONSTANT, Kind.SLICE)
    is_iterator = node.kind == Kind.CALL_METHOD and node.attributes["name"] == "__iter__"
    return is_iterator or node.kind in ("aten::len", Kind.HAS_ITEM, Kind.TUPLE)


def _between(node: Node, end: Node) -> Iterator[Node]:
    while node is not end:
        yield node
        node = node.next


def _interpret(walker: Fast, first: Node, end: Node, env: Environment) -> list[Step]:
    nodes = list(_between(first, end))
    for node in nodes:
        walker.run_node(node, env)
    return [Walked(node, walker) for node in nodes]


def _as_graph(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """A copy of the nodes, whose one result is the tuple of their outputs."""
    graph = Graph("refused")
    values = {value: graph.add_input(value.type, value.name) for value in inputs}
    constants = [value.node for value in inputs if value.node.kind == Kind.CONSTANT]
    for node in (*(x for x in constants if type(x.attributes.get("value")) is not list), *nodes):
        node.copy_before(graph.tail, values)
    results = Node(Kind.TUPLE_CONSTRUCT, [values[value] for value in outputs], [ANY])
    graph.set_outputs([graph.append(results).output])
    return graph


def _delegated(nodes: Sequence[Node], run: Callable[[Environment], object]) -> Delegated:
    """For generated code, which has variables where `run` needs an environment."""
    fragment = Fragment.of_nodes(nodes)

    def call(*args: object) -> list[Any]:
        run(env := dict(zip(fragment.inputs, args, strict=True)))
        return [env[value] for value in fragment.outputs]

    return Delegated(fragment.inputs, fragment.outputs, None, call)
