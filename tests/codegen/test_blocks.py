import numpy as np

import lampwork as lw


def test_a_dropped_block_serves_for_smaller_ones():
    compiled = lw.script(lambda x, size: x.new_empty(size))
    x = np.ones(1, np.uint8)
    addresses = {compiled(x, mebibytes << 20).ctypes.data for mebibytes in (75, 67, 59, 51, 45)}
    assert len(addresses) <= 2
