"""Giving the same elements another shape: as a view exactly when eager's result is one."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from lampwork.ops import derivatives
from lampwork.ops.families.views import unsqueeze
from lampwork.ops.symbolic.emission import check, decided, fail, proven, require
from lampwork.ops.symbolic.layout import Sizes, dense_strides, is_dense, row_major
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import Size, choose, negate, same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import checked_shape, known_size, pick


def inferred_shape(sizes: Sizes, count: Size) -> tuple[Size, ...]:
    """`sizes` with any -1 worked out, checked to hold `count` elements."""
    message = "the shape {} is invalid for a tensor of {} elements"
    missing = [pick(size == -1, True, False) for size in sizes]
    check(sum(missing) <= 1, RuntimeError, message, list(sizes), count)
    given = [choose(absent, 1, size) for absent, size in zip(missing, sizes, strict=True)]
    if not (all(proven(size > 0) for size in given) and same(prod(given), count)):
        given = list(checked_shape(given))
    known, infers = prod(given), sum(missing) > 0
    check(negate(infers) | (known > 0), RuntimeError, message, list(sizes), count)
    quotient = known_size(count // choose(infers, known, 1))
    check(choose(infers, known * quotient, known) == count, RuntimeError, message, sizes, count)
    return tuple(choose(absent, quotient, n) for absent, n in zip(missing, given, strict=True))


def _runs(x: Tensor) -> tuple[list[tuple[Size, Size]], bool]:
    """The evenly spaced runs of elements, innermost first, each as its length and its stride; and
    whether it is certain that no two of them form one run."""
    runs: list[tuple[Size, Size]] = []
    certain = True
    for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
        is_one = decided(size == 1)
        if is_one:
            continue
        joins = decided(stride == runs[-1][0] * runs[-1][1]) if runs else False
        if joins:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
        certain = certain and is_one is not None and joins is not None
    return runs, certain


def _view_strides(x: Tensor, shape: Sizes) -> Sizes | None:
    """Strides that give `x` this shape, if no new dim would straddle two runs."""
    if len(shape) == x.rank and all(map(same, shape, x.shape)):
        return x.strides
    if is_dense(x.shape, x.strides, row_major(x.rank)) or decided(x.count == 0):
        return dense_strides(shape)
    runs, certain = _runs(x)
    strides: list[Size] = []
    covered: Size = 1
    runs = runs or [(1, 1)]
    for size in reversed(shape):
        if len(runs) > 1 and not same(size, 1):
            finished = decided(covered == runs[0][0])
            certain = certain and finished is not None
            if finished:
                runs, covered = runs[1:], 1
        strides.append(covered * runs[0][1])
        covered = covered * size
    require(certain or len(runs) == 1, "whether it copies depends on a size that depends on data")
    return strides[::-1] if len(runs) == 1 else None


@op("aten::view(Tensor(a) self, int[] size) -> Tensor(a)", "aten::_unsafe_view")
def view(x: Tensor, sizes: Sizes) -> Tensor:
    shape = inferred_shape(sizes, x.count)
    if (strides := _view_strides(x, shape)) is None:
        message = "a tensor of shape {} and strides {} cannot be viewed as {}; use reshape"
        fail(RuntimeError, message, list(x.shape), list(x.strides), list(shape))
    return x.restride(shape, strides)


def copied_as(x: Tensor, shape: Sizes) -> Tensor:
    """A contiguous copy with another shape, which is known to hold as many elements."""
    return compute(x.shape, x.at).restride(shape, dense_strides(shape))


@op("aten::view_copy(Tensor self, int[] size) -> Tensor")
def view_copy(x: Tensor, sizes: Sizes) -> Tensor:
    return copied_as(x, inferred_shape(sizes, x.count))


def _reshaped(x: Tensor, shape: Sizes) -> Tensor:
    strides = _view_strides(x, shape)
    return copied_as(x, shape) if strides is None else x.restride(shape, strides)


@op("aten::reshape(Tensor(a) self, int[] shape) -> Tensor(a)")
def reshape(x: Tensor, sizes: Sizes) -> Tensor:
    return _reshaped(x, inferred_shape(sizes, x.count))


@op("aten::view_as(Tensor(a) self, Tensor other) -> Tensor(a)")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return view(x, other.shape)


@op("aten::reshape_as(Tensor(a) self, Tensor other) -> Tensor(a)")
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return reshape(x, other.shape)


@op("aten::flatten(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)")
def flatten(x: Tensor, start_dim: Size, end_dim: Size) -> Tensor:
    first, last = wrap_dim(start_dim, x.rank), wrap_dim(end_dim, x.rank)
    check(first <= last, RuntimeError, "dims {} to {} cannot be flattened", start_dim, end_dim)
    if first == last and x.rank:
        return x
    return _reshaped(x, (*x.shape[:first], prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@op("aten::ravel(Tensor(a) self) -> Tensor(a)")
def ravel(x: Tensor) -> Tensor:
    return _reshaped(x.contiguous(), (x.count,))


@op("aten::unflatten(Tensor(a) self, int dim, int[] sizes) -> Tensor(a)")
def unflatten(x: Tensor, dim: Size, sizes: Sizes) -> Tensor:
    dim = wrap_dim(dim, x.rank)
    check(len(sizes) > 0, RuntimeError, "a dim cannot be unflattened into no dims")
    check(x.rank > 0, RuntimeError, "a tensor with no dims cannot be unflattened")
    inner = inferred_shape(sizes, x.shape[dim])
    steps = (step * x.strides[dim] for step in dense_strides(inner))
    shape = replaced(x.shape, dim, *inner)
    if not proven(x.shape[dim] > 0):
        shape = checked_shape(shape)
    return x.restride(shape, replaced(x.strides, dim, *steps))


def at_least(x: Tensor, rank: int) -> Tensor:
    """`x` with dims of size 1 added: in front up to two dims, and then behind."""
    while x.rank < rank:
        x = unsqueeze(x, 0 if x.rank < 2 else -1)
    return x


def _define_at_least(rank: int) -> None:
    op(f"aten::atleast_{rank}d(Tensor(a) self) -> Tensor(a)")(lambda x: at_least(x, rank))

    @op(f"aten::atleast_{rank}d.Sequence(Tensor(a)[] tensors) -> Tensor(a)[]")
    def each(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(at_least(x, rank) for x in tensors)


for _rank in (1, 2, 3):
    _define_at_least(_rank)


derivatives.declare(
    "_unsafe_view atleast_1d atleast_2d atleast_3d flatten ravel reshape unflatten view view_copy"
)
derivatives.declare("reshape_as view_as", by_first_only=True)
