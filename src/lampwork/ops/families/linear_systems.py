"""Inverses, solutions, Cholesky factors and determinants of small dense matrices."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import ZERO, Expr, cast, select
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, current, require
from lampwork.ops.symbolic.layout import Sizes
from lampwork.ops.symbolic.primitives import Element, check_each, compute
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import equal_shapes
from lampwork.ops.toolkit.elimination import Sweep, cholesky_factor, eliminate, substitute
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to

# LAPACK is faster for matrices with longer rows than this.
_MOST_ROW_BYTES = 256
# So it is for a batch that leaves the cache on every step, unless the matrices are this small.
_MOST_BATCH_BYTES, _FEW_ROWS = 384 * 1024, 12
# Eager factors a matrix once however often it is broadcast, which is faster past this many rows.
_MOST_ROWS_REPEATED = 8


def _sweep_of(a: Tensor) -> Sweep:
    require(a.dtype in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {a.dtype}")
    require(current().substitutes is None, "it has no native derivative")
    is_square = a.rank >= 2 and a.shape[-1] == a.shape[-2]
    check(is_square, RuntimeError, "expected square matrices, but the shape is {}", list(a.shape))
    n, itemsize = a.shape[-1], a.dtype.itemsize
    is_cached = (n * itemsize <= _MOST_ROW_BYTES) & (a.count * itemsize <= _MOST_BATCH_BYTES)
    require((n <= _FEW_ROWS) | is_cached, "LAPACK is faster at this size")
    return Sweep(a.shape[:-2], n)


def _system(a: Tensor, b: Tensor) -> tuple[Sweep, Tensor, Tensor]:
    """The matrices and right-hand sides of `a @ x == b`, over one batch."""
    n = _sweep_of(a).height
    require(a.dtype is b.dtype, "its tensors differ in dtype")
    message = "matrices of shape {} do not fit right-hand sides of shape {}"
    check(b.rank >= 2 and b.shape[-2] == n, RuntimeError, message, list(a.shape), list(b.shape))
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    a, b = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return Sweep(batch, n), a, b


def _column_major(shape: Sizes, element: Element) -> Tensor:
    rank = len(shape)
    return compute(shape, element, (*range(rank - 2), rank - 1, rank - 2) if rank > 1 else None)


def _transposed(element: Element) -> Element:
    return lambda *point: element(*point[:-2], point[-1], point[-2])


def _mirrored(x: Tensor, flag: bool) -> Tensor:
    require(x.rank >= 2 or not flag, "it takes a vector for a matrix")
    result: Tensor = x.transpose(-2, -1) if flag else x
    return result


def _diagonal(sweep: Sweep, matrix: Element) -> Tensor:
    return compute((*sweep.batch, sweep.height), lambda *point: matrix(*point, point[-1]))


def _check_pivots(sweep: Sweep, matrix: Element, holds: Callable[[Expr], Expr], fault: str) -> None:
    # Only a program that has imported torch can name its subclass of RuntimeError.
    torch = sys.modules.get("torch")
    error = torch.linalg.LinAlgError if torch else RuntimeError
    pivots = _diagonal(sweep, matrix)
    check_each(pivots.shape, lambda *point: holds(pivots.at(*point)), error, fault)


def _solved(sweep: Sweep, a: Tensor, side: Element, width: Size) -> Element:
    triangle, side = eliminate(sweep, a.at, (side, width))
    _check_pivots(sweep, triangle, lambda pivot: pivot.ne(0), "the matrix is singular")
    return substitute(sweep, triangle, side, width, upper=True)


def _identity(dtype: DType) -> Element:
    return lambda *point: cast(point[-2].eq(point[-1]), dtype)


@op("aten::linalg_inv(Tensor A) -> Tensor")
@op("aten::inverse(Tensor self) -> Tensor")
def inverse(a: Tensor) -> Tensor:
    sweep = _sweep_of(a)
    return _column_major(a.shape, _solved(sweep, a, _identity(a.dtype), sweep.height))


@op("aten::linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor")
def solve(a: Tensor, b: Tensor, left: bool) -> Tensor:
    is_vector = b.rank == 1 or (b.rank == a.rank - 1 and bool(equal_shapes(b.shape, a.shape[:-1])))
    require(left or not is_vector, "it solves for a vector on the left")
    given = a
    b = b.unsqueeze(-1) if is_vector else b
    sweep, a, b = _system(_mirrored(a, not left), _mirrored(b, not left))
    require(a.count != 0 or given.count == 0, "its matrices are factored but never used")
    is_quick = sweep.height <= _MOST_ROWS_REPEATED or given.count == a.count
    require(is_quick, "LAPACK is faster where one matrix serves a whole batch")
    x = _solved(sweep, a, b.at, b.shape[-1])
    if is_vector:
        return _column_major(b.shape[:-1], lambda *point: x(*point, ZERO))
    return _mirrored(_column_major(b.shape, x), not left)


@op(
    "aten::linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True,"
    " bool unitriangular=False) -> Tensor"
)
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    sweep, a, b = _system(_mirrored(a, not left), _mirrored(b, not left))
    x = substitute(sweep, a.at, b.at, b.shape[-1], upper == left, unit)
    return _column_major(_mirrored(b, not left).shape, x if left else _transposed(x))


@op("aten::linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor")
def cholesky(a: Tensor, upper: bool) -> Tensor:
    sweep = _sweep_of(a)
    factor = cholesky_factor(sweep, a.at if upper else _transposed(a.at))
    _check_pivots(sweep, factor, lambda root: root > 0, "the matrix is not positive definite")

    def element(*point: Expr) -> Expr:
        return select(point[-2] <= point[-1], factor(*point), 0)

    return _column_major(a.shape, element if upper else _transposed(element))


@op("aten::cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    sweep, lower, b = _system(_mirrored(factor, upper), b)
    halfway = substitute(sweep, lower.at, b.at, b.shape[-1], upper=False)
    x = substitute(sweep, _transposed(lower.at), halfway, b.shape[-1], upper=True)
    return _column_major(b.shape, x)


def _pivots(a: Tensor) -> Tensor:
    sweep = _sweep_of(a)
    return _diagonal(sweep, eliminate(sweep, a.at)[0])


@op("aten::linalg_det(Tensor A) -> Tensor")
@op("aten::det(Tensor self) -> Tensor")
def determinant(a: Tensor) -> Tensor:
    result: Tensor = _pivots(a).prod(-1)
    return result


@op("aten::linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)")
@op("aten::slogdet(Tensor self) -> (Tensor sign, Tensor logabsdet)")
def sign_and_log_determinant(a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _pivots(a)
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@op("aten::logdet(Tensor self) -> Tensor")
def log_determinant(a: Tensor) -> Tensor:
    sign, logarithm = sign_and_log_determinant(a)
    return where(sign < 0, math.nan, logarithm)
