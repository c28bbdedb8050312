"""Elementary functions as formulas over scalar expressions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from lampwork.codegen.maths import exponential, logarithm, special, tabulated, trigonometric
from lampwork.codegen.maths.floats import HAS_FMA, Partial
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, FALSE, Expr, Op, Var, const, post_order, substitute_all

Formula = Callable[..., Expr | Partial]

FORMULAS: dict[Op, Formula] = {
    Op(name): getattr(module, name)
    for module, names in (
        (exponential, "exp exp2 expm1 sigmoid tanh tanhp1 sinh cosh"),
        (logarithm, "log log2 log10 log1p asinh acosh atanh pow"),
        (trigonometric, "sin cos tan asin acos atan atan2"),
        (special, "erf erfc hypot nextafter"),
    )
    for name in names.split()
}

# Those that AVX-512 has a shorter formula for.
TABULATED: dict[Op, Formula] = {
    Op(name): getattr(tabulated, name)
    for name in ("exp", "exp2", "sigmoid", "tanhp1", "log", "log2", "log1p", "pow", "erf")
}

# Every function that `apply` may name. Those with no formula are libm's, lane by lane.
NAMES = frozenset({*FORMULAS, Op.FMOD, Op.LGAMMA})


@dataclass(frozen=True, slots=True)
class Expansion:
    """A formula as straight-line code. Where `rare` holds, libm must supply the value."""

    parameters: tuple[Expr, ...]
    steps: tuple[Expr, ...]
    value: Expr
    rare: Expr | None


@cache
def expand(formula: Formula, dtype: DType, arity: int, has_fma: bool) -> Expansion:
    parameters = tuple(Var(name, dtype) for name in "xy"[:arity])
    result = formula(*parameters)
    roots = [result.value, result.rare] if isinstance(result, Partial) else [result, FALSE]
    value, rare = substitute_all(roots, {HAS_FMA: const(has_fma, BOOL)})
    steps = tuple(x for x in post_order([value, rare]) if x not in parameters)
    return Expansion(parameters, steps, value, None if rare is FALSE else rare)
