"""What generated code asks of the operating system, in each system's own words.

`Target.system` picks one. Every number here is the system's own and none is read from Python, so
the code for a target is the same whichever machine writes it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from lampwork.codegen.builder import (
    I1,
    I8,
    I32,
    I64,
    NULL,
    PTR,
    VOID,
    WORD,
    Function,
    Operand,
    Value,
    constant,
)
from lampwork.codegen.support.interface import CPU_SET_BYTES
from lampwork.system.arm_extensions import ArmExtension

STACK_BYTES = 8 << 20
_SECOND = 10**9


class System(ABC):
    """Eight words hold a mutex or a condition on any of them."""

    # What an exported object must be linked with.
    libraries: str
    # A frame larger than a page touches each page in turn, so it cannot jump a stack's guard page.
    stack_probe: str
    # The extensions that every Arm processor which runs it has.
    arm_baseline = frozenset[str]()

    @abstractmethod
    def now(self, f: Function) -> Value:
        """Nanoseconds on a monotonic clock."""

    @abstractmethod
    def start_mutex(self, f: Function, mutex: Value) -> None: ...

    @abstractmethod
    def lock(self, f: Function, mutex: Value) -> None: ...

    @abstractmethod
    def unlock(self, f: Function, mutex: Value) -> None: ...

    @contextmanager
    def holding(self, f: Function, mutex: Value) -> Iterator[None]:
        self.lock(f, mutex)
        yield
        self.unlock(f, mutex)

    @abstractmethod
    def start_condition(self, f: Function, condition: Value) -> None: ...

    @abstractmethod
    def wait(self, f: Function, condition: Value, mutex: Value) -> None: ...

    @abstractmethod
    def signal(self, f: Function, condition: Value) -> None: ...

    @abstractmethod
    def yield_core(self, f: Function) -> None: ...

    @abstractmethod
    def start_thread(self, f: Function, entry: Value, argument: Value, cpus: Value) -> Value:
        """Whether it started. `cpus` is null, or a `cpu_set_t` for Linux to keep it to."""

    @abstractmethod
    def call_after_forks(self, f: Function, function: Value) -> None:
        """Have the child of every later `fork` call it."""

    @abstractmethod
    def fill_at_random(self, f: Function, place: Value, size: int) -> None:
        """Up to 256 bytes, in fours."""

    @abstractmethod
    def advise_huge_pages(self, f: Function, start: Value, size: Operand) -> None: ...

    @abstractmethod
    def has_arm_extension(self, f: Function, extension: ArmExtension) -> Value: ...

    @abstractmethod
    def call_libm(self, f: Function, name: str, *operands: Value) -> Value:
        """A function by its name in standard C, on floats or on doubles."""


class Posix(System):
    libraries = "-lm -lpthread"
    stack_probe = "inline-asm"
    clock: int

    def now(self, f: Function) -> Value:
        timespec = f.scratch("clock", 2 * WORD, WORD)
        f.call("clock_gettime", I32, constant(I32, self.clock), timespec)
        return f.add(f.mul(f.load_word(I64, timespec, 0), _SECOND), f.load_word(I64, timespec, 1))

    def start_mutex(self, f: Function, mutex: Value) -> None:
        f.call("pthread_mutex_init", I32, mutex, NULL)

    def lock(self, f: Function, mutex: Value) -> None:
        f.call("pthread_mutex_lock", I32, mutex)

    def unlock(self, f: Function, mutex: Value) -> None:
        f.call("pthread_mutex_unlock", I32, mutex)

    def start_condition(self, f: Function, condition: Value) -> None:
        f.call("pthread_cond_init", I32, condition, NULL)

    def wait(self, f: Function, condition: Value, mutex: Value) -> None:
        f.call("pthread_cond_wait", I32, condition, mutex)

    def signal(self, f: Function, condition: Value) -> None:
        f.call("pthread_cond_signal", I32, condition)

    def yield_core(self, f: Function) -> None:
        f.call("sched_yield", I32)

    def start_thread(self, f: Function, entry: Value, argument: Value, cpus: Value) -> Value:
        attributes, handle = f.stack(16 * WORD), f.stack(WORD)
        f.call("pthread_attr_init", I32, attributes)
        f.call("pthread_attr_setstacksize", I32, attributes, STACK_BYTES)
        error = f.call("pthread_create", I32, handle, attributes, entry, argument)
        f.call("pthread_attr_destroy", I32, attributes)
        with f.when(has_started := f.compare("eq", error, 0)):
            self._keep_to(f, f.load(I64, handle), cpus)
        return has_started

    @abstractmethod
    def _keep_to(self, f: Function, thread: Value, cpus: Value) -> None: ...

    def call_after_forks(self, f: Function, function: Value) -> None:
        f.call("pthread_atfork", I32, NULL, NULL, function)

    def fill_at_random(self, f: Function, place: Value, size: int) -> None:
        f.call("getentropy", I32, place, size)

    def call_libm(self, f: Function, name: str, *operands: Value) -> Value:
        type = operands[0].type
        if name.startswith("lgamma"):  # The plain form writes the sign to a global.
            return f.call(f"{name}_r", type, *operands, f.scratch("sign", 4, align=4))
        return f.call(name, type, *operands)


class Linux(Posix):
    clock = 1  # CLOCK_MONOTONIC
    _MADV_HUGEPAGE = 14

    def _keep_to(self, f: Function, thread: Value, cpus: Value) -> None:
        with f.when(f.compare("ne", cpus, NULL)):
            f.call("pthread_setaffinity_np", I32, thread, CPU_SET_BYTES, cpus)

    def advise_huge_pages(self, f: Function, start: Value, size: Operand) -> None:
        f.call("madvise", I32, start, size, constant(I32, self._MADV_HUGEPAGE))

    def has_arm_extension(self, f: Function, extension: ArmExtension) -> Value:
        word = f.call("getauxval", I64, extension.linux_word)
        return f.convert("trunc", f.binary("lshr", word, extension.linux_bit), I1)


class MacOS(Posix):
    libraries = "the usual libraries"
    clock = 8  # CLOCK_UPTIME_RAW. Its CLOCK_MONOTONIC counts only microseconds.
    # The first release for Arm cannot yet be asked about this one.
    arm_baseline = frozenset({"dotprod"})

    def _keep_to(self, f: Function, thread: Value, cpus: Value) -> None:
        """A thread cannot be kept to some cores."""

    def advise_huge_pages(self, f: Function, start: Value, size: Operand) -> None:
        """It takes no such advice."""

    def has_arm_extension(self, f: Function, extension: ArmExtension) -> Value:
        text = extension.macos_name + "\0"
        name, answer, size = f.stack(len(text)), f.stack(4, 4), f.stack(WORD, WORD)
        f.store(Value(f"[{len(text)} x {I8}]", f'c"{text[:-1]}\\00"'), name)
        f.store(constant(I32, 0), answer)
        f.store(4, size)
        f.call("sysctlbyname", I32, name, answer, size, NULL, 0)
        return f.compare("ne", f.load(I32, answer), 0)


class Windows(System):
    """It needs only kernel32 and the C runtime."""

    libraries = "legacy_stdio_definitions.lib, or nothing more under MinGW"  # For `snprintf`.
    stack_probe = "__chkstk"
    _RESERVE_THE_STACK = 0x10000  # Rather than commit it.

    def now(self, f: Function) -> Value:
        place = f.scratch("clock", WORD, WORD)
        f.call("QueryPerformanceFrequency", I32, place)
        rate = f.load(I64, place)
        f.call("QueryPerformanceCounter", I32, place)
        # Multiplying first would overflow after a quarter of an hour.
        seconds, ticks = (f.binary(part, f.load(I64, place), rate) for part in ("udiv", "urem"))
        return f.add(f.mul(seconds, _SECOND), f.binary("udiv", f.mul(ticks, _SECOND), rate))

    def start_mutex(self, f: Function, mutex: Value) -> None:
        f.call("InitializeSRWLock", VOID, mutex)

    def lock(self, f: Function, mutex: Value) -> None:
        f.call("AcquireSRWLockExclusive", VOID, mutex)

    def unlock(self, f: Function, mutex: Value) -> None:
        f.call("ReleaseSRWLockExclusive", VOID, mutex)

    def start_condition(self, f: Function, condition: Value) -> None:
        f.call("InitializeConditionVariable", VOID, condition)

    def wait(self, f: Function, condition: Value, mutex: Value) -> None:
        for_ever, exclusive = constant(I32, -1), constant(I32, 0)
        f.call("SleepConditionVariableSRW", I32, condition, mutex, for_ever, exclusive)

    def signal(self, f: Function, condition: Value) -> None:
        f.call("WakeConditionVariable", VOID, condition)

    def yield_core(self, f: Function) -> None:
        f.call("SwitchToThread", I32)

    def start_thread(self, f: Function, entry: Value, argument: Value, cpus: Value) -> Value:
        flags = constant(I32, self._RESERVE_THE_STACK)
        handle = f.call("CreateThread", PTR, NULL, STACK_BYTES, entry, argument, flags, NULL)
        with f.when(has_started := f.compare("ne", handle, NULL)):
            f.call("CloseHandle", I32, handle)
        return has_started

    def call_after_forks(self, f: Function, function: Value) -> None:
        """There is no fork."""

    def fill_at_random(self, f: Function, place: Value, size: int) -> None:
        with f.loop(0, size, 4) as start:
            f.call("rand_s", I32, f.offset(place, start))

    def advise_huge_pages(self, f: Function, start: Value, size: Operand) -> None:
        """They take a privilege that users do not have."""

    def has_arm_extension(self, f: Function, extension: ArmExtension) -> Value:
        number = constant(I32, extension.windows_number)
        return f.compare("ne", f.call("IsProcessorFeaturePresent", I32, number), 0)

    def call_libm(self, f: Function, name: str, *operands: Value) -> Value:
        # The C runtime has `hypotf` only in its header.
        return f.call("_hypotf" if name == "hypotf" else name, operands[0].type, *operands)


SYSTEMS = {"linux": Linux(), "macos": MacOS(), "windows": Windows()}
