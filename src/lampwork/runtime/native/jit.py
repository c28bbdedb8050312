"""Turns LLVM text into object code, and loads that into this process."""

from __future__ import annotations

import ctypes
import marshal
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from lampwork.codegen.target import Target, host_target
from lampwork.system import disk_cache, process
from lampwork.system.debugging import names_code_for_perf

# The text arrives vectorised and hoisted, so all that is left is to put its variables in registers.
PASSES = ("always_inliner", "sroa", "simplify_cfg")
_MACHINE_OPTIONS = {"reloc": "pic", "codemodel": "small"}
# On Windows llvmlite has no JITLink. Its older loader may put sections any distance apart, so code
# for it holds whole addresses.
_FAR_OPTIONS = {"reloc": "static", "codemodel": "jitdefault"}

_EXPORT = re.compile(r"^(?:define (?!internal |private )[^@\n]*@([\w.]+)|@([\w.]+) = global)", re.M)
_TARGET_INTRINSIC = re.compile(r"@llvm\.(x86|aarch64)\.(avx512\.vpdpbusd|neon\.\w+|\w+)")
_FEATURE_OF_FAMILY = {
    **{name: name for name in ("sse3", "ssse3", "avx", "avx2", "fma", "avx512bf16", "avx512fp16")},
    "sse41": "sse4.1",
    "sse42": "sse4.2",
    "vcvtps2ph": "f16c",
    "avx512": "avx512f",
    "neon.sdot": "dotprod",
    "neon.bfdot": "bf16",
}

# llvmlite takes this lock round each call. Holding it over a fork keeps the child from inheriting
# LLVM in the middle of another thread's work.
_lock = llvm.ffi.lib._lock._lock
process.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# An `Emitter` runs without that lock, and holds one of these instead.
MOST_THREADS = 8
_seats = [threading.RLock() for _ in range(MOST_THREADS)]
for _seat in _seats:
    process.at_fork(
        before=_seat.acquire, after_in_parent=_seat.release, after_in_child=_seat.release
    )


class ObjectCode(NamedTuple):
    parts: list[bytes]  # Object files, to be linked together.
    exports: list[str]
    labels: dict[str, str] | None = None  # What a profiler is to call its functions.


class Code:
    """Loaded machine code. Its addresses are valid for as long as this object lives."""

    def __init__(self, linker: llvm.LLJIT, library: llvm.ResourceTracker) -> None:
        self._library = library
        # At exit, another thread may still be running the code.
        weakref.finalize(self, _unload, linker, library).atexit = False

    def address(self, name: str) -> int:
        """Where an exported function or global is."""
        return int(self._library[name])


def _unload(linker: llvm.LLJIT, library: llvm.ResourceTracker) -> None:
    library.close()
    linker.close()


def load_code(text: str, quick: bool = False) -> Code:
    return link(compile_text(text, quick))


def compile_text(text: str, quick: bool = False) -> ObjectCode:
    """Compile for this processor, unless the disk cache has the result.

    `quick` compiles five times sooner to worse code, for glue that has no hot loop.
    """
    if (code := fetch_code(key := cache_key(text, quick))) is None:
        content = object_code(text, host_target(), quick, is_far=not _has_jit_link())
        code = store_code(key, text, [content])
    return code


def cache_key(text: str, *options: object) -> bytes:
    return disk_cache.digest((toolchain(), repr(options), text))


def fetch_code(key: bytes) -> ObjectCode | None:
    entry = disk_cache.fetch(key)
    return None if entry is None else ObjectCode(*marshal.loads(entry))


def store_code(key: bytes, text: str, parts: list[bytes]) -> ObjectCode:
    exports = [function or variable for function, variable in _EXPORT.findall(text)]
    disk_cache.store(key, marshal.dumps((parts, exports)))
    return ObjectCode(parts, exports)


def toolchain() -> str:
    """All but the text that shapes code for this processor."""
    target, versions = host_target(), (llvmlite.__version__, llvm.llvm_version_info)
    return repr((versions, PASSES, _MACHINE_OPTIONS, target.triple, target.cpu, _features(target)))


