"""TorchScript's arithmetic, where it is C's and not Python's: a float hardly ever raises.

An archive's `1.0 / 0.0` is infinite and its `sqrt(-1.0)` is NaN. Each of these also takes numbers
that are only known at run time, wherever native code has the function.
"""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from lampwork.ir.expr import Op, apply, cast
from lampwork.ops.builtins.scalars import Table, wrap_int
from lampwork.ops.symbolic.emission import check
from lampwork.ops.symbolic.scalars import FLOAT, Sym, choose, greatest, least, unwrap, wrap

Real = float | Sym
Number = complex | Sym

# For each function: what is tried first, since it is the C library's, and then what gives C's
# answer where Python raises, and on complex numbers.
_ELEMENTARY: dict[Op, tuple[Callable[..., float], np.ufunc]] = {
    Op.DIV: (operator.truediv, np.divide),
    Op.POW: (math.pow, np.power),
    **{
        Op(name): (getattr(math, name), getattr(np, name))
        for name in (
            "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "exp", "expm1",
            "fmod", "log", "log10", "log1p", "sin", "sinh", "sqrt", "tan", "tanh",
        )
    },
}  # fmt: skip


def _symbolic(op: Op, *args: Number) -> Real:
    result: Real = wrap(apply(op, *(cast(unwrap(x), FLOAT) for x in args)))  # type: ignore[arg-type]
    return result


def _elementary(op: Op, *args: Number) -> Number:
    exact, total = _ELEMENTARY[op]
    is_complex = any(isinstance(x, complex) for x in args)
    if not is_complex and any(isinstance(x, Sym) for x in args):
        return _symbolic(op, *args)
    kind: type[complex] = complex if is_complex else float
    operands = [kind(x) for x in args]
    if not is_complex:
        try:
            return exact(*operands)
        except (ValueError, ArithmeticError):
            pass
    with np.errstate(all="ignore"):
        return kind(total(*operands))


def _log(x: Number, base: Number | None = None) -> Number:
    natural = _elementary(Op.LOG, x)
    return natural if base is None else _elementary(Op.DIV, natural, _elementary(Op.LOG, base))


def _power(base: Number, exponent: Number) -> Number:
    if not isinstance(base, complex) and not isinstance(exponent, complex):
        is_pole, message = (base == 0) & (exponent < 0), "zero cannot be raised to a negative power"
        if isinstance(is_pole, Sym):
            check(~is_pole.expr, ZeroDivisionError, message)
        elif is_pole:
            raise ZeroDivisionError(message)
    return _elementary(Op.POW, base, exponent)


def _angle(x: complex) -> float:
    return cmath.phase(x if isinstance(x, complex) else math.copysign(1, x))


def is_whole(x: object) -> bool:
    return x.expr.dtype is not FLOAT if isinstance(x, Sym) else isinstance(x, int)


def _rounded(op: Op, function: np.ufunc, x: Number) -> Real:
    return _symbolic(op, x) if isinstance(x, Sym) else float(function(x * 1.0))


def _floor_divide(a: Real, b: Real) -> Number:
    if is_whole(a) and is_whole(b):
        return wrap_int(a // b)  # type: ignore[no-any-return]
    return _rounded(Op.FLOOR, np.floor, _elementary(Op.DIV, a, b))


def _remainder(a: Real, b: Real) -> Number:
    if is_whole(a) and is_whole(b):
        return a % b
    return _elementary(Op.FMOD, b + _elementary(Op.FMOD, a, b), b)


def _divmod(a: Real, b: Real) -> tuple[Number, Number]:
    if is_whole(a) and is_whole(b):
        return _floor_divide(a, b), a % b
    if b == 0:
        raise ZeroDivisionError("float divmod()")
    if is_whole(a) or is_whole(b):
        quotient = _floor_divide(a, b)
        return quotient, a - quotient * b
    rest: Real = _elementary(Op.FMOD, a, b)  # type: ignore[assignment]
    if rest != 0 and (a < 0) != (b < 0):
        rest += b
    return _elementary(Op.DIV, a - rest, b), rest


def _extreme(is_least: bool, a: Real, b: Real) -> Real:
    """The second operand wins a tie, and a comparison with NaN. Two lists compare as Python's."""
    if isinstance(a, list):
        return min(a, b) if is_least else max(a, b)
    is_symbolic = isinstance(a, Sym) or isinstance(b, Sym)
    if is_whole(a) and is_whole(b):
        if is_symbolic:
            return least(a, b) if is_least else greatest(a, b)  # type: ignore[arg-type]
    else:
        a, b = a * 1.0, b * 1.0
    is_first = a < b if is_least else a > b
    return choose(unwrap(is_first), a, b) if is_symbolic else a if is_first else b


def _or_else(function: Callable[..., float], limit: Callable[..., float], *args: float) -> float:
    try:
        return function(*args)
    except (ValueError, OverflowError):
        return limit(*args)


def _gamma_limit(x: float) -> float:
    is_pole = x < 0 and (math.isinf(x) or x == math.floor(x))
    return math.nan if is_pole else math.copysign(math.inf, x)


def _classified(on_complex: Callable[[complex], bool], on_real: Callable[[Real], bool]) -> object:
    return lambda x: on_complex(x) if isinstance(x, complex) else on_real(x)


def _polar(size: float, angle: float) -> complex:
    cosine, sine = (_elementary(op, angle) for op in (Op.COS, Op.SIN))
    return complex(size * cosine, size * sine)


_FUNCTIONS = {
    **{op.value: partial(_elementary, op) for op in _ELEMENTARY},
    "log": _log,
    "pow": _power,
    "round": partial(_rounded, Op.ROUND, np.rint),
    "floordiv": _floor_divide,
    "remainder": _remainder,
    "divmod": _divmod,
    "min": partial(_extreme, True),
    "max": partial(_extreme, False),
    "gamma": partial(_or_else, math.gamma, _gamma_limit),
    "lgamma": partial(_or_else, math.lgamma, lambda _: math.inf),
    "ldexp": partial(_or_else, math.ldexp, lambda x, _: math.copysign(math.inf, x)),
    "mathremainder": partial(_or_else, math.remainder, lambda *_: math.nan),
    # From 66 on, 2**64 divides it.
    "factorial": lambda n: wrap_int(math.factorial(min(n, 66))),
    "angle": _angle,
    "polar": _polar,
    "isnan": _classified(cmath.isnan, lambda x: x != x),
    "isinf": _classified(cmath.isinf, lambda x: abs(x) == math.inf),
    "isfinite": _classified(cmath.isfinite, lambda x: abs(x) < math.inf),
}
NUMBERS: Table = {f"torchscript::{name}": f for name, f in _FUNCTIONS.items()}  # type: ignore[misc]
