"""Complex tensors, which exist only while compiling: native code sees pairs of real numbers.

Only the operators that `table.on_complex` names accept one. It cannot be carried out of a branch,
round a loop or out of the program, so torch takes over wherever that is asked.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NoReturn

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Operand, as_expr, select
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.layout import Order, row_major
from lampwork.ops.symbolic.primitives import Element, compute
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import Paired
from lampwork.ops.symbolic.tensor import Tensor

_COMPLEX_TYPES = {DType.FLOAT32: DType.COMPLEX64, DType.FLOAT64: DType.COMPLEX128}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Complex(Tensor, Paired):
    """Its strides and offset count pairs from the start of `storage`. Its own buffer gives it a
    dtype, and is in no program."""

    storage: Tensor
    is_conjugate: bool = False  # As in eager, a conjugate shares the memory that it negates.

    @staticmethod
    def viewing(pairs: Tensor) -> Complex:
        """`pairs` ends in a dim of size 2 and stride 1, and its other strides are even."""
        shape, strides = pairs.shape[:-1], tuple(stride // 2 for stride in pairs.strides[:-1])
        extents, steps = tuple(map(as_expr, shape)), tuple(map(as_expr, strides))
        buffer = Buffer(Origin.TEMPORARY, complex_type(pairs.dtype), extents, steps)
        return Complex(buffer, shape, strides, grad_sources=pairs.grad_sources, storage=pairs)

    @staticmethod
    def computed(
        shape: Iterable[Size], real: Element, imaginary: Element, order: Order | None = None
    ) -> Complex:
        shape = tuple(shape)
        pairs = compute(
            (*shape, 2),
            lambda *i: select(i[-1].eq(0), real(*i[:-1]), imaginary(*i[:-1])),
            (*(order or row_major(len(shape))), len(shape)),
        )
        return Complex.viewing(pairs)

    @property
    def pairs(self) -> Tensor:
        """The memory, with one more dim for the two parts."""
        strides = (*(2 * stride for stride in self.strides), 1)
        return self.storage.restride((*self.shape, 2), strides, 2 * self.offset)

    def parts(self) -> tuple[Tensor, Tensor]:
        """The real and the imaginary values."""
        real, imaginary = self.pairs.unbind(-1)
        return real, -imaginary if self.is_conjugate else imaginary

    def restride(
        self, shape: Iterable[Size], strides: Iterable[Size], shift: Size = 0, detach: bool = False
    ) -> Complex:
        require(not detach, "it detaches a complex tensor")
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + shift)

    def address(self, *indices: Operand) -> NoReturn:
        raise NotNative("it has no native form for complex tensors")


def complex_type(dtype: DType) -> DType:
    require(dtype in _COMPLEX_TYPES, f"it has no native form for {dtype}")
    return _COMPLEX_TYPES[dtype]
