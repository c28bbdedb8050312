"""`i64 now()`: nanoseconds on the monotonic clock."""

from __future__ import annotations

import time

from lampwork.codegen.builder import I32, I64, WORD, Module, constant
from lampwork.codegen.target import Target

_LINUX_CLOCK_MONOTONIC = 1


def define(module: Module, target: Target) -> None:
    # Code for any other system than Linux is only ever made for this process.
    clock = _LINUX_CLOCK_MONOTONIC if "linux" in target.triple else time.CLOCK_MONOTONIC
    with module.define("now", I64) as f:
        timespec = f.stack(2 * WORD, WORD)
        f.call("clock_gettime", I32, constant(I32, clock), timespec)
        seconds, nanoseconds = f.load_word(I64, timespec, 0), f.load_word(I64, timespec, 1)
        f.leave(f.add(f.mul(seconds, 10**9), nanoseconds))
