"""The operations that an expression can be, and the operands that each takes."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import NamedTuple


class Op(StrEnum):
    """Each value is the operation's name in the loop program's text."""

    # These have a class of their own, which holds what is not an operand.
    CONST = auto()
    VAR = auto()
    POLYNOMIAL = auto()
    LOAD = auto()
    ADDRESS = auto()
    REDUCE = auto()
    ROW = auto()
    RUNNING = auto()
    WIDENING_DOT = auto()

    # These have a constructor of their own, since their operands differ in type.
    SELECT = auto()
    CAST = auto()
    BITCAST = auto()
    BELOW = auto()
    ELEMENT = auto()
    PAIR = auto()  # A complex number. Only definitions see one.
    INSTRUCTION = auto()  # One of the processor's own. Only the vector maths sees one.

    # The rest are made by `apply`, and are listed in `SIGNATURES`.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    MIN = auto()  # `min` and `max` propagate NaN.
    MAX = auto()
    NEG = auto()
    ABS = auto()
    LT = auto()
    LE = auto()
    EQ = auto()

    FLOORDIV = auto()  # `floordiv` and `mod` are Python's, and never divide by zero.
    MOD = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()  # A shift is by less than the width.
    SHR = auto()

    DIV = auto()
    FMA = auto()  # Fused where the processor can.
    SQRT = auto()
    FLUSHABLE = auto()  # Its operand, or zero if that is subnormal, whichever is quicker.
    COPYSIGN = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()  # To even.

    # Elementary functions, under the names that C gives them.
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    SIGMOID = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    POW = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    TANHP1 = auto()  # tanh(x) + 1, as accurate as that sum.
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    ERFC = auto()
    LGAMMA = auto()
    HYPOT = auto()
    NEXTAFTER = auto()
    FMOD = auto()


class Domain(StrEnum):
    """The dtypes that an operation is defined on. No operation takes a half type."""

    ANY = "integers or floats"
    INTEGERS = "integers or bools"
    FLOATS = "float32 or float64"


class Signature(NamedTuple):
    """All the operands have one dtype. So has the result, unless it is a comparison's."""

    domain: Domain
    arity: int


SIGNATURES: dict[Op, Signature] = {
    Op(name): Signature(domain, arity)
    for domain, arity, names in (
        (Domain.ANY, 1, "neg abs"),
        (Domain.ANY, 2, "add sub mul min max lt le eq"),
        (Domain.INTEGERS, 1, "not"),
        (Domain.INTEGERS, 2, "floordiv mod and or xor shl shr"),
        (Domain.FLOATS, 1, "sqrt floor ceil trunc round exp exp2 expm1 sigmoid erf erfc lgamma"),
        (Domain.FLOATS, 1, "log log2 log10 log1p sin cos tan asin acos atan"),
        (Domain.FLOATS, 1, "flushable"),
        (Domain.FLOATS, 1, "sinh cosh tanh tanhp1 asinh acosh atanh"),
        (Domain.FLOATS, 2, "div copysign pow atan2 hypot nextafter fmod"),
        (Domain.FLOATS, 3, "fma"),
    )
    for name in names.split()
}
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ})


class Reduction(StrEnum):
    """How a reduction combines its terms."""

    SUM = auto()
    DOT = auto()  # A sum whose terms are products, accumulated by fused multiply-adds.
    PROD = auto()
    MAX = auto()
    MIN = auto()
    ARGMAX = auto()  # These two are over one axis. The first tie or NaN wins.
    ARGMIN = auto()

    @property
    def combines(self) -> Op:
        """The operation that takes in one more term."""
        return _COMBINES[self]

    @property
    def finds_position(self) -> bool:
        return self in (Reduction.ARGMAX, Reduction.ARGMIN)


_COMBINES = {
    Reduction.SUM: Op.ADD,
    Reduction.DOT: Op.ADD,
    Reduction.PROD: Op.MUL,
    Reduction.MAX: Op.MAX,
    Reduction.MIN: Op.MIN,
    Reduction.ARGMAX: Op.MAX,
    Reduction.ARGMIN: Op.MIN,
}
