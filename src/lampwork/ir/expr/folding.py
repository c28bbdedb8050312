"""What each operation gives on constants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max,
    "floordiv": operator.floordiv, "mod": operator.mod, "and": operator.and_, "or": operator.or_,
    "xor": operator.xor, "not": operator.invert, "lt": operator.lt, "le": operator.le,
    "eq": operator.eq, "shl": lambda a, b: a << (b & 63), "shr": lambda a, b: a >> (b & 63),
}  # fmt: skip


# Exactly rounded, so NumPy and native code agree. Any other function is left to run time.
FLOAT_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: FOLDS[name] for name in ("add", "sub", "mul", "lt", "le", "eq")},
    "div": np.divide, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor,
    "ceil": np.ceil, "trunc": np.trunc, "round": np.rint, "copysign": np.copysign,
    "min": np.minimum, "max": np.maximum,
}  # fmt: skip
