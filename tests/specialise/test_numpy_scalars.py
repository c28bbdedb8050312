import io
import math

import numpy as np
import pytest
import torch
from compiled_calls import agree, assert_same, watching
from torch import nn

import lampwork as lw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = torch.arange(12.0).reshape(3, 4)
GAIN = np.float32(0.1)


def test_arithmetic_is_numpys():
    def f(a, b):
        total = a * b + 1
        total += a
        return total, a / b, a // b, -a, a < b, max(a, b), sum((a, b)), isinstance(a, float)

    agree(
        f,
        (np.float32(0.1), 3),
        (np.float32(0.7), 3),
        (np.int32(2**30), np.int32(4)),
        (np.float64(1), 0),
        (np.int64(7), np.int64(0)),
        (np.uint8(200), 0.5),
    )


def test_sizes_indices_and_scalars_stay_native():
    def f(x, n: int, scale: float, flag: bool):
        y = x.reshape(n, -1)[: n - 1] * scale + GAIN * x[n - 2, n]
        for i in range(n):
            y = y + [1, 2, 3, 4][n] * i
        if flag and scale > 0 and x.size(0) >= n:
            y = y / math.sqrt(n)
        return y, torch.zeros([n] * n), torch.tensor(scale), x.size(0) * n, int(scale), float(n)

    agree(
        f,
        (X, np.int64(2), np.float32(1.5), np.True_),
        (X, np.int64(3), np.float32(-2), np.True_),
        (X, np.int32(3), np.float64(2.5), np.False_),
    )


def test_a_scalar_that_keeps_changing_is_compiled_for_twice():
    def f(x, rate):
        return x * (1 - rate)

    compiled = lw.script(f)
    with watching() as variants:
        for rate in np.linspace(0, 0.9, 8, dtype=np.float32):
            assert_same(compiled(X, rate), f(X, rate))
    assert len(variants) == 2


def test_with_numbers_from_data_and_with_its_own_methods():
    def f(x, a):
        return x.sum().item() * a, a.item(), f"{a}", torch.tensor([a, a]), (x > 1) * (a > 0)

    agree(f, (X, np.float32(0.1)), (X + 1, np.float64(0.1)), native=None)


def test_an_error_is_raised_only_where_it_is_reached():
    def f(x, a):
        return x * (a + 300) if x.sum() > 0 else x

    agree(f, (X, np.int16(1)), (-X, np.int8(1)), (X, np.int8(1)), native=None)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.scale = np.prod([2, 3]), np.float32(0.1)

    def forward(self, x):
        return x.view(-1, self.width) * (self.scale * 3), self.scale * 3, self.width // 0


def reloaded(compiled):
    lw.save(compiled, file := io.BytesIO())
    return lw.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("finish", [lambda compiled: compiled, lw.freeze, reloaded])
@pytest.mark.parametrize("start", [lw.script, lambda module: lw.trace(module, (X,))])
def test_attributes_by_every_way_in(start, finish):
    compiled = finish(start(Scaled()))
    with watching() as variants:
        assert_same(compiled(X), Scaled()(X))
    assert not any(variant.refusal for variant in variants)


def test_an_archive_takes_one_natively(tmp_path):
    def f(x, n: int, scale: float):
        return x.view(n, -1) * scale

    torch.jit.save(torch.jit.script(f), str(tmp_path / "f.pt"))
    with watching() as variants:
        assert_same(lw.load(tmp_path / "f.pt")(X, np.int64(2), np.float64(3)), f(X, 2, 3.0))
    assert not any(variant.refusal for variant in variants)
