"""The values that the specialiser computes with, and its view of the call being compiled.

Beside tensors, run-time numbers and native lists there are ordinary constants, and ordinary tuples,
lists and dicts of any of these, which exist only while compiling.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lampwork.errors import Source
from lampwork.ir import containers
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Var
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.graph import Graph, Node
from lampwork.ir.loops.program import Program
from lampwork.ops.symbolic.emission import Failure, Text
from lampwork.ops.symbolic.host_calls import Sample, Site
from lampwork.ops.symbolic.host_objects import HostObject, Local
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Size, Sym
from lampwork.ops.symbolic.tensor import Tensor

Leaf = Tensor | Sym | NativeList  # What native code holds.
Owner = HostObject | Local  # What has attributes, or contents that may differ by path.
# A leaf, an owner, a `Text`, UNDEFINED, any constant, or a tuple, list, dict or slice of these.
# A constant may be of any class, so no narrower type can be checked.
Abstract = Any


class Caller(Protocol):
    """Whatever it tells the specialiser, it has also made a guard of.

    The disk cache is keyed on its answers. So of the caller's objects and of the state of the
    process, the specialiser may learn nothing in any other way, but what their classes declare.
    """

    # Objects.
    def constant(self, value: object) -> Abstract:
        """The abstract value for one that a graph holds."""

    def attribute(self, owner: HostObject, name: str) -> Abstract:
        """What it held when the call began."""

    def has_attribute(self, owner: HostObject, name: str) -> bool: ...
    def identical(self, a: HostObject | Tensor, b: HostObject | Tensor) -> bool: ...
    def will_write(self, owner: HostObject, name: str) -> None:
        """Raises NotNative if the class has its own way to assign it."""

    def keeps_attribute(self, mapping: HostObject, owner: HostObject, name: str) -> bool:
        """Whether this is the dict that an assignment to the attribute would change."""

    def registers(
        self, owner: HostObject, name: str, is_tensor: bool, given: Tensor | None
    ) -> bool:
        """Whether `nn.Module` may do more with a value than store it, or refuse it. `is_tensor`
        holds for None too, and `given` is the value if it is a tensor of the caller's."""

    def packed(self, holder: HostObject) -> tuple[str, tuple[Any, ...], bool]:
        """The fields of a `Packed`, for that or for torch's own object. Weights are constants."""

    # Lists, tuples and dicts.
    def contents(self, container: HostObject) -> list[Abstract] | dict[Any, Abstract]:
        """A new list or dict of what it held when the call began. Every item is guarded."""

    def length(self, container: HostObject) -> int: ...
    def holds(self, mapping: HostObject, key: Hashable) -> bool: ...
    def item(self, mapping: HostObject, key: Hashable) -> Abstract: ...
    def will_edit(self, container: HostObject) -> None: ...
    def length_varies(self, sequence: HostObject) -> bool:
        """Whether it has had too many lengths for each to get its own code."""

    def varying_length(self, sequence: HostObject) -> Sym: ...
    def number(self, scalar: HostObject) -> Abstract:
        """The Python number that has the value of a NumPy scalar."""

    def calculate(self, kind: str, operands: Sequence[Abstract]) -> Abstract:
        """What a builtin gives for NumPy scalars and constants, in tuples and lists too."""

    def as_array(self, sequence: HostObject) -> Tensor | None:
        """Its items, if they are all ints or all floats, or it is a NumPy array."""

    def encoding(self, weight: Buffer) -> tuple[str, int, dict[str, Tensor]] | None: ...

    # Symbols, and torch's settings.
    def may_fix(self, symbol: Var) -> bool:
        """Whether to compile for this one value of a symbol: not if there have been many."""

    def grad_enabled(self) -> bool: ...
    def requires_grad(self, tensor: Tensor) -> bool: ...
    def is_autocast_enabled(self, device: str) -> bool: ...
    def autocast_dtype(self, device: str) -> DType: ...
    def default_dtype(self) -> DType: ...
    def has_torch(self) -> bool: ...
    def shown_tensors(self) -> Collection[Tensor]:
        """The caller's tensors that the specialiser has been given so far."""

    def ask(
        self, query: Callable[..., object], keywords: Sequence[str], *args: Abstract
    ) -> Abstract:
        """What a function that changes nothing gives for constants and the caller's objects."""

    # Host calls. These answers need no guard, since native code checks what it makes of them.
    def results_seen(self, node: Node) -> Sequence[Sample] | None:
        """What a node has given when it was interpreted. None if native code may not call it."""

    def wants_profile(self, node: Node, is_certain: bool) -> bool:
        """Whether to interpret this call and so get a sample. It `is_certain` to reach the node."""

    def sample_items(self, lookup: Node, sequence: HostObject) -> None:
        """Take its items for results that this node has been seen to give."""

    # Code. A receiver is a real value of the right type.
    def generator(self, formula: str, given: HostObject | None) -> Size | None: ...
    def resolve_call(
        self, receiver: object, name: str, count: int, keywords: Sequence[str]
    ) -> Graph: ...
    def resolve_attribute(self, receiver: object, name: str) -> Graph | None:
        """None if the attribute is plain data."""

    def graph_of(self, traces: Any) -> Any:
        """The graph that a traced callee has now."""

    def current(self, graph: Graph, believing: bool) -> Graph:
        """The graph of the same function as it is now defined."""

    def depend_on_definition(self, kind: str) -> bool:
        """The code relies on what this custom operator means. True if the user has defined it."""

    def depend_on(self, graph: Graph) -> None:
        """The graph is inlined, so an edit to it makes the code stale."""

    def new_program(self) -> Program: ...


class Edit(NamedTuple):
    """A call of a method that changes a list or dict of the caller's."""

    container: HostObject
    method: str
    arguments: tuple[Abstract, ...]


class Made(NamedTuple):
    """What a `Local` holds when it leaves the program."""

    attributes: dict[str, Abstract]
    contents: Abstract  # A list or a dict, if it is one.


class HostCall(NamedTuple):
    site: Site
    operands: Outcome  # Its value is a tuple of them.


@dataclass
class Outcome:
    """What one exit of the program means. `leaves` are its results, in order."""

    value: Any
    writes: list[tuple[HostObject, str, Any]]
    failure: Failure | None = None
    source: Source | None = None
    leaves: list[Leaf] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    made: dict[Local, Made] = field(default_factory=dict)
    call: HostCall | None = None  # If the interpreter takes over, `value` is what it needs.
    warnings: Sequence[tuple[Any, ...]] = ()  # The arguments of each that is given on leaving.

    @property
    def stored(self) -> list[Abstract]:
        """What it puts into the caller's objects, lists and dicts."""
        return [*(write[2] for write in self.writes), *(edit.arguments for edit in self.edits)]


def parts(value: Any) -> Iterator[Any]:
    """`value`, and all that it holds, the numbers in a text included."""
    return containers.parts(value, _children)


def _children(value: object) -> Sequence[Any]:
    return value.arguments if isinstance(value, Text) else containers.children(value)


def leaves(value: Any) -> list[Leaf]:
    return [part for part in parts(value) if isinstance(part, (Tensor, Sym, NativeList))]


def leaf_key(leaf: Leaf) -> object:
    return leaf.expr if isinstance(leaf, Sym) else id(leaf)
