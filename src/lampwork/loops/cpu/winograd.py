"""Winograd's minimal filtering, for a product that slides a window of three taps.

Two neighbouring results take four multiplications and not six, so a 3x3 convolution takes 16 for
36. Larger tiles would save more, but this one alone makes each result only from its own window,
so its rounding is in proportion to that window's data and weights. The data are added before they
are weighed, though: an infinity would become NaN, and a value would leak through a zero weight.
A call with infinite or huge data, or with a masked filter, therefore takes the plain kernel.

In a layer that `freeze` has lowered to bfloat16, the transformed operands are rounded again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold
from itertools import product
from math import prod

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    ONE,
    ZERO,
    Binder,
    Expr,
    Op,
    Reduction,
    Var,
    apply,
    axis,
    cast,
    const,
    maximum,
    minimum,
    reduce,
    select,
    substitute,
)
from lampwork.ir.expr.buffers import Buffer, Load, load, loads_among
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import Assign, If, Kernel, Program, Statement
from lampwork.loops.analysis.affine import axes_of, coefficient, typical_step
from lampwork.loops.analysis.cost import LINE_BYTES, binders, points
from lampwork.loops.cpu.machine import Machine
from lampwork.loops.cpu.packing import is_fixed
from lampwork.loops.cpu.slices import Slices
from lampwork.loops.kernels import (
    MOST_STORES,
    flatten,
    replace_kernels,
    replace_parts,
    substituted,
    temporary,
    unflatten,
)

# Above what networks compute, and below the usual marks for missing data, such as -9999.
_MOST_MAGNITUDE = 8192
# A channel that weighs one tap this much less than another is masking it.
_MOST_IMBALANCE = 256
# Cycles to transform an element and to pass it through the last-level cache; and to gather it.
_TRANSFORM, _GATHER = 2.0, 1.0
_HALF_TRANSFORM = 0.4  # Twice what ResNet's layers take in bfloat16 on Zen 5.
# A filter that is computed once still streams from memory, at this many cycles an element.
_STREAM = 0.5
# The transformed data and products of one slice stay in the last-level cache.
_SLICE_BYTES = 4 << 20
# Fewer tiles than this in a slice would not repay streaming the filters again.
_FEWEST_TILES = 96

Transform = Callable[..., Sequence[Expr]]


def _of_data(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a - c, b + c, c - b, b - d


def _of_filter(a: Expr, b: Expr, c: Expr) -> Sequence[Expr]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


def _of_products(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a + (b + c), (b - c) - d


def _transformed(box: Sequence[Expr], transform: Transform, side: int, dims: int) -> Sequence[Expr]:
    """Apply `transform` along each dim of a box that is listed in row-major order."""
    for _ in range(dims):
        lines = [transform(*box[start : start + side]) for start in range(0, len(box), side)]
        box = [x for column in zip(*lines, strict=True) for x in column]
    return box


@dataclass(frozen=True)
class _Convolution:
    kernel: Kernel
    total: Binder
    data: Load
    filter: Load
    taps: dict[Var, Var]  # For each axis of the kernel that the window slides along.

    @property
    def depth(self) -> list[Var]:
        rest = [a for a in self.total.axes if a not in self.taps.values()]
        return sorted(rest, key=lambda a: -typical_step(self.data.address, a))

    @property
    def channels(self) -> list[Var]:
        return [a for a in self.kernel.axes if a not in self.data.free]

    @property
    def positions(self) -> list[Var]:
        return [a for a in self.kernel.axes if a in self.data.free]

    @property
    def tile_counts(self) -> list[Expr]:
        return [(a.extent + 1) // 2 if a in self.taps else a.extent for a in self.positions]

    def box(self, side: int) -> list[tuple[int, ...]]:
        return list(product(range(side), repeat=len(self.taps)))


def filter_minimally(program: Program, machine: Machine) -> None:
    def filtered(kernel: Kernel) -> list[Statement]:
        found = _recognise(kernel)
        is_worthwhile = found is not None and _pays(found, machine)
        return _Rewriter(found).run() if found and is_worthwhile else [kernel]

    program.body = replace_kernels(program.body, filtered)


def _recognise(kernel: Kernel) -> _Convolution | None:
    if kernel.ordered or kernel.is_precomputed:
        return None
    found = binders(kernel.roots())
    if not found or any(not x.contracts or not x.dtype.is_floating for x in found):
        return None
    total = max(found, key=lambda x: points(x.axes))  # Any other joins the epilogue.
    if not total.free.issuperset(kernel.axes) or axes_of(total)[len(kernel.axes) :]:
        return None
    reads = loads_among(total.body.args)
    narrow = loads_among(x.args[0] for x in total.body.args if x.op is Op.CAST)
    if all(x.dtype is DType.BFLOAT16 for x in narrow) and any(x.buffer.is_lowered for x in narrow):
        reads = narrow
    if total.body.op is not Op.MUL or len(reads) < 2 or not total.is_whole:
        return None
    if any(coefficient(x.address, a) is None for x in reads for a in axes_of(x)):
        return None
    for data, filter in (reads, reads[::-1]):
        if any((a in data.free) == (a in filter.free) for a in kernel.axes):
            continue
        sliding = (a for a in kernel.axes if a in data.free and a.extent.low > 0)
        steps = {coefficient(data.address, a): a for a in sliding}
        three = [a for a in total.axes if a.extent is const(3) and a in filter.free]
        taps = {steps[step]: a for a in three if (step := coefficient(data.address, a)) in steps}
        if taps and 4 * len(kernel.stores) <= MOST_STORES:
            return _Convolution(kernel, total, data, filter, dict(list(taps.items())[-2:]))
    return None


def _pays(found: _Convolution, machine: Machine) -> bool:
    depth, channels = points(found.depth), points(found.channels)
    tiles, planes = prod(map(hint, found.tile_counts)), len(found.box(4))
    if not found.depth or not found.channels:
        return False
    is_strided = typical_step(found.data.address, found.depth[-1]) != 1
    operand = found.data if machine.multiplies_bfloat16 else found.total
    rate = 2 * machine.vector_bytes / operand.dtype.itemsize
    plain = points(found.kernel.axes) * points(found.total.axes) / rate
    is_half = found.data.dtype.is_half
    transform, stream = (_HALF_TRANSFORM, _STREAM / 2) if is_half else (_TRANSFORM, _STREAM)
    weighing = stream if is_fixed(found.filter) else _TRANSFORM + _GATHER
    cycles = depth * channels * (tiles / rate + weighing)
    cycles += tiles * ((depth + channels) * transform + depth * _GATHER * is_strided)
    return planes * cycles < plain


class _Rewriter:
    def __init__(self, found: _Convolution) -> None:
        self.found = found
        self.is_fixed = is_fixed(found.filter)
        self.planes, self.dims = len(found.box(4)), len(found.taps)
        self.k, self.depth = flatten(found.depth)
        self.c, self.channels = flatten(found.channels)

    def run(self) -> list[Statement]:
        found, block = self.found, list[Statement]()
        # The positions run on over their taps, so that each element is looked at once.
        wider: dict[Var, Expr] = {a: axis(a.extent + 2) for a in found.taps}
        data = self.wide(substitute(found.data, wider | dict.fromkeys(found.taps.values(), ZERO)))
        taps, c = self.filter_taps(), self.c
        weights = [reduce(Reduction.SUM, abs(tap), [self.k]) for tap in taps]
        least, most = (fold(pick, weights) for pick in (minimum, maximum))
        is_even = (most <= least * _MOST_IMBALANCE) & (most < _MOST_MAGNITUDE**2)
        verdicts = self.write(block, [c], c.extent, [(c, is_even)], self.is_fixed)
        flag, cells = Var("suits", BOOL), []
        for holds, once in (
            (abs(data) < _MOST_MAGNITUDE, False),
            (load(verdicts, c), self.is_fixed),
        ):
            own = {a: axis(a.extent, "k") for a in axes_of(holds)}
            verdict = reduce(Reduction.MIN, substitute(holds, own), own.values())
            cells.append(load(self.write(block, (), ONE, [(ZERO, verdict)], once), ZERO))
        block.append(Assign([flag], [cells[0] & cells[1]]))
        return [*block, If(~flag, self.plain(), self.minimal())]

    def filter_taps(self) -> list[Expr]:
        flat, box = self.depth | self.channels, self.found.box(3)
        filter = self.wide(self.found.filter)
        return [substitute(filter, flat | self.at_taps(offsets)) for offsets in box]

    def wide(self, x: Expr) -> Expr:
        return cast(x, self.found.total.dtype)

    def narrow(self, values: Sequence[Expr]) -> Sequence[Expr]:
        dtype = self.found.data.dtype
        return [cast(apply(Op.FLUSHABLE, x), dtype) for x in values] if dtype.is_half else values

    def write(
        self,
        block: list[Statement],
        axes: Sequence[Var],
        size: Expr,
        elements: Sequence[tuple[Expr, Expr]],
        once: bool = False,
    ) -> Buffer:
        """Add a temporary to `block`, with a kernel that stores these values at these addresses."""
        why = "it is a step of a convolution by Winograd's method"
        buffer, statements = temporary(axes, size, elements, self.found.kernel, why, once)
        block += statements
        return buffer

    def plain(self) -> list[Statement]:
        found, block = self.found, list[Statement]()
        kernel = substituted(found.kernel, found.kernel.axes, {})
        if self.is_fixed:
            # A copy is packed when this runs. The weight itself would be packed for good.
            source, place = found.filter.buffer, axis(found.filter.buffer.size)
            copy = self.write(block, [place], source.size, [(place, load(source, place))])
            replace_parts(kernel, {found.filter: load(copy, found.filter.address)})
        return [*block, kernel]

    def minimal(self) -> list[Statement]:
        found, block, k, c = self.found, list[Statement](), self.k, self.c
        size = k.extent * c.extent
        values = self.narrow(_transformed(self.filter_taps(), _of_filter, 3, self.dims))
        elements = [(plane * size + k * c.extent + c, x) for plane, x in enumerate(values)]
        filters = self.write(block, (k, c), size * self.planes, elements, self.is_fixed)
        tile_bytes = self.planes * points((k,)) + self.planes * points((c,))
        tile_bytes *= found.total.dtype.itemsize
        tiles = prod(found.tile_counts, start=ONE)
        slices = Slices.of(tiles, max(_SLICE_BYTES // tile_bytes, _FEWEST_TILES))
        return [*block, *slices.loop(self.slice(slices, filters))]

    def at_taps(self, offsets: Sequence[int]) -> dict[Var, Expr]:
        return dict(zip(self.found.taps.values(), map(const, offsets), strict=True))

    def slice(self, slices: Slices, filters: Buffer) -> list[Statement]:
        found, block, k, c = self.found, list[Statement](), self.k, self.c
        tile, plane = axis(slices.count), axis(self.planes)
        indices = unflatten(slices.start + tile, found.tile_counts)
        corner = {
            a: x * 2 if a in found.taps else x
            for a, x in zip(found.positions, indices, strict=True)
        }

        def point(offsets: Sequence[int], beyond: int) -> dict[Var, Expr]:
            """An odd extent cuts its last tile short, which then repeats what it does have."""
            moved = zip(found.taps, offsets, strict=True)
            return corner | {a: minimum(corner[a] + n, a.extent - 1 + beyond) for a, n in moved}

        def place(plane: Expr | int, last: Var) -> Expr:
            return plane * self.plane_size(slices, last) + tile * last.extent + last

        first = substitute(self.wide(found.data), self.depth | self.at_taps([0] * self.dims))
        window = [substitute(first, point(offsets, 2)) for offsets in found.box(4)]
        values = self.narrow(_transformed(window, _of_data, 4, self.dims))
        elements = [(place(n, k), x) for n, x in enumerate(values)]
        data = self.write(block, (tile, k), self.plane_size(slices, k) * self.planes, elements)
        weight = load(filters, (plane * k.extent + k) * c.extent + c)
        term = self.wide(load(data, place(plane, k))) * self.wide(weight)
        size, total = self.plane_size(slices, c) * self.planes, reduce(Reduction.DOT, term, [k])
        products = self.write(block, (plane, tile, c), size, [(place(plane, c), total)])
        parts = [load(products, place(n, c)) for n in range(self.planes)]
        sums = dict(zip(found.box(2), _transformed(parts, _of_products, 4, self.dims), strict=True))
        for dim, a in enumerate(found.taps):
            for offsets in (x for x in found.box(2) if x[dim]):
                before = sums[*offsets[:dim], 0, *offsets[dim + 1 :]]
                sums[offsets] = select(corner[a] + 1 < a.extent, sums[offsets], before)
        kernel, name, stores = replace(found.kernel), Var("total", total.dtype), []
        replace_parts(kernel, {found.total: name})
        for offsets, x in sums.items():
            stores += substituted(kernel, (), point(offsets, 0) | self.channels | {name: x}).stores
        return [*block, replace(kernel, axes=(tile, c), stores=stores)]

    def plane_size(self, slices: Slices, last: Var) -> Expr:
        """A spare line keeps the planes from falling on the same sets of the cache."""
        return last.extent * slices.length + LINE_BYTES // self.found.total.dtype.itemsize
