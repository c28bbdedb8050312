"""The reverse sweep: writes the code that takes cotangents back through nodes, last node first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lampwork.autodiff.pullbacks import Pullback
from lampwork.autodiff.recall import Recall, is_list
from lampwork.autodiff.steps import Step, Steps, aliases, operands_of
from lampwork.autodiff.tapes import draws_out_of, tape
from lampwork.autodiff.writer import OVERWRITTEN, Writer, refuse_unless
from lampwork.errors import NotNative
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import COND, Kind
from lampwork.ir.types import ANY, BOOL, INT, TENSOR, TensorType, list_of
from lampwork.ops.derivatives import is_declared, traits_of
from lampwork.ops.symbolic.emission import Failure
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Cotangent:
    """Whether any gradient arrives may depend on the path taken. Then `flag` tells, and without it
    the tensor is zeros. Eager would not run the derivatives above, so they must not make NaNs of
    those zeros, and an input that only they reach gets None."""

    value: Value
    flag: Value | None = None


Cotangents = dict[Value, Cotangent]
Visited = dict[Node, list[int]]  # Each operator that was swept, and what its pullback reads.
# As views, these take each element at most once.
_PARTS = ("aten::select", "aten::slice", "aten::narrow", "aten::__getitem__")


class Reverse:
    """Backward code first names forward values directly, and `Recall` then makes that valid."""

    def __init__(self, graph: Graph, steps: Steps, varied: set[Value], is_saved: bool) -> None:
        self.graph, self.steps, self.varied = graph, steps, varied
        self.is_saved = is_saved  # Whether the backward code runs in a later call.
        self.lists: Cotangents = {}  # For a list of tensors, a list from which to pop theirs.
        self.parts: dict[Block, list[tuple[Node, Cotangent]]] = {}  # For each loop being swept.
        self.overwritten: set[Value] = set()
        self.dims = {
            size: (value, dim)
            for value in graph.inputs
            if isinstance(value.type, TensorType)
            for dim, size in enumerate(value.type.sizes or ())
        }
        self.parents = aliases(graph, steps)
        self.visited: Visited = {}
        self.recomputed: set[Node] = set()  # What the reverse of a branch or loop runs again.

    def size(self, value: Value, dim: int) -> int | Value:
        assert isinstance(value.type, TensorType) and value.type.sizes is not None
        if (size := value.type.sizes[dim]) is not None and size >= 0:
            return size
        value, dim = self.dims.get(size, (value, dim))
        return Writer(value.node.next).emit("aten::size", value, dim, type=INT)

    def shape(self, value: Value) -> list[int | Value]:
        assert isinstance(value.type, TensorType)
        return [self.size(value, dim) for dim in range(len(value.type.sizes or ()))]

    def filled(self, value: Value, number: int, writer: Writer) -> Value:
        assert isinstance(value.type, TensorType)
        result = writer.emit("aten::full", self.shape(value), number, value.type.dtype)
        result.node.keywords = ("dtype",)
        return result

    def add(self, into: Cotangents, value: Value, new: Cotangent, writer: Writer) -> None:
        if value not in self.varied:
            return
        if (old := into.get(value)) is not None:
            is_sure = old.flag is None or new.flag is None
            flag = None if is_sure else writer.emit("aten::__or__", old.flag, new.flag, type=BOOL)
            new = Cotangent(writer.emit("aten::add", old.value, new.value), flag)
        into[value] = new

    def sweep(self, nodes: Sequence[Node], cotangents: Cotangents, writer: Writer) -> None:
        """Afterwards `cotangents` holds only those of values that the nodes do not define."""
        for node in reversed(nodes):
            writer.source = node.source or writer.source
            if (step := self.steps.get(node)) is not None:
                self._operator(node, step, cotangents, writer)
            elif node.kind == Kind.IF:
                self._branch(node, cotangents, writer)
            elif node.kind == Kind.LOOP:
                self._loop(node, cotangents, writer)
            elif node.kind == OVERWRITTEN:
                self.overwritten.add(node.inputs[0])
            elif node.kind == "aten::append" and node.inputs[0] in self.lists:
                self._take(node.inputs[0], node.inputs[1:], cotangents, writer)
            elif node.kind == Kind.LIST_CONSTRUCT and node.output in self.lists:
                self._take(node.output, node.inputs, cotangents, writer)
            elif node.kind == "aten::requires_grad_":
                if node.output in cotangents and node.inputs[0] in self.varied:
                    self.add(cotangents, node.inputs[0], cotangents.pop(node.output), writer)
            elif not (node.kind.endswith("Unpack") and node.inputs[0].node in self.steps):
                is_reached = any(y in cotangents for y in node.outputs)
                refuse_unless(not is_reached, node, "it has no native derivative")

    def _operator(self, node: Node, step: Step, cotangents: Cotangents, writer: Writer) -> None:
        operands = operands_of(node.inputs)
        given = {k: cotangents[y] for k, y in step.defined(node).items() if y in cotangents}
        wanted = sorted({n for k in given for n in step.sources(k) if operands[n] in self.varied})
        if not wanted:
            return
        if any(isinstance(x, NativeList) for x in step.operands):
            self._join(node, step, given[0], writer)
            return
        is_part = step.kind in _PARTS and step.viewed(0) == 0
        if is_part and node.block in self.parts and operands[0].node.block is not node.block:
            self.parts[node.block].append((node, given[0]))
            return
        names = {step.parameters[n].name for n in wanted if n in step.parameters}
        is_known = is_declared(step.name, names, step.is_complex)
        refuse_unless(is_known, node, "it has no native derivative")
        pullback, values = Pullback(step, wanted, list(given)), [*operands, *step.outputs]
        try:
            reads, unchanged = pullback.trial()
        except (NotNative, Failure) as reason:
            refuse_unless(False, node, str(reason))
        self.visited[node] = reads
        saved = [
            *(values[n] for n in reads),
            *(step.outputs if traits_of(step.name).saves_result else ()),
        ]
        refuse_unless(
            not any(map(self._is_overwritten, saved)),
            node,
            "a tensor that its derivative needs is changed in place",
        )
        for n in unchanged:
            self.add(cotangents, operands[n], next(iter(given.values())), writer)
        if not (wanted := [n for n in wanted if n not in unchanged]):
            return
        pullback, numbers = replace(pullback, wanted=wanted), list[Value | int]()
        for n, (value, x) in enumerate(zip(values, pullback.samples, strict=True)):
            if not isinstance(x, Tensor):
                numbers.append(value)
            elif n not in reads:
                numbers += [
                    self.size(value, d)
                    for d, size in enumerate(x.shape)
                    if not isinstance(size, int)
                ]
        flags = [c.flag for c in given.values() if c.flag is not None]
        flags = flags if len(flags) == len(given) else []
        tensors = [*(values[n] for n in reads), *(c.value for c in given.values())]
        gradients = writer.call(pullback.closure(reads), tensors, [*numbers, *flags], len(wanted))
        for n, gradient in zip(wanted, gradients, strict=True):
            reaching = [c.flag for k, c in given.items() if n in step.sources(k)]
            self.add(cotangents, operands[n], Cotangent(gradient, _any(reaching, writer)), writer)

    def _is_overwritten(self, value: Value) -> bool:
        while value in self.parents and value not in self.overwritten:
            value = self.parents[value]
        return value in self.overwritten

    def _join(self, node: Node, step: Step, cotangent: Cotangent, writer: Writer) -> None:
        """`stack` or `cat` of a list that was built at run time."""
        items, (sample, *rest) = node.inputs[0], [*step.args, *step.kwargs.values(), 0]
        dim, uses = rest[0], {user.kind for user, _ in items.uses}
        is_simple = (
            items not in self.lists and items.node.block is node.block and isinstance(dim, int)
        )
        is_simple = is_simple and uses <= {"aten::append", "aten::len", step.kind}
        refuse_unless(is_simple, node, "its list is used otherwise than by appending to it")
        length = 1 if step.kind == "aten::stack" else sample.element.shape[dim]
        refuse_unless(
            isinstance(length, int) and length > 0, node, "its parts may differ in length"
        )
        parts = writer.emit(Kind.LIST_CONSTRUCT, type=list_of(TENSOR), native=1)
        whole = writer.emit("aten::size", cotangent.value, dim, type=INT)
        body = writer.node(
            Kind.LOOP, writer.emit("aten::floordiv", whole, length, type=INT), True
        ).add_block()
        index, inside = body.add_input(INT), Writer(body.tail, writer.source)
        if step.kind == "aten::stack":
            part = inside.emit("aten::select", cotangent.value, dim, index)
        else:
            start = inside.emit("aten::mul", index, length, type=INT)
            part = inside.emit("aten::narrow", cotangent.value, dim, start, length)
        inside.emit("aten::append", parts, part, type=ANY)
        body.set_outputs([inside.value(True)])
        self.lists[items] = Cotangent(parts, cotangent.flag)

    def _take(self, items: Value, added: Sequence[Value], into: Cotangents, writer: Writer) -> None:
        parts = self.lists[items]
        for value in reversed(added):
            part = writer.emit("aten::pop", parts.value)
            if value in self.varied:
                # A list forgets what was known of its tensors' sizes.
                part = writer.emit("aten::expand", part, self.shape(value))
                self.add(into, value, Cotangent(part, parts.flag), writer)

    def _is_reached(self, node: Node, cotangents: Cotangents) -> bool:
        inner = (n for block in node.blocks for n in block.walk())
        appends = any(n.kind == "aten::append" and n.inputs[0] in self.lists for n in inner)
        return appends or any(y in cotangents for y in node.outputs)

    def _spelled(
        self, values: Iterable[Value], cotangents: Cotangents, writer: Writer
    ) -> list[Value]:
        """A tensor and a flag for each value, in the one form that every path can give."""
        spelled = []
        for value in values:
            if (found := cotangents.get(value)) is None:
                spelled += [self.filled(value, 0, writer), writer.value(False)]
            else:
                flag = writer.value(True if found.flag is None else found.flag)
                spelled += [writer.emit("aten::contiguous", found.value), flag]
        return spelled

    def _branch(self, node: Node, cotangents: Cotangents, writer: Writer) -> None:
        if not self._is_reached(node, cotangents):
            return
        back, sides = writer.node(Kind.IF, node.inputs[0]), []
        for block in node.blocks:
            own: Cotangents = {}
            inside = Writer(back.add_block().tail, writer.source)
            for result, y in zip(block.outputs, node.outputs, strict=False):
                if y in cotangents:
                    self.add(own, result, cotangents[y], inside)
            self.sweep(block.nodes(), own, inside)
            sides.append({x: c for x, c in own.items() if x.node.block is not block})
        free = list(dict.fromkeys(value for own in sides for value in own))
        for block, mirror, own in zip(node.blocks, back.blocks, sides, strict=True):
            mirror.set_outputs(self._spelled(free, own, Writer(mirror.tail, writer.source)))
            drawn = draws_out_of(node, block, self)
            recall = Recall(block, mirror, self.steps, may_keep=False, at_hand=drawn)
            recall.finish(drawn, mirror.head.next)
            self.recomputed |= recall.recomputed()
        arrivals = [cotangents[y].flag for y in node.outputs if y in cotangents]
        for value in free:
            found = Cotangent(back.add_output(TENSOR), back.add_output(BOOL))
            if all(value in own and own[value].flag is None for own in sides):
                found = Cotangent(found.value)
            elif node.written_as == COND:
                found = Cotangent(found.value, _any(arrivals, writer))
            self.add(cotangents, value, found, writer)

    def _loop(self, node: Node, cotangents: Cotangents, writer: Writer) -> None:
        if not self._is_reached(node, cotangents):
            return
        (body,) = node.blocks
        places = [n for n, x in enumerate(body.inputs[1:]) if x in self.varied and not is_list(x)]
        back = writer.node(Kind.LOOP)
        mirror, before = back.add_block(), Writer(back, writer.source)
        mirror.add_input(INT)
        inside, own = Writer(mirror.tail, writer.source), Cotangents()
        for n in places:
            self.add(
                own,
                body.outputs[n + 1],
                Cotangent(mirror.add_input(TENSOR), mirror.add_input(BOOL)),
                inside,
            )
        # A step that reads one row adds to one row in place, which cannot be differentiated.
        self.parts.update({body: []} if self.is_saved else {})
        self.sweep(body.nodes(), own, inside)
        parts = self.parts.pop(body, [])
        carried = [body.inputs[n + 1] for n in places]
        arrivals = [*own.items(), *((view.inputs[0], c) for view, c in parts)]
        free = list(dict.fromkeys(x for x, _ in arrivals if x.node.block is not body))
        sure = {value for value, c in arrivals if c.flag is None and _runs(node)}
        totals = {x: Cotangent(mirror.add_input(TENSOR), mirror.add_input(BOOL)) for x in free}
        for view, part in parts:
            total = totals[whole := view.inputs[0]]
            place = view.copy_before(mirror.tail, {whole: total.value}).output
            inside.emit("aten::add_", place, part.value)
            totals[whole] = Cotangent(total.value, _any([total.flag, part.flag], inside))
        for value, total in totals.items():
            self.add(own, value, total, inside)
        mirror.set_outputs([inside.value(True), *self._spelled([*carried, *free], own, inside)])
        first = self._spelled([node.outputs[n] for n in places], cotangents, before)
        first += self._spelled(free, {}, before)
        count = tape(node, mirror, self, is_saved=self.is_saved and node.block is self.graph)
        back.set_inputs([count, before.value(True), *first])
        sources = [node.inputs[n + 2] for n in places]
        for inner, value in zip([*carried, *free], [*sources, *free], strict=True):
            tensor, flag = back.add_output(TENSOR), back.add_output(BOOL)
            self.add(cotangents, value, Cotangent(tensor, None if inner in sure else flag), writer)


def _runs(loop: Node) -> bool:
    trips = loop.inputs[0].node.attributes.get("value", 0)
    return bool(loop.inputs[1].node.attributes.get("value") is True and trips > 0)


def _any(flags: Sequence[Value | None], writer: Writer) -> Value | None:
    if any(flag is None for flag in flags):
        return None
    result = flags[0]
    for flag in flags[1:]:
        result = writer.emit("aten::__or__", result, flag, type=BOOL)
    return result
