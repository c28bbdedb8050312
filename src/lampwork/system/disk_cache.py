"""Compiled code kept on disk between processes, under the hash of all that shaped it.

An entry is a checksum followed by the code, and appears by one rename. Whatever goes wrong with the
directory costs only a compilation.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import re
from contextlib import suppress
from pathlib import Path

from lampwork.system import process
from lampwork.system.log import note_once

SIZE_LIMIT = 256 << 20
# Entries are spread over folders, each trimmed alone, so that a write never lists the whole cache.
FOLDERS = 16

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # The least that a file takes on disk.
_SHARING = "A cache belongs to one user. To ship compiled code, use `lampwork prepare`."
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.[\w-]+)?")


def directory() -> Path:
    """Raises OSError for a user who has no home, as in a container."""
    if chosen := os.environ.get("LAMPWORK_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # A prepared model starts without it.

    with suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("lampwork", appauthor=False)).is_absolute():
            return folder
    raise FileNotFoundError("this user has no folder for caches; set LAMPWORK_CACHE_DIR")


def digest(data: object) -> bytes:
    """Of numbers, texts and bytes, in tuples and lists."""
    # Later versions of the format also tell which of them are one object.
    return hashlib.sha256(marshal.dumps(data, 2)).digest()  # type: ignore[arg-type]


def fetch(name: bytes) -> bytes | None:
    try:
        return _read(_path(name))
    except FileNotFoundError:
        pass
    except OSError as error:
        note_once(f"the disk cache cannot be read: {_cause(error)}")
    return None


def store(name: bytes, content: bytes) -> None:
    try:
        _write(path := _path(name), content)
    except OSError as error:
        note_once(f"the disk cache cannot be written: {_cause(error)}")
        return
    with suppress(OSError):
        _trim(path.parent)


def _cause(error: OSError) -> str:
    """The same for every entry."""
    if not error.filename:
        return str(error)
    advice = f" {_SHARING}" * isinstance(error, PermissionError)
    return f"{directory()}: {error.strerror}.{advice}"


def _path(name: bytes) -> Path:
    return directory() / f"objects-{name[-1] % FOLDERS:x}" / name.hex()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    with path.open("rb") as file:
        # An entry is about to be executed, so nobody else may have been able to write it.
        if not process.is_private(file):
            cause = "another user owns its files, or may write them"
            note_once(f"the disk cache in {directory()} is not used: {cause}. {_SHARING}")
            return None
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    if checksum != _checksum(path, content):
        note_once(f"the disk cache's entry {path} is not used: it is damaged")
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def _write(path: Path, content: bytes) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    # The draft of a process that is killed is trimmed in time, like any entry. It is not named by
    # process id, which in a container is the same at every start.
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(_checksum(path, content) + content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Remove the entries that were used longest ago, down to this folder's share of the limit."""
    entries = [entry for entry in os.scandir(folder) if _ENTRY_NAME.fullmatch(entry.name)]
    total = 0
    for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime_ns):
        total += max(entry.stat().st_size, _BLOCK_BYTES)
        if total > SIZE_LIMIT // FOLDERS:
            os.unlink(entry)
