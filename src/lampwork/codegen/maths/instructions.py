"""AVX-512's instructions for taking floats apart and for reading a table held in registers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from enum import StrEnum

from lampwork.codegen.builder import (
    I32,
    Function,
    Value,
    constant,
    element_of,
    lanes_of,
    vector,
)
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op
from lampwork.ir.expr.nodes import Args, interned

REGISTER_BYTES = 64
_CURRENT_ROUNDING = constant(I32, 4)
# A result in [0.75, 1.5), and NaN for a negative number.
_ROUND_ONE = constant(I32, 0b1011)


class Mnemonic(StrEnum):
    SCALE = "mask.scalef"
    EXPONENT = "mask.getexp"
    MANTISSA = "mask.getmant"
    LOOK_UP = "vpermi2var"


class Instruction(Expr):
    __slots__ = ("mnemonic", "table")

    def __init__(
        self, op: Op, dtype: DType, args: Args, mnemonic: Mnemonic, table: tuple[float, ...]
    ) -> None:
        super().__init__(op, dtype, args)
        self.mnemonic, self.table = mnemonic, table

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return self.mnemonic, self.table


def _instruction(mnemonic: Mnemonic, *args: Expr, table: Sequence[float] = ()) -> Expr:
    return interned(Instruction, Op.INSTRUCTION, args[0].dtype, args, mnemonic, tuple(table))


def scale(x: Expr, n: Expr) -> Expr:
    """x 2**floor(n), rounded once."""
    return _instruction(Mnemonic.SCALE, x, n)


def exponent(x: Expr) -> Expr:
    """floor(log2(|x|)), for zero, subnormals and infinity too."""
    return _instruction(Mnemonic.EXPONENT, x)


def mantissa(x: Expr) -> Expr:
    """`x` times the power of two that brings it into [0.75, 1.5). A negative number gives NaN."""
    return _instruction(Mnemonic.MANTISSA, x)


def table_size(dtype: DType) -> int:
    return 2 * REGISTER_BYTES // dtype.itemsize


def look_up(table: Sequence[float], place: Expr) -> Expr:
    """The entry that the lowest bits of the float `place` number."""
    assert len(table) == table_size(place.dtype)
    return _instruction(Mnemonic.LOOK_UP, place, table=table)


def emit(f: Function, x: Instruction, operands: Sequence[Value]) -> Value:
    """On any number of lanes, so that a lane's result does not depend on how many there are."""
    element, lanes = element_of(operands[0].type), lanes_of(operands[0].type)
    width = REGISTER_BYTES // x.dtype.itemsize
    if lanes == 1:
        return f.shuffle(emit(f, x, [f.splat(value, width) for value in operands]), [0])
    if lanes < width:
        picks = [min(lane, lanes) for lane in range(width)]
        padded = [f.shuffle(value, picks, constant(value.type, 0)) for value in operands]
        return f.shuffle(emit(f, x, padded), range(lanes))
    if lanes > width:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        low, high = (emit(f, x, [f.shuffle(value, half) for value in operands]) for half in halves)
        return f.shuffle(low, range(lanes), high)
    type = vector(element, width)
    name = f"llvm.x86.avx512.{x.mnemonic}.{'ps' if element == 'float' else 'pd'}.512"
    if x.mnemonic is Mnemonic.LOOK_UP:
        entries = [str(constant(element, number)) for number in x.table]
        low, high = (Value(type, f"<{', '.join(entries[n : n + width])}>") for n in (0, width))
        bits = f.convert("bitcast", operands[0], vector(f"i{8 * x.dtype.itemsize}", width))
        return f.call(name, type, low, bits, high)
    interval = [_ROUND_ONE] if x.mnemonic is Mnemonic.MANTISSA else []
    every_lane = constant(type, 0), constant(f"i{width}", -1)
    return f.call(name, type, *operands, *interval, *every_lane, _CURRENT_ROUNDING)
