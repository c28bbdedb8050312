"""Flat memory, and the expressions that read it. A warm start needs this much of a program."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from math import prod
from operator import attrgetter
from typing import Self

from lampwork.ir.dtypes import CPU, Device, DType
from lampwork.ir.expr import INDEX, ONE, Args, Expr, Op, Var, const, interned, post_order

WORD_BYTES = 4


class Origin(Enum):
    ARGUMENT = auto()  # The caller's memory.
    CONSTANT = auto()  # A weight that nobody else can reach.
    TEMPORARY = auto()  # Made by the program, and dense.
    REFERENCE = auto()  # Stands for another buffer, chosen at run time by a join or a list.


@dataclass(eq=False, slots=True)
class Buffer:
    """`shape` and `strides` are those of the tensor that owns the memory."""

    origin: Origin
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    shared: bool = False  # Whether a reference may stand for it.
    device: Device = CPU
    is_precomputed: bool = False  # A temporary that depends only on constants.
    name: str = ""  # From the text that it was parsed from.
    # The tensor that owns it is complex, and the last dim here is each number's two parts.
    is_paired: bool = False
    # Its definition is written as it stands: unfused, with tiny dims unrolled.
    is_kept: bool = False
    is_encoded: bool = False  # A constant that also has a form at lower precision.
    # It comes from a layer at lower precision, by no other product, so it is already inexact.
    is_lowered: bool = False

    @staticmethod
    def holding(origin: Origin, dtype: DType, shape: Args, strides: Args) -> Buffer:
        """The memory of a tensor that may be complex."""
        if not dtype.is_complex:
            return Buffer(origin, dtype, shape, strides)
        steps = (*(stride * 2 for stride in strides), ONE)
        return Buffer(origin, dtype.part, (*shape, const(2)), steps, is_paired=True)

    def traits(self) -> tuple[Hashable, ...]:
        """All that there is to know about it, but for which buffer it is."""
        return _field_values(self)

    def copy(self) -> Buffer:
        return Buffer(*_field_values(self))

    @property
    def owner(self) -> tuple[DType, Args, Args]:
        """The dtype, shape and strides that the host sees: what `holding` was given."""
        if not self.is_paired:
            return self.dtype, self.shape, self.strides
        return self.dtype.paired, self.shape[:-1], tuple(x // 2 for x in self.strides[:-1])

    @property
    def size(self) -> Expr:
        return prod(self.shape, start=ONE)


_field_values = attrgetter(*(field.name for field in fields(Buffer)))


def row_major_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(prod(shape[dim + 1 :], start=ONE) for dim in range(len(shape)))


class Access(Expr):
    """An expression that names a buffer."""

    __slots__ = ("buffer",)

    def __init__(self, op: Op, dtype: DType, args: Args, buffer: Buffer) -> None:
        super().__init__(op, dtype, args)
        self.buffer, self.has_access = buffer, True

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return (self.buffer,)

    def of(self, buffer: Buffer) -> Self:
        """The same access to another buffer."""
        return interned(type(self), self.op, self.dtype, self.args, buffer)


class Load(Access):
    """An element. It is read afresh on each step of the `after` axes, which may have written it."""

    __slots__ = ()

    @property
    def address(self) -> Expr:
        return self.args[0]

    @property
    def after(self) -> Args:
        return self.args[1:]

    @property
    def is_word(self) -> bool:
        return self.dtype is not self.buffer.dtype

    def at(self, address: Expr) -> Load:
        """The same kind of load from another place in the buffer."""
        return interned(Load, Op.LOAD, self.dtype, (address,), self.buffer)


def load(buffer: Buffer, address: Expr, *after: Var) -> Load:
    return interned(Load, Op.LOAD, buffer.dtype, (address, *after), buffer)


def load_word(buffer: Buffer, address: Expr) -> Load:
    """Narrow elements, as many as fill an int32. The address counts such words.

    Only the passes that follow fusion know of these.
    """
    return interned(Load, Op.LOAD, DType.INT32, (address,), buffer)


def address_of(buffer: Buffer) -> Access:
    """Where the buffer lies in memory, in bytes."""
    return interned(Access, Op.ADDRESS, INDEX, (), buffer)


def loads_among(parts: Iterable[Expr]) -> list[Load]:
    return [x for x in parts if isinstance(x, Load)]


def loads_in(*roots: Expr) -> list[Load]:
    return loads_among(accesses_in(roots))


def accesses_in(roots: Iterable[Expr]) -> list[Access]:
    """Each once, after those that its address needs."""
    return [x for x in post_order(roots, _toward_accesses) if isinstance(x, Access)]


def _toward_accesses(x: Expr) -> list[Expr]:
    return [arg for arg in x.args if arg.has_access]


class Role:
    """What a tensor is to its memory, which decides the object that the caller gets."""

    VIEW, OWNER, DETACHED = range(3)
