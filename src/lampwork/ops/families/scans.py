"""Running sums, products and extremes along a dim, and differences."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, Op, apply, cast, const, maximum, neutral, select
from lampwork.ir.loops.program import TINY
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents
from lampwork.ops.families.conversion import converted
from lampwork.ops.families.joining import cat
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import compute, concatenate, cumulative
from lampwork.ops.symbolic.scalars import Size, all_of
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.arguments import equal_shapes, without
from lampwork.ops.toolkit.elementwise import widened
from lampwork.ops.toolkit.mutation import clone, write_result
from lampwork.ops.toolkit.positions import scan
from lampwork.ops.toolkit.promotion import working_type

_MOST_DIFFERENCES = 64  # Each order is more code.


def _accumulator(dtype: DType) -> DType:
    """The type that eager keeps a running total in."""
    return DType.FLOAT64 if dtype is DType.FLOAT32 else working_type(dtype)


def _unrolled(how: Op, terms: Tensor, dim: int, wide: DType) -> Tensor:
    """Running totals along a tiny dim, each a formula, which fuses and takes vectors."""

    def total(count: int, *point: Expr) -> Expr:
        parts = (cast(terms.at(*replaced(point, dim, k)), wide) for k in range(count))
        return cast(reduce(partial(apply, how), parts, neutral(how, wide)), terms.dtype)

    shape, counts = replaced(terms.shape, dim, 1), range(1, terms.shape[dim] + 1)
    return concatenate([compute(shape, partial(total, count)) for count in counts], dim)


def _define_total(kind: str, how: Op) -> None:
    @op(f"aten::cum{kind}(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor")
    def running_total(x: Tensor, dim: Size, dtype: DType | None) -> Tensor:
        if dtype is None:
            dtype = x.dtype if x.dtype.is_floating else DType.INT64
        require(dtype is not BOOL, "it has no native form for torch.bool")
        terms, wide = converted(x, dtype), _accumulator(dtype)
        along = wrap_dim(dim, x.rank)
        if x.rank and isinstance(x.shape[along], int) and 1 < x.shape[along] <= TINY:
            return _unrolled(how, terms, along, wide)
        return cumulative(how, x.shape, along, lambda *point: cast(terms.at(*point), wide), dtype)

    @op(f"aten::cum{kind}_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)")
    def in_place(x: Tensor, dim: Size, dtype: DType | None) -> Tensor:
        message = "a result of type {} cannot be written into a tensor of type {}"
        check(dtype in (None, x.dtype), RuntimeError, message, dtype, x.dtype)
        return write_result(x, running_total(x, dim, x.dtype))


_define_total("sum", Op.ADD)
_define_total("prod", Op.MUL)


@op("aten::linalg_vander(Tensor x, *, int? N=None) -> Tensor")
def linalg_vander(x: Tensor, columns: Size | None) -> Tensor:
    """The powers of each element from the 0th up, as running products."""
    is_supported = x.dtype is not BOOL and not x.dtype.is_half
    check(is_supported, RuntimeError, "cannot take the powers of a tensor of type {}", x.dtype)
    shape = list(x.shape) or [1]
    columns = shape[-1] if columns is None else columns
    check(columns > 1, RuntimeError, "N must be greater than 1, but is {}", columns)
    powers = x.unsqueeze(-1).expand([*shape, columns - 1]).cumprod(-1)
    return cat([compute([*shape, 1], lambda *_: const(1, powers.dtype)), powers], -1)


@op(
    "aten::diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None)"
    " -> Tensor"
)
def diff(x: Tensor, times: Size, dim: Size, before: Tensor | None, after: Tensor | None) -> Tensor:
    check(x.rank > 0, RuntimeError, "a tensor with no dims has no differences")
    check(times >= 0, RuntimeError, "the order of differences cannot be {}", times)
    dim, parts = wrap_dim(dim, x.rank), [part for part in (before, x, after) if part is not None]
    check(all(part.rank == x.rank for part in parts), RuntimeError, "its ends have another rank")
    require(times <= _MOST_DIFFERENCES, f"its order is above {_MOST_DIFFERENCES}")
    others = without(x.shape, dim)
    fits = all_of(equal_shapes(without(part.shape, dim), others) for part in parts)
    check(fits, RuntimeError, "its ends differ from it in another dim than {}", dim)
    if times == 0:
        return clone(x)
    x = cat(parts, dim) if len(parts) > 1 else x
    for _ in range(times):
        later, earlier = x.slice(dim, 1), x.slice(dim, 0, -1)
        x = later.logical_xor(earlier) if x.dtype is BOOL else later - earlier
    return x


@derivatives.substitute("diff")
def _diff_substitute(x: Tensor, times: Size, *_: object) -> Any:
    require(times != 0, "eager then leaves its other operands without a gradient")
    return NotImplemented


def _define_extreme(how: Op) -> None:
    @op(f"aten::cum{how}(Tensor self, int dim) -> (Tensor values, Tensor indices)")
    def running_extreme(x: Tensor, dim: Size) -> tuple[Tensor, Tensor]:
        along = wrap_dim(dim, x.rank)
        terms = converted(x, working_type(x.dtype))
        best = scan(compute(x.shape, terms.at), along, lambda a, b: apply(how, a, b))

        def record(*point: Expr) -> Expr:
            """An element's own position if it ties the best so far, or is a NaN."""
            own = terms.at(*point)
            leads = own.eq(best.at(*point)) | own.ne(own)
            return select(leads, point[along], 0) if point else const(0)

        positions = scan(compute(x.shape, record), along, maximum)
        return x.gather(along, positions), positions


