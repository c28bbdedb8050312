"""Compiling as for another processor. LLVM splits a vector that is wider than this machine's, so
any width runs anywhere."""

import os
from contextlib import contextmanager
from unittest import mock

from lampwork.codegen.target import Target, host_target

WIDTHS = (16, 32, 64)


@contextmanager
def vectors_of(width):
    cpu = {"LAMPWORK_CPU": "x86-64"} if width == 16 and host_target().is_x86 else {}
    registers = 32 if width == 64 else 16
    with (
        mock.patch.dict(os.environ, cpu),
        mock.patch.multiple(Target, vector_bytes=width, vector_registers=registers),
    ):
        host_target.cache_clear()
        try:
            yield
        finally:
            host_target.cache_clear()
