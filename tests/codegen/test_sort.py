import ctypes
import math

import numpy as np
import pytest
import torch
from compiled_calls import agree

import lampwork as lw
from lampwork.codegen.builder import I64, PTR, VOID, Module
from lampwork.codegen.sort import SCRATCH_WORDS, sort_function
from lampwork.codegen.target import named_target
from lampwork.runtime.native.jit import load_code, object_code

LEAST, GREATEST = -(2**63), 2**63 - 1
KEYS = {
    "any": lambda random, n: random.integers(LEAST, GREATEST, n),
    "few": lambda random, n: random.integers(-2, 3, n),
    "equal": lambda random, n: np.full(n, 7),
    "extreme": lambda random, n: random.choice([LEAST, -1, 0, GREATEST], n),
    "descending": lambda random, n: np.arange(n, 0, -1),
    "powers": lambda random, n: 1 << random.integers(0, 63, n),
    "floats": lambda random, n: random.standard_normal(n).view(np.int64),
}


def sort_text():
    module = Module()
    assert sort_function(module) == sort_function(module)
    with module.define("entry", VOID, PTR, PTR, PTR, I64, exported=True) as f:
        f.call(sort_function(module), VOID, *f.parameters)
        f.leave()
    return module.text()


@pytest.fixture(scope="module")
def sort():
    code = load_code(sort_text())
    yield ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(code.address("entry"))


@pytest.mark.parametrize("kind", KEYS)
def test_order_is_stable_and_stays_in_bounds(sort, kind):
    random = np.random.default_rng(0)
    for length in [*range(70), 300, 1024, 1025, 70_001]:
        keys = KEYS[kind](random, length)
        original = keys.copy()
        order, scratch = np.full(length + 2, -5), np.full(SCRATCH_WORDS * length + 2, -5)
        sort(order[1:].ctypes.data, keys.ctypes.data, scratch[1:].ctypes.data, length)
        np.testing.assert_array_equal(order[1:-1], np.argsort(keys, kind="stable"))
        np.testing.assert_array_equal(keys, original)
        assert order[0] == order[-1] == scratch[0] == scratch[-1] == -5


@pytest.mark.parametrize("name", ["x86-64", "x86-64-v4", "aarch64"])
def test_compiles_for_other_targets(name):
    assert object_code(sort_text(), named_target(name)).startswith(b"\x7fELF")


def keys_of(kind, shape, dtype):
    keys = torch.from_numpy(KEYS[kind](np.random.default_rng(0), math.prod(shape)).copy())
    return keys.view(shape).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize(
    ("shape", "count"),
    [((9, 3), 2), ((9, 7), 3), ((5, 29), 7), ((700, 33), 8), ((3, 700), 170), ((3, 1411), 5)],
)
def test_the_top_of_each_row_keeps_the_first_of_each_tie(shape, count, dtype):
    compiled = lw.script(lambda x: (x.topk(count, 1), x.t().topk(count, 0, largest=False)))
    for kind in KEYS:
        x = keys_of(kind, shape, dtype)
        most, least = compiled(x)
        assert most.indices.equal(x.argsort(dim=1, descending=True, stable=True)[:, :count])
        assert least.indices.equal(x.t().argsort(dim=0, stable=True)[:count])
        assert most.values.equal(x.gather(1, most.indices))


@pytest.mark.slow
def test_threads_share_rows_of_changing_length():
    def program(x):
        return x.sort(dim=1, stable=True), x.topk(3, 1).values, x.topk(x.size(1) // 5, 1).values

    shapes = [(67, 600), (3, 1500), (130, 40), (0, 40)]
    agree(program, *[(keys_of("any", shape, torch.float64),) for shape in shapes])
