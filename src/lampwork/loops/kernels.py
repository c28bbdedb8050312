"""Building kernels from statements, and cutting one into parts along an axis."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import ceil, prod

from lampwork.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Var,
    axis,
    const,
    maximum,
    minimum,
    post_order,
    rebuild,
    substitute_all,
    sum_of_products,
)
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import (
    TINY,
    Define,
    Kernel,
    Statement,
    Store,
    Update,
    While,
    nested_blocks,
)
from lampwork.loops.analysis.affine import coefficient, memory_order

MOST_STORES = 32


def replace_kernels(
    block: list[Statement], replacement: Callable[[Kernel], list[Statement]]
) -> list[Statement]:
    """The block with each kernel replaced, in nested blocks too."""
    result: list[Statement] = []
    for statement in block:
        for nested in nested_blocks(statement):
            nested[:] = replace_kernels(nested, replacement)
        result += replacement(statement) if isinstance(statement, Kernel) else [statement]
    return result


def precede_loops(
    block: list[Statement], prelude: Callable[[While, list[Statement]], list[Statement]]
) -> list[Statement]:
    """The block with more statements ahead of each loop, inner loops first. `prelude` is given the
    loop, which it may change, and what comes before it in its block."""
    result: list[Statement] = []
    for statement in block:
        for nested in nested_blocks(statement):
            nested[:] = precede_loops(nested, prelude)
        if isinstance(statement, While):
            result += prelude(statement, result)
        result.append(statement)
    return result


def substituted(kernel: Kernel, axes: Iterable[Var], values: dict[Var, Expr]) -> Kernel:
    """The same stores over other axes."""
    stores = kernel.with_roots(substitute_all(kernel.roots(), values)) if values else kernel.stores
    schedule = kernel.schedule and kernel.schedule.copy()
    return replace(
        kernel, axes=tuple(axes), stores=[*stores], sources=[*kernel.sources], schedule=schedule
    )


def replace_parts(kernel: Kernel, parts: Mapping[Expr, Expr]) -> None:
    """Replace subexpressions, the outermost first, and not again inside their replacements."""
    new = dict(parts)
    for x in post_order(kernel.roots(), lambda x: () if x in parts else x.args):
        if x not in parts:
            new[x] = rebuild(x, tuple(new[arg] for arg in x.args))
    kernel.stores = kernel.with_roots([new[x] for x in kernel.roots()])


def blocks(count: Expr, per_block: int) -> tuple[list[Var], list[Var], Expr]:
    """Cut `count` steps into blocks: the axis of blocks, that inside one, and the step's number.
    An axis that would have one step is left out."""
    if count is ONE:
        return [], [], ZERO
    if per_block == 1 or count.high <= per_block:
        whole = axis(count)
        return ([whole], [], whole) if per_block == 1 else ([], [whole], whole)
    if count.is_const:
        per_block = ceil(count.integer / ceil(count.integer / per_block))
    block = axis((count + per_block - 1) // per_block, "block")
    inside = axis(maximum(minimum(count - block * per_block, per_block), 1))
    return [block], [inside], block * per_block + inside


def unflatten(index: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The point of a box that comes at this place in row-major order."""
    point = []
    for extent in reversed(extents[1:]):
        point.append(index % extent)
        index = index // extent
    return [index, *reversed(point)][: len(extents)]


def flatten(axes: Sequence[Var]) -> tuple[Var, dict[Var, Expr]]:
    """One axis that runs through all of these, and what to substitute for them."""
    sizes = [variable.extent for variable in axes]
    whole = axis(prod(sizes, start=ONE))
    return whole, dict(zip(axes, unflatten(whole, sizes), strict=True))


