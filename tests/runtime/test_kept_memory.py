"""What a caller has dropped is given back."""

import gc
import os
import sys

import numpy as np
import pytest
import torch

import lampwork as lw
from lampwork.codegen.support.interface import KEPT_RESULT_BYTES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SLACK = 16 << 20


def address_space():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize("host", [np.asarray, torch.from_numpy])
def test_dropped_results(host):
    compiled, x = lw.script(lambda x: x + 1), host(np.ones(10 << 20, np.float32))
    compiled(x)
    gc.collect()
    before = address_space()
    results = [compiled(x) for _ in range(5)]
    del results
    assert address_space() - before < KEPT_RESULT_BYTES + SLACK
    gc.collect()
    assert address_space() - before < SLACK
