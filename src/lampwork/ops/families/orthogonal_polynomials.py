"""The classical orthogonal polynomials, each by its recurrence in the degree."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import FALSE, Expr, Op, Reduction, apply, cast, const, select
from lampwork.ops import derivatives
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.primitives import (
    accumulate,
    compute,
    read_size,
    reduce_over,
    repeat_until,
    store,
)
from lampwork.ops.symbolic.scalars import MAX_SIZE, Scalar, Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import TO_FLOAT, map_elements, map_unpromoted

# Up to this degree a constant one is written out as a formula, which can fuse.
_MOST_UNROLLED = 32
# Any other is reached by passes over the whole tensor, which each take so many steps.
_STEPS_IN_A_PASS = 4
_HIGHEST_HERMITE = {DType.FLOAT32: 128, DType.FLOAT64: 512}  # Beyond it, eager gives NaN.


@dataclass(frozen=True, slots=True)
class Family:
    """The polynomial of degree 0 is 1."""

    first: Callable[[Expr], Expr]
    # Of degree k + 1, given x, k, and those of degrees k and k - 1.
    following: Callable[[Expr, Expr, Expr, Expr], Expr]
    # Where a high degree needs no recurrence, and the value there.
    shortcut: Callable[[Expr, Expr], tuple[Expr, Expr]] = lambda x, degree: (FALSE, x)
    argument: Callable[[Expr], Expr] = lambda x: x


def _whole(degree: Expr) -> Expr:
    """As in eager, one that no integer can hold counts as negative."""
    return cast(select(abs(degree) < 2.0**63, degree, -1), DType.INT64)


def _unrolled(family: Family, degree: int, given: Expr, _: Expr) -> Expr:
    x = family.argument(given)
    values = [const(1, x.dtype), family.first(x)]
    for k in range(1, degree):
        values.append(family.following(x, const(k, x.dtype), values[k], values[k - 1]))
    return values[degree]


def _by_passes(family: Family, xs: Tensor, degrees: Tensor) -> Tensor:
    """Every element takes the same steps, but keeps its value once it is at its own degree."""
    lasts = map_unpromoted(lambda x, n: select(family.shortcut(x, n)[0], 0, n), xs, degrees)
    values = map_unpromoted(family.first, xs)
    earlier = map_unpromoted(lambda x: const(1, x.dtype), xs)
    reached = compute((), lambda: const(1, DType.INT64))

    def advanced(which: int, x: Expr, last: Expr, value: Expr, before: Expr) -> Expr:
        for step in range(_STEPS_IN_A_PASS):
            k = reached.at() + step
            following = family.following(x, cast(k, x.dtype), value, before)
            value, before = select(k < last, following, value), value
        return (value, before)[which]

    def is_done(*point: Expr) -> Expr:
        value = values.at(*point)
        return (lasts.at(*point) <= reached.at()) | value.ne(value)

    def one_pass() -> Expr:
        state = xs, lasts, values, earlier
        new_values, new_earlier = (map_unpromoted(partial(advanced, n), *state) for n in (0, 1))
        store(values, new_values)
        store(earlier, new_earlier)
        store(reached, reached + _STEPS_IN_A_PASS)
        return reduce_over(Reduction.MIN, xs.shape, is_done)

    def take_shortcuts(_: Size, total: Size) -> Size:
        found = map_unpromoted(
            lambda x, n, y: select(*family.shortcut(x, n), y), xs, degrees, values
        )
        store(values, found)
        return total

    repeat_until(MAX_SIZE, one_pass)
    # They are costly, and seldom wanted.
    has_shortcut = map_unpromoted(lambda x, n: family.shortcut(x, n)[0], xs, degrees).any()
    accumulate(read_size(cast(has_shortcut.at(), DType.INT64)), take_shortcuts)
    return map_unpromoted(lambda n, y: select(n > 0, y, cast(n.eq(0), y.dtype)), degrees, values)


def _evaluate(family: Family, x: Tensor | Scalar, degree: Tensor | Scalar) -> Tensor:
    require(isinstance(x, Tensor) or isinstance(degree, Tensor), "neither operand is a tensor")
    xs = map_elements(lambda x, _: family.argument(x), TO_FLOAT, x, degree)
    require(not xs.dtype.is_half, f"it has no native form for {xs.dtype}")
    if isinstance(degree, int | float) and 0 <= degree <= _MOST_UNROLLED:
        return map_elements(partial(_unrolled, family, int(degree)), TO_FLOAT, x, degree)
    degrees = map_elements(lambda _, n: n, TO_FLOAT, x, degree)
    return _by_passes(family, xs, map_unpromoted(_whole, degrees))


def _by_angle(first: Callable[[Expr], Expr], given: Expr, degree: Expr) -> tuple[Expr, Expr]:
    """Between -1 and 1, each of Chebyshev's four kinds is a sum of one cosine and one sine."""
    x, n = cast(given, DType.FLOAT64), cast(degree, DType.FLOAT64)
    angle, sine = apply(Op.ACOS, x) * n, apply(Op.SQRT, (1 - x) * (1 + x))
    limit = select((degree & 1).eq(0), n * x, n)
    ratio = select(sine.eq(0), limit, apply(Op.SIN, angle) / sine)
    value = apply(Op.COS, angle) + (first(x) - x) * ratio
    return (degree > _MOST_UNROLLED) & (abs(given) <= 1), cast(value, given.dtype)


def _chebyshev(first: Callable[[Expr], Expr]) -> Family:
    return Family(first, lambda x, k, q, p: (x + x) * q - p, partial(_by_angle, first))


def _overflowed(x: Expr, degree: Expr) -> tuple[Expr, Expr]:
    return degree > _HIGHEST_HERMITE[x.dtype], const(math.nan, x.dtype)


_CHEBYSHEV = {
    "chebyshev_polynomial_t": _chebyshev(lambda x: x),
    "chebyshev_polynomial_u": _chebyshev(lambda x: x + x),
    "chebyshev_polynomial_v": _chebyshev(lambda x: x + x - 1),
    "chebyshev_polynomial_w": _chebyshev(lambda x: x + x + 1),
}
_FAMILIES = {
    **_CHEBYSHEV,
    **{f"shifted_{n}": replace(f, argument=lambda x: x + x - 1) for n, f in _CHEBYSHEV.items()},
    "hermite_polynomial_h": Family(
        lambda x: x + x, lambda x, k, q, p: (x + x) * q - (k + k) * p, _overflowed
    ),
    "hermite_polynomial_he": Family(lambda x: x, lambda x, k, q, p: x * q - k * p, _overflowed),
    "laguerre_polynomial_l": Family(
        lambda x: 1 - x, lambda x, k, q, p: ((k + k + (1 - x)) * q - k * p) / (k + 1)
    ),
    "legendre_polynomial_p": Family(
        lambda x: x, lambda x, k, q, p: ((k + k + 1) * x * q - k * p) / (k + 1)
    ),
}

for _name, _family in _FAMILIES.items():
    op(f"aten::special_{_name}(Operand x, Operand n) -> Tensor")(partial(_evaluate, _family))
    derivatives.declare(f"special_{_name}", is_constant=True)  # Eager gives them no gradient.
