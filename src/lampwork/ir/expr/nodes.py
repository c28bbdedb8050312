"""The expression type and its constructors, which simplify."""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar, TypeVarTuple

import numpy as np

from lampwork.errors import NotNative
from lampwork.ir.dtypes import DType
from lampwork.ir.expr.folding import FLOAT_FOLDS, FOLDS
from lampwork.ir.expr.interning import enter, find_entry
from lampwork.ir.expr.operations import COMPARISONS, Op
from lampwork.ir.expr.polynomials import add_product, divide_terms, term_order
from lampwork.ir.expr.ranges import range_of, range_of_sum

if TYPE_CHECKING:
    from lampwork.ir.expr.variables import Var

INDEX, BOOL = DType.INDEX, DType.BOOL
Number = bool | int | float
Monomial = tuple["Expr", ...]
Terms = dict[Monomial, int]
Args = tuple["Expr", ...]

# A product of sums is left unexpanded past this many terms, so repeated squaring stays linear.
_MOST_TERMS = 32
# The same sizes and addresses are worked out again and again, so the latest results are kept.
_remembered = lru_cache(maxsize=4096)

_NO_VARIABLES: frozenset[Var] = frozenset()
# What each operation does to the parts of complex numbers. `pairs` fills it in.
PAIR_RULES: dict[Op, Callable[..., Expr]] = {}
_serials = itertools.count()
_Node = TypeVar("_Node", bound="Expr")
_Payload = TypeVarTuple("_Payload")


