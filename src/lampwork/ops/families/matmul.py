"""Products of matrices and vectors."""

from __future__ import annotations

from functools import partial

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, cast
from lampwork.ops import derivatives
from lampwork.ops.families.arithmetic import scaled
from lampwork.ops.families.reduced_precision import reduced_product
from lampwork.ops.symbolic.emission import check, fail, require
from lampwork.ops.symbolic.layout import result_order
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, scalar_dtype
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, check_has_dim, replaced, wrap_dim
from lampwork.ops.toolkit.elementwise import converted, widened
from lampwork.ops.toolkit.mutation import op_with_in_place
from lampwork.ops.toolkit.products import matrix_sums, product_shape
from lampwork.ops.toolkit.promotion import (
    broadcast_shapes,
    broadcast_to,
    check_shape,
    floating_type,
    shared_type,
    working_type,
)


def wide_at(x: Tensor, *indices: Expr) -> Expr:
    return cast(x.at(*indices), working_type(x.dtype))


def product_type(*tensors: Tensor | None) -> DType:
    require(
        all(x is None or x.dtype is not BOOL for x in tensors), "it has no native form for bools"
    )
    return shared_type(*tensors)


def _product(
    a: Tensor, b: Tensor, addend: Tensor | None = None, beta: Scalar = 1, alpha: Scalar = 1
) -> Tensor:
    """`alpha * (a @ b) + beta * addend`, rounded once."""
    if a.dtype is not b.dtype:
        require(a.count != 0 and b.count != 0, "eager takes mixed dtypes in some empty products")
    dtype = product_type(a, b, addend)
    shape = product_shape(a, b)
    addend = None if addend is None else broadcast_to(addend, shape)
    # With a beta of zero eager does not read the addend, so its NaNs do not spread.
    addend = None if beta == 0 else addend

    def finished(total: Expr, *i: Expr) -> Expr:
        total = scaled(total, alpha)
        return cast(total if addend is None else total + scaled(wide_at(addend, *i), beta), dtype)

    if (sums := reduced_product(a, b)) is not None:
        return compute(shape, lambda *i: finished(cast(sums.at(*i), working_type(dtype)), *i))
    return matrix_sums(a, b, working_type(dtype), finished)


