"""The expression type and its constructors, which simplify."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr.folding import FLOAT_FOLDS, FOLDS
from lampwork.ir.expr.ranges import range_of

INDEX, BOOL = DType.INDEX, DType.BOOL
Number = bool | int | float
Monomial = tuple["Expr", ...]
Terms = dict[Monomial, int]

# A product of sums is left unexpanded past this many terms, so repeated squaring stays linear.
_MOST_TERMS = 32
# The same sizes and addresses are worked out again and again, so the latest results are kept.
_remembered = lru_cache(maxsize=4096)

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_serials = itertools.count()


class Expr:
    __slots__ = ("__weakref__", "args", "data", "dtype", "free", "high", "low", "op", "serial")

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...], data: Any) -> None:
        self.op, self.dtype, self.args, self.data = op, dtype, args, data
        self.serial = next(_serials)
        free: frozenset[Var] = frozenset()
        for arg in args:
            if not arg.free <= free:
                free = free | arg.free if free else arg.free
        self.free: frozenset[Var] = free.difference(data[1]) if op in ("reduce", "row") else free
        self.low, self.high = range_of(self) if dtype is INDEX else (0, 0)

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the program runs")

    def __repr__(self) -> str:
        from lampwork.ir.loops.printer import print_expr

        return print_expr(self)

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return apply("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return apply("mod", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self) if self.dtype.is_floating else 0 - self

    def __abs__(self) -> Expr:
        if self.dtype.is_floating:
            return apply("abs", self)
        return self if self.dtype.limits[0] == 0 else maximum(self, -self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Expr:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return ~self.eq(other)


class RunTimeNumber(Protocol):
    """A Python number that is not known yet. It converts as a known one would."""

    expr: Expr


Operand = Expr | Number | RunTimeNumber


class Var(Expr):
    """A run-time scalar. `hint` is a typical value; for an `entry` variable, which comes from the
    call's arguments and can be guarded, it is the value in the call being compiled."""

    __slots__ = ("entry", "extent", "hint")

    def __init__(
        self,
        name: str,
        dtype: DType = INDEX,
        hint: Number = 0,
        bounds: tuple[int, int] = INDEX.limits,
        entry: bool = False,
    ) -> None:
        super().__init__("var", dtype, (), name)
        self.free = frozenset((self,))
        self.low, self.high = bounds
        self.hint, self.entry = hint, entry
        self.extent: Expr = ZERO  # Only an axis has one.


def axis(extent: Operand, name: str = "i") -> Var:
    """A loop variable that runs from 0 up to `extent`."""
    extent = as_expr(extent, INDEX)
    variable = Var(name, bounds=(0, max(min(extent.high, INDEX.limits[1]) - 1, 0)))
    variable.extent = extent
    return variable


def next_serial() -> int:
    """Every expression made from now on has a greater `serial`."""
    return next(_serials)


def make(op: str, dtype: DType, args: tuple[Expr, ...], data: Any = None) -> Expr:
    """The interned expression with exactly this structure."""
    key = (op, dtype, args, data.hex() if type(data) is float else data)
    found = _interned.get(key)
    return _interned.setdefault(key, Expr(op, dtype, args, data)) if found is None else found


def const(value: Number, dtype: DType = INDEX) -> Expr:
    """`value` rounded or wrapped to `dtype`."""
    if dtype is INDEX:
        return _index(int(value))
    if dtype.is_half:
        return make("cast", dtype, (const(value, DType.FLOAT32),))
    if dtype.is_floating:
        with np.errstate(over="ignore"):
            return make("const", dtype, (), float(np.array(float(value), dtype.numpy)))
    if dtype is BOOL:
        return make("const", dtype, (), bool(value))
    low, high = dtype.limits
    return make("const", dtype, (), (int(value) - low) % (high - low + 1) + low)


@_remembered
def _index(value: int) -> Expr:
    return make("const", INDEX, (), value)


def as_expr(value: Operand, dtype: DType = INDEX) -> Expr:
    if isinstance(value, Expr):
        return value
    return const(value, dtype) if isinstance(value, (int, float)) else cast(value.expr, dtype)


def _unify(operands: Iterable[Operand]) -> list[Expr]:
    dtype = INDEX
    for x in operands:
        if isinstance(x, Expr):
            dtype = x.dtype
    return [as_expr(x, dtype) for x in operands]


