"""Symmetric eigenproblems and the singular value decomposition.

A vector's sign is as arbitrary here as it is in LAPACK, and may differ from eager's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lampwork.ir.expr import Expr, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, or_zeros, zeros
from lampwork.ops.families.matmul import matmul
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.jacobi import Spectrum, diagonalise, orthogonalise
from lampwork.ops.toolkit.matrices import (
    Sweep,
    check_matrices,
    check_numerically,
    column_major,
    identity,
    leave_large_to_lapack,
    mirrored,
    nothing,
    transposed,
)
from lampwork.ops.toolkit.reflections import reflect, triangulate

Triple = tuple[Tensor, Tensor, Tensor]

# Jacobi's method does several times LAPACK's work, which wins on rows longer than this.
_MOST_ROW_BYTES = 48


def _symmetric_spectrum(a: Tensor, triangle: str, with_vectors: bool) -> Spectrum:
    check_matrices(a, square=True)
    leave_large_to_lapack(a, _MOST_ROW_BYTES)
    check(triangle in ("L", "U", "l", "u"), RuntimeError, "UPLO must be 'L' or 'U'")
    n, given = a.shape[-1], a.at if triangle in "Uu" else transposed(a.at)

    def entry(*point: Expr) -> Expr:
        *b, i, j = point
        return select(i <= j, given(*b, i, j), given(*b, j, i))

    whole = compute(a.shape, entry)
    if same(n, 1):
        return Spectrum(whole.squeeze(-1), [identity(a.dtype)])
    if not same(n, 2):  # LAPACK has a formula for those, which gives NaN and does not fail.
        fault = "the eigenvalues did not converge, since the matrix is not finite"
        check_numerically(a.shape, lambda *point: abs(whole.at(*point)) < math.inf, fault)
    return diagonalise(whole, with_vectors)


@op('aten::linalg_eigh(Tensor self, str UPLO="L") -> (Tensor eigenvalues, Tensor eigenvectors)')
def eigh(a: Tensor, triangle: str = "L") -> tuple[Tensor, Tensor]:
    values, (vectors,) = _symmetric_spectrum(a, triangle, with_vectors=True)
    return values, column_major(a.shape, transposed(vectors))


@op('aten::linalg_eigvalsh(Tensor self, str UPLO="L") -> Tensor')
def eigvalsh(a: Tensor, triangle: str = "L") -> Tensor:
    return _symmetric_spectrum(a, triangle, with_vectors=False).values


@op(
    'aten::_linalg_eigh(Tensor A, str UPLO="L", bool compute_v=True)'
    " -> (Tensor eigenvalues, Tensor eigenvectors)"
)
def eigh_if_asked(a: Tensor, triangle: str, with_vectors: bool) -> tuple[Tensor, Tensor]:
    return eigh(a, triangle) if with_vectors else (eigvalsh(a, triangle), nothing(a.dtype))


def _skew(x: Tensor) -> Tensor:
    return x - mirrored(x)


def _ratio(x: Expr, by: Expr) -> Expr:
    """Vectors that go unused have a cotangent of zeros, which a gap of zero must not make NaN."""
    return select(x.eq(0), 0, x / by)


def _over_gaps(x: Tensor, values: Tensor, diagonal: Tensor | None) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, with something else on the diagonal."""

    def entry(*point: Expr) -> Expr:
        *b, i, j = point
        own = 0 if diagonal is None else diagonal.at(*b, i)
        return select(i.eq(j), own, _ratio(x.at(*point), values.at(*b, j) - values.at(*b, i)))

    return compute(x.shape, entry)


@derivatives.pullback("_linalg_eigh linalg_eigh")
def _eigh_pullback(g: Cotangents, y: Sequence[Tensor], *_: object) -> Tensor:
    values, vectors = y
    require(vectors.rank > 1, "it has no vectors")
    if g[1] is None:
        return matmul(vectors * g[0].unsqueeze(-2), mirrored(vectors))
    inner = _over_gaps(_skew(mirrored(vectors) @ g[1]) * 0.5, values, g[0])
    return vectors @ inner @ mirrored(vectors)


@derivatives.pullback("linalg_eigvalsh")
def _eigvalsh_pullback(g: Cotangents, _: Sequence[Tensor], a: Tensor, triangle: str) -> Tensor:
    return _eigh_pullback([g[0], None], eigh(a, triangle))


def _singular_spectrum(a: Tensor, driver: str | None, with_vectors: bool) -> tuple[Spectrum, bool]:
    """That of `a`, or of its transpose if that is the wide one, and whether it is."""
    check_matrices(a)
    check(driver is None, RuntimeError, "`driver` is only for CUDA")
    is_tall = bool(a.shape[-2] > a.shape[-1])
    leave_large_to_lapack(mirrored(a, not is_tall), _MOST_ROW_BYTES)
    fault = "the singular values did not converge, since the matrix is not finite"
    check_numerically(a.shape, lambda *point: a.at(*point).eq(a.at(*point)), fault)
    return orthogonalise(mirrored(a, is_tall), with_vectors), is_tall


