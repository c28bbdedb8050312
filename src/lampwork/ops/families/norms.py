"""Norms of vectors and matrices, and the distances made from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, Expr, Op, Reduction, apply, cast, maximum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, held
from lampwork.ops.families.arithmetic import power_by_number
from lampwork.ops.families.reductions import Dims, chosen_dims, count_over, extreme, fold
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, current, require
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, greatest, same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, wrap_dim, wrap_dims
from lampwork.ops.toolkit.elementwise import FLOATING, as_type, converted, map_elements, widened
from lampwork.ops.toolkit.mutation import op_with_in_place
from lampwork.ops.toolkit.promotion import (
    broadcast_shapes,
    broadcast_to,
    floating_type,
    promote_types,
    result_type,
)


def _norm(x: Tensor, p: Scalar, dims: Sequence[int], keepdim: bool = False) -> Any:
    """The norm of a tensor that is already in its working type."""
    count = count_over(x, dims)
    if p == 0:
        require(current().substitutes is None, "eager leaves its operand without a gradient")
        return fold(Reduction.SUM, as_type(x.ne(0), x.dtype), dims, keepdim)
    if p < 0 or p == math.inf:
        check(count != 0, RuntimeError, "an empty vector has no norm of order {}", p)
    if abs(p) == math.inf:
        return fold(Reduction.MAX if p > 0 else Reduction.MIN, x.abs(), dims, keepdim)
    if p == 1 or same(count, 1):
        return fold(Reduction.SUM, x.abs(), dims, keepdim)
    if p == 2:
        return fold(Reduction.SUM, x * x, dims, keepdim).sqrt()
    return fold(Reduction.SUM, x.abs().pow(p), dims, keepdim).pow(1 / p)


def _in_type(x: Tensor, dtype: DType | None) -> Tensor:
    check(x.dtype.is_floating, RuntimeError, "a norm needs floats, not {}", x.dtype)
    if dtype is None:
        return x
    message = "a norm of {} cannot be taken in {}"
    check(promote_types(x.dtype, dtype) is dtype, RuntimeError, message, x.dtype, dtype)
    return as_type(x, dtype)


_REST = "bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"


@op(f"aten::linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, {_REST}")
def vector_norm(
    x: Tensor, p: Scalar, dims: Dims, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    x = _in_type(x, dtype)
    return converted(_norm(widened(x), p, chosen_dims(x, dims), keepdim), x.dtype)


@derivatives.formula("sqrt", in_norms=True)
def _root_substitute(x: Expr) -> Expr:
    return select(x.eq(0), 0, apply(Op.SQRT, x))


@derivatives.substitute("pow", in_norms=True)
def _power_substitute(x: Tensor, p: Scalar) -> Tensor:
    def element(base: Expr, exponent: Expr) -> Expr:
        return select(base.eq(0), 0 if p > 0 else math.inf, power_by_number(base, exponent))

    return map_elements(element, FLOATING, x, p)


def matrix_norm(
    x: Tensor, p: Scalar | str, dims: Sequence[Size], keepdim: bool, dtype: DType | None
) -> Tensor:
    check(x.rank >= 2 and len(dims) == 2, RuntimeError, "a matrix norm is taken over two dims")
    rows, columns = wrap_dims(dims, x.rank)
    if p == "fro":
        return vector_norm(x, 2, dims, keepdim, dtype)
    require(x.count != 0, "the matrix is empty")
    if isinstance(p, str) or abs(p) == 2:
        require(p in ("nuc", 2, -2) and dtype in (None, x.dtype), "its arguments are unusual")
        values = x.movedim([rows, columns], [-2, -1]).linalg_svdvals()
        result: Tensor = (values.sum if p == "nuc" else values.amax if p == 2 else values.amin)(-1)
        for dim in sorted((rows, columns)) if keepdim else ():
            result = result.unsqueeze(dim)
        return result
    require(abs(p) in (1, math.inf), "its order is unknown")
    summed, compared = (rows, columns) if abs(p) == 1 else (columns, rows)
    sums = vector_norm(x, 1, [summed], True, dtype)
    return extreme(Reduction.MAX if p > 0 else Reduction.MIN, sums, [compared, summed], keepdim)


for _order in ("Scalar ord", 'str ord="fro"'):
    op(f"aten::linalg_matrix_norm(Tensor self, {_order}, int[] dim=[-2, -1], {_REST}")(matrix_norm)


@op("aten::nuclear_norm.dim(Tensor self, int[2] dim, bool keepdim=False) -> Tensor")
def nuclear_norm(x: Tensor, dims: Sequence[Size], keepdim: bool) -> Tensor:
    return matrix_norm(x, "nuc", dims, keepdim, None)


@op("aten::nuclear_norm(Tensor self, bool keepdim=False) -> Tensor")
def nuclear_norm_of_matrix(x: Tensor, keepdim: bool) -> Tensor:
    check(x.rank == 2, RuntimeError, "expected a matrix, but the shape is {}", list(x.shape))
    return nuclear_norm(x, [0, 1], keepdim)


@op(f"aten::linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, {_REST}")
@op(f"aten::linalg_norm.named(Tensor self, str ord, int[1]? dim=None, {_REST}")
def linalg_norm(x: Tensor, p: Scalar | str | None, dims: Dims, *rest: Any) -> Tensor:
    rank = x.rank if dims is None else len(dims)
    fits = rank in (1, 2) or (p is None and dims is None)
    check(fits, RuntimeError, "a norm is taken over one dim or two, not {}", rank)
    if isinstance(p, str) or (p is not None and rank == 2):
        return matrix_norm(x, p, dims or [0, 1], *rest)
    return vector_norm(x, 2 if p is None else p, dims, *rest)


@op(f"aten::norm(Tensor self, Scalar? p=2, int[1]? dim=None, {_REST}")
@op(f"aten::norm.named(Tensor self, str p, int[1]? dim=None, {_REST}")
def norm(x: Tensor, p: Scalar | str | None, dims: Dims, *rest: Any) -> Tensor:
    if p == "nuc":
        return linalg_norm(x, p, dims, *rest)
    if isinstance(p, str):
        require(p == "fro" and len(dims or ()) <= 2, "it is not a norm of vectors")
    require(p is None or isinstance(p, str) or 0 <= p < math.inf or x.count != 0, "it is empty")
    return vector_norm(x, 2 if p is None or isinstance(p, str) else p, dims, *rest)


@derivatives.substitute("norm linalg_norm linalg_vector_norm")
def _norm_substitute(_x: Tensor, order: object = None, *_: object) -> Any:
    is_negative = isinstance(order, (int, float)) and -math.inf < order < 0
    require(not is_negative, "a norm of negative order has a pole at zero")
    return NotImplemented


@op("aten::frobenius_norm(Tensor self, int[1] dim, bool keepdim=False) -> Tensor")
def frobenius_norm(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    floating_type(x)
    return norm(x, "fro", dims, keepdim)


@op("aten::dist(Tensor self, Tensor other, Scalar p=2) -> Tensor")
def dist(a: Tensor, b: Tensor, p: Scalar) -> Tensor:
    return norm(a - b, p, None)


@op(
    "aten::pairwise_distance(Tensor x1, Tensor x2, float p=2.0, float eps=1e-06,"
    " bool keepdim=False) -> Tensor"
)
def pairwise_distance(a: Tensor, b: Tensor, p: Scalar, eps: Scalar, keepdim: bool) -> Tensor:
    return norm(a - b + eps * 1.0, p, [-1], keepdim)


@op(
    "aten::cdist(Tensor x1, Tensor x2, float p=2.0, int? compute_mode=None) -> Tensor",
    "aten::_cdist_forward",
)
def cdist(a: Tensor, b: Tensor, p: Scalar, mode: Size | None, keeps_nan: bool = False) -> Tensor:
    require(a.dtype is b.dtype, "eager takes mixed dtypes only for some sizes")
    require(not floating_type(a, b).is_half, "eager takes half types only for some sizes")
    require(mode is None or 0 <= mode <= 2, "its compute mode is unknown")
    fits = min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-1]
    message = "shapes {} and {} do not hold points of one space"
    check(fits, RuntimeError, message, list(a.shape), list(b.shape))
    check(p >= 0, RuntimeError, "p cannot be negative, but is {}", p)
    require(a.shape[-1] != 0, "its points have no coordinates")
    difference = a.unsqueeze(-2) - b.unsqueeze(-3)
    if p == 0:  # Unlike a norm of order zero, this passes on NaN.
        difference, p = difference.abs().ceil().clamp_max(1), 1
    if p == math.inf and not keeps_nan:
        difference = where(difference.isnan(), 0, difference)
    return converted(_norm(difference, p, [difference.rank - 1]), a.dtype)


@op("aten::pdist(Tensor self, float p=2.0) -> Tensor", "aten::_pdist_forward")
def pdist(x: Tensor, p: Scalar) -> Tensor:
    check(x.rank == 2, RuntimeError, "expected a matrix of points, not shape {}", list(x.shape))
    distances, count = cdist(x, x, p, None, keeps_nan=True), x.shape[0]

    def element(pair: Expr) -> Expr:
        # Counted from the end, the rows of the upper triangle start at the triangular numbers.
        from_end = count * (count - 1) // 2 - 1 - pair
        back = cast((apply(Op.SQRT, cast(8 * from_end + 1, FLOAT)) - 1) / 2, INDEX)
        return distances.at(count - 2 - back, count - 1 - (from_end - back * (back + 1) // 2))

    return compute([greatest(count * (count - 1) // 2, 0)], element)


@derivatives.substitute("cdist _cdist_forward pdist _pdist_forward")
def _distances_substitute(*arguments: object) -> Any:
    is_greatest = any(isinstance(p, float) and p == math.inf for p in arguments)
    require(not is_greatest, "eager gives each of a tie the whole gradient")
    return NotImplemented


@op("aten::cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor")
def cosine_similarity(a: Tensor, b: Tensor, dim: Size, eps: Scalar) -> Tensor:
    dtype = result_type(a, b)
    check(dtype.is_floating, RuntimeError, "a cosine needs floats, not {}", dtype)
    require(eps >= 0, "eps is negative")
    shape = broadcast_shapes([a.shape, b.shape])
    a, b = (broadcast_to(as_type(x, dtype), shape) for x in (a, b))
    a, b = (x / vector_norm(x, 2, [dim], True).clamp_min(eps) for x in (a, b))
    return fold(Reduction.SUM, a * b, chosen_dims(a, [dim]))


@derivatives.substitute("cosine_similarity")
def _cosine_similarity_substitute(a: Tensor, b: Tensor, dim: Size, eps: Scalar) -> Tensor:
    """Eager raises a short vector's length to `eps` behind autograd's back."""

    def length(squares: Expr) -> Expr:
        root = _root_substitute(squares)
        return root + held(maximum(eps - root, 0))

    shape = broadcast_shapes([a.shape, b.shape])
    a, b = (broadcast_to(widened(as_type(x, result_type(a, b))), shape) for x in (a, b))
    dims = chosen_dims(a, [dim])
    a, b = (
        x / map_elements(length, FLOATING, fold(Reduction.SUM, x * x, dims, True)) for x in (a, b)
    )
    return fold(Reduction.SUM, a * b, dims)


def _other_dims(x: Tensor, dim: Size) -> list[int]:
    kept = wrap_dim(dim, x.rank)
    return [other for other in range(x.rank) if other != kept]


@op_with_in_place("aten::renorm(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor")
def renorm(x: Tensor, p: Scalar, dim: Size, limit: Scalar) -> Tensor:
    dtype, wide = floating_type(x), widened(x)
    require(x.rank > 1 and p > 0 and limit >= 0, "its arguments are out of range")
    norms = _norm(wide, p, _other_dims(x, dim), True)
    return converted(wide * where(norms > limit, limit / (norms + 1e-7), 1), dtype)


@derivatives.pullback("renorm")
def _renorm_pullback(g: Cotangents, _: Any, x: Tensor, p: Scalar, dim: Size, limit: Scalar) -> Any:
    """Eager takes the norms in double precision here, and passes `g` on where one is NaN."""
    if p == math.inf:
        return NotImplemented
    wide, seed = as_type(x, DType.FLOAT64), as_type(g[0], DType.FLOAT64)
    norms = _norm(wide, p, dims := _other_dims(x, dim), True)
    slopes = where(wide.eq(0), 0, wide.sign() * (wide.abs() / norms).pow(p - 1))
    along, scale = fold(Reduction.SUM, wide * seed, dims, True), 1 / (norms + 1e-7)
    shortened = limit * scale * (seed - scale * along * slopes)
    return converted(where(norms > limit, shortened, seed), x.dtype)


@op("aten::_weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor")
def weight_norm(direction: Tensor, length: Tensor, dim: Size) -> Tensor:
    require(direction.dtype is length.dtype, "its tensors differ in dtype")
    dtype, wide = floating_type(direction), widened(direction)
    dims = range(wide.rank) if dim == -1 else _other_dims(wide, dim)
    norms = _norm(wide, 2, dims, dim != -1)
    require(length.shape == norms.shape, "it lacks one length for each slice")
    return converted(wide * (widened(length) / norms), dtype)


derivatives.declare("_weight_norm cosine_similarity")
derivatives.declare("dist frobenius_norm linalg_matrix_norm pairwise_distance", is_norm=True)
derivatives.declare("renorm", is_norm=True, once=True)
derivatives.declare("_cdist_forward _pdist_forward cdist pdist", is_norm=True)
derivatives.declare("linalg_norm linalg_vector_norm norm", saves_result=True, is_norm=True)