def temporary(
    axes: Sequence[Var],
    size: Expr,
    elements: Sequence[tuple[Expr, Expr]],
    reader: Kernel,
    why: str,
    once: bool,
) -> tuple[Buffer, list[Statement]]:
    """A buffer for `reader`, and the statements that store these values at these addresses."""
    buffer = Buffer(Origin.TEMPORARY, elements[0][1].dtype, (size,), (ONE,), is_precomputed=once)
    stores = [Store(buffer, *element) for element in elements]
    return buffer, [Define(buffer, []), Kernel(tuple(axes), stores, (), list(reader.sources), why)]


def without_unit_axes(kernel: Kernel) -> Kernel:
    units: dict[Var, Expr] = {a: ZERO for a in kernel.axes if a.extent is ONE}
    kernel = substituted(kernel, (a for a in kernel.axes if a not in units), units)
    kernel.ordered = tuple(a for a in kernel.ordered if a not in units)
    return kernel


def extents(kernel: Kernel) -> tuple[Expr, ...]:
    return tuple(variable.extent for variable in kernel.axes)


def aligned(kernel: Kernel, other: Kernel) -> Kernel:
    """`kernel` over the axes of another with the same extents."""
    pairs = zip(kernel.axes, other.axes, strict=True)
    return substituted(kernel, other.axes, {a: b for a, b in pairs if a is not b})


def _regroup(parts: Iterable[Kernel]) -> list[Kernel]:
    """Put parts that write different elements and have the same extents into one nest."""
    done: list[Kernel] = []
    growing: dict[tuple[Expr, ...], Kernel] = {}
    for part in map(without_unit_axes, parts):
        if ZERO in extents(part):
            continue
        first = growing.get(extents(part))
        if first is None or len(first.stores) + len(part.stores) > MOST_STORES:
            growing[extents(part)] = part
            done.append(part)
        else:
            first.stores += aligned(part, first).stores
    return done


def split(kernel: Kernel, variable: Var, cuts: Sequence[Expr]) -> list[Kernel]:
    """Cut an axis at these rising positions."""
    parts = []
    for start, stop in pairwise([ZERO, *cuts, variable.extent]):
        own = axis(stop - start)
        axes = (own if a is variable else a for a in kernel.axes)
        parts.append(substituted(kernel, axes, {variable: own + start}))
    return _regroup(parts)


def unroll(kernel: Kernel, variable: Var) -> list[Kernel]:
    return split(kernel, variable, [const(n) for n in range(1, variable.extent.integer)])


def piece_starts(define: Define) -> list[Expr]:
    lengths = (piece.axes[define.dim].extent for piece in define.pieces[:-1])
    return list(accumulate(lengths, initial=ZERO))


def kernels_of(statement: Define | Update) -> list[Kernel]:
    """Loop nests that do the statement's work, in the order of the memory that they write."""
    sources = [statement.source] if statement.source else []
    if isinstance(statement, Update):
        axes = statement.axes
        steps = {variable: coefficient(statement.address, variable) for variable in axes}
        sizes = {a: abs(hint(step)) for a, step in steps.items() if step is not None}
        if not statement.ordered and len(sizes) == len(axes):
            axes = tuple(sorted(axes, key=lambda variable: -sizes[variable]))
        store = Store(statement.buffer, statement.address, statement.value)
        return _regroup([Kernel(axes, [store], statement.ordered, sources)])
    order = memory_order(statement.shape, statement.strides)
    parts = []
    for piece, start in zip(statement.pieces, piece_starts(statement), strict=False):
        address = start * statement.strides[statement.dim] if piece.axes else ZERO
        address = sum_of_products(zip(piece.axes, statement.strides, strict=True), address)
        units = [a for dim, a in enumerate(piece.axes) if dim not in order]
        axes = (*units, *(piece.axes[dim] for dim in order))
        part = Kernel(axes, [Store(statement.buffer, address, piece.body)], (), sources)
        along = piece.axes[statement.dim] if len(statement.pieces) > 1 else None
        if (
            along is not None
            and along.extent.is_const
            and statement.shape[statement.dim].high <= TINY
        ):
            parts += unroll(part, along)
        else:
            parts.append(part)
    return _regroup(parts)
