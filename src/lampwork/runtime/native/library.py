"""Puts the support library together, from its general parts and those of each host."""

from __future__ import annotations

from lampwork.codegen.builder import Module
from lampwork.codegen.support import (
    clock,
    collection,
    float_mode,
    host_calls,
    memory,
    pool,
    python_call,
    results,
    seeding,
)
from lampwork.codegen.target import Target
from lampwork.hosts.numpy import native_arrays
from lampwork.hosts.torch.binding import native_modes, native_tensors


def library_text(target: Target) -> str:
    module = Module()
    clock.define(module, target)
    float_mode.define(module, target)
    memory.define(module, target)
    seeding.define(module, target)
    collection.define(module)
    pool.define(module, target)
    native_arrays.define(module)
    native_modes.define(module)
    native_tensors.define(module)
    results.define(module)
    python_call.define(module)
    host_calls.define(module)
    return module.text()