def link(code: ObjectCode) -> Code:
    """The code may call whatever the process has loaded, such as libc and libm."""
    if not names_code_for_perf():
        return _link(code)
    from lampwork.runtime.native import perf_map

    functions = [[*perf_map.functions_in(part)] for part in code.parts]
    exports = {*code.exports, *(x.name for part in functions for x in part if x.is_global)}
    linked = _link(code._replace(exports=[*exports]))
    perf_map.add(functions, linked.address, code.labels or {})
    return linked


def _link(code: ObjectCode) -> Code:
    builder = llvm.JITLibraryBuilder().add_current_process()
    for part in code.parts:
        builder.add_object_img(part)
    for name in code.exports:
        builder.export_symbol(name)
    with _lock:
        # A shared linker would keep 10 kB for every library that it has ever loaded.
        linker = llvm.create_lljit_compiler(_machine(host_target()), use_jit_link=_has_jit_link())
        return Code(linker, builder.link(linker, "lampwork"))


def _has_jit_link() -> bool:
    return host_target().system_name != "windows"


def object_code(text: str, target: Target, quick: bool = False, is_far: bool = False) -> bytes:
    """Unless `is_far`, a position-independent object file, which any linker accepts."""
    with _optimised(text, target) as module:
        return bytes(_machine(target, quick, is_far).emit_object(module))


class Emitter:
    """Makes a module's object code, at the same time as others make theirs.

    LLVM allows that if each has its own context and target machine. Only llvmlite's lock does not.
    """

    def __init__(self, machine: llvm.TargetMachine, module: llvm.ModuleRef) -> None:
        self._operands, self._error = (machine, module), llvm.ffi.OutputString()
        self._buffer: object = None

    def run(self, seat: int) -> None:
        """It makes a single call, since after each a thread must wait for the GIL."""
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        with _seats[seat]:
            self._buffer = emit(*self._operands, True, self._error)

    def result(self) -> bytes:
        if not self._buffer:
            raise RuntimeError(f"LLVM made no object code: {self._error}")
        start = llvm.ffi.lib.LLVMPY_GetBufferStart(self._buffer)
        return ctypes.string_at(start, llvm.ffi.lib.LLVMPY_GetBufferSize(self._buffer))

    def close(self) -> None:
        self._error.close()
        if self._buffer:
            llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)


@contextmanager
def emitter(text: str, quick: bool) -> Iterator[Emitter]:
    """For this processor."""
    target = host_target()
    with (
        _optimised(text, target) as module,
        _new_machine(target, quick, is_far=not _has_jit_link()) as machine,
        closing(Emitter(machine, module)) as made,
    ):
        yield made


def optimised_ir(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        return str(module)


def assembly(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        return str(_machine(target).emit_assembly(module))


@contextmanager
def _optimised(text: str, target: Target) -> Iterator[llvm.ModuleRef]:
    _check_intrinsics(text, target)
    text += f"\nattributes #0 = {{ {target.attributes} }}"
    # A context never forgets a type or a constant, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            for name in PASSES:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)
        yield module


def _check_intrinsics(text: str, target: Target) -> None:
    """LLVM aborts the process when it meets an instruction that the target lacks."""
    for architecture, family in set(_TARGET_INTRINSIC.findall(text)):
        levels = (target.levels or [target]) if (architecture == "x86") == target.is_x86 else ()
        if not any(_has_family(level, family) for level in levels):
            raise RuntimeError(f"{target.cpu} has no llvm.{architecture}.{family} instructions")


def _has_family(target: Target, family: str) -> bool:
    if family == "avx512.vpdpbusd":
        return target.has_vnni
    feature = _FEATURE_OF_FAMILY.get(family)
    return feature is None or feature in target.features


@cache
def _features(target: Target) -> str:
    features = [f"+{name}" for name in sorted(target.features)]
    if target.cpu == llvm.get_host_cpu_name() and target == host_target():
        # A processor's name implies features that a hypervisor may have switched off.
        absent = [f"-{name}" for name, on in llvm.get_host_cpu_features().items() if not on]
        features = sorted(absent) + features
    return ",".join(features)


def _new_machine(target: Target, quick: bool = False, is_far: bool = False) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if target.triple != host_target().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    options = _FAR_OPTIONS if is_far else _MACHINE_OPTIONS
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, _features(target), opt=0 if quick else 2, **options
    )


_machine = cache(_new_machine)
