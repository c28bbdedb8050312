"""`i64 now()`: nanoseconds on the monotonic clock."""

from __future__ import annotations

from lampwork.codegen.builder import I64, Module
from lampwork.codegen.target import Target


def define(module: Module, target: Target) -> None:
    with module.define("now", I64) as f:
        f.leave(target.system.now(f))
