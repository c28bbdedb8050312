"""Writing to the elements that an index tensor or a mask picks, in eager's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, Op, apply, cast, const, neutral
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families import views
from lampwork.ops.families.conversion import copy_
from lampwork.ops.families.gathering import check_index_type, check_index_within
from lampwork.ops.families.reshaping import at_least, copied_as
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.layout import is_dense, row_major
from lampwork.ops.symbolic.primitives import compute, store, update
from lampwork.ops.symbolic.scalars import Scalar, Size, choose, same
from lampwork.ops.symbolic.table import Definition, op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import element_of, equal_shapes, is_empty, without
from lampwork.ops.toolkit.elementwise import as_type, widened
from lampwork.ops.toolkit.mutation import check_apart, check_writable, clone, op_with_functional
from lampwork.ops.toolkit.positions import (
    checked_positions,
    position_at,
    reread,
    true_positions,
)
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to, shared_type, working_type

# The scalar operation of each reduction.
_REDUCTIONS = {"sum": Op.ADD, "mean": Op.ADD, "prod": Op.MUL, "amax": Op.MAX, "amin": Op.MIN}


def scatter_op(head: str) -> Callable[[Definition], Definition]:
    """Define `name_`, and derive `name`, which does the same to a contiguous copy."""
    name, _, parameters = head.partition("(")
    name, dot, overload = name.partition(".")

    def define(function: Definition) -> Definition:
        op(f"aten::{name}_{dot}{overload}(Tensor(a!) self, {parameters} -> Tensor(a!)")(function)
        op(f"aten::{name}{dot}{overload}(Tensor self, {parameters} -> Tensor")(
            lambda x, *others: function(compute(x.shape, x.at), *others)
        )
        return function

    return define


def _write(target: Tensor, dim: int, positions: Tensor, source: Tensor, how: Op | None) -> None:
    """The loop of every scatter: each of the checked `positions` gets the element of `source` at
    the same point, combined by the operation `how` with what is there."""
    source = compute(positions.shape, source.at)
    working = working_type(target.dtype)

    def step(*point: Expr) -> tuple[Sequence[Expr], Expr]:
        at, value = replaced(point, dim, position_at(positions, *point)), source.at(*point)
        if how is None:
            return at, value
        return at, apply(how, cast(reread(target, at, [point[dim]]), working), cast(value, working))

    update(target, positions.shape, step, (dim,))


def _like(positions: Tensor, value: Expr) -> Tensor:
    return compute(positions.shape, lambda *_: value)


def _write_wide(target: Tensor, dim: int, positions: Tensor, source: Tensor, how: Op) -> None:
    """Like `_write`, but a half type is rounded only once, as it is by eager's scatters."""
    totals = widened(target)
    _write(totals, dim, positions, source, how)
    if totals is not target:
        store(target, totals)


def _reduce(
    target: Tensor,
    dim: int,
    positions: Tensor,
    source: Tensor,
    kind: str,
    include_self: bool,
    write: Callable[..., None] = _write_wide,
) -> None:
    how = _REDUCTIONS[kind]
    require(kind != "mean" or target.dtype is not BOOL, "it has no native form for torch.bool")
    if not include_self:
        _write(target, dim, positions, _like(positions, neutral(how, target.dtype)), None)
    write(target, dim, positions, source, how)
    if kind == "mean":
        counts = compute(target.shape, lambda *_: const(include_self, target.dtype))
        write(counts, dim, positions, _like(positions, const(1, target.dtype)), Op.ADD)
        rounding = None if target.dtype.is_floating else "floor"
        store(target, target.div(counts.masked_fill(counts.eq(0), 1), rounding_mode=rounding))


