"""Brings a fused kernel to its fewest and longest loops, before it is scheduled."""

from __future__ import annotations

from collections.abc import Container, Sequence

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    COMPARISONS,
    FALSE,
    INDEX,
    Binder,
    Expr,
    Op,
    Reduce,
    Reduction,
    Var,
    axis,
    cast,
    const,
    minimum,
    post_order,
    rebuild,
    reduce,
    rewrite,
    substitute,
    substitute_all,
)
from lampwork.ir.expr.buffers import Load, load, loads_among, loads_in
from lampwork.ir.loops.program import TINY, Kernel, Program
from lampwork.loops.analysis.affine import (
    axes_of,
    coefficient,
    constant_step,
    delinearise,
    merge_axes,
    typical_step,
    within,
)
from lampwork.loops.analysis.assumptions import assume
from lampwork.loops.analysis.cost import (
    TASK_WORK,
    binders,
    is_tiny,
    operation_cost,
    points,
    straight_cost,
)
from lampwork.loops.kernels import MOST_STORES, replace_kernels, substituted, unroll

# The lanes of a masked tail count on past the end, and must fit as well.
MOST_NARROW_POSITION = 2**31 - 64
_MOST_UNROLLED_COST = 1500
_CROWDED_PITCH, _CACHED_BYTES = 2048, 16 << 20
_FEWEST_COLUMNS = 64  # Two steps of the widest vectors.
_REROLLED = (Reduction.SUM, Reduction.PROD, Reduction.MAX, Reduction.MIN)

Axes = tuple[Var, ...]


def simplify(program: Program) -> None:
    program.body = replace_kernels(program.body, lambda kernel: [_simplified(kernel)])


def _simplified(kernel: Kernel) -> Kernel:
    kernel.stores = kernel.with_roots(rewrite(kernel.roots(), lambda x: _clamped(_rerolled(x))))
    _bound_positions(kernel)
    merge_reduction_axes(kernel)
    if kernel.ordered:
        _reread_written(kernel)
        _scatter_by_columns(kernel)
        return kernel
    while True:
        kernel = substituted(kernel, *merge_axes(kernel.axes, kernel.roots()))
        tiny = (a for a in reversed(kernel.axes) if is_tiny(a) and _pays_to_unroll(kernel, a))
        if (variable := next(tiny, None)) is None:
            kernel.stores = kernel.with_roots(rewrite(kernel.roots(), _narrowed))
            return kernel
        (kernel,) = unroll(kernel, variable)


def _bound_positions(kernel: Kernel) -> None:
    """Guard that the position of an extreme fits in 32 bits, which doubles its lanes."""
    bounded: dict[Var, Var] = {}
    for x in binders(kernel.roots()):
        along = x.axes[0]
        is_open = along.high >= MOST_NARROW_POSITION and along not in bounded
        finds_position = isinstance(x, Reduce) and x.kind.finds_position
        if finds_position and is_open and assume(along.extent < MOST_NARROW_POSITION):
            bounded[along] = narrow = axis(MOST_NARROW_POSITION, "k")
            narrow.extent = along.extent

    def renamed(x: Expr) -> Expr:
        if not isinstance(x, Reduce) or bounded.keys().isdisjoint(x.axes):
            return x
        axes = [bounded.get(variable, variable) for variable in x.axes]
        own = {variable: bounded[variable] for variable in x.axes if variable in bounded}
        return reduce(x.kind, substitute(x.body, own), axes, x.extents)

    if bounded:
        kernel.stores = kernel.with_roots(rewrite(kernel.roots(), renamed))


def _clamped(x: Expr) -> Expr:
    """Show that an index is clamped to a symbolic size, so that the checks on it fall away."""
    if x.op is Op.CAST and x.dtype is INDEX and x.args[0].op is Op.MIN:
        sides = x.args[0].args
        if any(side.op is Op.CAST and side.args[0].dtype is INDEX for side in sides):
            return minimum(*(cast(side, INDEX) for side in sides))
    is_capped = x.op is Op.LE and x.args[1].op is Op.MIN and x.args[1].dtype is INDEX
    return FALSE if is_capped and any((x.args[0] <= y) is FALSE for y in x.args[1].args) else x


def _rerolled(x: Expr) -> Expr:
    """A reduction whose unrolled tiny dim runs on from its last axis, as one over both."""
    if not isinstance(x, Reduce) or x.kind not in _REROLLED or x.args[-1] is not x.axes[-1].extent:
        return x
    first, later, (*outer, last) = x.body, list[Expr](), x.axes
    while first.op is x.kind.combines and len(later) < TINY - 1:
        later.insert(0, first.args[1])
        first, copies = first.args[0], len(later) + 1
        whole = axis(last.extent * copies, "k")
        body = _finer(first, last, copies, whole)
        steps = [substitute(body, {whole: last * copies + n}) for n in range(copies)]
        if last not in body.free and steps == [first, *later]:
            return reduce(x.kind, body, (*outer, whole), (*x.extents[:-1], whole.extent))
    return x


