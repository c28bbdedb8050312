"""Every test here runs with each vector width, since each gives other schedules."""

import pytest
import torch

from lampwork.codegen.target import Target, host_target


@pytest.fixture(autouse=True, params=[16, 32, 64], ids="{}-byte".format)
def vector_width(request, monkeypatch):
    """LLVM splits a vector that is wider than this machine's, so any width runs anywhere."""
    if request.param == 16 and host_target().is_x86:
        monkeypatch.setenv("LAMPWORK_CPU", "x86-64")
    monkeypatch.setattr(Target, "vector_bytes", request.param)
    monkeypatch.setattr(Target, "vector_registers", 32 if request.param == 64 else 16)
    host_target.cache_clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    host_target.cache_clear()
