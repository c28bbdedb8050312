import ctypes
import os

import numpy as np
import pytest
import torch
from exported_models import Linked, needs

import lampwork as lw
from lampwork.export import AnyTensor, DType, Signature, export_object


def noisy(x):
    return torch.nn.functional.dropout(x + torch.randn_like(x), 0.2) + torch.randn(1)


@needs("cc")
@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_each_instance_has_a_generator(tmp_path):
    signature = Signature("forward", [AnyTensor(DType.FLOAT32, (20,))])
    linked = Linked(export_object(lw.script(noisy), [signature]), tmp_path)
    first, second, x = linked(), linked(), np.zeros(20, np.float32)
    assert not np.array_equal(first.forward(x), second.forward(x))

    torch.manual_seed(7)
    expected = [noisy(torch.zeros(20)) for _ in range(2)]
    for instance in (first, second):
        instance.check(linked.function("seed")(instance.handle, ctypes.c_uint64(7)))
    if not (child := os.fork()):
        os._exit(int(np.allclose(first.forward(x), expected[0], atol=1e-5)))
    assert os.waitpid(child, 0)[1] == 0
    for y in expected:
        for instance in (first, second):
            np.testing.assert_allclose(instance.forward(x), y, atol=1e-5)
