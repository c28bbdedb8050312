"""Reads a product's narrow operands as 32-bit words, each of which holds neighbours in the sum."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce as fold
from math import prod
from operator import or_

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    ONE,
    ZERO,
    Binder,
    Expr,
    Op,
    Var,
    axis,
    bitcast,
    cast,
    const,
    divide,
    minimum,
    select,
    substitute,
)
from lampwork.ir.expr.buffers import WORD_BYTES, Load, Origin, load, load_word, loads_among
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Kernel, Program, Statement, Store
from lampwork.loops.analysis.affine import (
    axes_of,
    constant_step,
    linearise,
    packed_strides,
    typical_step,
)
from lampwork.loops.analysis.cost import binders, is_tiny, points
from lampwork.loops.cpu.packing import can_pack, is_fixed
from lampwork.loops.kernels import replace_kernels, replace_parts, temporary

_WHY = "it is a narrow operand, converted once for a product"


def replace_products(
    program: Program, narrow: tuple[DType, ...], convert: Callable[[Product], Expr]
) -> None:
    """Convert each product whose operands are loaded in one of these types, and then widened."""

    def converted(kernel: Kernel) -> list[Statement]:
        found = [] if kernel.is_precomputed else binders(kernel.roots())
        products = [Product(kernel, x) for x in found if _is_narrow(x, kernel, narrow)]
        if products:
            replace_parts(kernel, {product.total: convert(product) for product in products})
        return [*(statement for product in products for statement in product.before), kernel]

    program.body = replace_kernels(program.body, converted)


def _is_narrow(x: Binder, kernel: Kernel, narrow: tuple[DType, ...]) -> bool:
    return (
        x.contracts
        and x.body.op is Op.MUL
        and x.dtype.itemsize == WORD_BYTES
        and x.is_whole
        and set(axes_of(x)) <= set(kernel.axes)
        and all(
            y.op is Op.CAST and y.args[0].op is Op.LOAD and y.args[0].dtype in narrow
            for y in x.body.args
        )
    )


@dataclass
class Product:
    """One sum of a kernel. Its words go along `last`, on which the data are closest in memory."""

    kernel: Kernel
    total: Binder
    before: list[Statement] = field(default_factory=list)  # What must run before the kernel.

    def __post_init__(self) -> None:
        self.reads = loads_among(x.args[0] for x in self.total.body.args)
        data = min(self.reads, key=is_fixed)
        summed = sorted(self.total.axes, key=lambda a: -typical_step(data.address, a))
        *self.outer, self.last = summed
        self.per_word = WORD_BYTES // data.dtype.itemsize
        self.step = axis((self.last.extent + self.per_word - 1) // self.per_word, "k")

    @property
    def word_axes(self) -> list[Var]:
        return [*self.outer, self.step]

    def pays_to_copy(self, read: Load) -> bool:
        return can_pack(read, self.kernel, set())

    def has_words(self, read: Load, flips: int = 0) -> bool:
        """Whether `words` needs no copy, or only one that it would repay."""
        return self.pays_to_copy(read) or (not flips and self._in_place(read) is not None)

    def words(self, read: Load, flips: int = 0) -> Expr:
        """The operand over `word_axes`, with the bits of `flips` inverted in each word."""
        word = self._in_place(read)
        if word is None and (word := self._in_padded_rows(read, flips)) is not None:
            return word
        if word is None:
            return self.copy(self._assembled(read, flips), self._order(read), is_fixed(read))
        if not flips:
            return word
        buffer = read.buffer
        count, rest = divide(buffer.size, const(self.per_word))
        is_dense = buffer.origin is Origin.TEMPORARY and rest is ZERO
        if is_dense and hint(buffer.size) < points(axes_of(read)):  # Windows overlap.
            place = axis(count)
            whole = self.copy(load_word(buffer, place) ^ flips, [place], is_fixed(read))
            return load(whole.buffer, word.address)
        return self.copy(word ^ flips, self._order(read), is_fixed(read))

    def widened(self) -> Expr:
        """The term, with each operand that is read many times widened beforehand. A frozen weight
        stays narrow, to save bandwidth."""
        order = [*self.kernel.axes, *self.outer, self.last]
        a, b = (
            self.copy(x, order, False) if self.pays_to_copy(read) and not is_fixed(read) else x
            for x, read in zip(self.total.body.args, self.reads, strict=True)
        )
        return a * b

    def copy(self, value: Expr, order: list[Var], once: bool) -> Load:
        """A load of `value` from where it has been worked out beforehand."""
        axes = [a for a in order if a in value.free]
        shape = [a.extent for a in axes]
        address = linearise(axes, packed_strides(shape, range(len(axes))))
        size = prod(shape, start=ONE)
        buffer, statements = temporary(axes, size, [(address, value)], self.kernel, _WHY, once)
        self.before += statements
        return load(buffer, address)

    def _in_place(self, read: Load) -> Load | None:
        if self.kernel.ordered or constant_step(read.address, self.last) != 1:
            return None
        start, rest = divide(read.address - self.last, const(self.per_word))
        is_whole = rest is ZERO and self.last.extent % self.per_word is ZERO
        return load_word(read.buffer, start + self.step) if is_whole else None

    def _in_padded_rows(self, read: Load, flips: int) -> Load | None:
        """If the buffer is rows along `last`, a copy in which each is filled up to whole words.
        Windows that overlap, as those over an image's three channels do, then share it."""
        buffer, length = read.buffer, self.last.extent
        if is_fixed(read) or constant_step(read.address, self.last) != 1 or length.low < 1:
            return None
        (row, rest), (rows, left) = (
            divide(read.address - self.last, length),
            divide(buffer.size, length),
        )
        is_dense = buffer.origin is Origin.TEMPORARY and rest is ZERO and left is ZERO
        if not is_dense or axes_of(length) or hint(buffer.size) > points(axes_of(read)):
            return None
        own, place = axis(rows), row * self.step.extent + self.step
        if flips or is_tiny(self.last):
            words = self._assembled(read.at(own * length + self.last), flips)
            return load(self.copy(words, [own, self.step], False).buffer, place)
        pitch, k, n = self.step.extent * self.per_word, axis(length), axis(self.per_word)
        zeros = [((own + 1) * pitch - self.per_word + n, const(0, read.dtype))]
        padded, statements = temporary((own, n), rows * pitch, zeros, self.kernel, _WHY, False)
        stores = [Store(padded, own * pitch + k, read.at(own * length + k))]
        self.before += [*statements, Kernel((own, k), stores, (), [*self.kernel.sources], _WHY)]
        return load_word(padded, place)

    def _assembled(self, read: Load, flips: int) -> Expr:
        """If the elements do not fill the last word, zeros do."""
        bits, extent = 8 * read.dtype.itemsize, self.last.extent
        parts = []
        for n in range(self.per_word):
            place = self.step * self.per_word + n
            element = substitute(read, {self.last: minimum(place, extent - 1) if n else place})
            whole = cast(bitcast(element, DType.INT16) if bits > 8 else element, DType.INT32)
            part = ((whole ^ flips if flips else whole) & (1 << bits) - 1) << bits * n
            parts.append(select(place < extent, part, 0) if n else part)
        return fold(or_, parts)

    def _order(self, read: Load) -> list[Var]:
        """The axes of a copy in words. Rows stay rows, since transposing narrow numbers is slow."""
        axes = [*self.kernel.axes, *self.word_axes]
        row = [a for a in self.kernel.axes if typical_step(read.address, a) == 1]
        if typical_step(read.address, self.last) > 1:
            axes.sort(key=row.__contains__)
        return axes
