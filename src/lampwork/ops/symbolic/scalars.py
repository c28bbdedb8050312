"""Python numbers that are only known at run time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NoReturn

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    BOOL,
    INDEX,
    ZERO,
    Const,
    Expr,
    Op,
    Operand,
    apply,
    as_expr,
    cast,
    const,
    fits,
    maximum,
    minimum,
    select,
    terms,
)
from lampwork.ops.symbolic.emission import NeedsConstant, check, decided, require, settle

FLOAT = DType.FLOAT64
INT_LIMIT = 2.0**63
_EXACT_INTS = 2.0**53  # A float holds every int up to this.
MAX_SIZE = 1 << 48  # No tensor has more elements along one dim.


def _binary(function: Callable[[Expr, Expr], Expr], least: DType = INDEX) -> Any:
    def forward(a: Any, b: Any) -> Any:
        if not isinstance(a, _NUMBERS) or not isinstance(b, _NUMBERS):
            return NotImplemented
        return wrap(function(*_promote(least, a, b)))

    return forward


def _comparison(function: Callable[[Expr, Expr], Expr], least: DType = INDEX) -> Any:
    """Python compares an int with a float exactly, even where converting the int would round it."""
    rounded = _binary(function, least)

    def compare(a: Any, b: Any) -> Any:
        verdict = rounded(a, b)
        if verdict is NotImplemented or {scalar_dtype(a), scalar_dtype(b)} != {INDEX, FLOAT}:
            return verdict
        whole, real = sorted(map(unwrap, (a, b)), key=lambda x: x.dtype)
        is_doubtful = cast(whole, FLOAT).eq(real) & (abs(real) >= _EXACT_INTS)
        if max(-whole.low, whole.high) < _EXACT_INTS or (
            isinstance(real, Const) and abs(real.value) < _EXACT_INTS
        ):
            return verdict
        excess = select(real < INT_LIMIT, whole - cast(real, INDEX), -1)
        pair = (excess, ZERO) if scalar_dtype(a) is INDEX else (ZERO, excess)
        return choose(is_doubtful, wrap(function(*pair)), verdict)

    return compare


def _reflected(forward: Any) -> Any:
    return lambda a, b: forward(b, a)


def _divisor(b: Expr) -> Expr:
    check(b.ne(0), ZeroDivisionError, "division by zero")
    return b


def float_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Floor division and remainder of floats, rounded as both Python and torch round them."""
    rest = apply(Op.FMOD, a, b)
    adjust = rest.ne(0) & ((rest < 0) ^ (b < 0))
    ratio = (a - rest) / b
    ratio = select(adjust, ratio - 1, ratio)
    floor = apply(Op.FLOOR, ratio)
    floor = select(ratio - floor > 0.5, floor + 1, floor)
    quotient = select(ratio.eq(0), apply(Op.COPYSIGN, 0, a / b), floor)
    return quotient, select(adjust, rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype is FLOAT:
        return float_divmod(a, _divisor(b))[0]
    check_width(a.ne(INDEX.limits[0]) | b.ne(-1))
    return a // _divisor(b)


def _modulo(a: Expr, b: Expr) -> Expr:
    if a.dtype is FLOAT:
        return apply(Op.COPYSIGN, float_divmod(a, _divisor(b))[1], b)
    return a % _divisor(b)


def _bitwise(op: Op) -> Any:
    def function(a: Expr, b: Expr) -> Expr:
        require(a.dtype is not FLOAT, "a float has no bits")
        return apply(op, a, b)

    return _binary(function, BOOL)


class Sym:
    """An int, float or bool that follows Python's rules. Known values are never wrapped.

    Asking for its value, as `if` and `range` do, adds a guard or gives up on native code, so
    ordinary Python run on it is right by default.
    """

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__ = _binary(operator.sub)
    __truediv__ = _binary(lambda a, b: a / _divisor(b), FLOAT)
    __floordiv__ = _binary(_floor_divide)
    __mod__ = _binary(_modulo)
    __rsub__ = _reflected(__sub__)
    __rtruediv__ = _reflected(__truediv__)
    __rfloordiv__ = _reflected(__floordiv__)
    __rmod__ = _reflected(__mod__)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    __eq__ = _comparison(Expr.eq, BOOL)
    __ne__ = _comparison(Expr.ne, BOOL)
    __and__ = __rand__ = _bitwise(Op.AND)
    __or__ = __ror__ = _bitwise(Op.OR)
    __xor__ = __rxor__ = _bitwise(Op.XOR)

    def __neg__(self) -> Any:
        return wrap(-_promote(INDEX, self)[0])

    def __pos__(self) -> Any:
        return wrap(_promote(INDEX, self)[0])

    def __abs__(self) -> Any:
        (x,) = _promote(INDEX, self)
        check_no_overflow(-x)
        return wrap(abs(x))

    def __invert__(self) -> Any:
        return -1 - _whole(self)

    def __lshift__(self, count: Any) -> Any:
        return _whole(self) * _power_of_two(count)

    def __rshift__(self, count: Any) -> Any:
        return _whole(self) // _power_of_two(count)

    def __rlshift__(self, other: Any) -> Any:
        return other << operator.index(self)

    def __rrshift__(self, other: Any) -> Any:
        return other >> operator.index(self)

    def __pow__(self, exponent: Any) -> Any:
        return _power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return _power(base, self)

    def __bool__(self) -> bool:
        return bool(settle(cast(self.expr, BOOL)))

    def __index__(self) -> int:
        require(self.expr.dtype is not FLOAT, "a float is used as an index")
        return int(settle(self.expr))

    def __hash__(self) -> int:
        return hash(operator.index(self))

    def _unknown(self, *_: object) -> NoReturn:
        raise NeedsConstant("it needs the value of a number that is only known at run time")

    __float__ = __str__ = __repr__ = __format__ = __round__ = __trunc__ = _unknown


Size = int | Sym
Scalar = bool | int | float | Sym
_NUMBERS = (int, float, Sym)


def is_scalar(value: object) -> bool:
    return type(value) in (bool, int, float, Sym)


def scalar_dtype(value: Scalar) -> DType:
    if isinstance(value, Sym):
        return value.expr.dtype
    if isinstance(value, complex):
        return DType.COMPLEX128
    return BOOL if isinstance(value, bool) else INDEX if isinstance(value, int) else FLOAT


def unwrap(value: Scalar) -> Expr:
    """The number as an expression of its own type."""
    if isinstance(value, Sym):
        return value.expr
    low, high = INDEX.limits
    require(not isinstance(value, int) or low <= value <= high, "an int is wider than 64 bits")
    return const(value, scalar_dtype(value))


def wrap(x: Expr) -> Any:
    """An expression as a Python number."""
    x = cast(x, FLOAT if x.dtype.is_floating else BOOL if x.dtype is BOOL else INDEX)
    return x.value if isinstance(x, Const) else Sym(x)


def _promote(least: DType, *values: Scalar) -> list[Expr]:
    dtype = max(least, *map(scalar_dtype, values), key=(BOOL, INDEX, FLOAT).index)
    return [cast(unwrap(value), dtype) for value in values]


def _whole(number: Sym) -> Any:
    require(number.expr.dtype is not FLOAT, "a float has no bits")
    return number


def _power_of_two(count: Any) -> int:
    require(operator.index(count) < 63, "an int is shifted by its whole width")
    return 1 << operator.index(count)


def _expect(condition: Expr, reason: str, error: type[Exception]) -> None:
    """Leave to Python what only it can do. If data decide that, all that is left is to raise."""
    require(decided(condition) is not False, reason)
    check(condition, error, f"{reason}, which compiled code cannot hold")


def check_width(holds: Expr) -> None:
    _expect(holds, "an int is wider than 64 bits", OverflowError)


def check_no_overflow(x: Expr) -> None:
    """Python's ints never wrap, so neither may one that the program computed."""
    if x.dtype is not INDEX or fits(x):
        return
    estimate = const(0, FLOAT)
    for monomial, scale in terms(x).items():
        require(abs(scale) <= INT_LIMIT, "an int is wider than 64 bits")
        factors = [f for atom in monomial for f in (atom.args if atom.op is Op.MUL else [atom])]
        estimate += math.prod((cast(f, FLOAT) for f in factors), start=const(scale, FLOAT))
    # The estimate is rounded, but is still far from a value that has wrapped.
    is_near = abs(estimate - cast(x, FLOAT)) < INT_LIMIT
    check_width((abs(estimate) <= INT_LIMIT) & is_near)


def _power(base: Any, exponent: Any) -> Any:
    if not is_scalar(base) or not is_scalar(exponent):
        return NotImplemented
    if FLOAT not in (scalar_dtype(base), scalar_dtype(exponent)) and exponent >= 0:
        require(operator.index(exponent) < 64, "an int is raised to a large power")
        product = 1
        for _ in range(exponent):
            product *= base
            check_no_overflow(unwrap(product))
        return product
    a, b = _promote(FLOAT, base, exponent)
    is_finite = (abs(a) < math.inf) & (abs(b) < math.inf)
    message = "zero cannot be raised to a negative power"
    check(~(a.eq(0) & (b < 0) & is_finite), ZeroDivisionError, message)
    if not (isinstance(b, Const) and float(b.value).is_integer()):
        is_real = ~((a < 0) & is_finite) | apply(Op.FLOOR, b).eq(b)
        _expect(is_real, "a fractional power of a negative number is complex", ValueError)
    power = apply(Op.POW, a, b)
    check((abs(power) < math.inf) | ~is_finite, OverflowError, "a power is too large for a float")
    return wrap(power)


def least(a: Size, b: Size) -> Size:
    """The smaller size, without deciding which it is."""
    size: Size = wrap(minimum(as_expr(a), as_expr(b)))
    return size


def greatest(a: Size, b: Size) -> Size:
    size: Size = wrap(maximum(as_expr(a), as_expr(b)))
    return size


def choose(condition: Operand, if_true: Scalar, if_false: Scalar) -> Any:
    """`if_true if condition else if_false`, without deciding the condition."""
    return wrap(select(as_expr(condition, BOOL), *_promote(BOOL, if_true, if_false)))


def negate(condition: Scalar) -> Any:
    """`not condition`, without deciding it."""
    return wrap(~as_expr(condition, BOOL))


def all_of(conditions: Iterable[Any]) -> Any:
    """`all(conditions)`, without deciding any."""
    return reduce(operator.and_, conditions, True)


def same(a: Scalar, b: Scalar) -> bool:
    """Whether two numbers are one and the same formula. It adds no guard."""
    return unwrap(a) is unwrap(b)