_define_extreme(Op.MAX)
_define_extreme(Op.MIN)


@op("aten::logcumsumexp(Tensor self, int dim) -> Tensor")
def logcumsumexp(x: Tensor, dim: Size) -> Tensor:
    require(x.dtype.is_floating, f"it has no native form for {x.dtype}")

    def log_add_exp(a: Expr, b: Expr) -> Expr:
        low, high = apply(Op.MIN, a, b), apply(Op.MAX, a, b)
        infinite = low.eq(high) & abs(low).eq(float("inf"))
        return select(infinite, a, high + apply(Op.LOG1P, apply(Op.EXP, low - high)))

    running = converted(x, _accumulator(x.dtype))
    return converted(scan(running, wrap_dim(dim, x.rank), log_add_exp), x.dtype)


@derivatives.pullback("cumprod")
def _cumprod_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: object) -> Any:
    """Quotients up to the first zero. That gets the products without it, and the rest nothing."""
    length = x.shape[wrap_dim(dim, x.rank)] if x.rank else 1
    if isinstance(length, int) and length <= TINY:
        return g[0] if length < 2 else NotImplemented

    def from_here_on(terms: Tensor) -> Any:
        return terms.flip([dim]).cumsum(dim).flip([dim])

    cotangent, x = widened(g[0]), widened(x)
    zeros = x.eq(0).cumsum(dim)
    is_first = x.eq(0) & zeros.eq(1)
    at_first = from_here_on(cotangent * where(is_first, 1, x).cumprod(dim))
    quotients = from_here_on(where(zeros.eq(0), cotangent * y[0], 0)) / x
    return where(zeros.eq(0), quotients, where(is_first, at_first, 0))


@derivatives.pullback("linalg_vander")
def _vander_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, _: Size | None) -> Tensor:
    powers = y[0].slice(-1, 1)
    points = x.unsqueeze(-1).expand(list(powers.shape))
    slopes = _cumprod_pullback([g[0].slice(-1, 1)], [powers], points, -1, None)
    return slopes if slopes is NotImplemented else slopes.sum(-1).reshape(list(x.shape))


@derivatives.pullback("cumsum")
def _cumsum_pullback(g: Cotangents, y: Sequence[Tensor], x: Tensor, dim: Size, _: object) -> Any:
    return g[0].flip([dim]).cumsum(dim).flip([dim]) if x.rank else g[0]


derivatives.declare("cummax cummin cumprod cumsum diff linalg_vander")
