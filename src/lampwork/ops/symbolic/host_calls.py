"""What the specialiser and the runtime agree on about a call from native code to the host.

Such a call runs one node that has no native form. Its result is predicted from what the node gave
when it was interpreted, and is checked when it returns. If the check fails, native code leaves
with every value that is still needed, and the interpreter goes on from there.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Node, Value


@dataclass(frozen=True)
class TensorForm:
    dtype: DType
    rank: int


@dataclass(frozen=True)
class NumberForm:
    kind: type  # bool, int or float


@dataclass(frozen=True)
class OperandForm:
    """The very tensor that was passed at this position."""

    position: int


@dataclass(frozen=True)
class ConstantForm:
    kind: type
    value: Hashable


@dataclass(frozen=True)
class ContainerForm:
    kind: type
    items: tuple[Form, ...]
    keys: tuple[str, ...] = ()  # Of a dict.


# A result without its sizes and numbers.
Form = TensorForm | NumberForm | OperandForm | ConstantForm | ContainerForm


def forms_in(form: Form) -> Iterator[Form]:
    yield form
    for item in form.items if isinstance(form, ContainerForm) else ():
        yield from forms_in(item)


class Sample(NamedTuple):
    """One interpreted run of a node."""

    grad_enabled: bool
    kinds: tuple[Hashable, ...]  # Of each operand: all but its sizes and ints.
    numbers: tuple[tuple[int, ...], ...]  # Of each operand: its sizes and ints.
    form: Form | None  # None if native code cannot hold the result.
    # For each tensor in the form its sizes and then its strides; for each int or bool its value.
    values: tuple[tuple[int, ...], ...]


class Copied(NamedTuple):
    """A number that is expected to equal one of an operand's."""

    operand: int
    place: int


class Unknown(NamedTuple):
    """A number that data decide."""

    hint: int


Expected = int | Copied | Unknown


class ExpectedTensor(NamedTuple):
    sizes: tuple[Expected, ...]
    order: tuple[int, ...]  # It is dense, with its dims in this order,
    strides: tuple[int, ...] | None  # unless its strides are known outright.


class Prediction(NamedTuple):
    form: Form
    leaves: tuple[ExpectedTensor | Expected, ...]  # For each tensor or number in the form.


class Position(NamedTuple):
    """A node that is being run, and what is needed to go on after it to the end of its block."""

    node: Node
    last: Node
    outputs: Sequence[Value]
    live: Sequence[Value]
    constants: Sequence[Value]  # These are needed too, but their nodes can give them again.


@dataclass(frozen=True, eq=False, repr=False)
class Site:
    """One call. `positions` are its own node's, and then those of the nodes that enclose it."""

    refusal: NotNative  # Why the node is not native, and where it was reached from.
    positions: Sequence[Position]
    prediction: Prediction | None  # None if it has never been seen to return.
    is_used: bool
    grad_mode: bool | None  # None for the caller's.
    is_opaque: bool  # It runs Python that may change anything.
    may_resize: bool
    restarts: bool = False  # The interpreter cannot go on from it, and starts the program again.

    @property
    def node(self) -> Node:
        return self.positions[0].node

    def __repr__(self) -> str:
        return f"<{self.node.kind}>"