@op("aten::matmul(Tensor self, Tensor other) -> Tensor", "aten::linalg_matmul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _product(a, b)


def _check_ranks(ranks: tuple[int, int], a: Tensor, b: Tensor) -> None:
    message = "expected tensors with {} and {} dims, but their shapes are {} and {}"
    check((a.rank, b.rank) == ranks, RuntimeError, message, *ranks, list(a.shape), list(b.shape))
    check_shape("the second tensor's batch", b.shape[:-2], a.shape[:-2])


def _check_batches(a: Tensor, b: Tensor) -> None:
    check_has_dim(a, 1)
    check_has_dim(b, 2)


def _multiply(ranks: tuple[int, int], a: Tensor, b: Tensor) -> Tensor:
    if ranks == (2, 1):
        check_has_dim(a, 0)
    _check_ranks(ranks, a, b)
    return _product(a, b)


def _multiply_and_add(
    ranks: tuple[int, int], x: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar
) -> Tensor:
    if ranks == (3, 3):
        _check_batches(a, b)
    _check_ranks(ranks, a, b)
    require(b.rank > 1 or a.count != 0, "eager then returns the addend as it is")
    whole = FLOAT not in (scalar_dtype(beta), scalar_dtype(alpha))
    require(a.dtype.is_floating or whole, "it truncates its factors")
    require(alpha != 0, "whether eager then reads the matrices depends on its library")
    return _product(a, b, x, beta, alpha)


op("aten::mm(Tensor self, Tensor mat2) -> Tensor")(partial(_multiply, (2, 2)))
op("aten::bmm(Tensor self, Tensor mat2) -> Tensor")(partial(_multiply, (3, 3)))
op("aten::mv(Tensor self, Tensor vec) -> Tensor")(partial(_multiply, (2, 1)))
op("aten::dot(Tensor self, Tensor tensor) -> Tensor")(partial(_multiply, (1, 1)))
op("aten::vdot(Tensor self, Tensor other) -> Tensor")(partial(_multiply, (1, 1)))

_FACTORS = "*, Scalar beta=1, Scalar alpha=1) -> Tensor"
for _signature, _ranks in (
    (f"aten::addmm(Tensor self, Tensor mat1, Tensor mat2, {_FACTORS}", (2, 2)),
    (f"aten::addmv(Tensor self, Tensor mat, Tensor vec, {_FACTORS}", (2, 1)),
    (f"aten::baddbmm(Tensor self, Tensor batch1, Tensor batch2, {_FACTORS}", (3, 3)),
):
    op_with_in_place(_signature)(partial(_multiply_and_add, _ranks))


@op(f"aten::addbmm(Tensor self, Tensor batch1, Tensor batch2, {_FACTORS}")
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    _check_batches(a, b)
    _check_ranks((3, 3), a, b)
    check_shape("the second tensor's rows", b.shape[1:2], a.shape[2:])
    return _multiply_and_add((2, 2), x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha)


@op("aten::linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(weight.rank == 2 or (weight.rank == 1 and bias is None), "the weight is not a matrix")
    if bias is not None:
        require(bias.dtype is x.dtype and bias.rank <= 1, "the bias is not a vector of its dtype")
    return _product(x, weight.t(), bias)


@op("aten::outer(Tensor self, Tensor vec2) -> Tensor", "aten::ger")
def outer(a: Tensor, b: Tensor) -> Tensor:
    _check_ranks((1, 1), a, b)
    column: Tensor = a.unsqueeze(1)
    return column * b


@op_with_in_place(f"aten::addr(Tensor self, Tensor vec1, Tensor vec2, {_FACTORS}")
def addr(x: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    _check_ranks((1, 1), a, b)
    require(x.dtype is a.dtype is b.dtype, "its tensors differ in dtype")
    require(BOOL not in (scalar_dtype(beta), scalar_dtype(alpha)), "a factor is a bool")
    result = _product(a.unsqueeze(1), b.unsqueeze(0), x, beta, alpha)
    addend = broadcast_to(x, result.shape)
    return converted(result, x.dtype, result_order(result.shape, [(addend.shape, addend.strides)]))


@op("aten::linalg_vecdot(Tensor x, Tensor y, *, int dim=-1) -> Tensor")
def vecdot(a: Tensor, b: Tensor, dim: Size) -> Tensor:
    dtype = floating_type(a, b)
    if a.rank == b.rank == 1:  # These do not broadcast.
        check_shape("the second vector", b.shape, a.shape)
    return converted((widened(a) * widened(b)).sum([dim]), dtype)


@op("aten::linalg_cross(Tensor self, Tensor other, *, int dim=-1) -> Tensor")
def linalg_cross(a: Tensor, b: Tensor, dim: Size) -> Tensor:
    check(a.rank == b.rank, RuntimeError, "the operands have {} and {} dims", a.rank, b.rank)
    dtype, dim = product_type(a, b), wrap_dim(dim, a.rank)
    check_has_dim(a, dim)
    fits = (a.shape[dim] == 3) & (b.shape[dim] == 3)
    message = "shapes {} and {} have no cross product along dim {}"
    check(fits, RuntimeError, message, list(a.shape), list(b.shape), dim)
    shape = broadcast_shapes([a.shape, b.shape])
    a, b = broadcast_to(a, shape), broadcast_to(b, shape)

    def element(*i: Expr) -> Expr:
        following, last = (replaced(i, dim, (i[dim] + step) % 3) for step in (1, 2))
        forward = wide_at(a, *following) * wide_at(b, *last)
        return cast(forward - wide_at(a, *last) * wide_at(b, *following), dtype)

    return compute(shape, element)


@op("aten::cross(Tensor self, Tensor other, int? dim=None) -> Tensor")
def cross(a: Tensor, b: Tensor, dim: Size | None) -> Tensor:
    if dim is None:
        dim = next((dim for dim, size in enumerate(a.shape) if size == 3), None)
    if dim is None:
        fail(RuntimeError, "a tensor of shape {} has no dim of size 3", list(a.shape))
    return linalg_cross(a, b, dim)


derivatives.declare("""
addbmm addmm addmv addr baddbmm bmm cross dot ger linalg_cross linalg_matmul linalg_vecdot linear
matmul mm mv outer vdot
""")
