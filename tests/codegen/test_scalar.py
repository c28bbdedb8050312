import operator

import numpy as np
import pytest
import torch
from codegen.accuracy import arguments
from codegen.elementwise import RUNNABLE, compile_loop, evaluate, loop_text

from lampwork.codegen.target import named_target
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Op, Var, apply, bitcast, cast, make, maximum, minimum, select
from lampwork.runtime.native.jit import assembly

INTEGERS = [DType.UINT8, DType.INT8, DType.INT16, DType.INT32, DType.INT64]
FLOATS = [DType.FLOAT32, DType.FLOAT64]
HALVES = [DType.FLOAT16, DType.BFLOAT16]

every_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)


def samples(dtype):
    if dtype.is_floating:
        ties = np.arange(-300, 300, 0.5)
        limits = np.outer([2.0**15, 2.0**31, 2.0**32, 2.0**63], [-1, 1, -1.0000002, 0.9999999])
        extra = np.concatenate([ties, limits.ravel()]).astype(dtype.numpy)
        return np.concatenate([*arguments("exp", dtype.numpy, 20), extra])
    low, high = dtype.limits
    anything = np.random.default_rng(0).integers(low, high, 30, endpoint=True)
    return np.concatenate([[low, low + 1, high], np.arange(-9, 10), anything]).astype(dtype.numpy)


def pairs(dtype):
    values = samples(dtype)[:120]
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def eager(function, *arrays):
    return function(*map(torch.from_numpy, arrays)).numpy()


def torch_dtype(dtype):
    return getattr(torch, dtype.name.lower())


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]))


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("dtype", [DType.BOOL, *INTEGERS, *FLOATS], ids=str)
def test_operators(dtype, target):
    names = ["add", "mul", "lt", "le", "eq"]
    names += ["truediv"] if dtype.is_floating else ["and_", "or_", "xor"]
    names += [] if dtype is DType.BOOL else ["sub"]
    arrays = pairs(dtype)
    for name in names:
        function = getattr(operator, name)
        build = (lambda a, b: a.eq(b)) if name == "eq" else function
        assert_same(evaluate(build, *arrays, target=target), eager(function, *arrays))
    for build, function in ((minimum, torch.minimum), (maximum, torch.maximum)):
        found = evaluate(build, *arrays, target=target)
        np.testing.assert_array_equal(found, eager(function, *arrays))
    found = evaluate(lambda a, b: select(a < b, b, a), *arrays, target=target)
    assert_same(found, np.where(arrays[0] < arrays[1], arrays[1], arrays[0]))


@every_target
@pytest.mark.parametrize("bound", [0.0, -2.5, np.nan])
def test_a_constant_bound_lets_nan_through(bound, target):
    x = samples(DType.FLOAT32)
    for build, function in ((minimum, np.minimum), (maximum, np.maximum)):
        for side in (lambda a, f=build: f(a, bound), lambda a, f=build: f(bound, a)):
            np.testing.assert_array_equal(evaluate(side, x, target=target), function(x, bound))


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_division_rounds_down_and_never_traps(dtype, lanes, target):
    a, b = pairs(dtype)
    for function in (operator.floordiv, operator.mod):
        with np.errstate(all="ignore"):
            expected = function(a, b)
        found = evaluate(function, a, b, target=target, lanes=lanes)
        assert_same(found[b != 0], expected[b != 0])
        for divisor in (1, 7, 8) if dtype is DType.UINT8 else (1, 7, 8, -1, -8):
            found = evaluate(
                lambda x, f=function, d=divisor: f(x, d), a, target=target, lanes=lanes
            )
            with np.errstate(over="ignore"):
                assert_same(found, function(a, divisor))


@every_target
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_and_signs(dtype, target):
    a, b = pairs(dtype)
    b = b % (8 * dtype.itemsize)
    for function in (operator.lshift, operator.rshift):
        assert_same(evaluate(function, a, b, target=target), function(a, b))
    for op, function in (("not", np.invert), ("neg", np.negative), ("abs", np.abs)):
        assert_same(
            evaluate(lambda x, op=op: make(Op(op), dtype, (x,)), a, target=target), function(a)
        )


