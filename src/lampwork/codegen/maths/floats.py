"""What the formulas share: the layout of a float, and a few exact steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, Operand, Var, apply, bitcast

# Becomes a constant once the target is known, so selecting on it costs nothing.
HAS_FMA = Var("has_fma", BOOL)


@dataclass(frozen=True, slots=True)
class Partial:
    """A value that is right except where `rare` holds, and libm's function of that name is used."""

    value: Expr
    rare: Expr


@dataclass(frozen=True, slots=True)
class Format:
    dtype: DType
    integer: DType
    fraction_bits: int
    bias: int

    @property
    def shifter(self) -> float:
        """Adding this rounds a number to an integer, and leaves that in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    def bits_of(self, number: float) -> int:
        return int(np.array(number, self.dtype.numpy).view(self.integer.numpy))


SINGLE = Format(DType.FLOAT32, DType.INT32, 23, 127)
DOUBLE = Format(DType.FLOAT64, DType.INT64, 52, 1023)


def format_of(x: Expr) -> Format:
    return SINGLE if x.dtype.itemsize == 4 else DOUBLE


def to_bits(x: Expr) -> Expr:
    return bitcast(x, format_of(x).integer)


def from_bits(bits: Expr) -> Expr:
    return bitcast(bits, format_of(bits).dtype)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def copysign(size: Operand, sign: Expr) -> Expr:
    return apply("copysign", size, sign)
