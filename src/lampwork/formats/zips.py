"""The zip file round an archive or a `.pt2`, and what to say of a file that is not one."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import IO

from lampwork.errors import MALFORMED, CompileError, cause_of

ExtraFiles = MutableMapping[str, str | bytes]

LARGEST_CODE = 32 << 20
# Weights barely compress, so an archive that unpacks to much more than its size is not a model.
_GREATEST_EXPANSION = 100
_FREE_ALLOWANCE = 256 << 20

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    b"\x80": "a pickle, such as an old torch.save checkpoint, and holds no program",
    b"\x08": "probably an ONNX file",
    b"PK": "a zip file that is truncated or damaged",
}
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    ValueError,
    RuntimeError,
    OverflowError,
)


class Zip:
    """Its members lie in one folder, whose name is left out of theirs."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        start = file.tell()
        head = file.read(32)
        self.size = file.seek(0, 2) - start
        try:
            self._zip = zipfile.ZipFile(file)
        except _DAMAGE:
            known = (what for magic, what in _OTHER_FORMATS.items() if head.startswith(magic))
            raise self.not_a_model(next(known, "not a zip file" if head else "empty")) from None
        entries = self._zip.infolist()
        self._members = {entry.filename.partition("/")[2]: entry for entry in entries}
        limit = _FREE_ALLOWANCE + _GREATEST_EXPANSION * self.size
        if sum(entry.file_size for entry in entries) > limit:
            raise self.refusal(f"it unpacks to more than the limit of {limit} bytes")
        if any(entry.filename == "serialized_exported_program.json" for entry in entries):
            raise self.refusal("it is a .pt2 file from torch 2.7 or older; save it again")

    def not_a_model(self, what: str) -> CompileError:
        return CompileError(f"{self.name} is not a model that can be loaded: it is {what}")

    def refusal(self, reason: str) -> CompileError:
        return CompileError(f"cannot load {self.name}: {reason}")

    def __contains__(self, member: str) -> bool:
        return member in self._members

    def names(self) -> list[str]:
        return list(self._members)

    def read(self, member: str) -> bytes:
        if member not in self._members:
            raise self.refusal(f"it has no member {member!r}")
        entry = self._members[member]
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self.refusal(f"its member {member!r} is neither stored nor deflated")
        try:
            with self._zip.open(entry) as stream:
                return stream.read(entry.file_size + 1)
        except _DAMAGE as error:
            raise self.refusal(f"its member {member!r} is damaged ({error})") from None

    def read_code(self, members: Iterable[str]) -> dict[str, bytes]:
        members = [*members]
        if sum(self._members[m].file_size for m in members if m in self) > LARGEST_CODE:
            raise self.refusal(f"its code is over the limit of {LARGEST_CODE} bytes")
        return {member: self.read(member) for member in members}

    @property
    def byte_order(self) -> str:
        is_big = "byteorder" in self and self.read("byteorder").strip() == b"big"
        return "big" if is_big else "little"

    def fill(self, extra_files: ExtraFiles) -> None:
        for key in extra_files:
            if f"extra/{key}" in self:
                extra_files[key] = self.read(f"extra/{key}")


@contextmanager
def refusing(name: str, where: str = "") -> Iterator[None]:
    """Whatever malformed data raises meanwhile becomes a refusal of the file."""
    try:
        yield
    except CompileError:
        raise
    except MALFORMED as error:
        raise CompileError(f"cannot load {name}: {where}{cause_of(error)}") from None