def apply(op: str, *operands: Operand) -> Expr:
    """An operation on operands of one dtype.

    Any type: add sub mul min max lt le eq. `min` and `max` propagate NaN.
    Integers: floordiv mod (as Python's; never by zero), and or xor not, shl shr (by less than the
    width). Floats: div neg abs sqrt floor ceil trunc round copysign, `fma` (fused where the CPU
    can), and the functions of `codegen/maths`, each by its name.
    """
    return _apply(op, *_unify(operands))


@_remembered
def _apply(op: str, *args: Expr) -> Expr:
    dtype = args[0].dtype
    assert all(arg.dtype is dtype for arg in args), f"mixed dtypes in {args}"
    if dtype is BOOL:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    result = BOOL if op in ("lt", "le", "eq") else dtype
    if dtype.is_floating:
        if op in ("mul", "div") and args[1].is_const and args[1].data == 1:
            return args[0]
        if op == "mul" and args[0].is_const and args[0].data == 1:
            return args[1]
        if op in FLOAT_FOLDS and all(arg.is_const for arg in args):
            with np.errstate(all="ignore"):
                numbers = [dtype.numpy.type(arg.data) for arg in args]
                return const(FLOAT_FOLDS[op](*numbers).item(), result)
    elif all(arg.is_const for arg in args) and (op not in ("floordiv", "mod") or args[1].data):
        fold = operator.not_ if op == "not" and dtype is BOOL else FOLDS[op]
        return const(fold(*(arg.data for arg in args)), result)
    elif dtype is INDEX and op in _INDEX_RULES:
        if (simpler := _INDEX_RULES[op](*args)) is not None:
            return simpler
    elif dtype is BOOL and (simpler := _simplify_logic(op, args)) is not None:
        return simpler
    return make(op, result, args)


def below(index: Expr, size: Expr) -> Expr:
    """`index`, which is known to lie in `range(size)` though its formula does not show it."""
    shown = index.low >= 0 and index.high < size.low
    return index if shown or index.op == "below" else make("below", INDEX, (index, size))


