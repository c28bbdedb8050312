"""Keeps weights in a mapped file, so that one which has been packed need not stay in memory too.

The weight is still there for whoever wants it: the system reads it back when it is next touched.
"""

from __future__ import annotations

import gc
import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import numpy as np

from lampwork.system import disk_cache, process

# A mapping holds a file descriptor, which smaller weights are not worth.
LEAST_BYTES = 4 << 20
# The system keeps what one write brings in one block, and maps all of that when a part is read.
_PIECE_BYTES = 64 << 10


class Pages:
    """A mapping of a file that nobody else will write. Pages are read when first used."""

    def __init__(self, file: IO[bytes], access: int = mmap.ACCESS_DEFAULT) -> None:
        self.mapping = mmap.mmap(file.fileno(), 0, access=access)
        self.bytes = np.frombuffer(self.mapping, np.uint8)

    def release(self, span: range) -> None:
        """Give up the whole pages among these addresses. What was written to them may be lost."""
        start, end = (address - self.bytes.ctypes.data for address in (span.start, span.stop))
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if 0 <= start < end <= len(self.mapping):
            process.release_pages(self.bytes.ctypes.data + start, end - start)


class Spill:
    """Fills a file that has no name. Without room for one, weights stay in ordinary memory.

    It lies beside the compile cache, because the folder for temporary files is often in memory.
    """

    def __init__(self, size: int, count: int) -> None:
        """For up to `count` blocks, of `size` bytes in all."""
        self.pages: Pages | None = None
        self._file: IO[bytes] | None = None
        self._end = 0
        if size >= LEAST_BYTES:
            import tempfile

            with suppress(OSError):
                disk_cache.directory().mkdir(0o700, parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(buffering=0, dir=disk_cache.directory())  # noqa: SIM115
                self._file.truncate(size + count * mmap.PAGESIZE)
                self.pages = Pages(self._file)

    def __enter__(self) -> Spill:
        return self

    def __exit__(self, *_: object) -> None:
        """So far, writes have gone through to the file. From now on they are this process's own,
        as they must be once it forks."""
        if self._file:
            with self._file as file:
                if self.pages:
                    memory = self.pages.bytes
                    process.map_privately(memory.ctypes.data, len(memory), file)

    def filled_from(self, read: Callable[[int], bytes]) -> Pages | None:
        """All the pages, if `read` gave as many bytes as they do."""
        if self.pages and self._file:
            with suppress(OSError):
                while piece := read(_PIECE_BYTES):
                    self._write(memoryview(piece))
                return self.pages if self._file.tell() == len(self.pages.bytes) else None
        return None

    def _write(self, data: memoryview) -> None:
        assert self._file is not None
        while data:
            data = data[self._file.write(data[:_PIECE_BYTES]) :]

    def copy_of(self, data: np.ndarray) -> np.ndarray | None:
        """These bytes in pages of their own, or None."""
        start, end = self._end, self._end + len(data)
        if not (self.pages and self._file) or len(data) < mmap.PAGESIZE:
            return None
        if end > len(self.pages.bytes):
            return None
        self._end = end + -end % mmap.PAGESIZE
        with suppress(OSError):
            self._file.seek(start)
            self._write(data.data)
            # Blocks that had a base in common would be taken for one storage.
            return np.frombuffer(memoryview(self.pages.mapping)[start:end], np.uint8)
        return None


def release_compiler_memory() -> None:
    """Give back the heap that compiling has freed."""
    gc.collect(1)
    process.trim_heap()
