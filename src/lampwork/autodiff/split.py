"""Splits a graph that runs under torch's autograd into a forward and its backwards.

Results that share nothing get a node each. Those that share work get one node together, which
cannot lead to any of them. So each of these that is computed from another result gets a second
node in front, which gives that result its part and relays the cotangent itself to the shared one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from graphlib import TopologicalSorter

from lampwork.autodiff import Joint, Saves, View
from lampwork.autodiff.activity import active_values
from lampwork.autodiff.checksums import check_unchanged, checksum
from lampwork.autodiff.dependence import ancestors, groups, lineages, maker, read_for, root
from lampwork.autodiff.layouts import images_of, with_channels_last
from lampwork.autodiff.recall import Recall
from lampwork.autodiff.reverse import Cotangent, Cotangents, Reverse, Visited
from lampwork.autodiff.steps import Steps, aliases
from lampwork.autodiff.visible import Visible, Watched
from lampwork.autodiff.writer import Writer, refuse_unless
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import as_expr
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.hints import hint
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, TENSOR, TensorType


def _dtype(value: Value) -> DType | None:
    return value.type.dtype if isinstance(value.type, TensorType) else None


class Split:
    """`results` are those of the `escaping` tensors that require grad and are not inputs."""

    def __init__(
        self,
        graph: Graph,
        steps: Steps,
        varied: set[Value],
        escaping: Sequence[Value],
        results: Sequence[Value],
        saves: Saves,
    ) -> None:
        self.graph, self.steps, self.varied, self.results = graph, steps, varied, results
        self.saved: list[list[Value]] = []  # For each joint: tensors, and then numbers.
        self._lineages = lineages(graph, steps, varied, results)
        self._visible = Visible(graph, steps, varied, escaping, saves)

    def parts(self) -> list[Joint | View]:
        """In an order in which the results can be given their histories."""
        graph, place, found = self.graph, self.results.index, self._lineages
        parents = aliases(graph, self.steps, with_detached=False)
        shared: list[Joint | View] = []
        own: dict[Value, Callable[[], Joint | View]] = {}
        computed = {}
        for y, lineage in found.items():
            # The views below are made again from their bases by strides alone.
            bases = (x for x in ancestors(y, parents) if x in found or x.node is graph.head)
            is_retyped = any(_dtype(x) is not _dtype(y) for x in bases)
            refuse_unless(not is_retyped, maker(y), "it returns a view of another dtype")
            if root(y, parents).node is graph.head:
                continue  # Torch makes a view of an argument, and gives it its history.
            if base := next((x for x in ancestors(y, parents) if x in found), None):
                reason = "one result is a view of another that overlaps itself"
                refuse_unless(base not in parents or not self._overlaps(base), maker(y), reason)
                own[y] = partial(View, place(y), place(base))
            else:
                computed[y] = lineage
        for group in groups(computed, self._holds_memory):
            if len(group) == 1:
                (y,) = group
                own[y] = partial(self._joint, group, found[y].inputs, found[y].results)
                continue
            members = [y for y in group if found[y].inputs or not found[y].results]
            if members:
                inputs = set[Value]().union(*(found[y].inputs for y in members))
                shared.append(self._joint(members, inputs, set()))
            for y in group:
                if found[y].results:
                    own[y] = partial(self._joint, [y], set(), found[y].results, y in members)
        needs = {place(y): sorted(map(place, found[y].results)) for y in found}
        order = (self.results[n] for n in TopologicalSorter(needs).static_order())
        return [*shared, *(own[y]() for y in order if y in own)]

    def lay_out_saved(self) -> None:
        """This comes last, since the nodes that it adds to the forward have no steps."""
        images = images_of(self.steps)
        saved = dict.fromkeys(x for values in self.saved for x in values if x in images)
        private = [x for x in saved if self._visible.memory_of(x) is None]
        copies = {x: with_channels_last(x, images[x]) for x in private}
        self.saved = [[copies.get(x, x) for x in values] for values in self.saved]

    def _overlaps(self, view: Value) -> bool:
        """Then an address does not tell which of its elements a further view takes."""
        if (step := self.steps.get(maker(view))) is None:
            return False
        x, reach = step.results[step.outputs.index(view)], 1
        dims = zip(x.strides, x.shape, strict=True)
        for stride, size in sorted((hint(as_expr(a)), hint(as_expr(b))) for a, b in dims):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    def _holds_memory(self, node: Node) -> bool:
        saves = self._visible.saved_by_eager(node) if node in self.steps else None
        return saves is None or saves.is_anything

    def _joint(
        self, outputs: list[Value], inputs: set[Value], results: set[Value], relays: bool = False
    ) -> Joint:
        graph, place = self.graph, self.results.index
        sources = [x for x in (*graph.inputs, *self.results) if x in inputs or x in results]
        varied = active_values(graph, self.steps, sources, ends=set(self.results))
        reverse = Reverse(graph, self.steps, varied, is_saved=True)
        backward = self._backward(outputs, sources, reverse) if sources else None
        visited = reverse.visited
        watched = self._visible.watched(visited)
        saved = self._provide(backward, watched, reverse.recomputed) if backward else []
        self.saved.append(saved)
        count = sum(isinstance(x.type, TensorType) for x in saved)
        eagers = map(self._visible.saved_by_eager, visited)
        only_viewed = watched.viewed - watched.held
        return Joint(
            outputs=list(map(place, outputs)),
            inputs=[n for n, x in enumerate(graph.inputs) if x in inputs],
            results=sorted(map(place, results)),
            relays=relays,
            backward=backward,
            saved_tensors=count,
            saved_memory=[
                n for n, x in enumerate(saved) if x in only_viewed or self._visible.is_in_result(x)
            ],
            saved_for_some=self._saved_for_some(outputs, saved, visited),
            reads_result=any(map(self._visible.is_in_result, watched.tensors))
            or any(maker(y).blocks for y in self.results),
            is_freed=count > 0 or any(saves and saves.is_anything for saves in eagers),
        )

    def _saved_for_some(
        self, outputs: list[Value], saved: list[Value], visited: Visited
    ) -> dict[int, tuple[int, list[int]]]:
        """The weights of one head may be changed before the backward of another."""
        if len(outputs) == 1:
            return {}
        nodes = map(self._nodes_behind, outputs)
        parts = ({n: visited[n] for n in own if n in visited} for own in nodes)
        watched = [self._visible.watched(part).tensors for part in parts]
        reads, found = list(map(read_for, outputs)), {}
        for n, x in enumerate(saved):
            readers = [k for k, values in enumerate(reads) if x in values]
            is_private = x.node is self.graph.head and 0 < len(readers) < len(outputs)
            if is_private and all(x in watched[k] for k in readers):
                found[n] = self.graph.inputs.index(x), readers
        return found

    def _nodes_behind(self, result: Value) -> set[Node]:
        nodes, pending, seen = set[Node](), [result], {result}
        while pending:
            lineage = self._lineages[pending.pop()]
            nodes |= lineage.nodes
            pending += lineage.results - seen
            seen |= lineage.results
        return nodes

    def _backward(self, outputs: list[Value], sources: list[Value], reverse: Reverse) -> Graph:
        """It takes a cotangent or None for each output, and then the saved values. For each source
        it gives a gradient, and whether any output reached that source."""
        graph, backward = self.graph, Graph(f"backward of {self.graph.name}")
        writer, cotangents, found = Writer(backward.tail), Cotangents(), Cotangents()
        for output in outputs:
            given = backward.add_input(ANY, "cotangent")
            flag = writer.emit("aten::__isnot__", given, None, type=BOOL)
            choice = writer.node(Kind.IF, flag, types=[TENSOR])
            choice.add_block().set_outputs([given])
            absent = choice.add_block()
            absent.set_outputs([reverse.filled(output, 0, Writer(absent.tail))])
            cotangents[output] = Cotangent(choice.output, flag)
        ends = set(sources)
        for node in reversed([graph.head, *graph.nodes()]):
            arrived = [x for x in node.outputs if x in ends and x in cotangents]
            found.update((x, cotangents.pop(x)) for x in arrived)
            reverse.sweep([node] if node is not graph.head else [], cotangents, writer)
        gradients = []
        for own in map(found.get, sources):
            is_reached = own is not None if own is None or own.flag is None else own.flag
            gradients += [writer.value(own and own.value), writer.value(is_reached)]
        backward.set_outputs(gradients)
        return backward

    def _provide(self, backward: Graph, watched: Watched, recomputed: set[Node]) -> list[Value]:
        """Give the values that the forward must save, tensors first."""
        graph, visible, tensors = self.graph, self._visible, watched.tensors

        def is_fragile(value: Value) -> bool:
            """Whether the caller is free to change it, so that only a copy can be kept."""
            return (owner := visible.memory_of(value)) is not None and owner not in tensors

        with visible.read_through_copies(tensors):
            recall = Recall(graph, backward, self.steps, True, tensors, is_fragile)
            saved = sorted(recall.needed(), key=lambda x: not isinstance(x.type, TensorType))
            misread = watched.misread | visible.read_by(recomputed | recall.recomputed())
            checked = [x for x in tensors if x in misread]
            sums = [backward.add_input(TENSOR, "checksum") for _ in checked]
            stand_ins = {x: backward.add_input(ANY, x.name) for x in saved}
            recall.finish(stand_ins, backward.head.next)
        forward, checks = Writer(graph.tail), Writer(backward.head.next)
        for x, earlier in zip(checked, sums, strict=True):
            check_unchanged(stand_ins[x], earlier, checks)
        kept = [forward.emit("aten::clone", x) if is_fragile(x) else x for x in saved]
        return [*(checksum(x, forward) for x in checked), *kept]
