"""Giving the same elements another shape: as a view exactly when eager's result is one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from operator import or_

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, FALSE, Expr, as_expr, bitcast, cast
from lampwork.ops import derivatives
from lampwork.ops.families.views import unsqueeze
from lampwork.ops.symbolic.emission import check, current, decided, proven, require
from lampwork.ops.symbolic.joins import view_or_copy
from lampwork.ops.symbolic.layout import Sizes, dense_strides, is_dense, row_major
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import Scalar, Size, all_of, choose, negate, same, wrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import checked_shape, known_size, pick

_Ask = Callable[[Scalar], bool]
_MOST_CASES = 256  # Each size that data decide multiplies them by about four.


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


def _runs(x: Tensor, holds: _Ask) -> list[tuple[Size, Size]]:
    """The evenly spaced runs of elements, innermost first, each as its length and its stride."""
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
        if holds(size == 1):
            continue
        if runs and holds(stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    return runs


def _view_strides(x: Tensor, shape: Sizes, holds: _Ask) -> Sizes | None:
    """Strides that give `x` this shape, if no new dim would straddle two runs."""
    if len(shape) == x.rank and all(map(same, shape, x.shape)):
        return x.strides
    if is_dense(x.shape, x.strides, row_major(x.rank)) or holds(x.count == 0):
        return dense_strides(shape)
    runs = _runs(x, holds) or [(1, 1)]
    strides: list[Size] = []
    covered: Size = 1
    for size in reversed(shape):
        if len(runs) > 1 and not same(size, 1) and holds(covered == runs[0][0]):
            runs, covered = runs[1:], 1
        strides.append(covered * runs[0][1])
        covered = covered * size
    return strides[::-1] if len(runs) == 1 else None


def _as_view(x: Tensor, shape: Sizes) -> tuple[Scalar, Tensor]:
    """When `x` can be viewed with this shape, and the view.

    A size that data decide may be 0 or 1 by chance, and so allow a view that other sizes do not.
    Each question that cannot be settled is answered no, and then yes.
    """
    pending: list[dict[Expr, bool]] = [{}]

    def holds(answers: dict[Expr, bool], condition: Scalar) -> bool:
        if (known := decided(condition)) is not None:
            return known
        if (test := as_expr(condition, BOOL)) not in answers:
            pending.append(answers | {test: True})
        return answers.setdefault(test, False)

    is_view, merged = wrap(FALSE), dense_strides(shape)
    for number, answers in enumerate(pending):
        require(number < _MOST_CASES, "whether it copies depends on many sizes that data decide")
        if (strides := _view_strides(x, shape, partial(holds, answers))) is None:
            continue
        if number == 0:
            return True, x.restride(shape, strides)
        case = all_of(wrap(test if answer else ~test) for test, answer in answers.items())
        is_view = is_view | case
        if not is_dense(shape, strides, row_major(len(shape))):
            merged = tuple(choose(case, *pair) for pair in zip(strides, merged, strict=True))
    return is_view, x.restride(shape, merged)


@op("aten::view(Tensor(a) self, int[] size) -> Tensor(a)", "aten::_unsafe_view")
def view(x: Tensor, sizes: Sizes) -> Tensor:
    shape = inferred_shape(sizes, x.count)
    is_view, result = _as_view(x, shape)
    message = "a tensor of shape {} and strides {} cannot be viewed as {}; use reshape"
    check(is_view, RuntimeError, message, list(x.shape), list(x.strides), list(shape))
    return result


def copied_as(x: Tensor, shape: Sizes) -> Tensor:
    """A contiguous copy with another shape, which is known to hold as many elements."""
    return compute(x.shape, x.at).restride(shape, dense_strides(shape))


@op("aten::view_copy(Tensor self, int[] size) -> Tensor")
def view_copy(x: Tensor, sizes: Sizes) -> Tensor:
    return copied_as(x, inferred_shape(sizes, x.count))


_INTEGER_OF_SIZE = {x.itemsize: x for x in (DType.UINT8, DType.INT16, DType.INT32, DType.INT64)}


@op("aten::view_copy.dtype(Tensor self, ScalarType dtype) -> Tensor")
def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """The same bytes as another dtype. Every target has an element's low bytes first."""
    require(BOOL not in (x.dtype, dtype), "it reinterprets bools")
    require(not (x.dtype.is_floating and dtype.is_floating), "it reinterprets floats as floats")
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return compute(x.shape, lambda *i: bitcast(x.at(*i), dtype))
    check(x.rank > 0 and x.strides[-1] == 1, RuntimeError, "the last dim must have a stride of 1")
    *rows, length = x.shape
    check(length * old % new == 0, RuntimeError, "{} elements fill no whole {}", length, dtype)
    if new > old:
        require(same(x.offset % (new // old), 0), "it may start in the middle of an element")

    def bits(*i: Expr) -> Expr:
        value = cast(bitcast(x.at(*i), _INTEGER_OF_SIZE[old]), DType.INT64)
        return value if old == 8 else value & (1 << 8 * old) - 1

    def piece(*i: Expr) -> Expr:
        shifted = bits(*i[:-1]) >> cast(i[-1] * 8 * new, DType.INT64)
        return bitcast(cast(shifted, _INTEGER_OF_SIZE[new]), dtype)

    def joined(*i: Expr) -> Expr:
        pieces = (bits(*i[:-1], i[-1] * (new // old) + k) << 8 * old * k for k in range(new // old))
        return bitcast(cast(reduce(or_, pieces), _INTEGER_OF_SIZE[new]), dtype)

    shape = (*rows, length * old // new)
    if new > old:
        return compute(shape, joined)
    return compute((*x.shape, old // new), piece).restride(shape, dense_strides(shape))


def _reshaped(x: Tensor, shape: Sizes) -> Tensor:
    is_view, result = _as_view(x, shape)
    if is_view is True:
        return result
    # A derivative needs only the values.
    if is_view is False or current().substitutes is not None:
        return copied_as(x, shape)
    return view_or_copy(is_view, result, lambda: copied_as(x, shape))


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
