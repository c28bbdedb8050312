"""Puts the support library together."""

from __future__ import annotations

from lampwork.codegen.builder import Module
from lampwork.codegen.support import (
    clock,
    memory,
    numpy_arrays,
    pool,
    python_call,
    results,
    torch_modes,
    torch_tensors,
)
from lampwork.codegen.target import Target


def library_text(target: Target) -> str:
    module = Module()
    clock.define(module)
    memory.define(module, target)
    pool.define(module, target)
    numpy_arrays.define(module)
    torch_modes.define(module)
    torch_tensors.define(module)
    results.define(module)
    python_call.define(module)
    return module.text()
