"""The symbolic tensor that operator definitions compute with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NoReturn

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Operand, as_expr, below, conjugate, pair, sum_of_products
from lampwork.ir.expr.buffers import Buffer, Role, load, loads_in
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.emission import fail, require
from lampwork.ops.symbolic.scalars import Size, wrap


def _operator(name: str, reflected: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        result: Tensor = table.call(f"aten::{name}", *(operands[::-1] if reflected else operands))
        return result

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A strided view of a buffer, with eager's own strides. Its identity is eager's too: an
    operator that returns its argument returns this very object.

    Any operator in the table can be called as a method: `x.sum(-1, keepdim=True)`.
    """

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    role: Size = Role.OWNER
    # The caller's tensors that this may be a view of, for asking whether it requires grad.
    grad_sources: frozenset[Any] = frozenset()
    # A complex tensor's buffer holds real numbers, and its strides and offset count pairs of them.
    is_paired: bool = False
    is_conjugate: bool = False  # As in eager, a conjugate shares the memory that it negates.

    kind = "Tensor"

    @staticmethod
    def of(buffer: Buffer) -> Tensor:
        _, shape, strides = buffer.owner
        sizes, steps = tuple(map(wrap, shape)), tuple(map(wrap, strides))
        return Tensor(buffer, sizes, steps, is_paired=buffer.is_paired)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype.paired if self.is_paired else self.buffer.dtype

    @property
    def start(self) -> Expr:
        """Where it begins among its buffer's elements."""
        return as_expr(self.offset * 2 if self.is_paired else self.offset)

    @property
    def pairs(self) -> Tensor:
        """A complex tensor's memory, with one more dim for the two parts."""
        view = self.restride((*self.shape, 2), (*(2 * x for x in self.strides), 1), self.offset)
        return replace(view, is_paired=False, is_conjugate=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        """The number of elements."""
        return prod(self.shape)

    def address(self, *indices: Operand) -> Expr:
        require(not self.is_paired, "it has no native form for complex tensors")
        steps = []
        for index, size, stride in zip(
            map(as_expr, indices), self.shape, self.strides, strict=True
        ):
            is_from_data = index.has_access and loads_in(index)
            steps.append((below(index, as_expr(size)) if is_from_data else index, as_expr(stride)))
        return sum_of_products(steps, as_expr(self.offset))

    def at(self, *indices: Operand) -> Expr:
        """An element. The indices must be in range even where a `select` discards the value."""
        if self.is_paired:
            memory = self.pairs
            value = pair(memory.at(*indices, 0), memory.at(*indices, 1))
            return conjugate(value) if self.is_conjugate else value
        return load(self.buffer, self.address(*indices))

    def restride(
        self, shape: Iterable[Size], strides: Iterable[Size], shift: Size = 0, detach: bool = False
    ) -> Tensor:
        """Another view of the same memory, starting `shift` elements further on."""
        detached = detach or (isinstance(self.role, int) and self.role == Role.DETACHED)
        return Tensor(
            self.buffer,
            tuple(shape),
            tuple(strides),
            self.offset + shift,
            Role.DETACHED if detached else Role.VIEW,
            frozenset() if detach else self.grad_sources,
            self.is_paired,
            self.is_conjugate,
        )

    def moved(self, buffer: Buffer, grad_sources: frozenset[Any]) -> Tensor:
        """The same view of another buffer. This is `replace`, without the time that it takes."""
        twin = object.__new__(Tensor)
        vars(twin).update(vars(self), buffer=buffer, grad_sources=grad_sources)
        return twin

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__") or not table.overloads(f"aten::{name}"):
            raise AttributeError(name)
        return partial(table.call, f"aten::{name}", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __neg__, __invert__, __matmul__ = map(_operator, ("neg", "bitwise_not", "matmul"))

    def _unknown(self, *_: object) -> NoReturn:
        raise NotNative("it needs a tensor's contents in Python")

    # Lists and strings may hold these, and must not mistake them for plain objects.
    __bool__ = __eq__ = __str__ = __repr__ = __format__ = __float__ = __index__ = _unknown
    __hash__ = object.__hash__


def wrap_dim(dim: Size, rank: int) -> int:
    """A dim counted from the front. A 0-dim tensor accepts 0 and -1."""
    dim, span = operator.index(dim), max(rank, 1)
    if not -span <= dim < span:
        fail(IndexError, "dim {} is out of range for a tensor with {} dims", dim, rank)
    return dim % span


def check_has_dim(x: Tensor, dim: int) -> None:
    """For where eager reads a size before it checks the rank, and so raises `IndexError`."""
    if not -x.rank <= dim < x.rank:
        fail(IndexError, "a tensor of shape {} has no dim {}", list(x.shape), dim)


def wrap_dims(dims: Sequence[Size], rank: int) -> list[int]:
    wrapped = [wrap_dim(dim, rank) for dim in dims]
    if len(set(wrapped)) < len(wrapped):
        fail(RuntimeError, "a dim appears more than once in {}", wrapped)
    return wrapped


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    """`items` with the one at `position` replaced by all of `new`, or by none."""
    return (*items[:position], *new, *items[position + 1 :])
