"""Immutable, interned scalar expressions: sizes, addresses, Python numbers and tensor elements.

Two expressions with the same structure are the same object, so `==` is identity and `x.eq(y)`
builds a comparison. The constructors simplify, exactly: none changes a float's rounding.

INDEX expressions are mathematical integers, kept as polynomials in a normal form, each with the
range it can take. Other integer types wrap. Both operands of an operation have one dtype, which a
Python number takes on. Half types can only be loaded, selected, cast and stored.
"""

from lampwork.ir.expr.folding import FOLDS
from lampwork.ir.expr.nodes import (
    BOOL,
    FALSE,
    INDEX,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Monomial,
    Number,
    Operand,
    RunTimeNumber,
    Terms,
    Var,
    apply,
    as_expr,
    axis,
    below,
    bitcast,
    cast,
    const,
    divide,
    fits,
    make,
    maximum,
    minimum,
    neutral,
    next_serial,
    polynomial,
    reduce,
    running,
    select,
    terms,
)
from lampwork.ir.expr.rewriting import post_order, rebuild, rewrite, substitute, substitute_all

__all__ = [
    "BOOL",
    "FALSE",
    "FOLDS",
    "INDEX",
    "ONE",
    "TRUE",
    "ZERO",
    "Expr",
    "Monomial",
    "Number",
    "Operand",
    "RunTimeNumber",
    "Terms",
    "Var",
    "apply",
    "as_expr",
    "axis",
    "below",
    "bitcast",
    "cast",
    "const",
    "divide",
    "fits",
    "make",
    "maximum",
    "minimum",
    "neutral",
    "next_serial",
    "polynomial",
    "post_order",
    "rebuild",
    "reduce",
    "rewrite",
    "running",
    "select",
    "substitute",
    "substitute_all",
    "terms",
]