@pytest.mark.parametrize("lanes", [1, 4])
def test_index_arithmetic(lanes):
    def formula(i, j):
        return (3 * i * i * j - j + 5) // 7 + i // j - (i - 40) % j + i % 4

    i, j = Var("i", bounds=(0, 99)), Var("j", bounds=(1, 99))
    arrays = [grid.ravel() for grid in np.meshgrid(np.arange(100), np.arange(1, 100))]
    # The padding breaks j's bounds, as a masked lane may.
    arrays = [array[1:] for array in arrays]
    found = compile_loop(formula(i, j), [i, j], RUNNABLE["host"], lanes)(*arrays)
    assert_same(found, formula(*arrays))


@every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exact_float_functions(dtype, target):
    x = samples(dtype)
    for name in ("floor", "ceil", "trunc", "round", "sqrt", "abs", "neg"):
        with np.errstate(invalid="ignore"):
            expected = getattr(np, {"neg": "negative"}.get(name, name))(x)
        assert_same(evaluate(lambda a, name=name: apply(Op(name), a), x, target=target), expected)
    a, b = pairs(dtype)
    found = evaluate(lambda a, b: apply(Op.COPYSIGN, a, b), a, b, target=target)
    assert_same(found, np.copysign(a, b))


@every_target
def test_only_fma_is_fused(target):
    x = np.array([1 + 2.0**-13], np.float32)
    fused = evaluate(lambda a: apply(Op.FMA, a, a, -1), x, target=target)
    assert fused[0] == 2.0**-12 + 2.0**-26 * target.has_fma
    assert evaluate(lambda a: a * a - 1, x, target=target)[0] == 2.0**-12


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("source", [DType.BOOL, *INTEGERS, *FLOATS], ids=str)
def test_casts(source, target):
    x = samples(source)
    for dtype in [DType.BOOL, *INTEGERS, *FLOATS]:
        found = evaluate(lambda a, dtype=dtype: cast(a, dtype), x, target=target)
        assert_same(found, torch.from_numpy(x).to(torch_dtype(dtype)).numpy())


@every_target
@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_conversions(dtype, lanes, target):
    def widen(bits):
        return torch.from_numpy(bits).view(torch_dtype(dtype)).float().numpy()

    def run(build, array):
        return evaluate(build, array, target=target, lanes=lanes)

    bits = np.arange(2**16).astype(np.int16)
    wide = widen(bits)
    assert_same(run(lambda a: cast(bitcast(a, dtype), DType.FLOAT32), bits), wide)

    with np.errstate(all="ignore"):
        ties = np.concatenate([wide[:-1] / 2 + wide[1:] / 2, [65520]], dtype=np.float32)
        near = [np.nextafter(ties, limit) for limit in (-np.inf, np.inf)]
    odd_nans = np.array([0x7F800001, 0x7FFFFFFF, -1], np.int32).view(np.float32)
    x = np.concatenate([wide, ties, *near, odd_nans, samples(DType.FLOAT32)])
    found = run(lambda a: bitcast(cast(a, dtype), DType.INT16), x)
    assert_same(widen(found), torch.from_numpy(x).to(torch_dtype(dtype)).float().numpy())


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize("lanes", [1, 2, 16])
def test_conversions_and_roundings_call_no_library(cpu, lanes):
    target = named_target(cpu)
    x = total = Var("x", DType.FLOAT64)
    for dtype in [DType.BOOL, *INTEGERS, *HALVES, DType.FLOAT32]:
        total = maximum(total, cast(cast(x, dtype), DType.FLOAT64))
    for name in ("floor", "ceil", "trunc", "round"):
        total += apply(Op(name), x)
    words = assembly(loop_text(total, [x], target, lanes), target).split()
    assert "run:" in words
    assert not {"callq", "bl"} & set(words)
