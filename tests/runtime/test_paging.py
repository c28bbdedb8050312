"""A weight that has been packed leaves memory, and is still there for whoever wants it."""

import copy
import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from compiled_calls import watching
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.runtime.weights import paging

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def spill_small_models(monkeypatch):
    monkeypatch.setattr(paging, "LEAST_BYTES", 1)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def network():
    norm = nn.BatchNorm2d(32)
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(32, 32, 3), norm, nn.Flatten(), nn.Linear(128, 2048)).eval()


def through_file(save, model, path):
    save(model, path)
    return lw.load(path)


FORMS = {
    "frozen": lambda model, path: lw.freeze(model),
    "copied": lambda model, path: copy.deepcopy(lw.freeze(model)),
    "lamp": lambda model, path: through_file(lw.save, lw.script(model), path),
    "stream": lambda model, path: lw.load(io.BytesIO(saved(lw.script(model)))),
    "archive": lambda model, path: through_file(torch.jit.save, torch.jit.script(model), path),
}


def saved(compiled):
    lw.save(compiled, stream := io.BytesIO())
    return stream.getvalue()


def storages(content):
    return content[8 + int.from_bytes(content[:8], "little") :]


def resident_kib(address):
    lines = iter(Path("/proc/self/smaps").read_text().splitlines())
    next(line for line in lines if line.startswith(f"{address:x}-"))
    return int(next(line for line in lines if line.startswith("Rss:")).split()[1])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_packed_weights_leave_memory_and_come_back(form, tmp_path):
    model, x = network(), torch.randn(2, 32, 4, 4)
    compiled = FORMS[form](model, tmp_path / "model")
    before = storages(saved(compiled))
    assert_close(compiled(x), model(x))
    if sys.platform == "linux":
        assert resident_kib(compiled._lampwork_weights.pages.bytes.ctypes.data) < 256
    assert storages(saved(compiled)) == before
    assert_close(compiled(x[:1]), model(x[:1]))
    for name, weight in compiled.state_dict().items():
        assert torch.equal(weight, model.state_dict()[name])
    for twin in (compiled, model):
        twin.state_dict()["3.weight"].mul_(2)
    assert_close(compiled(x), model(x))


def test_a_weight_that_was_changed_is_not_given_up():
    model, x = network(), torch.randn(2, 32, 4, 4)
    frozen = lw.freeze(model)
    for twin in (frozen, model):
        twin[3].weight.add_(1)
    assert_close(frozen(x), model(x), atol=1e-4, rtol=1e-4)
    assert torch.equal(frozen[3].weight, model[3].weight)


class Halving(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.weight.data.mul_(0.5)


def test_what_copying_does_to_a_weight_is_kept():
    model, x = Halving(128, 256), torch.randn(8, 128)
    frozen = lw.freeze(model)
    frozen(x)
    assert torch.equal(frozen.weight, model.weight * 0.5)


def test_buffers_are_spilled_too_unless_they_share_a_storage():
    model = nn.Identity()
    for name in ("alone", "whole"):
        model.register_buffer(name, torch.randn(64, 64))
    model.register_buffer("part", model.whole[32:])
    frozen = lw.freeze(model)
    assert np.shares_memory(frozen.alone.numpy(), frozen._lampwork_weights.pages.bytes)
    assert torch.equal(frozen.alone, model.alone)
    frozen.whole.zero_()
    assert not frozen.part.any()


@pytest.mark.posix
def test_a_child_process_has_weights_of_its_own():
    frozen = lw.freeze(model := nn.Linear(128, 256))
    array = frozen.weight.numpy()
    if not (child := os.fork()):
        array[...] = 0
        os._exit(0)
    os.waitpid(child, 0)
    assert torch.equal(frozen.weight, model.weight)


def test_without_a_folder_weights_stay_in_memory(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path / "file"))
    model, x = nn.Linear(128, 256), torch.randn(8, 128)
    assert_close(lw.freeze(model)(x), model(x))


def test_variants_share_what_they_pack_alike():
    frozen = lw.freeze(model := nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128)))
    counts = []
    with watching() as variants:
        for rows in (48, 96):
            assert_close(frozen(x := torch.randn(rows, 128)), model(x))
            counts.append(len(frozen._lampwork_weights.prepared))
    assert len(set(variants)) == 2
    assert counts[0] == counts[1] >= 2


def test_the_compiler_works_after_giving_back_its_memory(monkeypatch):
    monkeypatch.setattr("lampwork.runtime.weights.ownership._LARGE_BYTES", 1)
    frozen = lw.freeze(model := nn.Linear(128, 256))
    for rows in (1, 8):
        assert_close(frozen(x := torch.randn(rows, 128)), model(x))


@pytest.mark.parametrize("least_bytes", [1, 1 << 30])
def test_a_loaded_model_outlives_its_file(least_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(paging, "LEAST_BYTES", least_bytes)
    model, x = nn.Linear(128, 256), torch.randn(8, 128)
    loaded = through_file(lw.save, lw.script(model), path := tmp_path / "model.lamp")
    with path.open("wb") as file:
        lw.save(loaded, file)
    assert torch.equal(lw.load(path).weight, model.weight)
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(loaded(x), model(x))
