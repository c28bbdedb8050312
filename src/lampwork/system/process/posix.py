"""Linux and macOS."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import IO

from lampwork.system.arm_extensions import ArmExtension

_MAP_FIXED = 0x10


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`."""
    os.register_at_fork(**hooks)


def is_private(file: IO[bytes]) -> bool:
    """Whether this user owns the file, and no other may write it."""
    status = os.fstat(file.fileno())
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def map_privately(address: int, size: int, file: IO[bytes]) -> None:
    """Keep later writes to a mapped file from being seen by the other side of a fork."""
    # Python's `mmap` cannot put a mapping in place of another.
    remap = _libc().mmap
    remap.restype = ctypes.c_void_p
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if remap(*place, *how, file.fileno(), ctypes.c_int64(0)) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def release_pages(address: int, size: int) -> None:
    """Let whole pages of a mapped file leave memory. What was written to them may be lost."""
    # It fails, harmlessly, if the process has locked its memory.
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def quote_for_shell(path: str) -> str:
    import shlex

    return shlex.quote(path)


def trim_heap() -> None:
    """Give freed memory back to the system. Only glibc waits to be asked."""
    with suppress(AttributeError):
        _libc().malloc_trim(0)


def has_arm_extension(extension: ArmExtension) -> bool:
    if sys.platform == "darwin":
        answer, name = ctypes.c_int32(0), extension.macos_name.encode()
        size, nothing = ctypes.c_size_t(ctypes.sizeof(answer)), ctypes.c_size_t(0)
        _libc().sysctlbyname(name, ctypes.byref(answer), ctypes.byref(size), None, nothing)
        return bool(answer.value)
    return bool(_libc().getauxval(ctypes.c_ulong(extension.linux_word)) >> extension.linux_bit & 1)
