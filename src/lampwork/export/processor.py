"""Tests, where an exported model runs, that the processor has what it was compiled for."""

from __future__ import annotations

from collections.abc import Iterator

from lampwork.codegen.builder import I1, Function, Value
from lampwork.codegen.support.records import leave_if
from lampwork.codegen.target import Target
from lampwork.export.library import Library
from lampwork.export.x86_routines import CPUID, EAX, EBX, ECX, XGETBV, missing_bits
from lampwork.system.arm_extensions import ARM_EXTENSIONS

IS_FIT = "is_processor_fit"

# An instruction, its leaf and sub-leaf, the register that it fills, and the bit there that each
# feature needs. Each row may be asked only of a processor that passed those before it.
_X86_QUERIES = (
    (CPUID, 1, 0, ECX, {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20}),
    (CPUID, 1, 0, ECX, {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29}),
    # The system must also save the wide registers.
    (CPUID, 1, 0, ECX, {"avx": 27}),
    (XGETBV, 0, 0, EAX, {"avx": 2, "avx512f": 7}),
    (CPUID, 7, 0, EBX, {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}),
    (CPUID, 7, 0, EBX, {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31}),
    (CPUID, 7, 0, ECX, {"avx512vnni": 11}),
    (CPUID, 7, 1, EAX, {"avxvnni": 4, "avx512bf16": 5}),
    (CPUID, 0x80000001, 0, ECX, {"lzcnt": 5}),
)


def define(library: Library, target: Target) -> None:
    with library.define(IS_FIT, I1) as f:
        for is_missing in (_x86_tests if target.is_x86 else _arm_tests)(f, target):
            leave_if(f, is_missing, 0)
        f.leave(1)


def _arm_tests(f: Function, target: Target) -> Iterator[Value]:
    for name, extension in ARM_EXTENSIONS.items():
        if name in target.features - target.system.arm_baseline:
            yield f.binary("xor", target.system.has_arm_extension(f, extension), 1)


def _x86_tests(f: Function, target: Target) -> Iterator[Value]:
    for instruction, leaf, sub_leaf, register, bits in _X86_QUERIES:
        if mask := sum(1 << bit for name, bit in bits.items() if name in target.features):
            yield f.compare("ne", missing_bits(f, instruction, leaf, sub_leaf, register, mask), 0)
