"""The ways to compute a temporary where it is read: by element, by cached row, or by piece."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.expr import (
    Expr,
    Op,
    Reduce,
    Var,
    axis,
    post_order,
    reduce,
    rewrite,
    row,
    row_element,
    substitute,
)
from lampwork.ir.expr.buffers import Load, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import MOST_ROW_BYTES, Kernel
from lampwork.loops.analysis.affine import axes_of, coefficient, constant_step, memory_order
from lampwork.loops.analysis.assumptions import assume
from lampwork.loops.analysis.cost import TASK_WORK, is_tiny, points
from lampwork.loops.fusion.nest import MOST_OPERATIONS, Nest
from lampwork.loops.fusion.producers import Producer
from lampwork.loops.kernels import MOST_STORES, piece_starts, split, substituted, unroll

# Writing an element and reading it back costs about as much as this many operations.
ROUND_TRIP = 4
# Storing the result of a product this deep adds under 3% to its cost.
_DEEP_PRODUCT = 256


class Refusal(Exception):
    """Why a temporary is written to memory."""


def evaluations(producer: Producer, nests: Sequence[Nest]) -> int:
    """How often the producer's formula would run. Where data picks the element it counts for more,
    since every load in the formula becomes a gather."""
    total = 0
    for nest in nests:
        reads = nest.reads[producer.define.buffer]
        own = 0
        for read in reads:
            gathers = read.address.args and loads_in(read.address)
            own += nest.trips.evaluations(read.free) * (ROUND_TRIP if gathers else 1)
        total += min(own, _whole_records(producer, nest) or own)
    return total


def _whole_records(producer: Producer, nest: Nest) -> int | None:
    """If the reads differ only within the producer's tiny dims, as those of a cross product do,
    how many elements those dims hold in all. Once unrolled, the reads of one element are one."""
    define, reads = producer.define, nest.reads[producer.define.buffer]
    tiny = [is_tiny(variable) for variable in define.pieces[0].axes]
    if len(reads) < 2 or len(define.pieces) > 1 or producer.reductions or not any(tiny):
        return None
    records = set()
    for read in reads:
        if (indices := producer.indices(read.address)) is None or loads_in(read.address):
            return None
        fields = (index for index, is_field in zip(indices, tiny, strict=True) if is_field)
        if any(a not in nest.trips.tiny for index in fields for a in index.free):
            return None
        records.add(tuple(x for x, is_field in zip(indices, tiny, strict=True) if not is_field))
    if len(records) > 1:
        return None
    free = frozenset(variable for index in records.pop() for variable in index.free)
    return nest.trips.evaluations(free) * points(filter(is_tiny, define.pieces[0].axes))


def _in_product(nest: Nest, producer: Producer) -> bool:
    reads = nest.reads[producer.define.buffer]
    return nest.contracts and any(a not in nest.kernel.axes for x in reads for a in axes_of(x))


def worth_repeating(producer: Producer, nests: Sequence[Nest]) -> bool:
    count = evaluations(producer, nests)
    stored = producer.size * (producer.cost + ROUND_TRIP) + count
    if producer.reductions:
        # Two kernels might round a sum differently: the one that checks an index, and its user.
        return count <= producer.size and len({nest.position for nest in nests}) == 1
    is_pattern = producer.from_indices and producer.cost <= ROUND_TRIP + 1
    if (
        is_pattern
        and not producer.reductions
        and not any(_in_product(nest, producer) for nest in nests)
    ):
        return True
    # A few elements picked out of many, beside one pass over them all, is still about one pass.
    return count * producer.cost <= stored or count <= producer.size + producer.size // 16


def element(producer: Producer, read: Load, nest: Nest) -> Expr:
    if producer.reductions:
        axes = [variable for variable in nest.kernel.axes if not is_tiny(variable)]
        if any(variable not in nest.kernel.axes for variable in axes_of(read)):
            raise Refusal("it is a reduction that another reduction reads")
        if producer.contracts and loads_in(read.address):
            raise Refusal("it is a matrix product that is then indexed by data")
        if producer.contracts and any(coefficient(read.address, a) is None for a in axes):
            raise Refusal("it is a matrix product that is then read out of order")
        is_deep = any(points(x.axes) >= _DEEP_PRODUCT for x in producer.reductions)
        uses = max(len(nest.reads[producer.define.buffer]), len(nest.kernel.stores))
        is_unrolled = len(axes) > 1 and is_tiny(nest.kernel.axes[-1])
        if producer.contracts and is_deep and (uses > 2 or is_unrolled):
            raise Refusal("it is a deep product, which is tiled better on its own")
        if producer.contracts and not read.free.issuperset(axes):
            raise Refusal("it is a matrix product that is then broadcast")
        if (
            axes
            and read.free.isdisjoint(axes)
            and max(points(axes), producer.cost) > TASK_WORK // 8
        ):
            raise Refusal("every thread needs the whole of this reduction")
    element = producer.at_address(read.address)
    if element is None:
        raise Refusal("it is read through a view or an index that would need divisions")
    if producer.reductions and not producer.contracts and _runs_down_columns(element, nest):
        raise Refusal("it reduces columns, and the kernel that reads it goes along rows")
    return _sharing_loops(element, producer, nest)


def _runs_down_columns(element: Expr, nest: Nest) -> bool:
    """Whether a reduction wants its vectors on an outer axis of a large kernel."""
    axes = [variable for variable in nest.kernel.axes if not is_tiny(variable)]
    if len(axes) < 2 or axes[-1] in element.free or points(axes) < TASK_WORK:
        return False
    addresses = (x.address for x in loads_in(element) if not x.free <= element.free)
    return any(constant_step(x, variable) == 1 for x in addresses for variable in axes[:-1])


def _sharing_loops(element: Expr, producer: Producer, nest: Nest) -> Expr:
    if len(producer.reductions) != 1 or producer.reductions[0].contracts:
        return element
    own = producer.reductions[0].axes
    axes = nest.loops.setdefault((producer.depth, producer.reductions[0].extents), own)

    def rename(x: Expr) -> Expr:
        if not isinstance(x, Reduce) or x.axes != own:
            return x
        return reduce(
            x.kind, substitute(x.body, dict(zip(own, axes, strict=True))), axes, x.extents
        )

    return element if axes == own else rewrite([element], rename)[0]


def rows(producer: Producer, nest: Nest) -> dict[Load, Expr]:
    """Compute the producer's innermost dim into a cache, once for each row of the nest."""
    define = producer.define
    refusal = Refusal("it is read several times, and costs more to repeat than to store")
    order = memory_order(define.shape, define.strides)
    if not order or len(define.pieces) > 1 or producer.reductions or producer.contracts:
        raise refusal
    dim, piece = order[-1], define.pieces[0]
    along = piece.axes[dim]
    rows: dict[Expr, int] = {}
    plan = {}
    for read in nest.reads[define.buffer]:
        if (indices := producer.indices(read.address)) is None:
            raise refusal
        values: dict[Var, Expr] = dict(zip(piece.axes, indices, strict=True))
        position = values.pop(along)
        leading = frozenset(variable for x in values.values() for variable in axes_of(x))
        inner = [a for a in nest.kernel.axes[-1:] if a in leading]
        if not leading <= set(nest.kernel.axes) or (inner and len(nest.kernel.axes) > 1):
            raise refusal
        if not leading and max(nest.trips.of.values(), default=1) > TASK_WORK // 8:
            raise refusal
        body = substitute(piece.body, values)
        capacity = min(along.extent.high, MOST_ROW_BYTES // body.dtype.itemsize)
        cached = row(body, along, along.extent, capacity)
        rows[cached] = nest.trips.evaluations(leading) * hint(along.extent)
        plan[read] = row_element(cached, position)
    if is_tiny(along) or sum(rows.values()) > producer.size or nest.contracts:
        raise refusal
    if not assume(along.extent * define.buffer.dtype.itemsize * len(rows) <= MOST_ROW_BYTES):
        raise Refusal("its rows are too long to keep in the cache")
    return plan


def cut(producer: Producer, nest: Nest) -> list[Kernel] | None:
    """The parts of `nest` that one of its reads asks for; None if no read spans pieces."""
    define = producer.define
    refusal = Refusal("it is a concatenation, and the loop that reads it cannot be cut to match")

    def spanning() -> Expr | None:
        for read in nest.reads[define.buffer]:
            if (indices := producer.indices(read.address)) is None:
                raise refusal
            if producer.at(indices) is None:
                return indices[define.dim]
        return None

    if spanning() is None:
        return None
    kernel = nest.settle()
    if (index := spanning()) is None:
        return None
    moving = axes_of(index)
    if len(moving) != 1 or moving[0] not in kernel.axes or kernel.ordered:
        raise refusal
    (variable,) = moving
    if is_tiny(variable):
        copies = variable.extent.integer
        if len(kernel.stores) * copies > MOST_STORES or nest.operations * copies > MOST_OPERATIONS:
            raise refusal
        return unroll(kernel, variable)
    if nest.has_loops or constant_step(index, variable) != 1:
        raise refusal
    cuts = [start - (index - variable) for start in piece_starts(define)[1:]]
    cuts = [cut for cut in cuts if assume((cut >= 0) & (cut <= variable.extent))]
    cuts = [cut for cut in cuts if cut.high > 0 and cut is not variable.extent]
    if not cuts or 2 * len(kernel.stores) > MOST_STORES:
        raise refusal
    if not variable.extent.is_const and _are_even(cuts, variable.extent):
        # Parts that are known to be equally long share one loop, and so one pass over memory.
        even = axis(cuts[0] * (len(cuts) + 1))
        axes = (even if a is variable else a for a in kernel.axes)
        kernel, variable = substituted(kernel, axes, {variable: even}), even
        cuts = [cuts[0] * (n + 1) for n in range(len(cuts))]
    return split(kernel, variable, cuts)


def split_for_reshape(producer: Producer, nest: Nest) -> Kernel | None:
    """The nest with an outer axis as two, if a reshape has made it of two of the producer's."""
    define = producer.define
    unmet = (x for x in nest.reads[define.buffer] if producer.at_address(x.address) is None)
    if producer.contracts or nest.has_loops or nest.kernel.ordered or len(define.pieces) > 1:
        return None
    if (read := next(unmet, None)) is None:
        return None
    strides = [stride.integer for stride in define.strides if stride.is_const]
    axes = nest.kernel.axes
    for depth, variable in enumerate(axes[:-1]):
        step = constant_step(read.address, variable)
        if not (step and step > 0 and variable.extent.is_const):
            continue
        whole = variable.extent.integer
        for part in (stride // step for stride in strides if stride % step == 0):
            if 1 < part < whole and whole % part == 0:
                outer, inner = axis(whole // part), axis(part)
                values = {variable: outer * part + inner}
                if producer.at_address(substitute(read.address, values)) is not None:
                    axes = *axes[:depth], outer, inner, *axes[depth + 1 :]
                    return substituted(nest.settle(), axes, values)
    return None


def _are_even(cuts: Sequence[Expr], extent: Expr) -> bool:
    """Whether the cuts make equal parts by dividing a size, as `n // 2` does if `n` is even."""
    ends = [*cuts, extent]
    divides = any(x.op is Op.FLOORDIV for x in post_order(cuts))
    return divides and all(assume(end.eq(cuts[0] * (n + 1))) for n, end in enumerate(ends))