def _finer(x: Expr, coarse: Var, times: int, fine: Var) -> Expr:
    """`x` with `fine` in its addresses for `coarse * times`."""

    def refine(part: Expr) -> Expr:
        step = constant_step(part.args[0], coarse) if isinstance(part, Load) else None
        if not step or step % times:
            return part
        return rebuild(part, (part.args[0] - step * coarse + step // times * fine, *part.args[1:]))

    return rewrite([x], refine)[0]


def _narrowed(x: Expr) -> Expr:
    """Compare positions, or make floats of them, in 32 bits: twice the lanes, and on AVX2 the only
    conversion that there is."""
    converts = x.op is Op.CAST and x.dtype.is_floating
    if not (converts or x.op in COMPARISONS) or x.args[0].dtype not in (INDEX, DType.INT64):
        return x
    indices = [as_index(arg) for arg in x.args]
    if not axes_of(x) or not all(
        index is not None and within(index + 2**31, const(2**32)) for index in indices
    ):
        return x
    return rebuild(x, tuple(cast(index, DType.INT32) for index in indices if index is not None))


def as_index(x: Expr) -> Expr | None:
    """The position that an int64 was made from, if it was."""
    if x.dtype is INDEX or x.is_const or (x.op is Op.CAST and x.args[0].dtype is INDEX):
        return cast(x, INDEX)
    return None


def _reread_written(kernel: Kernel) -> None:
    written = {store.buffer for store in kernel.stores}

    def reread(x: Expr) -> Expr:
        if isinstance(x, Load) and x.buffer in written:
            return load(x.buffer, x.address, *kernel.ordered)
        return x

    kernel.stores = kernel.with_roots(rewrite(kernel.roots(), reread))


def _scatter_by_columns(kernel: Kernel) -> None:
    """Where data picks a row for each element of a large matrix, finish a few columns at a time.
    They stay in the cache, and threads can share them."""
    *outer, last = kernel.axes
    if last in kernel.ordered or kernel.ordered != tuple(outer[-1:]):
        return
    if points(kernel.axes[-2:]) < TASK_WORK or points([last]) < _FEWEST_COLUMNS:
        return
    store, *others = kernel.stores
    reads = (x for x in loads_in(*kernel.roots()) if x.buffer is store.buffer)
    if others or coefficient(store.address, last) is not None:
        return
    # Rows that lie a large power of two apart compete for a few sets of the cache.
    pitch = points([last]) * store.buffer.dtype.itemsize
    if pitch % _CROWDED_PITCH == 0 and pitch * points(outer[-1:]) < _CACHED_BYTES:
        return
    indices = delinearise(store.address, store.buffer.shape, store.buffer.strides) or []
    if last in indices and all(x.address is store.address for x in reads):  # Columns are apart.
        kernel.axes = (*outer[:-1], last, outer[-1])


def _pays_to_unroll(kernel: Kernel, variable: Var) -> bool:
    copies, last = variable.extent.integer, kernel.axes[-1]
    too_big = straight_cost(kernel.roots()) * copies > _MOST_UNROLLED_COST
    if too_big or len(kernel.stores) * copies > MOST_STORES:
        return False
    if variable is last:
        return len(kernel.axes) > 1
    # An outer one only if its steps share work, which fusion has counted on.
    shared = [x for x in post_order(kernel.roots()) if variable not in x.free and x.free]
    if any(store.buffer.is_kept for store in kernel.stores) and not binders(kernel.roots()):
        return any(last in x.free and operation_cost(x) for x in shared)
    return any(isinstance(x, Binder) or (last in x.free and operation_cost(x) > 1) for x in shared)


def merge_reduction_axes(
    kernel: Kernel, extra: Sequence[Load] = (), only: Container[Axes] | None = None
) -> list[Load]:
    """Put each reduction's axes in the order of memory, and merge those that run on.

    Returns `extra`, which are loads made inside the reductions, over the new axes.
    """
    groups: dict[Axes, list[Expr]] = {}
    for x in binders(kernel.roots()):
        if len(x.axes) > 1 and x.is_whole and (only is None or x.axes in only):
            groups.setdefault(x.axes, []).append(x.body)
    plans = {
        axes: merge_axes(axes if only else _in_memory_order(axes, bodies, kernel), bodies)
        for axes, bodies in groups.items()
    }

    def merged(x: Expr) -> Expr:
        if not isinstance(x, Reduce) or x.axes not in plans:
            return x
        axes, values = plans[x.axes]
        return reduce(x.kind, substitute(x.body, values), axes)

    if plans:
        kernel.stores = kernel.with_roots(rewrite(kernel.roots(), merged))
    renamed = {k: v for _, values in plans.values() for k, v in values.items()}
    return loads_among(substitute_all(extra, renamed))


def _in_memory_order(axes: Axes, bodies: Sequence[Expr], kernel: Kernel) -> Sequence[Var]:
    """An operand that changes along the kernel's last axis can be packed to suit the other."""
    reads = [x for x in loads_in(*bodies) if all(typical_step(x.address, a) for a in axes)]
    read = min(reads, key=lambda x: not x.free.isdisjoint(kernel.axes[-1:]), default=None)
    return axes if read is None else sorted(axes, key=lambda a: -typical_step(read.address, a))
