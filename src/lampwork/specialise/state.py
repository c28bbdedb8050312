"""What the specialiser knows at one point of the program, besides the values of the graph."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from lampwork.errors import NotNative
from lampwork.ir.containers import copied
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import TRUE, Expr, Op, Var, as_expr, next_serial
from lampwork.ir.expr.buffers import Buffer, Role
from lampwork.ir.graph import Block, Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import Exit, ListResult, Place, Result, Statement, TensorResult
from lampwork.ops.symbolic.emission import Failure, Trace, emit
from lampwork.ops.symbolic.host_objects import HostObject, Local, NeedsTorch, NeverNative
from lampwork.ops.symbolic.joins import UNDEFINED, Join
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Size, Sym, same, scalar_dtype
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import (
    Abstract,
    Caller,
    Edit,
    Leaf,
    Made,
    Outcome,
    Owner,
    leaf_key,
    leaves,
    parts,
)
from lampwork.specialise.contents import APPENDED, CONTENTS, Keys, changes, packed, unpacked
from lampwork.specialise.errors import Catcher, with_handlers
from lampwork.specialise.recorder import Names, Recorder
from lampwork.specialise.repeats import Repeats

Attribute = tuple[Owner, str]

MOST_UNROLLED = 1024
_MOST_SPLITS = 7  # Each costs a copy of the rest of the program.
# A loop of at most this many steps is unrolled if that keeps a list out of the compiled code.
_UNROLLED_FOR_A_LIST = 16


class Diverged(Exception):
    """Control never gets past this point."""


class Restart(Exception):
    """`Choices` has learnt something that changes code already written."""


@dataclass
class Choices:
    """Whether run-time control flow is preferred to guards and unrolling."""

    branches: bool  # Keep a branch on the call's own sizes and numbers, instead of guarding it.
    lists: bool = True  # Make a list native, instead of unrolling a long loop that changes it.
    has_gradients: bool = True  # False for a graph already shown to need none.
    is_specialised: bool = False  # The graph already has the casts that autocast asks for.
    pieces: bool = False  # Make a native list of a tensor's pieces, if their number varies.
    guards_pieces: bool = True  # But not if it is a constant, or has not yet broken a guard.
    calls: bool = False  # Call the host for a node that has no native form, instead of refusing it.
    repeats: Repeats = field(default_factory=Repeats)  # What definitions have written so far.
    made_any: bool = False
    made_calls: bool = False
    made_pieces: bool = False
    guarded_pieces: bool = False
    native_lists: set[Node] = field(default_factory=set)  # The nodes that make them.
    heap_containers: set[Node] = field(default_factory=set)  # Those that make a `Local` of one.
    open_loops: set[Node] = field(default_factory=set)  # Those that resize what they go through.


@dataclass
class Path:
    """A block that may or may not run, once it has been specialised."""

    statements: list[Statement]
    block: Block
    names: Names
    attributes: dict[Attribute, Abstract] = field(default_factory=dict)
    values: list[Abstract] | None = None  # None if control never gets to its end.
    first_serial: int = field(default_factory=next_serial)


class Pieces(NamedTuple):
    """How to make again any item of a tuple that holds pieces of one tensor."""

    graph: Graph
    operands: list[Abstract]
    grad_mode: bool | None
    first: Size = 0
    step: int = 1


class Autocast(NamedTuple):
    """A `with torch.autocast(...)` that has not been left."""

    device: str
    dtype: DType | None  # None for that of the block round it.
    is_enabled: bool
    node: Node | None  # The fragment's own node that entered it.


class State:
    def __init__(self, caller: Caller, choices: Choices, name: str) -> None:
        self.caller, self.choices = caller, choices
        self.trace = Trace(self, caller.new_program())
        self.recorder = Recorder(name)
        self.outcomes: list[Outcome] = []
        self.attributes: dict[Attribute, Abstract] = {}  # Those that have been assigned.
        self.first_values: dict[Attribute, Abstract] = {}  # What each held when the call began.
        self.edited_dicts: dict[HostObject, set[object]] = {}  # With all the keys they have had.
        self.warnings: list[tuple[Abstract, ...]] = []  # Those that every later exit gives.
        self.first_serial = next_serial()
        self.call_handle = Var("calls", entry=True)  # A parameter, if the program has a `Call`.
        # Until the program sets it, it is the caller's.
        self.grad_mode = None if choices.has_gradients else False
        self.top_node: Node | None = None  # The fragment's own node that is being run.
        self.grad_setter: Node | None = None  # The last of those to set the grad mode.
        self.managers: tuple[Node | None, ...] = ()  # Those that entered a `with` not yet left.
        self.autocasts: tuple[Autocast, ...] = ()
        self.catchers: list[Catcher] = []  # Each `try` that is open, outermost first.
        self.fewest_trips = math.inf  # Among the enclosing loops that are being kept.
        self.copies = 1  # How often the enclosing short loops repeat this code.
        self.nested_peels = 0  # How many enclosing loops are in a step peeled off for its types.
        self.stuck_loops: Counter[Node] = Counter()  # How often in a row each could not be kept.
        self.peeled_steps: set[Hashable] = set()  # Those from which a loop's types did not settle.
        self._splits = 0
        self.settled_loops: dict[Node, tuple[Join, list[Attribute], list[Abstract]]] = {}
        self.pieces: dict[NativeList, Pieces] = {}
        # The views that stand for their items, by `id`. One item may have several.
        self.remade: dict[int, Tensor] = {}
        self.piece_at: dict[tuple[NativeList, Expr], Tensor] = {}
        # Lists and dicts exist only while compiling, so only code sure to run may change one.
        self._clock = itertools.count(1)
        self._path_start = -1
        self._made: dict[int, tuple[Abstract, int, Node | None]] = {}
        self._published: dict[
            int, tuple[Abstract, Node | None]
        ] = {}  # Those that the caller can see.
        self._escaped: set[Local] = set()

    @property
    def is_in_kept_loop(self) -> bool:
        return self.fewest_trips < math.inf

    @property
    def prefers_unrolling(self) -> bool:
        """Whether a list is better kept out of the code by unrolling an enclosing loop."""
        return self.fewest_trips <= (_UNROLLED_FOR_A_LIST if self.choices.lists else MOST_UNROLLED)

    def take_split(self) -> bool:
        """Whether one more path may go on to the end by itself."""
        self._splits += 1
        return self._splits <= _MOST_SPLITS

    def default_dtype(self) -> DType:
        return self.caller.default_dtype()

    def encoding(self, weight: Buffer) -> tuple[str, int, dict[str, Tensor]] | None:
        return self.caller.encoding(weight)

    def has_torch(self) -> bool:
        return self.caller.has_torch()

    def generator(self, formula: str, given: HostObject | None) -> Expr | None:
        address = self.caller.generator(formula, given)
        return None if address is None else as_expr(address)

    def may_fix(self, symbol: Var) -> bool:
        return self.caller.may_fix(symbol)

    def grad_enabled(self) -> bool:
        return self.caller.grad_enabled() if self.grad_mode is None else self.grad_mode

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is written into the current block from now on."""
        logs: list[list[Any]] = [self.trace.block, self.trace.program.guards, self.outcomes]
        logs.append(self.warnings)
        lengths, known = list(map(len, logs)), len(self.trace.facts)
        published, forget_nodes = len(self._published), self.recorder.checkpoint()
        entered = self.managers, self.autocasts

        def take_back() -> None:
            self.managers, self.autocasts = entered
            for log, length in zip(logs, lengths, strict=True):
                del log[length:]
            while len(self._published) > published:
                self._published.popitem()
            self.trace.forget_after(known)
            forget_nodes()

        return take_back

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Code that leaves no mark if it turns out not to be native."""
        take_back = self.checkpoint()
        try:
            yield
        except NotNative:
            take_back()
            raise

    @contextmanager
    def path(self, block: Block, assuming: Expr = TRUE) -> Iterator[Path]:
        saved = self.attributes, self._path_start, self.grad_mode, self.fewest_trips
        managers, autocasts, catchers = self.managers, self.autocasts, list(self.catchers)
        self.attributes, self._path_start = dict(self.attributes), next(self._clock)
        try:
            with self.trace.nested(assuming) as statements, self.recorder.inside(block) as names:
                for fact in _respellings(assuming):
                    self.trace.learn(fact)
                path = Path(statements, block, names, self.attributes)
                try:
                    yield path
                except Diverged:
                    path.values = None
                path.attributes = self.attributes
            if path.values is not None and self.grad_mode != saved[2]:
                inner, self.grad_mode = self.grad_enabled(), saved[2]
                if inner != self.grad_enabled():
                    raise NotNative("it changes the grad mode on one path only")
            if path.values is not None and self.autocasts != autocasts:
                raise NotNative("it enters or leaves autocast on one path only")
        finally:
            self.attributes, self._path_start, self.grad_mode, self.fewest_trips = saved
            self.managers, self.autocasts, self.catchers[:] = managers, autocasts, catchers

    def read_attribute(self, attributes: dict[Attribute, Abstract], key: Attribute) -> Abstract:
        owner, name = key
        if key in attributes:
            return attributes[key]
        if isinstance(owner, Local):
            return UNDEFINED
        if name == APPENDED:
            return ()
        if name == CONTENTS:
            first = self.recorder.adopt(self.caller.contents(owner))
            return packed(first) + attributes.get((owner, APPENDED), ())
        return self.recorder.adopt(self.caller.attribute(owner, name), name)

    def write(self, owner: Owner, name: str, value: Abstract) -> None:
        """Assign an attribute. The graph needs a node for it only if the caller may see it."""
        self.attributes[owner, name] = value
        if isinstance(owner, HostObject) or owner in self._escaped:
            self._record_writes([(owner, name), *self._escape(value)])

    def reachable(self, value: Abstract) -> dict[Local, dict[str, Abstract]]:
        """Each object of the program's own that `value` leads to, with its attributes."""
        found: dict[Local, dict[str, Abstract]] = {}
        pending = [value]
        while pending:
            for part in parts(pending.pop()):
                if isinstance(part, Local) and part not in found:
                    found[part] = {n: x for (o, n), x in self.attributes.items() if o is part}
                    pending += found[part].values()
        return found

    def _escape(self, value: Abstract) -> list[Attribute]:
        reachable = self.reachable(value)
        self._escaped.update(reachable)
        return [(owner, name) for owner, attributes in reachable.items() for name in attributes]

    def _record_writes(self, keys: list[Attribute]) -> None:
        for owner, name in dict.fromkeys(keys):
            value = self.attributes[owner, name]
            self.check_may_leave(value)
            containers = (part for part in parts(value) if isinstance(part, (list, dict)))
            self._published.update((id(part), (part, self.top_node)) for part in containers)
            if name == CONTENTS and value and isinstance(value[0], Keys):
                value = value[0].keys, value[1:]
            self.recorder.add(Kind.SET_ATTR, [owner, value], name=name)

    def note_made(self, container: Abstract, node: Node | None) -> Abstract:
        """Without a node that made it, the container can never be changed."""
        self._made.setdefault(id(container), (container, next(self._clock) if node else -1, node))
        return container

    def has_seen(self, container: Abstract) -> bool:
        return id(container) in self._made

    def maker_of(self, container: Abstract) -> Node | None:
        return self._made[id(container)][2] if id(container) in self._made else None

    def is_on_this_path(self, container: Abstract) -> bool:
        """Whether the code that is being written is sure to run if the container was made."""
        return self._made.get(id(container), (None, 0))[1] > self._path_start

    def check_unpublished(self, container: Abstract) -> None:
        """The graph spells a plain list or dict anew at each use. That will not do for one that the
        caller can see, and that is then changed or goes to a second place."""
        if id(container) in self._published:
            self.move_to_heap(container)
            self.refuse(self._published[id(container)][1], "one list or dict goes to two places")

    def move_to_heap(self, container: Abstract) -> None:
        """Start again with a `Local` in its place, if it can be told which node made it."""
        maker = self.maker_of(container)
        if maker is not None and maker not in self.choices.heap_containers:
            self.choices.heap_containers.add(maker)
            raise Restart

    def check_may_leave(self, value: Abstract) -> None:
        """`value` is about to become Python objects, which from then on are the real ones."""
        for part in parts(value):
            if isinstance(part, NativeList) and part.is_tuple:
                raise NotNative("a tuple of varying length outlives the compiled code")
            self.check_unpublished(part)

    def refuse(self, node: Node | None, reason: str) -> NoReturn:
        """Put the blame on an earlier node of the fragment."""
        error = NeverNative(reason)
        error.node = node
        error.blame(node, node.source if node else None)
        raise error

    def leave(self, results: tuple[Abstract, ...]) -> NoReturn:
        """End the program, here and with these results."""
        mode = self.grad_mode
        if self.choices.has_gradients and mode is not None and mode != self.caller.grad_enabled():
            self.refuse(self.grad_setter, "it changes the grad mode")
        if self.autocasts:
            self.refuse(self.autocasts[0].node, "its block holds a step that is not native")
        self.check_views(results)
        self.let_out(results)
        self.recorder.add_return(results)
        emit(self.exit(results))
        raise Diverged

    def let_out(self, value: Abstract) -> None:
        """Record what the objects in `value` hold, for an exit that is about to take it."""
        published = len(self._published)
        reachable = self.reachable(value)
        self._record_writes([(owner, name) for owner in reachable for name in reachable[owner]])
        self.check_may_leave(value)
        while len(self._published) > published:
            self._published.popitem()

    def check_views(self, value: Abstract) -> None:
        """Views are rebuilt after the call, too late to keep autograd from recording them."""
        if self.grad_setter is None or not self.caller.grad_enabled():
            return
        for leaf in leaves((value, list(self.attributes.values()))):
            x: Abstract = leaf.element if isinstance(leaf, NativeList) else leaf
            is_view = isinstance(x, Tensor) and not same(x.role, Role.OWNER)
            if is_view and self.caller.requires_grad(x):
                raise NeedsTorch("it returns a view, made without grad, of what requires grad")

    def exit_for(self, failure: Failure) -> Exit:
        return self.exit(None, with_handlers(self.catchers, failure))

    def exit(
        self, value: Abstract, failure: Failure | None = None, has_changes: bool = True
    ) -> Exit:
        """Without `has_changes`, what has been assigned to the caller's objects is dropped."""
        if self.managers:
            self.refuse(self.managers[0], "its `__exit__` may have to see an error")
        writes, edits = self._callers_changes() if has_changes else ([], [])
        self.outcomes.append(outcome := self.outcome(value, failure, writes, edits))
        outcome.warnings = [*self.warnings] if has_changes else []
        return Exit(len(self.outcomes) - 1, list(map(result_of, outcome.leaves)))

    def outcome(
        self,
        value: Abstract,
        failure: Failure | None = None,
        writes: Sequence[tuple[HostObject, str, Abstract]] = (),
        edits: Sequence[Edit] = (),
    ) -> Outcome:
        """All that the host needs in order to make Python objects of these."""
        stored = [write[2] for write in writes], [edit.arguments for edit in edits]
        reachable = self.reachable((value, stored, failure and failure.text))
        # Another path may go on to change the lists.
        value, held = copied((value, list(reachable.values())), {})
        made = {owner: _made(attributes) for owner, attributes in zip(reachable, held, strict=True)}
        found = leaves((value, stored, list(made.values()), failure and failure.text))
        kept = list({leaf_key(leaf): leaf for leaf in found}.values())
        return Outcome(value, [*writes], failure, self.trace.source, kept, [*edits], made)

    def _callers_changes(self) -> tuple[list[tuple[HostObject, str, Abstract]], list[Edit]]:
        writes, edits = [], []
        for (owner, name), new in self.attributes.items():
            if not isinstance(owner, HostObject):
                continue
            if name == CONTENTS:
                old = self.recorder.adopt(self.caller.contents(owner))
                edits += [Edit(owner, *change) for change in changes(old, unpacked(new))]
            elif name != APPENDED:
                writes.append((owner, name, new))
            elif (owner, CONTENTS) not in self.attributes:
                edits.append(Edit(owner, "extend", (new,)))
        return writes, edits


