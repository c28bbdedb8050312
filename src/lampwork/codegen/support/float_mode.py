"""A thread's floating-point mode: how it rounds, and whether it flushes denormal numbers to zero.

`torch.set_flush_denormal` changes it for the calling thread alone, and so do some libraries as
they load. Constants are folded in the caller's mode, and workers take it on for each job.
"""

from __future__ import annotations

from lampwork.codegen.builder import I32, I64, VOID, Module
from lampwork.codegen.target import Target

_MXCSR_MODE = 0xE040  # Flush to zero, rounding, and denormals are zero.
_MXCSR_NO_TRAPS = 0x1F80
_FPCR_MODE = 0x1C80003  # FZ, rounding, FZ16, AH and FIZ.


def define(module: Module, target: Target) -> None:
    with module.define("float_mode", I64, exported=True) as f:
        if target.is_x86:
            f.call("llvm.x86.sse.stmxcsr", VOID, place := f.stack(4, 4))
            f.leave(f.binary("and", f.convert("zext", f.load(I32, place), I64), _MXCSR_MODE))
        else:
            f.leave(f.binary("and", f.call("llvm.aarch64.get.fpcr", I64), _FPCR_MODE))

    with module.define("set_float_mode", VOID, I64) as f:
        (mode,) = f.parameters
        if target.is_x86:
            control = f.convert("trunc", f.binary("or", mode, _MXCSR_NO_TRAPS), I32)
            f.store(control, place := f.stack(4, 4))
            f.call("llvm.x86.sse.ldmxcsr", VOID, place)
        else:
            f.call("llvm.aarch64.set.fpcr", VOID, mode)
        f.leave()
