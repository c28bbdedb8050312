"""Tells this copy of lampwork's source from any other, for the keys of the disk cache."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

Stamp = list[tuple[str, int, int, int]]


def _files(folder: str) -> Iterator[tuple[str, int, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files(entry.path)


def _stamp() -> Stamp:
    """Empty if the source is not in files of its own."""
    with suppress(OSError):
        return sorted(_files(os.path.dirname(os.path.dirname(__file__))))
    return []


STAMP = _stamp()


def is_unchanged() -> bool:
    """Modules are imported as they are needed, so after an upgrade a process may be a mixture."""
    return bool(STAMP) and _stamp() == STAMP


def content_digest() -> str:
    """The same for every copy of this source, wherever and whenever it was installed."""
    import hashlib

    digest = hashlib.sha256()
    for path, *_ in STAMP:
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()
