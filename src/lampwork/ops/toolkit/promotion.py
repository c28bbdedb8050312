"""Eager's rules for the dtype and the shape of a result."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import reduce

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, INDEX
from lampwork.ops.symbolic.emission import check, decided, default_dtype, proven, require
from lampwork.ops.symbolic.layout import Sizes
from lampwork.ops.symbolic.scalars import Scalar, Size, choose, same, scalar_dtype
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import check_count, element_of, equal_shapes

LARGEST = {
    DType.FLOAT16: (2 - 2**-10) * 2**15,
    DType.BFLOAT16: (2 - 2**-7) * 2**127,
    DType.FLOAT32: (2 - 2**-23) * 2**127,
    DType.FLOAT64: sys.float_info.max,
}


def category(dtype: DType) -> int:
    """Bools, integers, floats, complex numbers. A value may be written into its own or above."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating else 0 if dtype is BOOL else 1


def complex_type(dtype: DType) -> DType:
    """The complex type of the same precision."""
    require(dtype.part in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {dtype}")
    return dtype.paired


def promote_types(a: DType, b: DType) -> DType:
    if a.is_complex or b.is_complex:
        return complex_type(promote_types(a.part, b.part))
    if category(a) != category(b):
        return max(a, b, key=category)
    if a is not b and a.itemsize == b.itemsize:
        return DType.FLOAT32 if a.is_floating else DType.INT16
    return max(a, b, key=lambda dtype: dtype.itemsize)


def result_type(*operands: Tensor | Scalar) -> DType:
    """Tensors with dims outrank 0-dim ones, which outrank numbers, unless in a lower category."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    tiers = [[x.dtype for x in tensors if bool(x.rank) is has_dims] for has_dims in (True, False)]
    tiers.append([scalar_dtype(x) for x in operands if not isinstance(x, Tensor)])
    candidates = [(reduce(promote_types, tier), tier is tiers[-1]) for tier in tiers if tier]
    dtype, from_numbers = max(candidates, key=lambda candidate: category(candidate[0]))
    if dtype.is_complex:  # Its precision is that of the first tier to have one.
        dtype, from_numbers = next(x for x in candidates if x[0].is_inexact)
        return complex_type(default_dtype() if from_numbers else dtype)
    if from_numbers and dtype.is_floating:
        return default_dtype()
    return DType.INT64 if dtype is INDEX else dtype


def to_float(dtype: DType) -> DType:
    return dtype if dtype.is_inexact else default_dtype()


def working_type(dtype: DType) -> DType:
    """Half types are computed in float32, and rounded once."""
    return DType.FLOAT32 if dtype.is_half else dtype


def shared_type(*tensors: Tensor | None) -> DType:
    """The dtype of the tensors given to an operator that does not promote."""
    dtypes = list(dict.fromkeys(x.dtype for x in tensors if x is not None))
    check(len(dtypes) == 1, RuntimeError, "the tensors must have one dtype, but have {}", dtypes)
    return dtypes[0]


def floating_type(*tensors: Tensor | None) -> DType:
    """Like `shared_type`, for an operator that is only native on floats."""
    for dtype in (x.dtype for x in tensors if x is not None):
        require(dtype.is_floating, f"it has no native form for {dtype}")
    return shared_type(*tensors)


def check_fits(dtype: DType, *operands: Tensor | Scalar) -> None:
    """Raise for a number that overflows `dtype`, as eager does where it converts one."""
    for value in operands:
        if not isinstance(value, Tensor):
            element_of(value, dtype)


def check_shape(what: str, shape: Sizes, wanted: Sizes) -> None:
    fits = equal_shapes(shape, wanted)
    check(fits, RuntimeError, "expected shape {} for {}, not {}", list(wanted), what, list(shape))


def broadcast_shapes(shapes: Iterable[Sizes]) -> tuple[Size, ...]:
    result: tuple[Size, ...] = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        operands = _padded(result, rank), _padded(shape, rank)
        pairs = zip(*operands, strict=True)
        result = tuple([_broadcast(a, b, result, shape) for a, b in pairs])
        if not any(all(map(same, result, operand)) for operand in operands):
            check_count(result)
    return result


def _padded(shape: Sizes, rank: int) -> Sizes:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _broadcast(a: Size, b: Size, left: Sizes, right: Sizes) -> Size:
    if same(a, b) or same(b, 1) or decided(b == 1):
        return a
    if decided(a == 1):
        return b
    fits = (a == b) | (a == 1) | (b == 1)
    check(fits, RuntimeError, "shapes {} and {} cannot be broadcast", list(left), list(right))
    if decided(a != 1) or proven(a == b):
        return a
    size: Size = b if decided(b != 1) else choose(a == 1, b, a)
    return size


def broadcast_to(x: Tensor, shape: Sizes) -> Tensor:
    """A view of `x` with this shape. A size that may turn out to be 1 gets a run-time stride."""
    message = "a tensor of shape {} cannot be broadcast to {}"
    check(x.rank <= len(shape), RuntimeError, message, list(x.shape), list(shape))
    strides: list[Size] = [0] * (len(shape) - x.rank)
    for own, stride, size in zip(x.shape, x.strides, shape[len(strides) :], strict=True):
        if not same(own, size) and not proven(own == size):
            check((own == size) | (own == 1), RuntimeError, message, list(x.shape), list(shape))
            is_one = decided(own == 1)
            stride = choose(own == 1 if is_one is None else is_one, 0, stride)
        strides.append(stride)
    for dim in reversed(range(len(shape) - x.rank if x.rank else 0)):
        if same(shape[dim], 1):  # It addresses nothing, but may break a tie in a result's layout.
            strides[dim] = strides[dim + 1] * shape[dim + 1]
    return x.restride(shape, strides)