class Expr:
    """An operation on `args`. One that needs more than its operands has a subclass.

    `free` holds the variables that it depends on. An INDEX lies between `low` and `high`.
    `has_access` and `has_binder` say whether any part of it names a buffer, or has its own loops.
    """

    __slots__ = (
        "__weakref__", "args", "dtype", "free", "has_access", "has_binder", "high", "low", "op",
        "serial",
    )  # fmt: skip
    is_const: ClassVar[bool] = False

    def __init__(self, op: Op, dtype: DType, args: Args) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        self.serial = next(_serials)
        free, has_access, has_binder = _NO_VARIABLES, False, False
        for arg in args:
            if not arg.free <= free:
                free = arg.free if free <= arg.free else free | arg.free
            has_access, has_binder = has_access or arg.has_access, has_binder or arg.has_binder
        self.free: frozenset[Var] = free
        self.has_access: bool = has_access
        self.has_binder: bool = has_binder
        self.low, self.high = self._range() if dtype is INDEX else (0, 0)

    def _range(self) -> tuple[int, int]:
        return range_of(self)

    @property
    def payload(self) -> tuple[Hashable, ...]:
        """What a subclass holds, in the order that its constructor takes it."""
        return ()

    def with_operands(self, args: Args) -> Self:
        """The same operation on other operands, not simplified."""
        return interned(type(self), self.op, self.dtype, args, *self.payload)

    @property
    def integer(self) -> int:
        """The value of an expression that is known to be a constant integer."""
        raise TypeError(f"{self} is not a constant")

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the program runs")

    def __repr__(self) -> str:
        from lampwork.ir.expr.printer import print_expr

        return print_expr(self)

    def __add__(self, other: Operand) -> Expr:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return apply(Op.FLOORDIV, self, other)

    def __mod__(self, other: Operand) -> Expr:
        return apply(Op.MOD, self, other)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self) if self.dtype.is_inexact else 0 - self

    def __abs__(self) -> Expr:
        if self.dtype.is_floating:
            return apply(Op.ABS, self)
        return self if self.dtype.limits[0] == 0 else maximum(self, -self)

    def __and__(self, other: Operand) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply(Op.XOR, self, other)

    def __invert__(self) -> Expr:
        return apply(Op.NOT, self)

    def __lshift__(self, other: Operand) -> Expr:
        return apply(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return apply(Op.SHR, self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply(Op.LE, other, self)

    def eq(self, other: Operand) -> Expr:
        return apply(Op.EQ, self, other)

    def ne(self, other: Operand) -> Expr:
        return ~self.eq(other)


class RunTimeNumber(Protocol):
    """A Python number that is not known yet. It converts as a known one would."""

    expr: Expr


Operand = Expr | Number | RunTimeNumber


class Const(Expr):
    __slots__ = ("value",)
    is_const = True

    def __init__(self, dtype: DType, value: Number) -> None:
        self.value = value
        super().__init__(Op.CONST, dtype, ())

    def _range(self) -> tuple[int, int]:
        return self.integer, self.integer

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return (self.value,)

    @property
    def integer(self) -> int:
        return int(self.value)


class Polynomial(Expr):
    """An INDEX in normal form. Its operands are the atoms of its monomials, each once."""

    __slots__ = ("summands",)

    def __init__(
        self, op: Op, dtype: DType, args: Args, summands: tuple[tuple[Monomial, int], ...]
    ) -> None:
        self.summands = summands  # Each with its coefficient. The constant term is last.
        super().__init__(op, dtype, args)

    def _range(self) -> tuple[int, int]:
        return range_of_sum(self.summands)

    @property
    def payload(self) -> tuple[Hashable, ...]:
        return (self.summands,)

    def with_operands(self, args: Args) -> Self:
        raise TypeError("a polynomial's summands name its operands, so it must be rebuilt")


def next_serial() -> int:
    """Every expression made from now on has a greater `serial`."""
    return next(_serials)


def interned(
    node: Callable[[Op, DType, Args, *_Payload], _Node],
    op: Op,
    dtype: DType,
    args: Args,
    *payload: *_Payload,
) -> _Node:
    """The one expression with exactly this structure. `node` is its class."""
    key = (op, dtype, args, payload)
    if (entry := find_entry(key)) is not None and (found := entry()) is not None:
        return found  # type: ignore[no-any-return]  # The operation decides the class.
    return enter(key, node(op, dtype, args, *payload))


def make(op: Op, dtype: DType, args: Args) -> Expr:
    """An operation that has no class of its own, not simplified."""
    return interned(Expr, op, dtype, args)


def _constant(dtype: DType, value: Number) -> Expr:
    # By its bits: the two zeros are equal, and so are denormals to a thread that flushes them.
    key = (dtype, struct.pack("d", value) if type(value) is float else value)
    if (entry := find_entry(key)) is not None and (found := entry()) is not None:
        return found  # type: ignore[no-any-return]
    return enter(key, Const(dtype, value))


def pair(real: Expr, imaginary: Expr) -> Expr:
    return make(Op.PAIR, real.dtype.paired, (real, imaginary))


def const(value: Number, dtype: DType = INDEX) -> Expr:
    """`value` rounded or wrapped to `dtype`."""
    if dtype is INDEX:
        return _index(int(value))
    if dtype.is_half:
        return make(Op.CAST, dtype, (const(value, DType.FLOAT32),))
    if dtype.is_floating:
        with np.errstate(over="ignore"):
            return _constant(dtype, float(np.array(float(value), dtype.numpy)))
    if dtype is BOOL:
        return _constant(dtype, bool(value))
    if dtype.is_complex:
        return pair(const(value.real, dtype.part), const(value.imag, dtype.part))
    low, high = dtype.limits
    return _constant(dtype, (int(value) - low) % (high - low + 1) + low)


@_remembered
def _index(value: int) -> Expr:
    return _constant(INDEX, value)


def as_expr(value: Operand, dtype: DType = INDEX) -> Expr:
    if isinstance(value, Expr):
        return value
    if dtype is INDEX and type(value) is int:
        return _index(value)
    return const(value, dtype) if isinstance(value, (int, float)) else cast(value.expr, dtype)


def _unify(operands: Iterable[Operand]) -> Any:
    dtype, are_expressions = INDEX, True
    for x in operands:
        if isinstance(x, Expr):
            dtype = x.dtype
        else:
            are_expressions = False
    return operands if are_expressions else [as_expr(x, dtype) for x in operands]


def apply(op: Op, *operands: Operand) -> Expr:
    """One of the operations in `SIGNATURES`, on operands of one dtype."""
    args: Args = _unify(operands)
    if args[0].dtype is INDEX:
        return _apply(op, *args)
    if args[0].op is Op.PAIR:
        if op not in PAIR_RULES:
            raise NotNative("it has no native form for complex numbers")
        return PAIR_RULES[op](*(part for z in args for part in z.args))
    if op in FLOAT_FOLDS and args[0].dtype.is_floating and all(isinstance(x, Const) for x in args):
        # The result depends on the thread's denormal mode, so it must not be remembered.
        return _apply.__wrapped__(op, *args)
    return _apply(op, *args)


_SCALINGS, _DIVISIONS = (Op.MUL, Op.DIV), (Op.FLOORDIV, Op.MOD)
_ON_BOOLS = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}


@_remembered
def _apply(op: Op, *args: Expr) -> Expr:
    dtype = args[0].dtype
    assert args[-1].dtype is args[len(args) // 2].dtype is dtype, f"mixed dtypes in {args}"
    if dtype is BOOL:
        op = _ON_BOOLS.get(op, op)
    result = BOOL if op in COMPARISONS else dtype
    known = [arg.value for arg in args if isinstance(arg, Const)]
    if dtype.is_floating:
        if known and op in _SCALINGS and _is_one(args[1]):
            return args[0]
        if known and op is Op.MUL and _is_one(args[0]):
            return args[1]
        if op in FLOAT_FOLDS and len(known) == len(args):
            with np.errstate(all="ignore"):
                return const(FLOAT_FOLDS[op](*map(dtype.numpy.type, known)).item(), result)
    elif len(known) == len(args) and (op not in _DIVISIONS or known[1]):
        fold = operator.not_ if op is Op.NOT and dtype is BOOL else FOLDS[op]
        return const(fold(*known), result)
    elif dtype is INDEX and op in _INDEX_RULES:
        if (simpler := _INDEX_RULES[op](*args)) is not None:
            return simpler
    elif dtype is BOOL and (simpler := _simplify_logic(op, args)) is not None:
        return simpler
    return make(op, result, args)


def _is_one(x: Expr) -> bool:
    return isinstance(x, Const) and x.value == 1


def below(index: Expr, size: Expr) -> Expr:
    """`index`, which is known to lie in `range(size)` though its formula does not show it."""
    shown = index.low >= 0 and index.high < size.low
    return index if shown or index.op is Op.BELOW else make(Op.BELOW, INDEX, (index, size))


def minimum(a: Operand, b: Operand) -> Expr:
    return apply(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply(Op.MAX, a, b)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated, so a load in either must be in bounds."""
    sides: Args = _unify((if_true, if_false))
    a, b = sides
    assert a.dtype is b.dtype, f"mixed dtypes in {a, b}"
    if condition.is_const or a is b:
        return b if condition is FALSE else a
    if a.op is Op.PAIR:
        return pair(*(select(condition, x, y) for x, y in zip(a.args, b.args, strict=True)))
    if condition.op is Op.NOT:
        return make(Op.SELECT, a.dtype, (condition.args[0], b, a))
    return make(Op.SELECT, a.dtype, (condition, a, b))


def cast(x: Expr, dtype: DType) -> Expr:
    """Convert by value, as torch's `to` does."""
    if x.dtype is dtype:
        return x
    if dtype.is_complex:
        parts = x.args if x.op is Op.PAIR else (x, ZERO)
        return pair(*(cast(part, dtype.part) for part in parts))
    if x.op is Op.PAIR:
        if dtype is not BOOL:
            raise NotNative("it discards imaginary parts, of which eager warns")
        return x.ne(0)
    if DType.FLOAT32 not in (x.dtype, dtype) and (x.dtype.is_half or dtype.is_half):
        return cast(cast(x, DType.FLOAT32), dtype)
    truncates = x.dtype.is_floating and dtype.is_integer
    if isinstance(x, Const) and (not truncates or abs(x.value) < 2**31):
        return const(x.value, dtype)
    if x.op is Op.CAST and {x.dtype, dtype} == {INDEX, DType.INT64} and x.args[0].dtype is dtype:
        return x.args[0]
    return make(Op.CAST, dtype, (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bits as another type of the same size."""
    return make(Op.BITCAST, dtype, (x,))


def _simplify_logic(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    if op is Op.NOT:
        return args[0].args[0] if args[0].op is Op.NOT else None
    if op in (Op.AND, Op.OR):
        for one, other in (args, args[::-1]):
            if one.is_const or one is other:
                return other if one is (TRUE if op is Op.AND else FALSE) else one
    return None


def terms(x: Expr) -> Terms:
    """An INDEX expression as a sum of monomials, each with its coefficient."""
    if isinstance(x, Polynomial):
        return dict(x.summands)
    if x.is_const:
        return {(): x.low} if x.low else {}
    return {(x,): 1}


def polynomial(summands: Mapping[Monomial, int]) -> Expr:
    kept = [item for item in summands.items() if item[1]]
    if len(kept) > 1:
        kept.sort(key=term_order)
    elif not kept or not kept[0][0]:
        return _index(kept[0][1] if kept else 0)
    elif len(kept[0][0]) == 1 and kept[0][1] == 1:
        return kept[0][0][0]
    key = tuple(kept)
    if (entry := find_entry(key)) is not None and (found := entry()) is not None:
        return found  # type: ignore[no-any-return]
    atoms = tuple({atom: None for monomial, _ in kept for atom in monomial})
    return enter(key, Polynomial(Op.POLYNOMIAL, INDEX, atoms, key))


def sum_of_products(pairs: Iterable[tuple[Expr, Expr]], start: Expr) -> Expr:
    """`start` plus the product of each INDEX pair, with no node made for a partial sum."""
    total = terms(start)
    for a, b in pairs:
        if b.is_const:
            add_multiple(total, a, b.low)
        else:
            add_multiple(total, a * b, 1)
    return polynomial(total)


def add_multiple(total: Terms, x: Expr, times: int) -> Terms:
    """Add a multiple of an INDEX expression to `total`."""
    if isinstance(x, Polynomial):
        for monomial, coefficient in x.summands:
            total[monomial] = total.get(monomial, 0) + coefficient * times
    elif x.is_const:
        total[()] = total.get((), 0) + x.low * times
    else:
        total[x,] = total.get((x,), 0) + times
    return total


def _multiply(a: Expr, b: Expr) -> Expr | None:
    if a.is_const or b.is_const:
        return polynomial(add_multiple({}, a, b.low) if b.is_const else add_multiple({}, b, a.low))
    left, right = terms(a), terms(b)
    degree = max(map(len, left), default=0) + max(map(len, right), default=0)
    if max(len(left) * len(right), degree) > _MOST_TERMS:
        return None
    return polynomial(add_product({}, left, right))


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Some (q, r) with a = q * b + r, where q takes every term that `b` divides."""
    quotient, rest = divide_terms(terms(a), terms(b))
    return polynomial(quotient), polynomial(rest)


def _floor_divide(a: Expr, b: Expr, op: Op) -> Expr | None:
    quotient, rest = divide(a, b)
    if rest is ZERO or (rest.low >= 0 and rest.high < b.low):
        return quotient if op is Op.FLOORDIV else rest
    if quotient is ZERO or not b.is_const or not fits(rest):
        return None
    return (quotient if op is Op.FLOORDIV else 0) + make(op, INDEX, (rest, b))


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
    return make(Op.EQ, BOOL, tuple(sorted((a, b), key=lambda x: (x.is_const, x.serial))))


def _lesser(a: Expr, b: Expr, if_a: Expr, if_b: Expr) -> Expr | None:
    return if_a if _at_most(a, b) is TRUE else if_b if _at_most(b, a) is TRUE else None


_INDEX_RULES: dict[Op, Callable[..., Expr | None]] = {
    Op.ADD: lambda a, b: polynomial(add_multiple(terms(a), b, 1)),
    Op.SUB: lambda a, b: polynomial(add_multiple(terms(a), b, -1)),
    Op.MUL: _multiply,
    Op.FLOORDIV: lambda a, b: _floor_divide(a, b, Op.FLOORDIV),
    Op.MOD: lambda a, b: _floor_divide(a, b, Op.MOD),
    Op.LE: _at_most,
    Op.LT: lambda a, b: ~(b <= a),
    Op.EQ: _equal,
    Op.MIN: lambda a, b: _lesser(a, b, a, b),
    Op.MAX: lambda a, b: _lesser(a, b, b, a),
}


ZERO, ONE = const(0), const(1)
FALSE, TRUE = const(False, BOOL), const(True, BOOL)
