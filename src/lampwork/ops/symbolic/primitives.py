"""The few ways in which a definition can make or change a tensor. All else is built on these."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce as fold
from math import prod
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    ONE,
    ZERO,
    Binder,
    Expr,
    Op,
    Operand,
    Reduction,
    Var,
    apply,
    as_expr,
    axis,
    cast,
    conjugate,
    const,
    neutral,
    part_of,
    post_order,
    reduce,
    running,
    select,
)
from lampwork.ir.expr.buffers import Buffer, Origin, load, loads_in
from lampwork.ir.hints import TYPICAL_SIZE
from lampwork.ir.loops.program import TINY, Assign, Define, Piece, Sort, Update, While
from lampwork.ops.symbolic.emission import check, current, emit, require
from lampwork.ops.symbolic.layout import Order, Sizes, dense_strides, row_major, stride_order
from lampwork.ops.symbolic.scalars import MAX_SIZE, Scalar, Size, Sym, wrap
from lampwork.ops.symbolic.tensor import Tensor, replaced

Element = Callable[..., Expr]


def _axes(extents: Sizes, name: str = "i") -> tuple[tuple[Var, ...], list[Expr]]:
    """An axis for each extent, and the index that each stands for."""
    axes = tuple(axis(extent, name) for extent in extents)
    return axes, [ZERO if variable.extent is ONE else variable for variable in axes]


def _piece(shape: Sizes, element: Element) -> Piece:
    axes, indices = _axes(shape)
    body = element(*indices)
    return Piece(axes, cast(body, DType.INT64) if body.dtype is INDEX else body)


def _define(
    shape: Sizes, dtype: DType, order: Order | None, pieces: list[Piece], dim: int = 0
) -> Tensor:
    require(dtype.is_held, f"{dtype} has no native form")
    sizes, strides = tuple(map(as_expr, shape)), tuple(map(as_expr, dense_strides(shape, order)))
    buffer = Buffer.holding(Origin.TEMPORARY, dtype, sizes, strides)
    define = Define(buffer, pieces, dim, current().source)
    if dtype.is_complex:
        parts = [axis(2) for _ in pieces]
        define.pieces = [
            Piece((*piece.axes, part), part_of(piece.body, part))
            for piece, part in zip(pieces, parts, strict=True)
        ]
        # Where nobody can tell, the parts lie apart, so that vectors need no shuffles.
        if ZERO not in sizes:
            define.preferred = (len(shape), *(order or row_major(len(shape))))
    if current().has_lowered_layers:
        bodies = [piece.body for piece in pieces]
        follows = any(read.buffer.is_lowered for read in loads_in(*bodies))
        multiplies = any(isinstance(x, Binder) and x.contracts for x in post_order(bodies))
        buffer.is_lowered = follows and not multiplies
    emit(define)
    return Tensor.of(buffer)


def compute(shape: Sizes, element: Element, order: Order | None = None) -> Tensor:
    """A new tensor holding `element(*indices)`, laid out in `order`. No size may be negative."""
    piece = _piece(shape, element)
    return _define(shape, piece.body.dtype, order, [piece])


def prefer_layout(x: Tensor, order: Order) -> Tensor:
    """Ask that `x`, just computed, lie in memory in this order if nobody can tell."""
    define = current().block[-1]
    assert isinstance(define, Define) and define.buffer is x.buffer
    define.preferred = order
    return x


def kept(x: Tensor) -> Tensor:
    """Ask that `x` be written to memory, with its tiny dims unrolled, rather than fused."""
    x.buffer.is_kept = True
    return x


def blank(shape: Sizes, dtype: DType, order: Order | None = None) -> Tensor:
    """A new tensor, each element of which must be written before anything reads it."""
    return _define(shape, dtype, order, [])


def concatenate(parts: Sequence[Tensor], dim: int, order: Order | None = None) -> Tensor:
    """The parts end to end. They have one dtype, and agree on every other dim."""
    first = parts[0]
    shapes = [replaced(first.shape, dim, part.shape[dim]) for part in parts]
    pieces = [_piece(shape, part.at) for shape, part in zip(shapes, parts, strict=True)]
    length = sum(part.shape[dim] for part in parts)
    return _define(replaced(first.shape, dim, length), first.dtype, order, pieces, dim)


def reduce_over(kind: Reduction, extents: Sizes, element: Element) -> Expr:
    """Combine `element(*indices)` over a box.

    Put the extent that runs along memory last. Long float sums are made accurate further on.
    """
    if kind.finds_position:
        axes, _ = _axes(extents, "k")
        return reduce(kind, element(*axes), axes)
    tiny = [isinstance(extent, int) and 0 < extent <= TINY for extent in extents]
    copies = prod(extent for extent, unroll in zip(extents, tiny, strict=True) if unroll)
    # A register tile is unrolled enough as it is.
    is_tiled = kind is Reduction.DOT and not all(tiny)
    # A derivative needs to see the reduction, and unrolls its own.
    if copies > TINY**2 or is_tiled or current().substitutes is not None:
        tiny = [isinstance(extent, int) and extent == 1 for extent in extents]
    choices: list[list[Expr]] = [
        [const(k) for k in range(extent)] if unroll else [axis(extent, "k")]
        for extent, unroll in zip(extents, tiny, strict=True)
    ]
    axes = tuple(choice[0] for choice in choices if isinstance(choice[0], Var))
    terms = [element(*indices) for indices in itertools.product(*choices)]
    op = kind.combines
    if op is Op.ADD and not axes:
        terms.insert(0, neutral(op, terms[0].dtype))  # A sum of negative zeros is positive.
    body = fold(lambda a, b: apply(op, a, b), terms)
    return reduce(kind, body, axes) if axes else body


def store(target: Tensor, value: Tensor) -> None:
    """Overwrite `target`, which must not overlap itself, with `value` of its shape and dtype."""
    value = compute(target.shape, value.at, stride_order(target.strides))
    update(target, target.shape, lambda *indices: (indices, value.at(*indices)))


def update(
    target: Tensor,
    extents: Sizes,
    step: Callable[..., tuple[Sequence[Operand], Expr]],
    ordered: Sequence[int] = (),
) -> None:
    """For each point of a box, `step(*point)` says which element of `target` gets what value.

    The dims of the box listed in `ordered` are visited in order, so points that differ along them
    may write the same element, or read one that an earlier point wrote, as a scatter or a scan
    does. Apart from that, nothing that `step` reads may overlap `target`: copy it first.
    """
    axes, point = _axes(extents)
    indices, value = step(*point)
    in_order = tuple(axes[dim] for dim in ordered)
    value = cast(value, target.dtype)
    if target.is_paired:
        part = axis(2)
        value = part_of(conjugate(value) if target.is_conjugate else value, part)
        target, axes, indices = target.pairs, (*axes, part), (*indices, part)
    emit(Update(target.buffer, axes, target.address(*indices), value, in_order, current().source))


def cumulative(op: Op, shape: Sizes, dim: int, element: Element, dtype: DType) -> Tensor:
    """Each `element(*indices)` combined with those before it along `dim`, by add, mul, min or max.
    The total is kept in the element's own type."""
    result = blank(shape, dtype)

    def step(*point: Expr) -> tuple[Sequence[Expr], Expr]:
        indices = (*point[:dim], *point[-1:], *point[dim:-1])
        return indices, running(op, element(*indices), point[-1] if point else ZERO)

    update(result, (*replaced(shape, dim), *shape[dim : dim + 1]), step, [-1] if shape else [])
    return result