def _scatter(
    target: Tensor, dim: Size, index: Tensor, source: Any, kind: str | None, include_self: bool
) -> Tensor:
    dim = wrap_dim(dim, target.rank)
    if isinstance(source, Tensor):
        shared_type(target, source)
    picks_none = decided(index.count == 0)
    tensors = [x for x in (target, source) if isinstance(x, Tensor)]
    ranks_agree = all(max(x.rank, 1) == max(index.rank, 1) for x in tensors)
    require(picks_none or ranks_agree, "its tensors differ in rank")
    check_apart(target, index, source)
    if picks_none:
        return target
    check_index_type(index)
    check_index_within(index, target, dim)
    if isinstance(source, Tensor):
        check_index_within(index, source)
    view = at_least(target, 1)
    positions = checked_positions(at_least(index, 1), view.shape[dim], RuntimeError)
    if not isinstance(source, Tensor):
        source = _like(positions, element_of(source, target.dtype))
    if kind is None:
        _write(view, dim, positions, at_least(source, 1), None)
    else:
        _reduce(view, dim, positions, at_least(source, 1), kind, include_self)
    return target


@scatter_op("scatter.src(int dim, Tensor index, Operand src, *, str? reduce=None)")
@scatter_op("scatter.value(int dim, Tensor index, Scalar value, *, str? reduce=None)")
def scatter_(
    target: Tensor, dim: Size, index: Tensor, source: Tensor | Scalar, how: Op | None
) -> Tensor:
    kinds = {None: None, "add": "sum", "multiply": "prod"}
    check(how in kinds, RuntimeError, "reduce must be 'add' or 'multiply', not {!r}", how)
    return _scatter(target, dim, index, source, kinds[how], True)


@derivatives.substitute("scatter")
def _scatter_substitute(*arguments: object) -> Any:
    require(arguments[-1] is None, "eager has no derivative for it with `reduce`")
    return NotImplemented


