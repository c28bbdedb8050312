"""The parts of the support library that exported models carry."""

import mmap
import time

import pytest

from lampwork.codegen.builder import Module
from lampwork.codegen.support import clock, float_mode, memory, pool
from lampwork.codegen.target import named_target


def text_for(target):
    module = Module()
    for part in (clock, float_mode, memory, pool):
        part.define(module, named_target(target))
    return module.text()


@pytest.mark.parametrize("target", ["x86-64", "aarch64"])
def test_code_for_linux_is_the_same_from_any_system(target, monkeypatch):
    here = text_for(target)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    monkeypatch.setattr(mmap, "PAGESIZE", 16384)
    monkeypatch.setattr(time, "CLOCK_MONOTONIC", 6)
    assert text_for(target) == here
