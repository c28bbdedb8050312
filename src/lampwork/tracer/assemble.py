"""Joins the tapes of one program into one graph of ordinary nodes.

Tapes run alike up to a guard that came out differently, which becomes a branch. A guard that no
tape passes takes back the call's writes and raises `GuardFailed`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lampwork.errors import GuardFailed
from lampwork.frontend.constants import is_immutable
from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, NONE, TENSOR, TensorType
from lampwork.tracer.guards import AFTER_A_DRAW, describe, expect, lacks_hooks, take_back, test_of
from lampwork.tracer.tape import COMMIT, DRAW, GUARD, SAVE, SCRIPT_IT, Tape

# Emitted in case they were needed. None of them can be noticed, or fail where eager did not.
_READS = frozenset({Kind.GET_ATTR, "aten::len", "aten::keys", Kind.TUPLE, "aten::__is__"})
_SCAFFOLDING = frozenset({"aten::size", "aten::dim", Kind.DTYPE, Kind.DEVICE})


class Trace:
    """A finished tape. Two that have equal `steps` up to some point have done the same so far."""

    def __init__(self, tape: Tape) -> None:
        self.graph = graph = tape.graph
        self.is_random, self.depends_on_autocast = tape.has_drawn, tape.depends_on_autocast
        self.may_catch = tape.protected_at is not None
        self.has_written_early = tape.has_written_early
        self.preconditions = [each for each in tape.preconditions.values() if not each.is_in_graph]
        self.nodes = [node for node in graph.nodes() if node.kind != Kind.CONSTANT]
        self.nodes.append(graph.tail)
        self.numbers: dict[Value, Hashable] = {value: n for n, value in enumerate(graph.inputs)}
        self.steps: list[Hashable] = []
        for node in self.nodes:
            inputs = tuple(map(self._number, node.inputs))
            facts = () if node.kind == GUARD else tuple(map(_key, node.attributes.values()))
            self.steps.append((node.kind, inputs, node.keywords, facts, len(node.outputs)))
            self.numbers.update((value, len(self.numbers)) for value in node.outputs)

    def _number(self, value: Value) -> Hashable:
        is_constant = value.node.kind == Kind.CONSTANT
        return _key(value.node.attributes["value"]) if is_constant else self.numbers[value]

    def parts_at_a_guard_from(self, other: Trace) -> bool:
        for position, step in enumerate(self.steps):
            if step != other.steps[position]:
                break
            ours, theirs = self.nodes[position], other.nodes[position]
            if _outcome(ours) != _outcome(theirs):
                return not (_includes(ours, theirs) or _includes(theirs, ours))
        return False


def _key(value: object) -> Hashable:
    return (id(type(value)), repr(value)) if is_immutable(value) else (id(value),)


def _outcome(node: Node) -> Hashable:
    facts = node.attributes
    return (facts["of_type"], _key(facts["expected"])) if node.kind == GUARD else None


def _includes(guard: Node, other: Node) -> bool:
    """Whether it asks only for the type of a value that the other fixes. A branch between the two
    would send that value one way, whichever the later guards suit."""
    wide, narrow = guard.attributes, other.attributes
    is_wider = wide["of_type"] and not narrow["of_type"]
    return bool(is_wider) and type(narrow["expected"]) is wide["expected"]


@dataclass
class _Path:
    """What is known on the way to one point of the graph. Values are listed by their number."""

    values: dict[Hashable, Value]
    saved: list[tuple[Value, Value]] = field(default_factory=list)
    is_committed: bool = False
    has_drawn: bool = False
    undo_log: Value | None = None  # All of `saved` as one tuple, which the guards share.

    def fork(self) -> _Path:
        return replace(self, values=dict(self.values), saved=list(self.saved))


def assemble(traces: Sequence[Trace], varying: Mapping[int, Sequence[int]]) -> Graph:
    """The graph takes what each tape does: the program, then its arguments.

    `varying` lists, by input, the dims whose sizes are to be symbols from the first call.
    """
    first = traces[0].graph
    builder, symbols = _Assembler(Graph(first.name)), 1
    for position, value in enumerate(first.inputs):
        type = value.type
        if isinstance(type, TensorType) and type.sizes:
            sizes = list(type.sizes)
            for dim in varying.get(position, ()):
                sizes[dim] = -(symbols := symbols + 1)
            type = TensorType(type.dtype, tuple(sizes), device=type.device)
        builder.graph.add_input(type, value.name)
    builder.graph.set_outputs(
        [builder.follow(traces, 0, _Path(dict(enumerate(builder.graph.inputs))))]
    )
    for node in reversed(list(builder.graph.walk())):
        if node in builder.spare and not any(value.uses for value in node.outputs):
            node.remove()
    return builder.graph


class _Assembler(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.spare: set[Node] = set()

    def constant(self, value: object) -> Value:
        result = super().constant(value)
        self.spare.add(result.node)
        return result

    def follow(self, traces: Sequence[Trace], start: int, path: _Path) -> Value:
        trace, state = traces[0], _StateChecks(self, path)
        for position in range(start, len(trace.nodes)):
            node = trace.nodes[position]
            self.source = node.source
            inputs = [self._value(trace, value, path) for value in node.inputs]
            if node.kind == GUARD:
                groups: dict[Hashable, list[Trace]] = {}
                for each in traces:
                    groups.setdefault(_outcome(each.nodes[position]), []).append(each)
                if len(groups) > 1:
                    return self._branch(list(groups.values()), position, inputs[0], path)
                if path.is_committed or not state.take(node, inputs[0]):
                    self.check(node, inputs[0], path)
            elif node.kind == SAVE:
                path.saved.append((inputs[0], self.emit("aten::clone", *inputs, type=TENSOR)))
                self.spare.add(path.saved[-1][1].node)
                path.undo_log = None
            elif node.kind == COMMIT:
                path.is_committed = True
            elif node.kind == DRAW:
                path.has_drawn = True
            elif node is not trace.graph.tail:
                copy = node.copy_before(
                    self.block.tail, dict(zip(node.inputs, inputs, strict=True))
                )
                copy.attributes.pop("fresh", None)
                if node.kind in _SCAFFOLDING or _reads_state(node):
                    self.spare.add(copy)
                for old, new in zip(node.outputs, copy.outputs, strict=True):
                    path.values[trace.numbers[old]] = new
        return inputs[0]

    def _value(self, trace: Trace, value: Value, path: _Path) -> Value:
        if value.node.kind == Kind.CONSTANT:
            return self.constant(value.node.attributes["value"])
        return path.values[trace.numbers[value]]

    def _branch(
        self, groups: list[list[Trace]], position: int, subject: Value, path: _Path
    ) -> Value:
        guard = groups[0][0].nodes[position]

        def otherwise() -> Value:
            self.source = guard.source
            if groups[1:]:
                return self._branch(groups[1:], position, subject, path)
            self._fail(guard, path)
            return self.uninitialized()

        test = self._test(guard, subject)
        return self.choose(
            test, lambda: self.follow(groups[0], position + 1, path.fork()), otherwise
        )

    def _test(self, guard: Node, subject: Value) -> Value:
        kind, expected = test_of(guard), self.constant(guard.attributes["expected"])
        return self.emit(kind, subject, expected, type=BOOL)

    def check(self, guard: Node, subject: Value, path: _Path) -> None:
        if path.saved or path.is_committed or path.has_drawn:
            self._log_writes(path)
            node = self.node(Kind.IF, self._test(guard, subject))
            node.add_block()
            with self.inside(node.add_block()):
                self._fail(guard, path)
            return
        constants = map(self.constant, (guard.attributes["expected"], describe(guard)))
        self.emit(Kind.CALL_FUNCTION, subject, *constants, type=NONE, graph=expect(test_of(guard)))

    def _log_writes(self, path: _Path) -> Value | None:
        if path.saved and not path.is_committed and path.undo_log is None:
            path.undo_log = self.tuple([x for pair in path.saved for x in pair])
        return path.undo_log

    def _fail(self, guard: Node, path: _Path) -> None:
        message = describe(guard)
        if path.is_committed:
            message += f", and it is too late in this call to trace again. {SCRIPT_IT}"
        else:
            message += AFTER_A_DRAW * path.has_drawn
            if log := self._log_writes(path):
                self.emit(Kind.CALL_FUNCTION, log, type=NONE, graph=take_back(len(path.saved)))
        error = RuntimeError if path.is_committed else GuardFailed
        self.node(Kind.RAISE, self.constant(message), self.constant(error))


def _reads_state(node: Node) -> bool:
    if node.kind == "aten::__getitem__":
        return not isinstance(node.inputs[0].type, TensorType)
    asks_for_attribute = node.kind == Kind.CALL_METHOD and node.attributes["name"] == "__hasattr__"
    is_test = "saved_as" in node.attributes or node.attributes.get("graph") is lacks_hooks()
    return node.kind in _READS or asks_for_attribute or is_test


class _StateChecks:
    """The guards on a module's own attributes, as a function that is called before the rest.

    They are most of a trace's guards and none of its meaning, so `.graph` reads better this way.
    """

    def __init__(self, outer: _Assembler, path: _Path) -> None:
        self._outer, self._path = outer, path.fork()
        self._anchor = outer.block.tail.previous
        self._inner = _Assembler(Graph("check_state"))
        self._copies = {outer.graph.inputs[0]: self._inner.graph.add_input(ANY, "self")}
        self._is_called = False

    def take(self, guard: Node, subject: Value) -> bool:
        # After a write, a failure has to take it back, which only the main graph can do.
        if self._path.saved or (copy := self._copy(subject)) is None:
            return False
        self._inner.source = guard.source
        self._inner.check(guard, copy, self._path)
        if not self._is_called:
            this, graph = self._outer.graph.inputs[0], self._inner.graph
            call = Node(Kind.CALL_FUNCTION, [this], [NONE], guard.source, graph=graph)
            call.move_before(self._anchor.next)
            self._is_called = True
        return True

    def _copy(self, value: Value) -> Value | None:
        node = value.node
        if node.kind == Kind.CONSTANT:
            return self._inner.constant(node.attributes["value"])
        if value not in self._copies and _reads_state(node):
            inputs = {operand: copy for operand in node.inputs if (copy := self._copy(operand))}
            if len(inputs) == len(set(node.inputs)):
                self._copies[value] = node.copy_before(self._inner.graph.tail, inputs).output
        return self._copies.get(value)
