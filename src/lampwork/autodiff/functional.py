"""Rewrites a graph so that no operator changes a tensor: a write makes a new version of its base.

Views are taken again from the latest version wherever they are used. The caller's own tensors still
get each new version, by a copy that is marked as an effect and that nothing reads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lampwork.autodiff.steps import OperatorCall, Step, Steps, is_constructor, operands_of
from lampwork.autodiff.writer import (
    DRAWING_CALL,
    EFFECT,
    LAY_OUT,
    OVERWRITTEN,
    UNTRACKED,
    Writer,
    mode_of,
    refuse_unless,
)
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.buffers import Origin
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Program
from lampwork.ir.types import TENSOR
from lampwork.ops.derivatives import traits_of
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.layout import Order, is_dense, stride_order
from lampwork.ops.symbolic.primitives import compute, store
from lampwork.ops.symbolic.scalars import Scalar
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.mutation import check_writable, clone

# The latest version of each tensor, and each view that has been taken of a version.
Versions = dict[Value | tuple[Value, Value], Value]
# Views of their first operand, which take only sizes from their second.
_SHAPED_AS = ("aten::expand_as", "aten::view_as", "aten::reshape_as")
_EXITS = (Kind.SET_ATTR, Kind.EARLY_RETURN)


def remove_writes(graph: Graph, steps: Steps, program: Program) -> dict[Value, Value]:
    """Gives a copy of the first contents of each input that is written."""
    rewriter = _Rewriter(graph, steps, program)
    start, first = Writer(graph.head.next), {}
    for base in graph.inputs:
        if base in rewriter.written:
            start.node(UNTRACKED, base)
            first[base] = start.emit("aten::clone", base, **mode_of(False))
    versions = Versions(first.items())
    rewriter.rewrite(start.anchor, versions)
    rewriter.refresh(graph.tail, graph.tail, versions, escapes=True)
    return first


class _Rewriter:
    def __init__(self, graph: Graph, steps: Steps, program: Program) -> None:
        self.graph, self.steps, self.program = graph, steps, program
        self.views: dict[Value, tuple[Node, Value]] = {}  # The node, and the tensor that it views.
        self.targets: dict[Node, list[Value]] = {}
        self.samples: dict[Value, Tensor] = {}
        for node in graph.walk():
            if (step := steps.get(node)) is not None and EFFECT not in node.attributes:
                operands = operands_of(node.inputs)
                self.samples.update((operands[n], x) for n, x in step.tensors.items())
                self.targets[node] = [operands[n] for n in step.written]
                for k, output in enumerate(step.outputs):
                    if (n := step.viewed(k)) is not None and output is not operands[n]:
                        self.views[output] = node, operands[n]
            elif node.kind == "aten::requires_grad_":
                self.views[node.output] = node, node.inputs[0]
        self.written = {self.base(x) for targets in self.targets.values() for x in targets}
        self.moved: set[Node] = set()  # Constructors, which must follow the views that they hold.
        self.stored: set[Value] = set()

    def base(self, value: Value) -> Value:
        while value in self.views:
            value = self.views[value][1]
        return value

    def rewrite(self, node: Node, versions: Versions) -> None:
        """From this node to the end of its block."""
        assert node.block is not None
        tail = node.block.tail
        while node is not tail:
            if not is_constructor(node):
                self.refresh(node, node, versions, escapes=node.kind in _EXITS)
            if node.blocks:
                self._control(node, versions)
            elif self.targets.get(node):
                self._write(node, versions)
            node, done = node.next, node
            if self.targets.get(done):
                done.remove()

    def refresh(self, node: Node, user: Node, versions: Versions, escapes: bool) -> None:
        """Make a node read the latest version of each tensor."""
        for position, value in enumerate(node.inputs):
            base = self.base(value)
            if is_constructor(value.node):
                if value.node not in self.moved:
                    self.refresh(value.node, user, versions, escapes)
                    self.moved.add(value.node.move_before(user))
            elif escapes and base.node is self.graph.head:
                refuse_unless(
                    base is value or base not in versions,
                    user,
                    "it returns a view of an input that it changes",
                )
            elif base in self.written:
                is_asked = user.kind in ("aten::grad", "aten::requires_grad_")
                refuse_unless(
                    base is value or not is_asked,
                    user,
                    "it is given a view of a tensor that is changed",
                )
                self.stored.update([base] if user.kind == Kind.SET_ATTR else [])
                node.set_input(position, self._latest(value, versions, user))

    def _latest(self, value: Value, versions: Versions, anchor: Node) -> Value:
        if value not in self.views or self.base(value) not in versions:
            return versions.get(value, value)
        # One view stays one tensor, however many ways it leaves by.
        if (key := (value, versions[self.base(value)])) in versions:
            return versions[key]
        view, parent = self.views[value]
        copies = {view.inputs[0]: self._latest(parent, versions, anchor)}
        refuse_unless(
            view in self.steps and (len(self.steps[view].tensors) == 1 or view.kind in _SHAPED_AS),
            view,
            "what it gives is changed in place",
        )
        for maker in dict.fromkeys((view, value.node)):
            maker.copy_before(anchor, copies)
        return versions.setdefault(key, copies[value])

    def _control(self, node: Node, versions: Versions) -> None:
        inner = dict.fromkeys(n for block in node.blocks for n in block.walk())
        bases = dict.fromkeys(self.base(x) for n in inner for x in self.targets.get(n, ()))
        outer = [
            base for base in bases if base.node not in inner and not _is_carried(base, node, inner)
        ]
        for block in node.blocks:
            own = dict(versions)
            if node.kind == Kind.LOOP:
                node.set_inputs([*node.inputs, *(versions.get(base, base) for base in outer)])
                own.update((base, block.add_input(base.type)) for base in outer)
            self.rewrite(block.head.next, own)
            self.refresh(block.tail, block.tail, own, escapes=False)
            block.set_outputs([*block.outputs, *(own.get(base, base) for base in outer)])
        versions.update((base, node.add_output(base.type)) for base in outer)

    def _write(self, node: Node, versions: Versions) -> None:
        step, writer = self.steps[node], Writer(node, node.source)
        mode = mode_of(step.is_tracked)
        bases = [self.base(target) for target in self.targets[node]]
        refuse_unless(len(set(bases)) == len(bases), node, "it changes one tensor twice")
        for base in bases:
            self._check_writable(base, node)
            writer.node(OVERWRITTEN, versions.get(base, base))
        news = _without_writing(node, step, writer, mode)
        for target, base, new in zip(self.targets[node], bases, news, strict=True):
            # What is not the first operand is a running statistic.
            old, is_hidden = versions.get(base, base), not step.is_tracked or step.written != [0]
            while target in self.views:
                part, (view, target) = target, self.views[target]
                refuse_unless(view in self.steps, node, "it changes a tensor that requires grad")
                seen = self.steps[view]
                is_hidden |= not seen.sources(0) or len(seen.results) > 1
                parent = self._latest(target, versions, node)
                new = self._put_back(view, seen.outputs.index(part), parent, new, writer, mode)
            new = laid_out_like(self.samples[base], new, writer, **mode)
            is_input = base.node is self.graph.head
            # Autograd does not see such a write, so there must be no gradient for it to change.
            for version in (old, new) if is_hidden or is_input else ():
                writer.node(UNTRACKED, version)
            if is_input:
                writer.emit("aten::copy_", base, new, **mode_of(False)).node.attributes[EFFECT] = 1
            versions[base] = new

    def _check_writable(self, base: Value, node: Node) -> None:
        x = self.samples[base]
        overlaps = any(x.buffer in pair for pair in self.program.overlapping)
        is_shared = x.buffer.shared or x.buffer.origin is Origin.REFERENCE or base in self.stored
        is_plain = is_dense(x.shape, x.strides) and not (overlaps or is_shared)
        refuse_unless(is_plain, node, "it changes a tensor that may have another name")

    def _put_back(
        self,
        view: Node,
        result: int,
        parent: Value,
        new: Value,
        writer: Writer,
        mode: Mapping[str, Any],
    ) -> Value:
        """`parent` with `new` in place of a view of it."""
        closure = Closure("aten::copy_", _with_view_replaced, (self.steps[view].call, result))
        return writer.call(closure, [parent, new], operands_of(view.inputs)[1:], **mode)[0]


def _with_view_replaced(
    tensors: Sequence[Tensor], numbers: Sequence[Scalar], view: OperatorCall, result: int
) -> list[Tensor]:
    whole = compute(tensors[0].shape, tensors[0].at)
    part = view.run(whole, *numbers)[result]
    require(part.buffer is whole.buffer, "a view of a copy is no view")
    check_writable(part)
    store(part, tensors[1])
    return [whole]


def _is_carried(base: Value, node: Node, inner: dict[Node, None]) -> bool:
    owner = base.node.block.owner if base.node.block else None
    return base.node.kind == Kind.PARAM and (owner is node or owner in inner)


def laid_out_like(sample: Tensor, value: Value, writer: Writer, **attributes: Any) -> Value:
    """A copy with the dtype and the order of dims that the code after it was specialised for."""
    closure = Closure(LAY_OUT, _laid_out, (sample.dtype, stride_order(sample.strides)))
    return writer.call(closure, [value], **attributes)[0]


def _laid_out(tensors: Sequence[Tensor], _: object, dtype: DType, order: Order) -> list[Tensor]:
    return [converted(tensors[0], dtype, order)]


def _on_copies(
    tensors: Sequence[Tensor],
    numbers: Sequence[Scalar],
    call: OperatorCall,
    places: Sequence[int],
    written: Sequence[int],
    fresh: Sequence[int],
) -> list[Tensor]:
    """`places` says which operand each tensor and then each number is."""
    given: dict[int, Any] = dict(zip(places, [*tensors, *numbers], strict=True))
    given.update((n, clone(given[n])) for n in written)
    results = call.run(*(given[n] for n in range(len(given))))
    return [*(results[k] for k in fresh), *(given[n] for n in written)]


def _without_writing(
    node: Node, step: Step, writer: Writer, mode: Mapping[str, object]
) -> list[Value]:
    """Emit what a node computes, and give the new contents of each tensor that it changes."""
    twin = step.kind.removesuffix("_")
    if twin != step.kind and step.written == [0] and table.overloads(twin) and not step.draws:
        if step.is_tracked and not traits_of(twin).in_place:
            writer.node(UNTRACKED, node.inputs[0])
        result = writer.node(twin, *node.inputs, types=[TENSOR], **mode)
        result.keywords = node.keywords
        return [laid_out_like(step.tensors[0], result.output, writer, **mode)]
    operands = operands_of(node.inputs)
    fresh = [k for k in range(len(step.results)) if step.viewed(k) is None]
    others = [n for n in range(len(operands)) if n not in step.tensors]
    data = step.call, [*step.tensors, *others], step.written, fresh
    is_alike = not step.draws or is_dense(step.tensors[0].shape, step.tensors[0].strides)
    refuse_unless(is_alike, node, "it draws into a tensor that has gaps")
    tensors, numbers = [operands[n] for n in step.tensors], [operands[n] for n in others]
    results = writer.call(
        Closure(step.kind, _on_copies, data),
        tensors,
        numbers,
        len(fresh) + len(step.written),
        **mode,
    )
    # The old names live on, since later writes and views are known by them.
    unpack = results[0].node
    if step.draws:
        unpack.inputs[0].node.kind = DRAWING_CALL
    if fresh and step.outputs[fresh[0]].node is not node:
        step.outputs[fresh[0]].node.remove()
    for position, k in enumerate(fresh):
        unpack.outputs[position], step.outputs[k].node = step.outputs[k], unpack
    return results[len(fresh) :]