def _made(attributes: dict[str, Abstract]) -> Made:
    contents = attributes.pop(CONTENTS, None)
    return Made(attributes, None if contents is None else unpacked(contents))


def _respellings(test: Expr) -> list[Expr]:
    """Other ways to put a comparison of ints, or what follows from it. Under `if n > 50`, the
    clamp in `x[-50:]` then needs no guard, which only one side of the branch could pass."""
    is_negated = test.op is Op.NOT
    comparison = test.args[0] if is_negated else test
    if comparison.op not in (Op.LT, Op.LE) or comparison.args[0].dtype is not DType.INDEX:
        return []
    low, high = comparison.args[:: -1 if is_negated else 1]
    is_strict = (comparison.op is Op.LT) != is_negated
    return [low <= high, high - low >= 0, *[low < high, high - low > 0] * is_strict]


def result_of(leaf: Leaf) -> Result:
    if isinstance(leaf, Sym):
        return leaf.expr
    if isinstance(leaf, Tensor):
        shape, strides = tuple(map(as_expr, leaf.shape)), tuple(map(as_expr, leaf.strides))
        place = Place(leaf.buffer, leaf.start)
        return TensorResult(place, as_expr(leaf.role), shape, strides, leaf.is_paired)
    if leaf.kind == "Tensor[]":
        return ListResult(leaf.items, leaf.element.dtype, leaf.element.rank)
    return ListResult(
        leaf.items, scalar_dtype(0 if leaf.element is UNDEFINED else leaf.element), None
    )
