"""Flat memory, and the expressions that read it. A warm start needs this much of a program."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from math import prod

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, ONE, Expr, Var, make, post_order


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

    @property
    def size(self) -> Expr:
        return prod(self.shape, start=ONE)


def load(buffer: Buffer, address: Expr, *after: Var) -> Expr:
    """An element. It is read afresh on each step of the `after` axes, which may have written it."""
    return make("load", buffer.dtype, (address, *after), buffer)


def address_of(buffer: Buffer) -> Expr:
    """Where the buffer lies in memory, in bytes."""
    return make("address", INDEX, (), buffer)


def loads_in(*roots: Expr) -> list[Expr]:
    return [x for x in post_order(roots) if x.op == "load"]


class Role:
    """What a tensor is to its memory, which decides the object that the caller gets."""

    VIEW, OWNER, DETACHED = range(3)
