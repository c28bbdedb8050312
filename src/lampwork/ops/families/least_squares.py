"""What singular values tell: ranks, condition numbers, pseudoinverses and least squares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.eigenvalues import eigh, eigvalsh, singular_values, svd
from lampwork.ops.families.factorisations import qr
from lampwork.ops.families.linear_systems import (
    check_info,
    inverse_with_info,
    is_vector_side,
    solve_triangular,
)
from lampwork.ops.families.matmul import matmul
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.scalars import Scalar
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import larger, pick
from lampwork.ops.toolkit.elimination import first_fault
from lampwork.ops.toolkit.jacobi import epsilon
from lampwork.ops.toolkit.matrices import (
    check_matrices,
    column_major,
    mirrored,
    nothing,
    over_one_batch,
    sweep_of,
)

Tolerance = Tensor | Scalar | None


def _is_significant(a: Tensor, values: Tensor, absolute: Tolerance, relative: Tolerance) -> Any:
    """Which of the singular values, or magnitudes of eigenvalues, count as more than zero."""
    if values.shape[-1] == 0:
        return values > 0
    if relative is None:
        usual = epsilon(a.dtype) * larger(*a.shape[-2:])
        if isinstance(absolute, Tensor):
            relative = where(absolute > 0, 0.0, usual)
        else:
            relative = usual if absolute is None else pick(absolute > 0, 0.0, usual)
    bound = (values.amax(-1) * relative).clamp_min(0.0 if absolute is None else absolute)
    return values > bound.unsqueeze(-1)


def _rank(a: Tensor, absolute: Tolerance, relative: Tolerance, is_symmetric: bool) -> Any:
    values = eigvalsh(a).abs() if is_symmetric else singular_values(a)
    return _is_significant(a, values, absolute, relative).sum(-1)


def pseudoinverse(
    a: Tensor, absolute: Tolerance = None, relative: Tolerance = None, is_symmetric: bool = False
) -> Tensor:
    if is_symmetric:
        values, u = eigh(a)
        vh = mirrored(u)
    else:
        u, values, vh = svd(a)
    kept = where(_is_significant(a, values.abs(), absolute, relative), values.reciprocal(), 0)
    return matmul(mirrored(vh) * kept.unsqueeze(-2), mirrored(u))


for _type in ("float", "Tensor"):
    _bounds = f"*, {_type}? atol=None, {_type}? rtol=None, bool hermitian=False"
    op(f"aten::linalg_matrix_rank(Tensor self, {_bounds}) -> Tensor")(_rank)
    op(f"aten::linalg_pinv(Tensor self, {_bounds}) -> Tensor")(pseudoinverse)


@op("aten::linalg_matrix_rank(Tensor self, float tol, bool hermitian=False) -> Tensor")
@op("aten::linalg_matrix_rank(Tensor self, Tensor tol, bool hermitian=False) -> Tensor")
def rank_above(a: Tensor, bound: Tolerance, is_symmetric: bool) -> Any:
    return _rank(a, bound, 0.0, is_symmetric)


@op("aten::linalg_pinv(Tensor self, float rcond, bool hermitian=False) -> Tensor")
@op("aten::linalg_pinv(Tensor self, Tensor rcond, bool hermitian=False) -> Tensor")
@op("aten::pinverse(Tensor self, float rcond=1e-15) -> Tensor")
def pseudoinverse_above(a: Tensor, relative: Tolerance, is_symmetric: bool = False) -> Tensor:
    return pseudoinverse(a, 0.0, relative, is_symmetric)


@derivatives.pullback("linalg_pinv pinverse")
def _pseudoinverse_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor, *_: object) -> Tensor:
    p, turned = y[0], mirrored(g[0])
    by_columns, by_rows = turned @ (p @ mirrored(p)), mirrored(p) @ (p @ turned)
    as_inverse = mirrored(p) @ (g[0] @ mirrored(p))
    result: Tensor = by_columns - a @ (p @ by_columns) + by_rows - by_rows @ (p @ a) - as_inverse
    return result


@op("aten::linalg_cond(Tensor self, Scalar? p=None) -> Tensor")
@op("aten::linalg_cond.p_str(Tensor self, str p) -> Tensor")
def condition_number(a: Tensor, p: Scalar | str | None) -> Any:
    check_matrices(a)
    require(a.count != 0, "the matrices are empty")
    if p == "nuc":
        check_matrices(a, square=True)
        values = singular_values(a)
        return values.sum(-1) * values.reciprocal().sum(-1)
    if p is None or p in (2, -2):
        values = singular_values(a)
        first, last = values.select(-1, 0), values.select(-1, -1)
        return last / first if p == -2 else first / last
    inverted, info = inverse_with_info(a, checks=False)
    inverted = where(info.unsqueeze(-1).unsqueeze(-1) > 0, math.inf, inverted)
    product = a.linalg_matrix_norm(p) * inverted.linalg_matrix_norm(p)
    return product.nan_to_num(math.inf, math.inf, -math.inf)


def _solved_at_full_rank(a: Tensor, b: Tensor) -> Tensor:
    is_wide = bool(a.shape[-2] < a.shape[-1])
    q, r = qr(mirrored(a, is_wide), "reduced")
    info = first_fault(sweep_of(r), r.at, r.shape[-1], lambda value: value.ne(0))
    check_info(info, "the matrix does not have full rank")
    if is_wide:
        return q @ solve_triangular(mirrored(r), b, upper=False)
    return solve_triangular(r, mirrored(q) @ b, upper=True)


@op(
    "aten::linalg_lstsq(Tensor self, Tensor b, float? rcond=None, *, str? driver=None)"
    " -> (Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)"
)
def least_squares(
    a: Tensor, b: Tensor, relative: Scalar | None, driver: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_matrices(a)
    driver = (driver or "gelsy").lower()
    check(driver in ("gels", "gelsy", "gelsd", "gelss"), RuntimeError, "the driver is unknown")
    require(b.rank in (a.rank - 1, a.rank) and a.count != 0, "its shapes are unusual")
    # Its rank comes from a pivoted QR, which another cut-off than the usual would tell apart.
    require(driver != "gelsy" or relative is None, "gelsy estimates the rank in its own way")
    is_vector = is_vector_side(a, b)
    given = a
    a, b = over_one_batch(a, b.unsqueeze(-1) if is_vector else b)
    require(a.shape == given.shape, "one matrix serves a whole batch")
    height, width = a.shape[-2:]
    residuals, ranks, values = nothing(a.dtype), nothing(DType.INT64), nothing(a.dtype)
    if driver == "gels":
        x = _solved_at_full_rank(a, b)
    else:
        u, found, vh = svd(a)
        cut_off = None if relative is None else pick(relative < 0, epsilon(a.dtype) / 2, relative)
        is_kept = _is_significant(a, found, None, cut_off)
        weights = where(is_kept, found.reciprocal(), 0).unsqueeze(-1)
        x, ranks = mirrored(vh) @ (weights * (mirrored(u) @ b)), is_kept.sum(-1)
        values = values if driver == "gelsy" else found
    if driver != "gelsy" and height > width:
        require(driver == "gels", "whether it has residuals depends on the data")
        residuals = (a @ x - b).square().sum(-2)
    # LAPACK leaves the solution in the right-hand side's memory, which may be the taller.
    padded = x.constant_pad_nd([0, 0, 0, larger(height, width) - width])
    solution = column_major(padded.shape, padded.at).narrow(-2, 0, width)
    return solution.squeeze(-1) if is_vector else solution, residuals, ranks, values


@derivatives.pullback("linalg_lstsq")
def _least_squares_pullback(
    g: Cotangents, y: Sequence[Tensor], a: Tensor, b: Tensor, _: object, driver: str | None
) -> dict[str, Tensor]:
    require(driver in (None, "gelsy") and g[0] is not None, "its residuals have a gradient too")
    is_vector = is_vector_side(a, b)
    cotangent, sides = (x.unsqueeze(-1) if is_vector else x for x in (g[0], b))
    p = pseudoinverse(a)
    by_side = (mirrored(p) @ cotangent).sum_to_size(list(sides.shape))
    return {
        "self": _pseudoinverse_pullback([cotangent @ mirrored(sides)], [p], a),
        "b": by_side.squeeze(-1) if is_vector else by_side,
    }


derivatives.declare("linalg_pinv pinverse", not_by="atol rtol rcond", saves_result=True, once=True)
derivatives.declare("linalg_lstsq", constant_results=(2, 3), once=True)
