"""Print the worst error found in each elementary function, as the table in docs/maths.md.

PYTHONPATH=tests python tools/measure_maths.py [NAME ...]
"""

import sys

import numpy as np
from codegen.accuracy import BINARY, BY_MPMATH, arguments, reference, ulps
from codegen.elementwise import RUNNABLE, compile_loop

from lampwork.codegen.maths import FORMULAS
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Op, Var, apply

STRIDE = 61


def batches(name, dtype):
    slow_reference = dtype is DType.FLOAT64 and name in BY_MPMATH
    for seed in range(5):
        yield arguments(name, dtype.numpy, 1000 if slow_reference else 20_000, seed)
    if dtype is DType.FLOAT32 and name not in BINARY:
        for bits in np.array_split(np.arange(0, 2**32, STRIDE, dtype=np.uint32), 2000):
            yield [bits.view(np.float32)]


def worst_errors(name, dtype):
    variables = [Var("x", dtype) for _ in range(1 + (name in BINARY))]
    x = apply(Op(name), *variables)
    loops = [compile_loop(x, variables, target, 16) for target in RUNNABLE.values()]
    worst = np.zeros(len(loops))
    for arrays in batches(name, dtype):
        exact = reference(name, *arrays)
        worst = np.maximum(worst, [ulps(loop(*arrays), exact).max() for loop in loops])
    return worst


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in FORMULAS if name is not Op.TANHP1]:
        errors = [*worst_errors(name, DType.FLOAT32), *worst_errors(name, DType.FLOAT64)]
        print(f"| `{name}` |", " | ".join(f"{error:.2f}" for error in errors), "|", flush=True)
