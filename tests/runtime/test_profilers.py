import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lampwork as lw


def test_calls_appear_in_torchs_profiler_though_compiled_before():
    net, x = lw.script(torch.nn.Linear(3, 3)), torch.randn(2, 3)
    with torch.no_grad():
        expected = net(x)
    net(x).sum().backward()
    with torch.profiler.profile() as profile:
        with torch.no_grad():
            assert torch.equal(net(x), expected)
        net(x).sum().backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["lampwork::Linear.forward"] == 2
    assert sum(n for key, n in counts.items() if key.startswith("lampwork::backward of")) == 1


PROGRAM = """
import os, numpy, lampwork as lw
from lampwork.runtime.native import jit
codes, link = [], jit._link
jit._link = lambda code: codes.append(link(code)) or codes[-1]

@lw.script
def doubled(x):
    return x * 2

doubled(numpy.ones(100, "f"))
print(os.getpid(), format(codes[-1].address("run"), "x"))
"""


@pytest.mark.slow
@pytest.mark.linux
def test_perf_is_told_each_kernels_place_and_line(tmp_path):
    (tmp_path / "model.py").write_text(PROGRAM)
    settings = os.environ | {"LAMPWORK_PERF": "1"}
    output = subprocess.check_output([sys.executable, tmp_path / "model.py"], env=settings)
    process, entry = output.decode().split()
    text = (path := Path(f"/tmp/perf-{process}.map")).read_text()
    path.unlink()
    places = {name: start for start, _, name in (x.split(" ", 2) for x in text.splitlines())}
    assert places["lampwork::run"] == entry
    assert abs(int(places["lampwork::kernel0 model.py:9"], 16) - int(entry, 16)) < 1 << 16
