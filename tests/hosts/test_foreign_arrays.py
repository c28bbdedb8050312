"""Arguments that are neither torch's tensors nor exactly NumPy's arrays."""

import numpy as np
import pytest
import torch
from compiled_calls import watching
from torch import nn

import lampwork as lw

A = np.arange(6, dtype=np.float32).reshape(2, 3)


class Foreign:
    def __init__(self, array, device=(1, 0)):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        if self._device != (1, 0):
            raise BufferError("it is on another device")
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device


class Tagged(np.ndarray):
    pass


def test_subclasses_of_ndarray_are_native(tmp_path):
    def f(x):
        x += 1
        return x * 2, x[1:]

    np.save(tmp_path / "a.npy", A)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r+")
    for array in (mapped, A.copy().view(Tagged), A.copy().view(np.recarray)):
        with watching() as variants:
            doubled, rest = lw.script(f)(array)
        assert [variant.refusal for variant in variants] == [None]
        assert type(doubled) is np.ndarray and np.array_equal(doubled, (A + 1) * 2)
        assert np.array_equal(array, A + 1) and np.shares_memory(rest, array)


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="mask"):
        lw.script(lambda x: x.sum())(np.ma.masked_less(A, 2))


def test_dlpack_objects_share_their_memory():
    @lw.script
    def f(x, more, scale):
        x.mul_(scale["by"])
        return x + more[0]

    for wrap in (Foreign, np.asarray, Foreign, Foreign):
        x = A.copy()
        result = f(wrap(x), [wrap(A)], {"by": wrap(A)})
        assert np.array_equal(x, A * A) and np.array_equal(result, A * A + A)
    assert not lw.explain(f, Foreign(x), more=(Foreign(A),), scale={"by": 2}).fallbacks
    assert np.array_equal(x, A * A)


def test_dlpack_objects_reach_a_fallback():
    def f(x, found):
        found.append(torch.linalg.eigvals(x[:, :2]).abs() + found[0][0, 0])

    lw.script(f)(Foreign(A), found := [Foreign(A)])
    f(torch.tensor(A), wanted := [torch.tensor(A)])
    assert np.allclose(found[1], wanted[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_dlpack_objects_may_have_a_float_that_numpy_lacks(dtype):
    x = torch.tensor(A).to(dtype)
    assert np.array_equal(lw.script(lambda x: x.float() + 1)(Foreign(x.t())), A.T + 1)


def test_dlpack_objects_in_containers_are_taken_by_fallbacks():
    def f(items, table):
        spread = torch.linalg.eigvals(items[0]).abs().sum() + items[0].shape[0]
        return spread + torch.linalg.eigvals(table["a"].t()).abs().sum() * table["a"].mean()

    square, scripted = A[:, :2], lw.script(f)
    wanted = f([torch.tensor(square)], {"a": torch.tensor(square)})
    for _ in range(3):
        assert np.allclose(scripted([Foreign(square)], {"a": Foreign(square)}), wanted)


def test_an_array_on_another_device_is_refused():
    with pytest.raises(TypeError, match=r"Foreign cannot be used as a tensor.*another device"):
        lw.script(lambda x: x + 1)(Foreign(A, device=(2, 0)))


@pytest.mark.parametrize("argument", [object(), A.tolist(), "text", None, memoryview(A)])
def test_anything_else_is_named(argument):
    with pytest.raises(TypeError, match=type(argument).__name__):
        lw.freeze(nn.Linear(3, 2))(argument)
