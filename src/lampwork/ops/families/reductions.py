"""Sums, products, extremes and counts over dims."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, ZERO, Expr, Reduction, Var, axis, cast, const, reduce, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.comparison import isnan
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.layout import Order, stride_order
from lampwork.ops.symbolic.primitives import compute, concatenate, reduce_over
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim, wrap_dims
from lampwork.ops.toolkit.elementwise import ANY_TYPE, as_type, converted, map_elements, widened
from lampwork.ops.toolkit.promotion import to_float, working_type

Dims = Sequence[Size] | None


def chosen_dims(x: Tensor, dims: Dims) -> list[int]:
    """The dims that an argument names. Naming none means all."""
    require(x.rank <= 64, "eager reduces at most 64 dims")
    return [dim for dim in wrap_dims(dims, x.rank) if x.rank] if dims else list(range(x.rank))


def count_over(x: Tensor, dims: Sequence[int]) -> Size:
    return prod(x.shape[dim] for dim in dims)


def fold(
    kind: Reduction,
    x: Tensor,
    dims: Sequence[int],
    keepdim: bool = False,
    order: Order | None = None,
) -> Tensor:
    """Reduce `x` over exactly these dims, in its working type, and round the result."""
    inner = [dim for dim in stride_order(x.strides) if dim in dims]
    outer = [dim for dim in range(x.rank) if keepdim or dim not in dims]
    wide = widened(x)
    if x.dtype is BOOL:
        kind = {Reduction.SUM: Reduction.MAX, Reduction.PROD: Reduction.MIN}.get(kind, kind)

    def element(*i: Expr) -> Expr:
        def term(*k: Expr) -> Expr:
            index = dict(zip([*outer, *inner], [*i, *k], strict=True))
            return wide.at(*(index[dim] for dim in range(x.rank)))

        return cast(reduce_over(kind, [x.shape[dim] for dim in inner], term), x.dtype)

    return compute([1 if dim in dims else x.shape[dim] for dim in outer], element, order)


def _accumulate(
    kind: Reduction, x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None
) -> Tensor:
    if dtype is None:
        dtype = x.dtype if x.dtype.is_inexact else DType.INT64
    return fold(kind, as_type(x, dtype), chosen_dims(x, dims), keepdim)


_OVER_DIMS = (
    "(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"
)
_OVER_ALL = "(Tensor self, *, ScalarType? dtype) -> Tensor"


@op(f"aten::sum{_OVER_DIMS}")
def sum_(x: Tensor, dims: Dims, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return _accumulate(Reduction.SUM, x, dims, keepdim, dtype)


@op(f"aten::mean{_OVER_DIMS}")
def mean(x: Tensor, dims: Dims, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    dtype = x.dtype if dtype is None else dtype
    check(dtype.is_inexact, RuntimeError, "a mean needs a floating dtype, not {}", dtype)
    total = sum_(as_type(x, working_type(dtype)), dims, keepdim)
    return converted(total / count_over(x, chosen_dims(x, dims)), dtype)


@op("aten::prod(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor")
def product(x: Tensor, dim: Size, keepdim: bool, dtype: DType | None) -> Tensor:
    return _accumulate(Reduction.PROD, x, [dim], keepdim, dtype)


@op("aten::prod.all(Tensor self, *, ScalarType? dtype=None) -> Tensor")
def product_of_all(x: Tensor, dtype: DType | None) -> Tensor:
    return _accumulate(Reduction.PROD, x, None, False, dtype)


@derivatives.pullback("prod")
def _product_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, *options: Any) -> Any:
    """A quotient, unless there is a zero. Then it is the products on either side."""
    if x.rank == 0:
        return g[0]
    dims = options[:1] if len(options) > 1 else None
    rows = widened(x if dims else x.reshape([x.count]))
    dim = wrap_dim(dims[0], x.rank) if dims else 0
    require(rows.shape[dim] != 0, "it multiplies no elements")

    def before(terms: Tensor) -> Any:
        ones = compute(replaced(terms.shape, dim, 1), lambda *_: const(1, terms.dtype))
        return concatenate([ones, terms.slice(dim, 0, -1)], dim).cumprod(dim)

    others = (before(rows) * before(rows.flip([dim])).flip([dim])).reshape(x.shape)
    has_zero = x.eq(0).any()
    quotient = _with_dims(y[0], x, dims) / where(has_zero, 1, x)
    return _with_dims(g[0], x, dims) * where(has_zero, others, quotient)


op(f"aten::sum.all{_OVER_ALL}")(lambda x, dtype: sum_(x, None, False, dtype))
op(f"aten::mean.all{_OVER_ALL}")(lambda x, dtype: mean(x, None, False, dtype))


@op(f"aten::nansum{_OVER_DIMS}")
def nansum(x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    return sum_(map_elements(lambda v: select(isnan(v), 0, v), ANY_TYPE, x), dims, keepdim, dtype)


@op(f"aten::nanmean{_OVER_DIMS}")
def nanmean(x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    require(x.dtype.is_floating and (dtype is None or dtype.is_floating), "it averages integers")
    return nansum(x, dims, keepdim, dtype) / sum_(~x.isnan(), dims, keepdim)


@op("aten::count_nonzero(Tensor self, int[1]? dim=None) -> Tensor")
def count_nonzero(x: Tensor, dims: Dims) -> Tensor:
    return sum_(as_type(x, BOOL), dims)


def _truth(kind: Reduction, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    over = [] if dims is not None and not dims else chosen_dims(x, dims)
    verdict = fold(kind, as_type(x, BOOL), over, keepdim)
    return as_type(verdict, DType.UINT8 if x.dtype is DType.UINT8 else BOOL)


def _truth_of_bools(kind: Reduction, x: Tensor) -> Tensor:
    require(x.dtype is BOOL, "it takes only bools")
    return _truth(kind, x, None, False)


for _name, _kind in (("any", Reduction.MAX), ("all", Reduction.MIN)):
    _signature = f"aten::{_name}(Tensor self, int[1]? dim=None, bool keepdim=False) -> Tensor"
    op(_signature)(partial(_truth, _kind))
    op(f"aten::_is_{_name}_true(Tensor self) -> Tensor")(partial(_truth_of_bools, _kind))


def _check_not_empty(x: Tensor, dims: Sequence[int], error: type[Exception]) -> None:
    message = "a tensor of shape {} has no extreme over dims {}, which hold no elements"
    check(count_over(x, dims) != 0, error, message, list(x.shape), list(dims))


def extreme(kind: Reduction, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    over = chosen_dims(x, dims)
    _check_not_empty(x, over, IndexError if dims else RuntimeError)
    return fold(kind, x, over, keepdim)


def _along(kind: Reduction, x: Tensor, dim: int, keepdim: bool, step: Var) -> Tensor:
    """Reduce over one dim with a given loop variable, so that two results can share a loop."""
    rows = as_type(x, DType.UINT8) if x.dtype is BOOL else widened(x)

    def element(*i: Expr) -> Expr:
        found = reduce(kind, rows.at(*i[:dim], step, *i[dim + keepdim :]), [step])
        return found if kind.finds_position else cast(found, x.dtype)

    return compute(replaced(x.shape, dim, *[1] * keepdim), element)


def _extreme_with_index(
    kind: Reduction, x: Tensor, dim: Size, keepdim: bool
) -> tuple[Tensor, Tensor]:
    dim = wrap_dim(dim, x.rank)
    if x.rank == 0:
        return compute((), x.at), compute((), lambda: ZERO)
    _check_not_empty(x, [dim], IndexError)
    step = axis(x.shape[dim], "k")
    return _along(kind, x, dim, keepdim, step), _along(
        Reduction(f"arg{kind}"), x, dim, keepdim, step
    )


def _index_of_extreme(kind: Reduction, x: Tensor, dim: Size | None, keepdim: bool) -> Tensor:
    require(x.dtype is not BOOL, "it has no native form for bools")
    if dim is not None:
        return _extreme_with_index(kind, x, dim, keepdim)[1]
    index = _extreme_with_index(kind, x.reshape([x.count]), 0, False)[1]
    return compute([1] * x.rank, lambda *_: index.at()) if keepdim else index


for _kind in (Reduction.MAX, Reduction.MIN):
    op(f"aten::{_kind}(Tensor self) -> Tensor")(partial(extreme, _kind))
    op(
        f"aten::{_kind}.dim(Tensor self, int dim, bool keepdim=False)"
        " -> (Tensor values, Tensor indices)"
    )(partial(_extreme_with_index, _kind))
    _signature = f"aten::a{_kind}(Tensor self, int[1]? dim=None, bool keepdim=False) -> Tensor"
    op(_signature)(partial(extreme, _kind))
    _signature = f"aten::arg{_kind}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"
    op(_signature)(partial(_index_of_extreme, _kind))


@op("aten::aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)")
def aminmax(x: Tensor, dim: Size | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims = None if dim is None else [dim]
    return extreme(Reduction.MIN, x, dims, keepdim), extreme(Reduction.MAX, x, dims, keepdim)


@op(
    "aten::logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
    "aten::special_logsumexp",
)
def logsumexp(x: Tensor, dims: Sequence[Size], keepdim: bool) -> Tensor:
    require(dims or x.rank == 0, "it names no dim")
    dtype, over = to_float(x.dtype), chosen_dims(x, dims)
    x = as_type(x, working_type(dtype))
    peak = fold(Reduction.MAX, x, over, True)
    shift = peak.masked_fill(peak.isinf(), 0)
    result = fold(Reduction.SUM, (x - shift).exp(), over, True).log() + shift
    return converted(result if keepdim else result.squeeze(over), dtype)


def _with_dims(reduced: Tensor, x: Tensor, dims: Dims) -> Tensor:
    over = chosen_dims(x, dims)
    return widened(reduced.reshape([1 if dim in over else n for dim, n in enumerate(x.shape)]))


@derivatives.pullback("logsumexp special_logsumexp")
def _logsumexp_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, dims: Dims, _: bool) -> Any:
    return _with_dims(g[0], x, dims) * (widened(x) - _with_dims(y[0], x, dims)).exp()


@op("aten::trace(Tensor self) -> Tensor")
def trace(x: Tensor) -> Tensor:
    check(x.rank == 2, RuntimeError, "a trace needs a matrix, but the shape is {}", list(x.shape))
    require(x.dtype is not BOOL and not x.dtype.is_half, f"it has no native form for {x.dtype}")
    return sum_(x.diagonal(), None)


@op("aten::sum_to_size(Tensor(a) self, int[] size) -> Tensor(a)")
def sum_to_size(x: Tensor, shape: Sequence[Size]) -> Tensor:
    extra = x.rank - len(shape)
    fits = extra >= 0 and all(n == 1 or n == m for n, m in zip(shape, x.shape[extra:], strict=True))
    check(fits, RuntimeError, "shape {} cannot be summed to {}", list(x.shape), shape)
    dims = [dim for dim in range(x.rank) if dim < extra or shape[dim - extra] != x.shape[dim]]
    if not shape:
        return sum_(x, None)
    return sum_(x, dims, True).view(shape) if dims else x


@derivatives.pullback("max min")
def _extreme_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, *along: Any) -> Any:
    if len(y) == 1 or x.rank == 0:
        return NotImplemented
    dim = wrap_dim(along[0], x.rank)
    positions = compute(x.shape, lambda *point: point[dim])
    return where(positions.eq(_with_dims(y[1], x, [dim])), _with_dims(g[0], x, [dim]), 0)


@derivatives.pullback("amax amin")
def _shared_extreme_pullback(
    g: Cotangents, y: Sequence[Tensor], x: Tensor, dims: Dims, _: bool
) -> Any:
    """Ties share the gradient. Nothing equals a NaN, so as in eager all of its row gets 0 / 0."""
    wins = widened(x).eq(_with_dims(y[0], x, dims))
    return _with_dims(g[0], x, dims) / wins.sum(dims, True) * wins


derivatives.declare(
    "aminmax max mean min nanmean nansum prod special_logsumexp sum sum_to_size trace"
)
derivatives.declare("amax amin logsumexp", saves_result=True)