@scatter_op("scatter_add(int dim, Tensor index, Tensor src)")
def scatter_add_(target: Tensor, dim: Size, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(target, dim, index, source, "sum", True)


@scatter_op(
    "scatter_reduce.two(int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True)"
)
def scatter_reduce_(
    target: Tensor, dim: Size, index: Tensor, source: Tensor, kind: str, include_self: bool
) -> Tensor:
    kind = {"max": "amax", "min": "amin"}.get(kind, kind)
    check(kind in _REDUCTIONS, RuntimeError, "there is no reduction {!r}", kind)
    return _scatter(target, dim, index, source, kind, include_self)


@derivatives.pullback("scatter_reduce")
def _scatter_pullback(
    g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, index: Tensor, *rest: Any
) -> Any:
    source, kind, include_self = rest
    require(index.shape == source.shape, "its source is larger than its index")
    if kind in ("sum", "mean"):
        return NotImplemented

    def scattered(target: Tensor, values: Tensor) -> Any:
        return target.scatter_reduce(dim, index, values, kind, include_self=include_self)

    if kind == "prod":
        nonzero, is_zero = where(x.eq(0), 1, x), source.eq(0)
        own = g[0] * scattered(nonzero, source) / nonzero
        zeros = derivatives.zeros(x.shape, x.dtype).scatter_add(
            dim, index, as_type(is_zero, x.dtype)
        )
        is_sole = is_zero & zeros.gather(dim, index).eq(1)
        without = (g[0] * scattered(x, where(is_sole, 1, source))).gather(dim, index)
        parts = where(
            is_sole, without, (g[0] * y[0]).gather(dim, index) / where(is_zero, 1, source)
        )
    else:
        stays, wins = x.eq(y[0]), source.eq(y[0].gather(dim, index))
        share = g[0] / as_type(stays, x.dtype).scatter_add(dim, index, as_type(wins, x.dtype))
        own, parts = stays * share, wins * share.gather(dim, index)
    return {"self": own if include_self else own.scatter(dim, index, 0), "src": parts}


def _slices(
    target: Tensor,
    dim: int,
    index: Tensor,
    error: type[Exception],
    from_end: bool = False,
    unused: object = False,
) -> Tensor:
    """Checked positions along `dim`, repeated along every other dim of `target`."""
    check(index.rank <= 1, IndexError, "the index must have 1 dim, not {}", index.rank)
    shape = replaced(target.shape, dim, index.count)
    positions = checked_positions(at_least(index, 1), target.shape[dim], error, from_end, unused)
    return positions.restride(shape, replaced([0] * len(shape), dim, 1))


def _slices_to_set(target: Tensor, dim: int, index: Tensor, from_end: bool = False) -> Tensor:
    """Eager does not look at an index of `index_fill` or `index_copy` that picks no elements."""
    unused = _check_settable(target, dim, index)
    return _slices(target, dim, index, IndexError, from_end, unused)


def _check_settable(target: Tensor, dim: int, index: Tensor) -> Any:
    """Returns whether the index picks no elements."""
    unused = is_empty(replaced(target.shape, dim, index.count))
    check(unused | (target.shape[dim] > 0), RuntimeError, "an empty dim cannot be indexed")
    return unused


def _check_slices(target: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    shared_type(target, source)
    require(source.rank == target.rank, "its source has another rank")
    message = "a source of shape {} does not suit {} indices along dim {} of a tensor of shape {}"
    details = (list(source.shape), index.count, dim, list(target.shape))
    fits = equal_shapes(without(source.shape, dim), without(target.shape, dim))
    check(fits, RuntimeError, message, *details)
    check_apart(target, index, source)


def _index_reduce(
    target: Tensor,
    dim: Size,
    index: Tensor,
    source: Tensor,
    kind: str,
    include_self: bool,
    scatters: bool = False,
) -> Tensor:
    """Where eager hands the work to `scatter_add`, it has that operator's error and rounding."""
    error, write = (RuntimeError, _write_wide) if scatters else (IndexError, _write)
    dim = wrap_dim(dim, target.rank)
    check_index_type(index)
    _check_slices(target, dim, index, source)
    mismatch = RuntimeError if source.rank else IndexError
    view, source = at_least(target, 1), at_least(source, 1)
    message = "{} indices do not suit a source of shape {}"
    check(source.shape[dim] == index.count, mismatch, message, index.count, list(source.shape))
    if kind == "sum" and view.rank > 1:
        # Eager adds nothing to an empty matrix, whatever the index holds.
        if adds_nothing := decided(view.count == 0):
            return target
        if adds_nothing is None:
            steps = choose(view.count == 0, 0, index.count)
            index, source = at_least(index, 1).slice(0, 0, steps), source.slice(dim, 0, steps)
    elif not include_self:
        _check_settable(view, dim, index)
    _reduce(view, dim, _slices(view, dim, index, error), source, kind, include_self, write)
    return target


@scatter_op("index_add(int dim, Tensor index, Tensor source, *, Scalar alpha=1)")
def index_add_(target: Tensor, dim: Size, index: Tensor, source: Tensor, alpha: Scalar) -> Tensor:
    if not same(alpha, 1):
        check_apart(target, source)
        scale = element_of(alpha, source.dtype)
        source = source * compute((), lambda: scale)
    at_an_end = target.rank > 1 and wrap_dim(dim, target.rank) in (0, target.rank - 1)
    scatters = at_an_end and index.dtype is DType.INT64 and decided(alpha == 1)
    return _index_reduce(target, dim, index, source, "sum", True, bool(scatters))


@scatter_op(
    "index_reduce(int dim, Tensor index, Tensor source, str reduce, *, bool include_self=True)"
)
def index_reduce_(
    target: Tensor, dim: Size, index: Tensor, source: Tensor, kind: str, include_self: bool
) -> Tensor:
    check(kind in _REDUCTIONS and kind != "sum", RuntimeError, "there is no reduction {!r}", kind)
    require(target.dtype is not BOOL, "it has no native form for torch.bool")
    return _index_reduce(target, dim, index, source, kind, include_self)


@derivatives.pullback("index_reduce")
def _index_pullback(g: Cotangents, y: Any, x: Tensor, dim: Size, index: Tensor, *rest: Any) -> Any:
    source = rest[0]
    require(x.rank > 0, "it has no dims")
    along = index.reshape(replaced([1] * x.rank, wrap_dim(dim, x.rank), index.count))
    found = _scatter_pullback(g, y, x, dim, along.expand(source.shape), *rest)
    return found if found is NotImplemented else {"self": found["self"], "source": found["src"]}


@scatter_op("index_copy(int dim, Tensor index, Tensor source)")
def index_copy_(target: Tensor, dim: Size, index: Tensor, source: Tensor) -> Tensor:
    dim = wrap_dim(dim, target.rank)
    check_index_type(index, (DType.INT64,))
    view, source = at_least(target, 1), at_least(source, 1)
    _check_slices(view, dim, index, source)
    message = "{} indices do not suit a source of shape {}"
    check(source.shape[dim] == index.count, IndexError, message, index.count, list(source.shape))
    _write(view, dim, _slices_to_set(view, dim, index), source, None)
    return target


@op_with_functional(
    "aten::index_fill_(Tensor(a!) self, int dim, Tensor index, Operand value) -> Tensor(a!)"
)
def index_fill_(target: Tensor, dim: Size, index: Tensor, value: Tensor | Scalar) -> Tensor:
    if isinstance(value, Tensor):
        check(value.rank == 0, RuntimeError, "a fill value cannot have dims")
        value = value.item()
    assert not isinstance(value, Tensor)
    check(index.dtype is DType.INT64, IndexError, "an index cannot be of type {}", index.dtype)
    check(index.rank <= 1, RuntimeError, "the index must have 1 dim, not {}", index.rank)
    check_apart(target, index)
    view, dim = at_least(target, 1), wrap_dim(dim, target.rank)
    positions = _slices_to_set(view, dim, index, from_end=True)
    _write(view, dim, positions, _like(positions, element_of(value, target.dtype)), None)
    return target


@op_with_functional(
    "aten::put_(Tensor(a!) self, Tensor index, Tensor source, bool accumulate=False) -> Tensor(a!)"
)
def put_(target: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    check_index_type(index, (DType.INT64,))
    shared_type(target, source)
    message = "{} indices do not suit {} values"
    check(index.count == source.count, IndexError, message, index.count, source.count)
    check_apart(target, index, source)
    index, source = (copied_as(x, (index.count,)) for x in (index, source))
    positions = checked_positions(index, target.count, IndexError, from_end=True)
    _write_flat(target, positions, source, Op.ADD if accumulate else None)
    return target


def _write_flat(target: Tensor, positions: Tensor, source: Tensor, how: Op | None) -> None:
    """Like `_write`, for row-major positions."""
    in_place = is_dense(target.shape, target.strides, row_major(target.rank))
    flat = target.view(-1) if in_place else copied_as(target, (target.count,))
    _write(flat, 0, positions, source, how)
    if not in_place:
        store(target, flat.view(target.shape))


@op("aten::masked_scatter_(Tensor(a!) self, Tensor mask, Tensor source) -> Tensor(a!)")
def masked_scatter_(target: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    check_writable(target)
    shared_type(target, source)
    check(mask.dtype is BOOL, RuntimeError, "a mask cannot be of type {}", mask.dtype)
    positions = true_positions(broadcast_to(mask, target.shape))
    message = "a mask picks {} elements, but there are only {} values"
    check(positions.count <= source.count, RuntimeError, message, positions.count, source.count)
    _write_flat(target, positions, copied_as(source, (source.count,)), None)
    return target


@op("aten::masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x = broadcast_to(x, broadcast_shapes((x.shape, mask.shape)))
    return masked_scatter_(compute(x.shape, x.at), mask, source)


def _define_view_scatter(name: str, parameters: str, view_of: Callable[..., Tensor]) -> None:
    @op(f"aten::{name}_scatter(Tensor self, Tensor src, {parameters}) -> Tensor")
    def view_scatter(x: Tensor, source: Tensor, *arguments: object) -> Tensor:
        # Eager's result keeps even the gaps between elements, unless they overlap.
        expanded = any(same(stride, 0) for stride in x.strides)
        require(expanded or is_dense(x.shape, x.strides), "its result would not be dense")
        result = clone(x)
        part = view_of(result, *arguments)
        message = "a source of shape {} cannot replace a part of shape {}"
        fits = equal_shapes(source.shape, part.shape)
        check(fits, RuntimeError, message, list(source.shape), list(part.shape))
        copy_(part, source)
        return result


_define_view_scatter("select", "int dim, int index", views.select)
_define_view_scatter(
    "slice", "int dim=0, int? start=None, int? end=None, int step=1", views.slice_dim
)
_define_view_scatter("diagonal", "int offset=0, int dim1=0, int dim2=1", views.diagonal)


derivatives.declare("""
diagonal_scatter index_add index_copy index_fill index_reduce masked_scatter put scatter scatter_add
scatter_reduce select_scatter slice_scatter
""")
