"""The specialiser, made to take tensors that require grad and to keep a `Step` for each operator.

It differentiates nothing. `aten::grad` stays in the graph, and gives blank tensors of the right
types until `reverse` replaces it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from lampwork.autodiff import ASKS
from lampwork.autodiff.activity import active_values, own_leaves
from lampwork.autodiff.host_calls import call_operator
from lampwork.autodiff.recurrent import EXPANDED, expansion
from lampwork.autodiff.steps import Step, Steps, anonymous
from lampwork.autodiff.writer import (
    EFFECT,
    MARKS,
    NO_GRAD,
    PRIVATE,
    UNTRACKED,
    mode_of,
    refuse_unless,
)
from lampwork.errors import NotNative
from lampwork.ir.expr.buffers import Origin
from lampwork.ir.graph import Node, Value
from lampwork.ir.kinds import COND, Kind
from lampwork.ops.derivatives import COMPOSITES
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.emission import Failure, decided, require, settle
from lampwork.ops.symbolic.layout import preserved_order
from lampwork.ops.symbolic.primitives import blank
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, leaves
from lampwork.ops.toolkit.arguments import equal_shapes
from lampwork.specialise.evaluate import Environment, Evaluator
from lampwork.specialise.heap import opened
from lampwork.specialise.state import State

# As in eager, their forward finds the indices that their backward needs.
_MAX_POOLS = {f"aten::max_pool{rank}d" for rank in (1, 2, 3)}
_REWRITTEN = EXPANDED | _MAX_POOLS


@dataclass
class Setting:
    """What holds for every evaluation of one program."""

    has_autograd: bool  # Whether the caller's tensors are torch's.
    # Inputs of `aten::grad` that turned out to be unused: which call, and which input of it.
    unused: set[tuple[int, int]] = field(default_factory=set)


class Taping(Evaluator):
    def __init__(self, state: State, setting: Setting) -> None:
        super().__init__(state)
        self.setting = setting
        self.steps: Steps = {}
        self.samples: dict[Value, Tensor] = {}  # For what escapes, and `aten::grad` gives.
        self._trips: dict[Value | None, Sym] = {}
        self._calls = 0
        self.first_ask: Node | None = None  # The outermost node round the first of `ASKS`.
        if not state.choices.has_gradients:
            state.grad_mode = True

    def tracked_inputs(self) -> list[Value]:
        pairs = zip(self.recorder.graph.inputs, self.recorder.inputs, strict=True)
        return [value for value, x in pairs if self._is_tracked_by_caller(x)]

    def tracked_values(self) -> set[Value]:
        """All that requires grad so far."""
        graph = self.recorder.graph
        return active_values(graph, self.steps, [*self.tracked_inputs(), *own_leaves(graph)])

    def is_entered(self, loop: Node) -> bool:
        """Whether a loop takes at least one step, which is guarded if need be."""
        trips, go_on = (x.node.attributes.get("value") for x in loop.inputs[:2])
        trips = self._trips.get(loop.inputs[0], trips)
        with self.state.trace.active():
            return go_on is True and trips is not None and bool(decided(trips > 0))

    def _is_tracked_by_caller(self, x: Abstract) -> bool:
        has_source = self.setting.has_autograd and isinstance(x, Tensor) and bool(x.grad_sources)
        return has_source and self.state.caller.requires_grad(x)

    def _require_only_name(self, value: Abstract) -> None:
        """A gradient by a piece is the sum over all its uses, which may be under other names."""
        is_remade = any(id(x) in self.state.remade for x in leaves(value))
        require(not is_remade, "a gradient may be asked for by a piece of a tensor")

    def leave(self, results: Sequence[Abstract]) -> NoReturn:
        for x in leaves((results, list(self.state.attributes.values()))):
            self._require_only_name(x)
            if isinstance(x, Tensor) and (value := self.recorder.find(x)) is not None:
                self.samples[value] = x
        super().leave(results)

    def _outputs(
        self, node: Node, args: list[Abstract], kwargs: dict[str, Abstract], env: Environment
    ) -> Sequence[Abstract]:
        if node.kind in MARKS:
            self.recorder.add(node.kind, args)
            return []
        if node.kind == Kind.LOOP and isinstance(args[0], Sym):
            self._trips[self.recorder.find(args[0])] = args[0]
        if node.kind in ASKS:
            self.first_ask = self.first_ask or self.state.top_node
            self._require_only_name(args[1] if node.kind == "aten::grad" else args[0])
        if node.kind == "aten::requires_grad_" and isinstance(args[0], Tensor):
            self._set_requires_grad(node, *args, **kwargs)
            return args[:1]
        if node.kind == "aten::grad":
            return [self._grad(node, *(opened(self.state, x, deep=True) for x in args), **kwargs)]
        if node.kind == Kind.REQUIRES_GRAD and isinstance(args[0], Tensor):
            return [self._requires_grad(node, args[0])]
        if node.written_as == COND:
            return self._marked_branch(node, args, env)
        return super()._outputs(node, args, kwargs, env)

    def _fall_back(self, node: Node, operands: Sequence[Abstract], refusal: NotNative) -> Abstract:
        state = self.state
        if not state.choices.calls or state.catchers or node is not self.frames[-1].node:
            raise refusal
        tracked = self.tracked_values()
        result = call_operator(
            state, node, operands, refusal, lambda x: self.recorder.find(x) in tracked
        )
        state.choices.made_calls = True
        return result

    def _marked_branch(
        self, node: Node, args: list[Abstract], env: Environment
    ) -> Sequence[Abstract]:
        outputs = super()._outputs(node, args, {}, env)
        if isinstance(args[0], Sym):
            for user, _ in self.recorder.value(args[0]).uses:
                if user.kind == Kind.IF:
                    user.written_as = COND
        return outputs

    def _operator(
        self, node: Node, args: list[Abstract], kwargs: Mapping[str, Abstract]
    ) -> Abstract:
        if node.kind in _REWRITTEN and NO_GRAD not in node.attributes and self.state.grad_enabled():
            if node.kind in _MAX_POOLS:
                return self._operator(Node(f"{node.kind}_with_indices"), args, kwargs)[0]
            opened_args = [opened(self.state, arg, deep=True) for arg in args]
            with suppress(Failure):  # The operator itself will raise it.
                return self._enter(*expansion(node.kind, opened_args, kwargs))
        if node.kind in COMPOSITES and NO_GRAD not in node.attributes:
            with suppress(Failure):
                if (result := self._composed(node.kind, args, kwargs)) is not NotImplemented:
                    return result
        is_tracked = NO_GRAD not in node.attributes and self.state.grad_enabled()
        if isinstance(kwargs.get("out"), Tensor) and not is_tracked:
            return self._into(node, args, **kwargs)
        state, block, statements = self.state, self.recorder.block, self.state.trace.block
        last, start = block.tail.previous, len(statements)
        mode, state.grad_mode = state.grad_mode, False
        try:
            result = super()._operator(node, args, kwargs)
        finally:
            state.grad_mode = mode
        while last is not block.tail and (last := last.next).kind != node.kind:
            pass
        is_lookup = node.kind in ("aten::__getitem__", "aten::_set_item") and not isinstance(
            args[0], Tensor
        )
        results = [x for x in leaves(result) if isinstance(x, Tensor)]
        if last is block.tail or is_lookup or not results or not table.overloads(node.kind):
            return result
        refuse_unless(kwargs.get("out") is None, last, "it writes to `out`")
        last.attributes.update(mode_of(is_tracked))
        last.attributes.update({EFFECT: 1} if EFFECT in node.attributes else {})
        self.steps[last] = Step(
            node.kind,
            anonymous([opened(state, arg, deep=True) for arg in args]),
            anonymous({name: opened(state, arg, deep=True) for name, arg in kwargs.items()}),
            anonymous(results),
            [self.recorder.value(x) for x in results],
            statements[start:],
            is_tracked,
        )
        return result

    def _composed(
        self, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]
    ) -> Abstract:
        """Record an operator's parts. Its own arithmetic on numbers is not, so those are fixed."""

        def fixed(x: Abstract) -> Abstract:
            return settle(x.expr) if isinstance(x, Sym) and self.recorder.is_new(x) else x

        def call(part: str, *operands: Abstract, **named: Abstract) -> Abstract:
            return self._operator(Node(part), [*map(fixed, operands)], named)

        return COMPOSITES[kind](call, *table.resolve(kind, args, kwargs)[1])

    def _into(
        self, node: Node, args: list[Abstract], /, out: Tensor, **kwargs: Abstract
    ) -> Abstract:
        """Without grad mode, `out=` is a copy of the result, if that is of the same kind."""
        result = self._operator(node, args, kwargs)
        fits = isinstance(result, Tensor) and result.dtype is out.dtype
        is_apart = all(
            x is out or x.buffer is not out.buffer for x in leaves(args) if isinstance(x, Tensor)
        )
        fits = fits and is_apart and bool(decided(equal_shapes(result.shape, out.shape)))
        refuse_unless(fits, node, "it writes to `out`")
        return self._operator(Node("aten::copy_", **mode_of(False)), [out, result], {})

    def _set_requires_grad(self, node: Node, x: Tensor, requires_grad: object = True) -> None:
        if not requires_grad:
            self._clear_requires_grad(x)
            return
        kept = self.recorder.add(node.kind, [x])
        kept.attributes.update(_privacy(node))
        refuse_unless(x.dtype.is_floating, kept, "only floats can require grad")
        is_local = kept.inputs[0].node.block is self.recorder.block
        refuse_unless(is_local, kept, "a tensor comes to require grad on one path only")
        # What is done with it from here on is told from what was done before by its new name.
        self.recorder.name(x, kept.add_output(self.recorder.type_of(x)))

    def _clear_requires_grad(self, x: Tensor) -> None:
        """Only a flag that the program set, and that its caller cannot see, can be cleared."""
        value = self.recorder.value(x)
        setter, block = value.node, self.recorder.block
        is_own = setter.kind == "aten::requires_grad_" and setter.block is block
        if not is_own or (self.setting.has_autograd and setter.inputs[0] in block.graph.inputs):
            self.recorder.add(UNTRACKED, [x])
            return
        Node(UNTRACKED, setter.inputs, (), self.recorder.source).move_before(setter)
        detach = Node("aten::detach", (), [value.type])
        self.recorder.name(x, self.recorder.value(self._operator(detach, [x], {})))

    def _requires_grad(self, node: Node, x: Tensor) -> bool:
        value, graph = self.recorder.value(x), self.recorder.graph
        if value.node.kind == "aten::requires_grad_":
            return True
        if x.buffer.origin in (Origin.ARGUMENT, Origin.CONSTANT) and value.node is graph.head:
            return self._is_tracked_by_caller(x)
        is_plain = self.recorder.block is graph and x.buffer.origin is not Origin.REFERENCE
        is_plain = is_plain and not any(step.written for step in self.steps.values())
        refuse_unless(is_plain, node, "whether a tensor requires grad is not known in advance")
        return value in self.tracked_values()

    def _grad(
        self,
        node: Node,
        outputs: Abstract,
        inputs: Abstract,
        grad_outputs: Abstract = None,
        retain_graph: object = None,
        create_graph: object = False,
        allow_unused: object = False,
    ) -> list[Tensor | None]:
        is_valid = all(_are_tensors(items) for items in (outputs, inputs))
        refuse_unless(is_valid, node, "its outputs and inputs are not plain lists of tensors")
        seeds = [None] * len(outputs) if grad_outputs is None else grad_outputs
        fits = isinstance(seeds, (list, tuple)) and len(seeds) == len(outputs)
        refuse_unless(
            fits and all(map(_seeds, seeds, outputs)), node, "its `grad_outputs` do not fit"
        )
        self._calls += 1
        call = node.attributes.get("call", self._calls)
        places = node.attributes.get("places", range(len(inputs)))
        used = {
            n: x
            for n, x in zip(places, inputs, strict=True)
            if (call, n) not in self.setting.unused
        }
        gradients = {
            n: blank(x.shape, x.dtype, preserved_order(x.shape, x.strides)) for n, x in used.items()
        }
        if used:
            arguments = [
                [*outputs],
                [*used.values()],
                [*seeds],
                True,
                bool(create_graph),
                bool(allow_unused),
            ]
            kept = self.recorder.add(node.kind, arguments, call=call, places=tuple(used))
            kept.attributes.update(_privacy(node))
            self.recorder.add_result(kept, list(gradients.values()))
            self.samples.update((self.recorder.value(x), x) for x in gradients.values())
        return [gradients.get(n) for n in places]


def _privacy(node: Node) -> dict[str, int]:
    return {PRIVATE: 1} if PRIVATE in node.attributes else {}


def _are_tensors(items: Abstract) -> bool:
    is_sequence = isinstance(items, (list, tuple)) and len(items) > 0
    return is_sequence and all(isinstance(x, Tensor) for x in items)


def _seeds(seed: Abstract, output: Tensor) -> bool:
    """Whether `seed` can be the cotangent of `output`."""
    if output.is_paired:
        return False
    if seed is None:
        return bool(decided(output.count == 1))
    is_float = isinstance(seed, Tensor) and seed.dtype.is_floating
    return is_float and bool(decided(equal_shapes(seed.shape, output.shape)))
