"""Compiling as for another processor. LLVM splits a vector that is wider than this machine's, so
any width runs anywhere."""

import os
from contextlib import contextmanager
from unittest import mock

from lampwork.codegen.target import Target, host_target
from lampwork.runtime.cache import variants

WIDTHS = (16, 32, 64)
_LEVELS = {16: "x86-64", 32: "x86-64-v3"}


def retuned(label):
    """For a test that patches the compiler, which the keys of the disk cache cannot see."""
    toolchain = variants.toolchain
    return mock.patch.object(variants, "toolchain", lambda: toolchain() + label)


@contextmanager
def vectors_of(width):
    is_lesser = host_target().is_x86 and width < host_target().vector_bytes
    cpu = {"LAMPWORK_CPU": _LEVELS[width]} if is_lesser else {}
    registers = 32 if width == 64 else 16
    with (
        retuned(f"{width}-byte vectors"),
        mock.patch.dict(os.environ, cpu),
        mock.patch.multiple(Target, vector_bytes=width, vector_registers=registers),
    ):
        host_target.cache_clear()
        try:
            yield
        finally:
            host_target.cache_clear()
