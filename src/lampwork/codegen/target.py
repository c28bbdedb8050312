"""The processor that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

# A warm start needs a target, and must not import the compiler.
if TYPE_CHECKING:
    from lampwork.loops.cpu.machine import Machine
    from lampwork.loops.pipeline import Pass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512bw" not in self.features else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    @property
    def multiplies_bfloat16(self) -> bool:
        return ("avx512bf16" if self.is_x86 else "bf16") in self.features

    @property
    def machine(self) -> Machine:
        from lampwork.loops.cpu.machine import Machine

        return Machine(self.vector_bytes, self.vector_registers, self.multiplies_bfloat16)

    @property
    def loop_passes(self) -> tuple[Pass, ...]:
        """What lowers a loop program for this target, in order."""
        from lampwork.loops.cpu.pipeline import cpu_passes

        return cpu_passes(self.machine)


_V3 = "sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v3": _V3,
    "x86-64-v4": f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl",
}
_WITH_BFLOAT16 = {"x86-64-v4+bf16": "avx512bf16", "aarch64+bf16": "bf16"}


def named_target(name: str) -> Target:
    """One of the x86-64 levels, or aarch64; the highest and aarch64 also with `+bf16`."""
    if name in _WITH_BFLOAT16:
        plain = named_target(name.removesuffix("+bf16"))
        return replace(plain, features=plain.features | {_WITH_BFLOAT16[name]})
    if name == "aarch64":
        return Target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
    if name not in _X86_LEVELS:
        known = ", ".join([*_X86_LEVELS, "aarch64", *_WITH_BFLOAT16])
        raise ValueError(f"unknown CPU {name!r}: choose from {known}")
    return Target("x86_64-unknown-linux-gnu", name, frozenset(_X86_LEVELS[name].split()))


@cache
def host_target() -> Target:
    """This machine's processor, or the lesser one that LAMPWORK_CPU names."""
    features = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    host = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if not (name := os.environ.get("LAMPWORK_CPU")):
        return host
    chosen = named_target(name)
    if chosen.is_x86 != host.is_x86 or not chosen.features <= host.features:
        raise ValueError(f"LAMPWORK_CPU={name}, but this processor cannot run such code")
    return Target(host.triple, chosen.cpu, chosen.features)
