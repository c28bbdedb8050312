"""Runs small programs natively and on eager PyTorch, and compares everything that they do."""

import inspect
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import lampwork as lw

SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, -100.0, 1e4, math.inf, -math.inf, math.nan]
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.uint8)


def randn(*shape, dtype=torch.float32):
    """Normal samples, spread out for integers. A shape and a dtype always give the same ones."""
    generator = torch.Generator().manual_seed(hash(shape) % 2**31)
    values = torch.randn(shape, generator=generator)
    if dtype is torch.bool:
        return values > 0
    return values.to(dtype) if dtype.is_floating_point else (values * 9).long().to(dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def specials(dtype=torch.float32):
    return torch.tensor(SPECIALS, dtype=dtype)


def pairs(values=SPECIALS, dtype=torch.float32):
    """Two tensors that hold every pair of the values between them."""
    values = torch.tensor(values).to(dtype)
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def cases(*rows):
    """Parametrise a test by `program` and `arguments`, given rows that start with the program."""
    names = [f"line{inspect.unwrap(row[0]).__code__.co_firstlineno}" for row in rows]
    return pytest.mark.parametrize("program, arguments", [(r[0], r[1:]) for r in rows], ids=names)


def _copies(arguments):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]


def _steps(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def assert_same(program, arguments, signed_zeros=False, **tolerances):
    compiled = lw.script(program)
    assert not lw.explain(compiled, *_copies(arguments)).fallbacks
    ours, theirs = _copies(arguments), _copies(arguments)
    results = tree_leaves([compiled(*ours), ours]), tree_leaves([program(*theirs), theirs])
    for actual, expected in zip(*results, strict=True):
        if not isinstance(expected, torch.Tensor):
            assert actual == expected
            continue
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
        if expected.numel():
            assert _steps(actual) == _steps(expected)
            if signed_zeros:
                assert torch.equal(
                    actual[expected == 0].signbit(), expected[expected == 0].signbit()
                )


def assert_same_error(program, arguments):
    """The error must be our own, which names the line, since torch may not be there to raise it."""
    with pytest.raises(Exception) as expected:
        program(*_copies(arguments))
    compiled = lw.script(program)
    with pytest.raises(expected.type, match=r"test_\w+\.py:\d+") as actual:
        compiled(*_copies(arguments))
    assert str(expected.value) not in str(actual.value)


_RUN_A_FILE = """
import pickle, sys, lampwork
results = lampwork.load(sys.argv[1])(*pickle.load(sys.stdin.buffer))
assert "torch" not in sys.modules
pickle.dump(results, sys.stdout.buffer)
"""


def without_torch(program, arguments, folder):
    """What the program's saved file gives in a process that never imports torch."""
    lw.save(lw.script(program), path := folder / "program.lamp")
    arrays = pickle.dumps(tree_map_only(torch.Tensor, torch.Tensor.numpy, arguments))
    output = subprocess.check_output([sys.executable, "-c", _RUN_A_FILE, path], input=arrays)
    return tree_map_only(np.ndarray, torch.from_numpy, pickle.loads(output))