def read_scalar(value: Expr) -> Any:
    """An expression over tensor elements, as a Python number."""
    cell = compute((), lambda: value)
    word = wrap(load(cell.buffer, ZERO)).expr
    variable = Var("item", word.dtype, TYPICAL_SIZE if word.dtype is INDEX else 0)
    emit(Assign([variable], [word]))
    return Sym(variable)


def read_size(value: Expr) -> Size:
    """Like `read_scalar`, for a count of elements."""
    variable = Var("count", hint=TYPICAL_SIZE, bounds=(0, MAX_SIZE))
    emit(Assign([variable], [read_scalar(value).expr]))
    return Sym(variable)


def check_each(
    extents: Sizes, holds: Element, error: type[BaseException], template: str, *arguments: Any
) -> None:
    """Raise `error` unless `holds(*indices)` throughout a box."""
    everywhere = reduce_over(Reduction.MIN, extents, holds)
    verdict = everywhere if everywhere.is_const else read_scalar(cast(everywhere, BOOL))
    check(verdict, error, template, *arguments)


def sorted_order(keys: Tensor, count: Size | None = None) -> Tensor:
    """The stable ascending order of int64 `keys` along their last dim, or its first `count`."""
    keys = compute(keys.shape, keys.at)
    *leading, length = keys.shape
    order = blank((*leading, length if count is None else count), DType.INT64)
    first = None if count is None else as_expr(count)
    emit(
        Sort(
            order.buffer,
            keys.buffer,
            as_expr(prod(leading)),
            as_expr(length),
            first,
            current().source,
        )
    )
    return order


def accumulate(count: Size, step: Callable[[Size, Size], Scalar]) -> Size:
    """A run-time loop, `total = step(i, total)` for `i in range(count)`, over a size from zero.

    Tensors made by `step` do not outlive it.
    """
    counter, total, index, so_far = (
        Var(name, hint=TYPICAL_SIZE, bounds=(0, MAX_SIZE)) for name in ("n", "total") * 2
    )
    emit(Assign([counter, total], [ZERO, ZERO]))
    with current().nested(index < count) as body:
        # Work may be moved to the end of the body, so what it reads must not change there.
        emit(Assign([index, so_far], [counter, total]))
        following = as_expr(step(Sym(index), Sym(so_far)))
        emit(Assign([counter, total], [index + 1, following]))
    emit(While(counter < count, body))
    return Sym(total)


def repeat_until(most: int, step: Callable[[], Expr]) -> None:
    """Run `step` until the verdict that it gives is true, but at most so many times."""
    counter, index = (Var("n", hint=most, bounds=(0, most)) for _ in range(2))
    emit(Assign([counter], [ZERO]))
    with current().nested(index < most) as body:
        emit(Assign([index], [counter]))
        is_over = as_expr(read_scalar(step()), BOOL)
        emit(Assign([counter], [select(is_over, most, index + 1)]))
    emit(While(counter < most, body))
