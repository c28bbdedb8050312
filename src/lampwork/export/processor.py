"""Tests, where an exported model runs, that the processor has what it was compiled for."""

from __future__ import annotations

from lampwork.codegen.builder import I32, Function
from lampwork.codegen.support.records import leave_if
from lampwork.codegen.target import Target, host_target
from lampwork.export.library import Library

# An instruction, its leaf, the register that it fills, and the bit there that each feature needs.
# A sub-leaf is the leaf's high half.
# Each row may be asked only of a processor that passed those before it.
_X86_QUERIES = (
    ("cpuid", 1, "ecx", {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20}),
    ("cpuid", 1, "ecx", {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29}),
    # The system must also save the wide registers.
    ("cpuid", 1, "ecx", {"avx": 27}),
    ("xgetbv", 0, "eax", {"avx": 2, "avx512f": 7}),
    ("cpuid", 7, "ebx", {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}),
    ("cpuid", 7, "ebx", {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31}),
    ("cpuid", 7 + (1 << 32), "eax", {"avx512bf16": 5}),
    ("cpuid", 0x80000001, "ecx", {"lzcnt": 5}),
)
_CLOBBERS = "~{eax},~{ebx},~{ecx},~{edx},~{flags}"


def define(library: Library, target: Target) -> None:
    # llvmlite can read assembly only for the machine that it runs on.
    queries = _X86_QUERIES if target.is_x86 and host_target().is_x86 else ()
    with library.define("is_processor_fit", "i1") as f:
        for instruction, leaf, register, bits in queries:
            if mask := sum(1 << bit for name, bit in bits.items() if name in target.features):
                _leave_if_missing(f, instruction, leaf, register, mask)
        f.leave(1)


def _leave_if_missing(f: Function, instruction: str, leaf: int, register: str, mask: int) -> None:
    # LLVM might test the bits with one of the very instructions in question.
    query = f"movl $${leaf % 2**32}, %eax; movl $${leaf >> 32}, %ecx; {instruction}"
    test = f"movl %{register}, $0; notl $0; andl $${mask}, $0"
    missing = f.emit(I32, f'call i32 asm sideeffect "{query}; {test}", "=r,{_CLOBBERS}"()')
    leave_if(f, f.compare("ne", missing, 0), 0)