@op("aten::linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor")
def singular_values(a: Tensor, driver: str | None = None) -> Tensor:
    return _singular_spectrum(a, driver, with_vectors=False)[0].values


@op(
    "aten::linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None)"
    " -> (Tensor U, Tensor S, Tensor Vh)"
)
def svd(a: Tensor, is_full: bool = False, driver: str | None = None) -> Triple:
    (values, (stretched, short_rows)), is_tall = _singular_spectrum(a, driver, with_vectors=True)
    *batch, short, long = mirrored(a, is_tall).shape
    # Reflections give unit vectors even for values of zero, and the rest of a full basis.
    sweep, count = Sweep(batch, long), long if is_full else short
    columns = compute((*batch, long, short), transposed(stretched))
    q = triangulate(sweep, (columns.at, short), a.dtype)
    signs = compute((*batch, short), lambda *point: q.packed(*point, point[-1]))

    def signed_identity(*point: Expr) -> Expr:
        *b, _, j = point
        one = identity(a.dtype)(*point)
        if same(short, 0):
            return one
        is_flipped = (j < short) & (signs.at(*b, minimum(j, short - 1)) < 0)
        return select(is_flipped, -one, one)

    long_columns = reflect(sweep, q, (signed_identity, count))
    if is_tall:
        u = column_major((*batch, long, count), long_columns)
        return u, values, column_major((*batch, short, short), short_rows)
    u = column_major((*batch, short, short), transposed(short_rows))
    return u, values, column_major((*batch, count, long), transposed(long_columns))


@op(
    "aten::_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *,"
    " str? driver=None) -> (Tensor U, Tensor S, Tensor Vh)"
)
def svd_if_asked(a: Tensor, is_full: bool, with_vectors: bool, driver: str | None) -> Triple:
    if with_vectors:
        return svd(a, is_full, driver)
    return nothing(a.dtype), singular_values(a, driver), nothing(a.dtype)


@op(
    "aten::svd(Tensor self, bool some=True, bool compute_uv=True) -> (Tensor U, Tensor S, Tensor V)"
)
def svd_with_columns(a: Tensor, is_reduced: bool, with_vectors: bool) -> Triple:
    if with_vectors:
        u, values, vh = svd(a, not is_reduced)
    else:
        values = singular_values(a)
        u, vh = (zeros((*a.shape[:-2], n, n), a.dtype) for n in a.shape[-2:])
    return u, values, mirrored(vh)


@derivatives.pullback("_linalg_svd linalg_svd")
def _svd_pullback(g: Cotangents, y: Sequence[Tensor], a: Tensor, *_: object) -> Tensor:
    require(y[0].rank > 1, "it has no vectors")
    values, count = y[1], y[1].shape[-1]
    u, v = (x.narrow(-1, 0, count) for x in (y[0], mirrored(y[2])))
    if g[0] is None and g[2] is None:
        return matmul(u * g[1].unsqueeze(-2), mirrored(v))
    by_u, by_vh = or_zeros(g, y)[::2]
    by_u, by_v = (x.narrow(-1, 0, count) for x in (by_u, mirrored(by_vh)))
    turn = _skew(mirrored(u) @ by_u) * values.unsqueeze(-2)
    turn = turn + _skew(mirrored(v) @ by_v) * values.unsqueeze(-1)
    result = matmul(u @ _over_gaps(turn, values * values, g[1]), mirrored(v))
    # The longer vectors can also turn out of the space that they span.
    if a.shape[-2] > a.shape[-1]:
        return result + matmul(_outside(u, by_u, values), mirrored(v))
    if a.shape[-2] < a.shape[-1]:
        return result + matmul(u, mirrored(_outside(v, by_v, values)))
    return result


def _outside(basis: Tensor, cotangent: Tensor, values: Tensor) -> Tensor:
    x = compute(basis.shape, lambda *p: _ratio(cotangent.at(*p), values.at(*p[:-2], p[-1])))
    return x - basis @ (mirrored(basis) @ x)


@derivatives.pullback("svd")
def _columns_pullback(
    g: Cotangents, y: Sequence[Tensor], a: Tensor, _: bool, vectors: bool
) -> Tensor:
    require(vectors, "it has no vectors")
    by_vh = None if g[2] is None else mirrored(g[2])
    return _svd_pullback([g[0], g[1], by_vh], [y[0], y[1], mirrored(y[2])], a)


@derivatives.pullback("linalg_svdvals")
def _singular_values_pullback(g: Cotangents, _: Sequence[Tensor], a: Tensor, *__: object) -> Tensor:
    return _svd_pullback([None, g[0], None], svd(a), a)


derivatives.declare(
    "_linalg_eigh _linalg_svd linalg_eigh linalg_svd svd", saves_result=True, once=True
)
derivatives.declare("linalg_eigvalsh linalg_svdvals", saves_result=True, once=True)
