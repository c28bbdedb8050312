import io
import multiprocessing
import operator
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw

X = torch.linspace(-1, 1, 12).view(4, 3)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).eval()


def from_archive(module):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return lw.load(io.BytesIO(file.getvalue()))


PREPARED = [
    lw.script,
    lw.freeze,
    from_archive,
    lambda module: lw.trace(module, (X,)),
    lambda module: lw.script(module).forward,
    lambda module: lw.script(lambda x: module(x)),
    lambda module: nn.Sequential(lw.script(module)),
]


@pytest.mark.parametrize("prepare", PREPARED)
def test_round_trip(prepare):
    assert_close(pickle.loads(pickle.dumps(prepare(layers())))(X), layers()(X))


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() + 1)


@lw.script
def through_numpy(x):
    return torch.from_numpy(x.numpy() + 1)


@pytest.mark.parametrize("make", [lambda: through_numpy, lambda: lw.script(ThroughNumpy())])
def test_a_program_that_calls_python_pickles_as_its_original(make):
    assert_close(pickle.loads(pickle.dumps(make()))(X), X + 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_multiprocessing(method):
    frozen = lw.freeze(layers())
    want = frozen(X.numpy())
    with multiprocessing.get_context(method).Pool(1) as pool:
        got = pool.apply_async(operator.call, (frozen, X.numpy())).get(timeout=120)
    assert_close(got, want)


@pytest.mark.slow
def test_dask_workers_share_the_cache(tmp_path):
    lw.save(lw.script(layers()), model := tmp_path / "model.lamp")
    example = Path(__file__).parents[2] / "examples" / "batch_inference.py"
    cache = tmp_path / "cache"
    environment = os.environ | {"LAMPWORK_CACHE_DIR": str(cache)}
    command = [sys.executable, example, model, "3"]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    assert output.stdout == "4096 rows scored, at most 0 from this process's answers\n"
    entries = [path for path in cache.rglob("*") if path.is_file()]
    assert entries and not any(path.suffix for path in entries)  # No draft is left half written.
