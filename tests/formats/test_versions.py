"""A file has the oldest version whose readers would understand all of it."""

import pytest
import torch
from safetensors import safe_open
from torch import nn

import lampwork as lw


def doubles(x):
    return x * 2


def compares_in_a_branch(x, other):
    if x.sum() > 0:
        return x.dtype == other
    return False


PROGRAMS = {
    "plain": ("1", lambda: lw.script(doubles)),
    "a layer": ("1", lambda: lw.freeze(nn.Linear(8, 8))),
    "a lowered layer": ("2", lambda: lw.freeze(nn.Linear(8, 8), "int8")),
    "a comparison": ("2", lambda: lw.script(compares_in_a_branch)),
    "a quantized layer": ("2", lambda: lw.script(torch.ao.nn.quantized.dynamic.Linear(8, 8))),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_version_of(name, tmp_path):
    version, make = PROGRAMS[name]
    lw.save(make(), path := tmp_path / "model.lamp")
    with safe_open(path, "numpy") as file:
        assert file.metadata()["lampwork.version"] == version
    lw.load(path)