def running(op: str, value: Expr, along: Expr) -> Expr:
    """`value` combined by add, mul, min or max over the steps so far of an ordered axis."""
    if isinstance(along, Var):
        return make("running", value.dtype, (value, along), op)
    return apply(op, neutral(op, value.dtype), value)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated, so a load in either must be in bounds."""
    a, b = _unify((if_true, if_false))
    assert a.dtype is b.dtype, f"mixed dtypes in {a, b}"
    if condition.is_const or a is b:
        return b if condition is FALSE else a
    if condition.op == "not":
        return make("select", a.dtype, (condition.args[0], b, a))
    return make("select", a.dtype, (condition, a, b))


def cast(x: Expr, dtype: DType) -> Expr:
    """Convert by value, as torch's `to` does."""
    if x.dtype is dtype:
        return x
    if DType.FLOAT32 not in (x.dtype, dtype) and (x.dtype.is_half or dtype.is_half):
        return cast(cast(x, DType.FLOAT32), dtype)
    if x.is_const and not (x.dtype.is_floating and dtype.is_integer and not abs(x.data) < 2**31):
        return const(x.data, dtype)
    if x.op == "cast" and {x.dtype, dtype} == {INDEX, DType.INT64} and x.args[0].dtype is dtype:
        return x.args[0]
    return make("cast", dtype, (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bits as another type of the same size."""
    return make("bitcast", dtype, (x,))


def reduce(kind: str, body: Expr, axes: Iterable[Var], extents: Iterable[Expr] = ()) -> Expr:
    """Combine `body` over `axes`, which `extents` may shorten.

    The kinds are sum, prod, max, min, argmax and argmin (over one axis; the first tie or NaN wins),
    and dot: a sum whose body is a product, accumulated by fused multiply-adds.
    """
    axes = tuple(axes)
    extents = tuple(extents) or tuple(variable.extent for variable in axes)
    dtype = DType.INT64 if kind.startswith("arg") else body.dtype
    if ZERO in extents:
        return const(0, dtype) if kind.startswith("arg") else neutral(kind, dtype)
    if kind in ("min", "max") and body is neutral(kind, dtype):
        return body
    return make("reduce", dtype, (body, *extents), (kind, axes))


def neutral(kind: str, dtype: DType) -> Expr:
    """What a reduction starts from."""
    low, high = (-math.inf, math.inf) if dtype.is_floating else dtype.limits
    starts = {"sum": 0, "dot": 0, "add": 0, "prod": 1, "mul": 1, "max": low, "min": high}
    return const(starts[kind], dtype)


def _simplify_logic(op: str, args: tuple[Expr, ...]) -> Expr | None:
    if op == "not":
        return args[0].args[0] if args[0].op == "not" else None
    if op in ("and", "or"):
        for one, other in (args, args[::-1]):
            if one.is_const or one is other:
                return other if one is (TRUE if op == "and" else FALSE) else one
    return None


def terms(x: Expr) -> Terms:
    """An INDEX expression as a sum of monomials, each with its coefficient."""
    if x.op == "poly":
        return dict(x.data)
    if x.is_const:
        return {(): x.data} if x.data else {}
    return {(x,): 1}


def polynomial(summands: Mapping[Monomial, int]) -> Expr:
    kept = [item for item in summands.items() if item[1]]
    if not kept or (len(kept) == 1 and not kept[0][0]):
        return const(kept[0][1] if kept else 0)
    if len(kept) == 1 and len(kept[0][0]) == 1 and kept[0][1] == 1:
        return kept[0][0][0]
    if len(kept) > 1:
        kept.sort(key=lambda item: (-len(item[0]), [atom.serial for atom in item[0]]))
    atoms = tuple(dict.fromkeys(atom for monomial, _ in kept for atom in monomial))
    return make("poly", INDEX, atoms, tuple(kept))


def add_product(total: Terms, a: Terms, b: Terms) -> Terms:
    """Add the product of `a` and `b` to `total`."""
    for left, p in a.items():
        for right, q in b.items():
            both = left + right
            monomial = tuple(sorted(both, key=lambda atom: atom.serial)) if left and right else both
            total[monomial] = total.get(monomial, 0) + p * q
    return total


def _multiply(a: Expr, b: Expr) -> Expr | None:
    left, right = terms(a), terms(b)
    degree = max(map(len, left), default=0) + max(map(len, right), default=0)
    if not (a.is_const or b.is_const) and max(len(left) * len(right), degree) > _MOST_TERMS:
        return None
    return polynomial(add_product({}, left, right))


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Some (q, r) with a = q * b + r, where q takes every term that `b` divides."""
    divisor = terms(b)
    quotient: Terms = {}
    rest = terms(a)
    lead, scale = next(iter(divisor.items()), ((), 0))
    for monomial in list(rest) if scale else ():
        atoms = list(monomial)
        for atom in lead:
            if atom not in atoms:
                break
            atoms.remove(atom)
        else:
            if rest[monomial] % scale == 0 or not monomial:
                quotient[tuple(atoms)] = times = rest[monomial] // scale
                add_product(rest, {tuple(atoms): -times}, divisor)
    return polynomial(quotient), polynomial(rest)


def _floor_divide(a: Expr, b: Expr, op: str) -> Expr | None:
    quotient, rest = divide(a, b)
    if rest is ZERO or (rest.low >= 0 and rest.high < b.low):
        return quotient if op == "floordiv" else rest
    if quotient is ZERO or not b.is_const or not fits(rest):
        return None
    return (quotient if op == "floordiv" else 0) + make(op, INDEX, (rest, b))


def fits(x: Expr) -> bool:
    """Whether an INDEX expression is sure to fit in 64 bits."""
    return INDEX.limits[0] <= x.low and x.high <= INDEX.limits[1]


def _at_most(a: Expr, b: Expr) -> Expr | None:
    gap = b - a
    return TRUE if gap.low >= 0 else FALSE if gap.high < 0 else None


def _equal(a: Expr, b: Expr) -> Expr:
    gap = b - a
    if gap.low > 0 or gap.high < 0 or gap is ZERO:
        return const(gap is ZERO, BOOL)
    return make("eq", BOOL, tuple(sorted((a, b), key=lambda x: (x.is_const, x.serial))))


def _lesser(a: Expr, b: Expr, if_a: Expr, if_b: Expr) -> Expr | None:
    return if_a if _at_most(a, b) is TRUE else if_b if _at_most(b, a) is TRUE else None


_INDEX_RULES: dict[str, Callable[..., Expr | None]] = {
    "add": lambda a, b: polynomial(add_product(terms(a), terms(b), {(): 1})),
    "sub": lambda a, b: polynomial(add_product(terms(a), terms(b), {(): -1})),
    "mul": _multiply,
    "floordiv": lambda a, b: _floor_divide(a, b, "floordiv"),
    "mod": lambda a, b: _floor_divide(a, b, "mod"),
    "le": _at_most,
    "lt": lambda a, b: ~(b <= a),
    "eq": _equal,
    "min": lambda a, b: _lesser(a, b, a, b),
    "max": lambda a, b: _lesser(a, b, b, a),
}


ZERO, ONE = const(0), const(1)
FALSE, TRUE = const(False, BOOL), const(True, BOOL)
