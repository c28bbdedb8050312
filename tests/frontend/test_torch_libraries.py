"""The parts of torch that are written in Python, and compile like any other program."""

import pytest
import torch
from operator_cases import assert_same, randn, without_torch
from torch import masked
from torch.signal import windows

import lampwork as lw


def attended(x, mask):
    return masked.softmax(x, -1, mask=mask)


def pooled(x, mask):
    spread = masked.std(x, 1, correction=0, mask=mask)
    return masked.mean(x, 1, mask=mask), spread


def test_masked_reductions(tmp_path):
    arguments = [randn(3, 7), randn(7, dtype=torch.bool)]
    assert_same(pooled, arguments)
    torch.testing.assert_close(without_torch(attended, arguments, tmp_path), attended(*arguments))


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_masked_tensor_brings_its_own_mask():
    x = masked.masked_tensor(torch.tensor([1.0, 5.0, 2.0]), torch.tensor([True, False, True]))
    assert lw.script(lambda x: masked.amax(x, 0))(x) == 2


def test_windows():
    def tapered(x):
        return x * windows.kaiser(len(x), beta=5.0), x * windows.nuttall(len(x), sym=False)

    assert_same(tapered, [randn(9)])
