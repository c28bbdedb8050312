"""Which values may share memory, and who could notice a change to one.

Two relations answer that, each in linear time. Values that may share memory form a *region*: all
that a caller can reach is one region, since arguments may overlap. And each value knows those that
it may be *derived* from, so being written, returned or compared spreads back to its origins alone.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import BOOL, DEVICE, FLOAT, INT, NONE, SCALAR, STR, TensorType
from lampwork.passes.analysis.behaviour import (
    CONSTRUCTS,
    IDENTITY_TESTS,
    Behaviour,
    aten,
    behaviour_of,
)
from lampwork.passes.analysis.facts import is_atom
from lampwork.passes.edits import splice

Region = Hashable

OUTSIDE: Region = "outside"
MODE: Region = "mode"  # Grad mode and its kin, which every operator reads.

_DEEPEST_CALL = 16
_PLAIN_TYPES = (INT, FLOAT, BOOL, SCALAR, STR, NONE, DEVICE)
# Their result is never the object that they were given.
_NEW_VIEWS = aten(
    "alias detach view view_as reshape reshape_as expand expand_as t transpose permute select"
    " slice narrow unsqueeze"
)


def is_plain(value: object) -> bool:
    """Whether a constant is immutable and holds no memory."""
    return all(map(is_plain, value)) if type(value) is tuple else is_atom(value)


class Aliases:
    """Each set holds the values from which something is derived that:

    mutated     may be written in place
    exposed     is returned, stored, or given to code that cannot be seen
    identified  likewise, or is compared by `is`, and may be the very same object
    compared    may be the very object that the program compares by `is`
    """

    def __init__(
        self, graph: Graph, specialised: bool, assumed: Mapping[str, Behaviour], callees: Callees
    ) -> None:
        self._callees = callees
        self.graph, self.specialised, self._assumed = graph, specialised, assumed
        self.mutated: set[Value] = set()
        self.exposed: set[Value] = set()
        self.identified: set[Value] = set()
        self.compared: set[Value] = set()
        self._behaviours: dict[Node, Behaviour] = {}
        # A callee's annotations are not checked, so only the outermost graph's are believed.
        believed = () if callees.is_active else graph.inputs
        self._plain = {value for value in believed if value.type in _PLAIN_TYPES}
        self._parents: dict[Region, Region] = {}
        self._origins: dict[Value, Sequence[Value]] = {}
        self._acting: list[Node] = []
        self._only_read: set[Value] = set()
        self._holds_objects = False

        self._unite(OUTSIDE, graph.inputs)
        self._visit(graph)
        self._spread_marks()
        self._written = {region for node in self._acting for region in self.writes(node)}
        self._reshaped = {
            region
            for node in self._acting
            if self.behaviour(node).reshapes
            for region in self.writes(node)
        }

    def behaviour(self, node: Node) -> Behaviour:
        found = self._behaviours.get(node)
        if found is None:
            known = self._assumed.get(node.kind) or self._callees.behaviour(node)
            found = self._behaviours[node] = known or behaviour_of(node)
        return found

    def region(self, value: Region) -> Region:
        root = value
        while root in self._parents:
            root = self._parents[root]
        while value is not root:
            self._parents[value], value = root, self._parents[value]
        return root

    def writes(self, node: Node) -> list[Region]:
        """The regions that the node itself, not counting its blocks, may change."""
        behaviour = self.behaviour(node)
        targets = (node.inputs[position] for position in behaviour.written)
        regions = [self.region(value) for value in targets if value not in self._plain]
        if behaviour.opaque:
            regions.append(self.region(OUTSIDE))
        return [*regions, MODE] if behaviour.switches_mode else regions

    def writes_within(self, block: Block) -> set[Region]:
        return {region for node in block.walk() for region in self.writes(node)}

    def reads(self, node: Node) -> list[Region]:
        """The regions on whose contents the result of a pure node depends."""
        if node.kind in CONSTRUCTS or node.kind == Kind.CONSTANT:
            return []
        values = list(node.inputs)
        for value in node.inputs:
            if value in self._only_read and node.kind != "aten::len":
                values += value.node.inputs
        return [MODE, *(self.region(value) for value in values if value not in self._plain)]

    def is_written(self, value: Value) -> bool:
        """Whether its memory may change anywhere in the graph, under any name."""
        return self.region(value) in self._written

    def is_visible(self, value: Value) -> bool:
        """Whether anyone could tell this object, or the memory that it adds, from an equal one."""
        return value in self.identified or (value in self.exposed and not _is_new_view(value))

    def may_be_reshaped(self, value: Value) -> bool:
        return bool(self._reshaped) and self.region(value) in self._reshaped

    @property
    def switches_mode(self) -> bool:
        return MODE in self._written

    def summary(self) -> Behaviour | None:
        """What a call of this graph does; None if that involves more than its arguments."""
        acts = [self.behaviour(node) for node in self._acting]
        if self._holds_objects or any(
            act.opaque or act.stores or act.switches_mode for act in acts
        ):
            return None
        inputs = list(enumerate(self.graph.inputs))
        return Behaviour(
            shared=tuple(position for position, value in inputs if value in self.exposed),
            written=tuple(position for position, value in inputs if value in self.mutated),
            effect=any(act.effect for act in acts),
            compares=any(value in self.compared for _, value in inputs),
        )

    def replace(self, old: Value, new: Value) -> None:
        """Make the users of `old` use `new`, which takes on all that is true of them.

        Where `old` may be written, the two must be in one region already.
        """
        old.replace_uses(new)
        if old in self._plain or new in self._plain:
            return
        if not self.is_written(old):
            self._unite(new, [old])
        self._origins[old] = [new]
        for values in (self.mutated, self.exposed, self.identified, self.compared):
            if old in values:
                self._mark(values, [new])

    def _unite(self, first: Region, others: Iterable[Value]) -> None:
        root = self.region(first)
        for other in others:
            if other not in self._plain and (joining := self.region(other)) is not root:
                self._parents[joining] = root

    def derive(self, value: Value, origins: Sequence[Value]) -> None:
        """Record that `value` may be, be a view of, or hold any of `origins`."""
        if not (self.specialised and value.type in _PLAIN_TYPES):
            self._origins[value] = origins
            if held := [origin for origin in origins if origin not in self._plain]:
                self._unite(held[0], (*held, value))

    def _visit(self, block: Block) -> None:
        for node in block.nodes():
            behaviour = self.behaviour(node)
            if node.kind == Kind.CONSTANT:
                self._visit_constant(node.output, node.attributes["value"])
            elif node.blocks:
                self._visit_blocks(node)
            elif behaviour.number is not None:
                self._plain.update(node.outputs)
            elif node.kind in CONSTRUCTS and self._is_only_read(node.output):
                # Its items keep regions of their own, which `reads` looks through it for.
                self._origins[node.output] = node.inputs
                self._only_read.add(node.output)
            elif behaviour.shared:
                origins = [node.inputs[position] for position in behaviour.shared]
                for output in node.outputs:
                    self.derive(output, origins)
            if self.specialised:
                self._plain.update(value for value in node.outputs if value.type in _PLAIN_TYPES)
            if behaviour.opaque:
                self._unite(OUTSIDE, (*node.inputs, *node.outputs))
            elif behaviour.stores and node.inputs and node.inputs[0] not in self._plain:
                self._unite(node.inputs[0], node.inputs)
            if behaviour.compares or not behaviour.is_pure:
                self._acting.append(node)

    def _visit_constant(self, output: Value, value: object) -> None:
        if is_plain(value):
            self._plain.add(output)
        elif type(value) is not list or not all(map(is_plain, value)):  # Else new on each use.
            self._unite(OUTSIDE, [output])
            self._holds_objects |= not isinstance(value, (type, TensorType))

    def _visit_blocks(self, node: Node) -> None:
        if node.kind == Kind.LOOP:
            self._plain.add(node.blocks[0].inputs[0])
        for block in node.blocks:
            self._visit(block)
        if node.kind == Kind.IF:
            for position, output in enumerate(node.outputs):
                self.derive(output, [block.outputs[position] for block in node.blocks])
        elif node.kind == Kind.LOOP:
            (body,) = node.blocks
            carried = node.outputs, body.inputs[1:], node.inputs[2:], body.outputs[1:]
            for output, inner, *origins in zip(*carried, strict=True):
                self.derive(inner, origins)
                self.derive(output, origins)
        else:
            for block in node.blocks:
                self._unite(OUTSIDE, (*block.inputs, *block.outputs))
                for marked in (self.mutated, self.exposed, self.identified, self.compared):
                    self._mark(marked, block.outputs)

    def _is_only_read(self, container: Value) -> bool:
        for user, position in container.uses:
            if user is self.graph.tail:
                continue
            if user.blocks or user.kind == Kind.RETURN:
                return False
            behaviour = self.behaviour(user)
            if behaviour.opaque or behaviour.stores:
                return False
            if position in behaviour.shared or position in behaviour.written:
                return False
        return True

    def _spread_marks(self) -> None:
        written: list[Value] = []
        lost: list[Value] = []  # Put where derivation cannot follow them.
        compared: list[Value] = []
        for node in self._acting:
            behaviour = self.behaviour(node)
            written += (node.inputs[position] for position in behaviour.written)
            lost += node.inputs if behaviour.opaque else node.inputs[1:] if behaviour.stores else ()
            against_plain = node.kind in IDENTITY_TESTS and not self._plain.isdisjoint(node.inputs)
            if behaviour.compares and not against_plain:
                compared += (value for value in node.inputs if value not in self._plain)
        self._mark(self.mutated, (*written, *lost))
        self._mark(self.exposed, (*self.graph.outputs, *lost))
        self._mark(self.identified, (*self.graph.outputs, *lost, *compared))
        asked = {self.region(value) for value in compared}
        self._mark(self.compared, (*compared, *(v for v in lost if self.region(v) in asked)))

    def _mark(self, marked: set[Value], values: Iterable[Value]) -> None:
        follows_views = marked is self.mutated or marked is self.exposed
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in marked and value not in self._plain:
                marked.add(value)
                if follows_views or not _is_new_view(value):
                    pending += self._origins.get(value, ())


class Callees:
    """What calling each graph does, worked out once for all the calls that are alike."""

    def __init__(self) -> None:
        self._bodies: dict[tuple[Graph, tuple[bool | None, ...]], Graph] = {}
        self._behaviours: dict[Graph, Behaviour | None] = {}
        self._depth = 0

    @property
    def is_active(self) -> bool:
        return self._depth > 0

    def body(self, call: Node) -> Graph:
        """The callee, less the branches that the call's constant flags rule out.

        Without this, `F.relu(x, inplace=False)` would seem to write `x`.
        """
        callee: Graph = call.attributes["graph"]
        constants = (value.node.attributes.get("value") for value in call.inputs)
        flags = tuple(flag if isinstance(flag, bool) else None for flag in constants)
        if (callee, flags) not in self._bodies:
            body = self._bodies[callee, flags] = callee.copy()
            known = dict(zip(body.inputs, flags, strict=True))
            for node in list(body.walk()):
                flag = known.get(node.inputs[0]) if node.inputs else None
                if flag is not None and node.kind == "aten::Bool":
                    known[node.output] = flag
                elif flag is not None and node.kind == Kind.IF:
                    splice(node.blocks[not flag], node)
        return self._bodies[callee, flags]

    def behaviour(self, node: Node) -> Behaviour | None:
        """None unless the node calls a graph all of whose doings can be seen."""
        callee = node.attributes.get("graph") if node.kind == Kind.CALL_FUNCTION else None
        if not isinstance(callee, Graph) or len(callee.outputs) != 1 or len(node.outputs) != 1:
            return None
        body = self.body(node)
        if body not in self._behaviours and self._depth < _DEEPEST_CALL:
            self._behaviours[body] = None  # The answer for a call of itself.
            self._depth += 1
            self._behaviours[body] = Aliases(body, False, {}, self).summary()
            self._depth -= 1
        return self._behaviours.get(body)


def _is_new_view(value: Value) -> bool:
    # A slice of a list holds the same objects as the list.
    return value.node.kind in _NEW_VIEWS and isinstance(value.node.inputs[0].type, TensorType)
