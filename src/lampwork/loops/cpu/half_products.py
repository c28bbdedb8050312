"""Gives a product its half-precision operands in the form that the processor multiplies.

With an instruction for pairs of bfloat16, both become words that hold two neighbours. Otherwise an
operand that is read many times is widened once.
"""

from __future__ import annotations

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Reduction, reduce, widening_dot
from lampwork.ir.loops.program import Program
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.words import Product, replace_products


def convert_half_operands(program: Program, machine: Machine) -> None:
    def converted(product: Product) -> Expr:
        in_pairs = (x.dtype is DType.BFLOAT16 and product.has_words(x) for x in product.reads)
        if machine.multiplies_bfloat16 and all(in_pairs):
            dot = widening_dot(DType.BFLOAT16, *map(product.words, product.reads))
            return reduce(Reduction.DOT, dot, product.word_axes)
        return reduce(Reduction.DOT, product.widened(), product.total.axes)

    replace_products(program, (DType.BFLOAT16, DType.FLOAT16), converted)
