"""Gives a chain of dots of unsigned weights to a processor that multiplies only signed bytes.

Each such dot would take it two instructions and a subtraction. Instead the weights are moved down
by 128 beforehand, and the chain starts higher by 128 times the sum of the other operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce as fold
from math import prod
from operator import add

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ONE, Expr, Op, Var, WideningDot, axis, const, post_order, widening_dot
from lampwork.ir.expr.buffers import Buffer, Load, load
from lampwork.ir.loops.program import Kernel, Program, Statement
from lampwork.loops.analysis.affine import axes_of, linearise, packed_strides
from lampwork.loops.cpu.byte_products import TOP_BITS
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.packing import is_fixed
from lampwork.loops.kernels import replace_kernels, replace_parts, temporary

_SHIFT, _ONES = 128, 0x01010101
_WHY = "it lets a product of bytes use signed ones"


def sign_dots(program: Program, machine: Machine) -> None:
    if machine.byte_dot is DType.INT8:
        program.body = replace_kernels(program.body, _signed)


def _signed(kernel: Kernel) -> list[Statement]:
    before: list[Statement] = []

    def copy(value: Expr, axes: Sequence[Var], once: bool) -> Load:
        shape = [a.extent for a in axes]
        address = linearise(axes, packed_strides(shape, range(len(axes))))
        size = prod(shape, start=ONE)
        buffer, statements = temporary(axes, size, [(address, value)], kernel, _WHY, once)
        before.extend(statements)
        return load(buffer, address)

    links = [x for x in post_order(kernel.roots()) if _is_link(x)]
    inner = {link.args[0] for link in links}
    moved: dict[Buffer, Buffer] = {}
    chains = {}
    for chain in (link for link in links if link not in inner):
        start, terms, sums = chain, [], []
        while _is_link(start):
            start, (weight, data) = start.args[0], start.args[1].args
            assert isinstance(weight, Load)
            if weight.buffer not in moved:
                place = axis(weight.buffer.size)
                moved[weight.buffer] = copy(weight.at(place) ^ TOP_BITS, [place], True).buffer
            terms.append(widening_dot(DType.INT8, load(moved[weight.buffer], weight.address), data))
            sums.append(widening_dot(DType.INT8, const(_ONES, DType.INT32), data))
        first = start + fold(add, sums) * _SHIFT
        axes = sorted(axes_of(first), key=lambda a: a not in kernel.axes)
        chains[chain] = fold(add, reversed(terms), copy(first, axes, False))
    if chains:
        replace_parts(kernel, chains)
    return [*before, kernel]


def _is_link(x: Expr) -> bool:
    """Whether it adds the dot of a word of unsigned weights to a total."""
    dot = x.args[1] if x.op is Op.ADD else None
    if not (isinstance(dot, WideningDot) and dot.narrow is DType.UINT8):
        return False
    weight = dot.args[0]
    return isinstance(weight, Load) and weight.buffer.dtype is DType.INT32 and is_fixed(weight)
