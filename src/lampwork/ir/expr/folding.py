"""What each operation gives on constants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from lampwork.ir.expr.operations import Op

FOLDS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul, Op.MIN: min, Op.MAX: max,
    Op.FLOORDIV: operator.floordiv, Op.MOD: operator.mod, Op.AND: operator.and_,
    Op.OR: operator.or_, Op.XOR: operator.xor, Op.NOT: operator.invert, Op.LT: operator.lt,
    Op.LE: operator.le, Op.EQ: operator.eq,
    Op.SHL: lambda a, b: a << (b & 63), Op.SHR: lambda a, b: a >> (b & 63),
}  # fmt: skip


# Exactly rounded, so NumPy and native code agree. Any other function is left to run time.
FLOAT_FOLDS: dict[Op, Callable[..., Any]] = {
    **{op: FOLDS[op] for op in (Op.ADD, Op.SUB, Op.MUL, Op.LT, Op.LE, Op.EQ)},
    Op.DIV: np.divide, Op.NEG: np.negative, Op.ABS: np.abs, Op.SQRT: np.sqrt, Op.FLOOR: np.floor,
    Op.CEIL: np.ceil, Op.TRUNC: np.trunc, Op.ROUND: np.rint, Op.COPYSIGN: np.copysign,
    Op.MIN: np.minimum, Op.MAX: np.maximum,
}  # fmt: skip
