"""Gives a product of int8 or uint8 operands, summed in int32, to the processor's dot of bytes.

That takes bytes of set signs: unsigned by signed on x86, and signed by signed on Arm. An operand of
the other sign has its top bits inverted, which moves it by 128, and the sum is corrected for that.
"""

from __future__ import annotations

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Reduction, cast, const, reduce, widening_dot
from lampwork.ir.expr.buffers import Load
from lampwork.ir.loops.program import Program
from lampwork.loops.analysis.affine import axes_of
from lampwork.loops.analysis.cost import points
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.packing import is_fixed
from lampwork.loops.cpu.words import Product, replace_products

TOP_BITS = 0x80808080 - (1 << 32)


def convert_byte_operands(program: Program, machine: Machine) -> None:
    def converted(product: Product) -> Expr:
        dot = None if machine.byte_dot is None else _in_words(product, machine.byte_dot)
        return reduce(Reduction.DOT, product.widened(), product.total.axes) if dot is None else dot

    replace_products(program, (DType.INT8, DType.UINT8), converted)


def _in_words(product: Product, first_type: DType) -> Expr | None:
    # Where the signs leave a choice, the first is the one that costs less to copy.
    reads = sorted(product.reads, key=lambda x: (x.dtype.limits[0] < 0, *_copying_cost(x)))
    types = first_type, DType.INT8
    # What each element is above the byte that stands for it.
    shifts = [x.dtype.limits[0] - own.limits[0] for x, own in zip(reads, types, strict=True)]
    flips = [TOP_BITS if shift else 0 for shift in shifts]
    if not all(map(product.has_words, reads, flips)):
        return None
    dot = widening_dot(first_type, *map(product.words, reads, flips))
    total = reduce(Reduction.DOT, dot, product.word_axes)
    for shift, other in zip(shifts, reversed(reads), strict=True):
        if shift:
            total = total + _sum_of(product, other) * shift
    if all(shifts):
        count = const(shifts[0] * shifts[1], DType.INT32)
        for variable in product.total.axes:
            count = count * cast(variable.extent, DType.INT32)
        total = total - count
    return total


def _copying_cost(read: Load) -> tuple[bool, int]:
    """A weight is left as it is, so that the sums which correct the product are of constants."""
    return is_fixed(read), points(axes_of(read))


def _sum_of(product: Product, read: Load) -> Expr:
    total = reduce(Reduction.SUM, cast(read, DType.INT32), product.total.axes)
    return product.copy(total, list(product.kernel.axes), is_fixed(read))
