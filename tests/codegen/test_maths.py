from functools import cache

import numpy as np
import pytest
from codegen.accuracy import BINARY, BY_MPMATH, arguments, reference, ulps
from codegen.elementwise import RUNNABLE, evaluate, loop_text

from lampwork.codegen.maths import FORMULAS, NAMES
from lampwork.codegen.target import named_target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Op, Var, apply
from lampwork.runtime.native.jit import assembly

every_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def run(name, *arrays, target, lanes=8):
    return evaluate(lambda *args: apply(Op(name), *args), *arrays, target=target, lanes=lanes)


@cache
def cases(name, dtype):
    arrays = arguments(name, dtype, 100 if name in BY_MPMATH else 500)
    return arrays, reference(name, *arrays)


@pytest.mark.slow
@every_target
@every_dtype
@pytest.mark.parametrize("name", sorted(NAMES - {Op.TANHP1}))
def test_within_four_ulp(name, dtype, target):
    arrays, exact = cases(name, dtype)
    errors = ulps(run(name, *arrays, target=target), exact)
    assert errors.max() <= 4, [array[errors.argmax()] for array in arrays]


@every_target
@every_dtype
def test_tanh_plus_one_is_as_accurate_as_the_sum(dtype, target):
    (x,), tanh = cases("tanh", dtype)
    found = run("tanhp1", x, target=target)
    np.testing.assert_allclose(found, tanh + 1, rtol=0, atol=2 * np.finfo(dtype).eps)
    ends = np.array([-np.inf, -1e30, -20, 0, 20, np.inf], dtype)
    assert run("tanhp1", ends, target=target).tolist() == [0, 0, 0, 1, 2, 2]


@every_dtype
@pytest.mark.parametrize("name", ["exp", "log", "erf", "sin", "tan", "pow", "hypot", "lgamma"])
def test_a_lane_ignores_the_others(name, dtype):
    arrays, _ = cases(name, dtype)
    alone, together = (run(name, *arrays, target=RUNNABLE["host"], lanes=n) for n in (1, 32))
    np.testing.assert_array_equal(alone, together)


@every_target
@every_dtype
def test_round_answers_are_exact(dtype, target):
    def check(name, expected, *operands):
        found = run(name, *(np.array(operand, dtype) for operand in operands), target=target)
        np.testing.assert_array_equal(found, np.array(expected, dtype), name)

    for name in ("exp", "cos", "cosh", "erfc"):
        check(name, [1, 1, 1], [0, 1e-20, -1e-20])
    for name in ("tanh", "erf"):
        check(name, [-1, 1, 1], [-20, 20, np.inf])
    check("sigmoid", [0, 0.5, 1], [-1e4, 0, 40])
    check("sin", [1, -1], [np.pi / 2, -np.pi / 2])
    check("cos", [-1, 1], [np.pi, 2 * np.pi])
    octaves = np.arange(-149, 128)
    check("exp2", 2.0**octaves, octaves)
    check("log2", octaves, 2.0**octaves)
    check("log10", range(-30, 31), [float(f"1e{n}") for n in range(-30, 31)])
    base, exponent = (grid.ravel() for grid in np.meshgrid(range(-27, 28), range(6)))
    check("pow", base**exponent, base, exponent)
    check("pow", abs(base), base**2, np.full(len(base), 0.5))


@every_target
@every_dtype
def test_bounded_functions_keep_their_bounds(dtype, target):
    random = np.random.default_rng(0)
    offsets = random.normal(size=200_000) * np.sqrt(np.finfo(dtype).eps)
    peaks = (random.integers(-4, 5, len(offsets)) * np.pi / 2 + offsets).astype(dtype)
    for name in ("sin", "cos"):
        assert abs(run(name, peaks, target=target)).max() == 1
    for name in ("tanh", "erf", "sigmoid"):
        assert run(name, np.linspace(0, 50, 100_000, dtype=dtype), target=target).max() == 1


@pytest.mark.parametrize("cpu", ["x86-64-v4", "aarch64"])
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64], ids=str)
def test_other_processors_get_vector_code(dtype, cpu):
    target = named_target(cpu)
    x, y = Var("x", dtype), Var("y", dtype)
    total = sum(apply(name, *[x, y][: 1 + (name in BINARY)]) for name in FORMULAS)
    text = assembly(loop_text(total, [x, y], target, target.vector_bytes // dtype.itemsize), target)
    assert ("fmla" if cpu == "aarch64" else "%zmm") in text
    lines = [line.split() for line in text.splitlines()]
    called = {words[1].split("@")[0] for words in lines if words and words[0] in ("callq", "bl")}
    assert {name.removesuffix("f") for name in called} == {"sin", "cos", "tan", "hypot"}
