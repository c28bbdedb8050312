"""The processor and the system that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from lampwork.ir.dtypes import DType
from lampwork.system import process
from lampwork.system.arm_extensions import ARM_EXTENSIONS

# A warm start needs a target, and must not import the compiler.
if TYPE_CHECKING:
    from lampwork.codegen.systems import System
    from lampwork.loops.cpu.machine import Machine
    from lampwork.loops.pipeline import Pass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    name: str = field(default="", compare=False)  # What the user calls it.
    # An object may hold code for several processors: this one, and then ever better ones.
    levels: tuple[Target, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return self.name or self.cpu

    @property
    def system_name(self) -> str:
        is_apples = "apple" in self.triple
        return "windows" if "windows" in self.triple else "macos" if is_apples else "linux"

    @property
    def system(self) -> System:
        from lampwork.codegen.systems import SYSTEMS

        return SYSTEMS[self.system_name]

    @property
    def attributes(self) -> str:
        """LLVM's, for every function."""
        # For no Arm in particular it would schedule as for an in-order core, and spill tiles.
        tuning = ' "tune-cpu"="neoverse-n1"' if self.cpu == "generic" and not self.is_x86 else ""
        return f'"probe-stack"="{self.system.stack_probe}"{tuning}'

    @property
    def mutex_bytes(self) -> int:
        return {"linux": 40 if self.is_x86 else 48, "macos": 64, "windows": 8}[self.system_name]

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
    def has_vnni(self) -> bool:
        """For vectors of its own width."""
        return ("avx512vnni" if self.vector_bytes == 64 else "avxvnni") in self.features

    @property
    def byte_dot(self) -> DType | None:
        """The type of the bytes that its dot multiplies by signed ones. Every x86 has some form."""
        return DType.UINT8 if self.is_x86 else DType.INT8 if "dotprod" in self.features else None

    @property
    def machine(self) -> Machine:
        from lampwork.loops.cpu.machine import Machine

        dots = self.multiplies_bfloat16, self.byte_dot
        return Machine(self.vector_bytes, self.vector_registers, *dots, is_neon=not self.is_x86)

    @property
    def loop_passes(self) -> tuple[Pass, ...]:
        """What lowers a loop program for this target, in order."""
        from lampwork.loops.cpu.pipeline import cpu_passes

        return cpu_passes(self.machine)


_V3 = "sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_FEATURES = {
    "x86-64": "",
    "x86-64-v3": _V3,
    "x86-64-v4": f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl",
    "aarch64": "neon",
}
# What may follow a processor's name after a plus, and LLVM's name for it.
_EXTENSIONS = {
    "x86-64-v3": {"vnni": "avxvnni"},
    "x86-64-v4": {"vnni": "avx512vnni", "bf16": "avx512bf16"},
    "aarch64": {name: name for name in ARM_EXTENSIONS},
}
_TRIPLES = {
    "linux": "unknown-linux-gnu",
    "macos": "apple-macosx11.0.0",
    "windows": "pc-windows-msvc",
}


def named_target(name: str) -> Target:
    """A processor, any extensions, and a system unless it is Linux: `aarch64+bf16-macos`.

    Commas join levels of one family for one system: `x86-64,x86-64-v3-windows`.
    `native` is this machine.
    """
    if name == "native":
        return host_target()
    system = next((system for system in _TRIPLES if name.endswith(f"-{system}")), "linux")
    parts = [part.strip().removesuffix(f"-{system}") for part in name.split(",")]
    if len(parts) > 1 and any(part.endswith(tuple(_TRIPLES)) for part in parts):
        raise ValueError(f"the target {name!r} mixes systems, which need an object each")
    levels = {_level(part, system) for part in parts}
    least, *better = sorted(levels, key=lambda x: (len(x.features), sorted(x.features)))
    if any(level.triple != least.triple for level in better):
        raise ValueError(f"the target {name!r} mixes x86 and Arm, which need an object each")
    return replace(least, name=name, levels=(least, *better) if better else ())


def _level(name: str, system: str) -> Target:
    cpu, *extensions = name.split("+")
    known = _EXTENSIONS.get(cpu, {})
    if cpu not in _FEATURES or not known.keys() >= set(extensions):
        raise ValueError(f"unknown target {name!r}: choose from {target_names()}")
    features = frozenset([*_FEATURES[cpu].split(), *map(known.__getitem__, extensions)])
    if cpu != "aarch64":
        return Target(f"x86_64-{_TRIPLES[system]}", cpu, features, name)
    if system == "macos":
        return Target(f"arm64-{_TRIPLES[system]}", "apple-m1", features | {"dotprod"}, name)
    return Target(f"aarch64-{_TRIPLES[system]}", "generic", features, name)


def target_names() -> str:
    cpus = (cpu + "".join(f"[+{x}]" for x in _EXTENSIONS.get(cpu, ())) for cpu in _FEATURES)
    return f"{', '.join(cpus)}; each for Linux, or followed by -macos or -windows"


@cache
def host_target() -> Target:
    """This machine's processor, or the lesser one that LAMPWORK_CPU names."""
    triple = llvm.get_process_triple()
    features = {name for name, on in llvm.get_host_cpu_features().items() if on}
    if not triple.startswith("x86_64"):
        # LLVM does not look for these, and on some systems for none.
        found = (name for name, x in ARM_EXTENSIONS.items() if process.has_arm_extension(x))
        features |= {"neon", *found}
    host = Target(triple, llvm.get_host_cpu_name(), frozenset(features))
    if not (name := os.environ.get("LAMPWORK_CPU")):
        return host
    chosen = named_target(name)
    if chosen.levels:
        raise ValueError(f"LAMPWORK_CPU={name} names several processors; choose one")
    if chosen.is_x86 != host.is_x86 or not chosen.features <= host.features:
        raise ValueError(f"LAMPWORK_CPU={name}, but this processor cannot run such code")
    return Target(host.triple, chosen.cpu, chosen.features)
