"""Windows. `posix.py` says what each function is for."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO

from lampwork.system.arm_extensions import ArmExtension

_OWNER_AND_ACCESS_LIST = 0x5
_THIS_PROCESS_TOKEN, _TOKEN_USER = -4, 1
_LONGEST_DESCRIPTOR = 1 << 17  # An access list holds at most 64 KiB.
_ACCESS_DENIED = 1
# To write or append, to change the access list or the owner, and the generic rights with those.
_WRITING = 0x2 | 0x4 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# Security identifiers that are trusted as root is: SYSTEM and Administrators. The last stands for
# whoever owns the file.
_TRUSTED = ((5, 18), (5, 32, 544), (3, 4))

Identifier = tuple[int, ...]  # As in S-1-5-18, from the third part on.

_library = cache(ctypes.CDLL)


def at_fork(**hooks: Callable[[], object]) -> None:
    """There is no fork."""


def is_private(file: IO[bytes]) -> bool:
    find_handle = _library("ucrtbase")._get_osfhandle
    find_handle.restype = ctypes.c_void_p
    descriptor, size = ctypes.create_string_buffer(_LONGEST_DESCRIPTOR), ctypes.c_uint32()
    handle, answer = ctypes.c_void_p(find_handle(file.fileno())), (descriptor, len(descriptor))
    read = _library("advapi32").GetKernelObjectSecurity
    if not read(handle, _OWNER_AND_ACCESS_LIST, *answer, ctypes.byref(size)):
        return False
    return is_writable_only_by(_this_user(), descriptor.raw)


def is_writable_only_by(user: Identifier, descriptor: bytes) -> bool:
    """Of a security descriptor in its self-relative form."""
    owner, access_list = struct.unpack_from("<4xI8xI", descriptor)
    # A file with no list is open to all.
    if not (owner and access_list):
        return False
    writers = {_identifier(descriptor, owner), *_writers(descriptor, access_list)}
    return writers <= {user, *_TRUSTED}


def _writers(descriptor: bytes, access_list: int) -> Iterator[Identifier]:
    (count,), entry = struct.unpack_from("<4xH", descriptor, access_list), access_list + 8
    for _ in range(count):
        kind, size, rights = struct.unpack_from("<BxHI", descriptor, entry)
        if kind != _ACCESS_DENIED and rights & _WRITING:
            yield _identifier(descriptor, entry + 8)
        entry += size


def _identifier(data: bytes, start: int) -> Identifier:
    authority = int.from_bytes(data[start + 2 : start + 8], "big")
    return authority, *struct.unpack_from(f"<{data[start + 1]}I", data, start + 8)


@cache
def _this_user() -> Identifier:
    record, size = ctypes.create_string_buffer(256), ctypes.c_uint32()
    ask, token = _library("advapi32").GetTokenInformation, ctypes.c_void_p(_THIS_PROCESS_TOKEN)
    if not ask(token, _TOKEN_USER, record, len(record), ctypes.byref(size)):
        raise PermissionError("this process may not ask who its user is")
    # The record starts with the address of the identifier, which lies further on in it.
    (address,) = struct.unpack_from("P", record.raw)
    return _identifier(record.raw, address - ctypes.addressof(record))


def map_privately(address: int, size: int, file: IO[bytes]) -> None:
    """With no fork, nobody else can see the file."""


def release_pages(address: int, size: int) -> None:
    # Unlocking pages that are not locked takes them out of the working set.
    _library("kernel32").VirtualUnlock(ctypes.c_void_p(address), ctypes.c_size_t(size))


def quote_for_shell(path: str) -> str:
    return f'"{path}"'  # No path holds that character.


def trim_heap() -> None:
    """The heap does so unasked."""


def has_arm_extension(extension: ArmExtension) -> bool:
    return bool(_library("kernel32").IsProcessorFeaturePresent(extension.windows_number))
