"""Copies the half-precision operands of a product into the form that the processor multiplies.

With an instruction for pairs of bfloat16, both become words that hold two neighbours. Otherwise an
operand that is read many times is widened once. A frozen weight then stays half, to save bandwidth.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    ONE,
    Binder,
    Expr,
    Op,
    Reduction,
    Var,
    axis,
    bitcast,
    cast,
    minimum,
    reduce,
    select,
    substitute,
    widening_dot,
)
from lampwork.ir.expr.buffers import Load, load, loads_among
from lampwork.ir.loops.program import Kernel, Program, Statement
from lampwork.loops.analysis.affine import axes_of, linearise, packed_strides, typical_step
from lampwork.loops.analysis.cost import binders
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.packing import can_pack, is_fixed
from lampwork.loops.kernels import replace_kernels, replace_parts, temporary

_HALF_BITS = 16


def convert_half_operands(program: Program, machine: Machine) -> None:
    def converted(kernel: Kernel) -> list[Statement]:
        copier = _Copier(kernel, [])
        products = [x for x in binders(kernel.roots()) if _is_half_product(x, kernel)]
        if products and not kernel.is_precomputed:
            replace_parts(kernel, {x: copier.converted(x, machine) for x in products})
        return [*copier.before, kernel]

    program.body = replace_kernels(program.body, converted)


def _is_half_product(x: Binder, kernel: Kernel) -> bool:
    return (
        x.contracts
        and x.body.op is Op.MUL
        and x.is_whole
        and set(axes_of(x)) <= set(kernel.axes)
        and all(
            y.op is Op.CAST and y.args[0].op is Op.LOAD and y.args[0].dtype.is_half
            for y in x.body.args
        )
    )


@dataclass
class _Copier:
    kernel: Kernel
    before: list[Statement]

    def converted(self, total: Binder, machine: Machine) -> Expr:
        operands = total.body.args
        reads = loads_among(x.args[0] for x in operands)
        fixed = [is_fixed(read) for read in reads]
        worthwhile = [can_pack(read, self.kernel, set()) for read in reads]
        data = reads[fixed[0]]
        *outer, last = sorted(total.axes, key=lambda a: -typical_step(data.address, a))
        are_bfloat16 = all(read.dtype is DType.BFLOAT16 for read in reads)
        if machine.multiplies_bfloat16 and are_bfloat16 and all(worthwhile):
            pair = axis((last.extent + 1) // 2, "k")
            words = [
                self.copy(_word(read, last, pair), self.order(read, [*outer, last], pair), once)
                for read, once in zip(reads, fixed, strict=True)
            ]
            return reduce(Reduction.DOT, widening_dot(DType.BFLOAT16, *words), [*outer, pair])
        a, b = (
            self.copy(x, [*self.kernel.axes, *outer, last], False) if pays and not once else x
            for x, pays, once in zip(operands, worthwhile, fixed, strict=True)
        )
        return reduce(Reduction.DOT, a * b, total.axes)

    def order(self, read: Load, summed: list[Var], pair: Var) -> list[Var]:
        """The axes of a copy in words. Rows stay rows, since transposing halves is slow."""
        axes = [*self.kernel.axes, *summed]
        row = [a for a in self.kernel.axes if typical_step(read.address, a) == 1]
        if typical_step(read.address, summed[-1]) > 1:
            axes.sort(key=row.__contains__)
        return [pair if a is summed[-1] else a for a in axes]

    def copy(self, value: Expr, order: list[Var], once: bool) -> Expr:
        """A load of `value` from where it has been worked out beforehand."""
        axes = [a for a in order if a in value.free]
        shape = [a.extent for a in axes]
        address = linearise(axes, packed_strides(shape, range(len(axes))))
        why = "it is a half-precision operand, converted once for a product"
        size = prod(shape, start=ONE)
        buffer, statements = temporary(axes, size, [(address, value)], self.kernel, why, once)
        self.before += statements
        return load(buffer, address)


def _word(read: Expr, along: Var, pair: Var) -> Expr:
    """Two neighbours along an axis. If its extent is odd, the last has a zero beside it."""
    places = 2 * pair, minimum(2 * pair + 1, along.extent - 1)
    low, high = (
        cast(bitcast(substitute(read, {along: k}), DType.INT16), DType.INT32) for k in places
    )
    return low & (1 << _HALF_BITS) - 1 | select(2 * pair + 1 < along.extent, high << _HALF_BITS, 0)
