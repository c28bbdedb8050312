"""`i64 now()`: nanoseconds on the monotonic clock."""

from __future__ import annotations

import time

from lampwork.codegen.builder import I32, I64, WORD, Module, constant


def define(module: Module) -> None:
    with module.define("now", I64) as f:
        timespec = f.stack(2 * WORD, WORD)
        f.call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = f.load_word(I64, timespec, 0), f.load_word(I64, timespec, 1)
        f.leave(f.add(f.mul(seconds, 10**9), nanoseconds))
