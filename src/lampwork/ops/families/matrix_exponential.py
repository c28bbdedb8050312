"""The exponential of a matrix, by scaling, a Taylor series and squaring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Reduction, cast, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, zeros
from lampwork.ops.families.joining import cat
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.primitives import accumulate, compute, read_size, reduce_over, store
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.matrices import check_matrices, identity, mirrored

# The series is summed in blocks of this many terms, each of which costs one product.
_BLOCK = 4
# With a norm of at most 1, the first term left out is below the rounding.
_TERMS = {DType.FLOAT32: 12, DType.FLOAT64: 20}


def _series(a: Tensor) -> Tensor:
    powers = [compute(a.shape, identity(a.dtype)), a]
    while len(powers) <= _BLOCK:
        powers.append(powers[-1] @ a)
    total = None
    for first in reversed(range(0, _TERMS[a.dtype], _BLOCK)):
        block = None if total is None else total @ powers[_BLOCK]
        for k in reversed(range(_BLOCK)):
            term = powers[k] * (1 / math.factorial(first + k))
            block = term if block is None else block + term
        total = block
    assert total is not None
    return total


@op("aten::linalg_matrix_exp(Tensor self) -> Tensor", "aten::matrix_exp")
def matrix_exp(a: Tensor) -> Any:
    check_matrices(a, square=True)
    if a.shape[-1] <= 1:
        return a.exp()
    norms = a.abs().sum(-2, True).amax(-1, True)
    halvings = where(norms.isfinite(), norms.log2().ceil().clamp_min(0), 0)
    result = _series(where(norms.isfinite(), a * (-halvings).exp2(), math.nan))
    result = compute(result.shape, result.at)

    def square(turn: Size, total: Size) -> Size:
        store(result, where(halvings > turn, result @ result, result))
        return total

    most = reduce_over(Reduction.MAX, halvings.shape, lambda *p: cast(halvings.at(*p), DType.INT64))
    accumulate(read_size(select(most < 0, 0, most)), square)
    return result


@derivatives.pullback("linalg_matrix_exp matrix_exp")
def _exponential_pullback(g: Cotangents, _: Sequence[Tensor], a: Tensor) -> Any:
    """The exponential of [[A, G], [0, A]] holds the derivative at A in the direction G."""
    n, turned = a.shape[-1], mirrored(a)
    rows = [cat([turned, g[0]], -1), cat([zeros(a.shape, a.dtype), turned], -1)]
    return matrix_exp(cat(rows, -2)).narrow(-2, 0, n).narrow(-1, n, n)


derivatives.declare("linalg_matrix_exp matrix_exp", once=True)
