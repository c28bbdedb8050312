"""The zip file round an archive, and what to say of a file that is not one."""

from __future__ import annotations

import zipfile
import zlib
from typing import IO

from lampwork.errors import CompileError

NEWEST_VERSION = 10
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


class Container:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        start = file.tell()
        head = file.read(32)
        size = file.seek(0, 2) - start
        try:
            self._zip = zipfile.ZipFile(file)
        except _DAMAGE:
            known = (what for magic, what in _OTHER_FORMATS.items() if head.startswith(magic))
            raise self._not_an_archive(next(known, "not a zip file" if head else "empty")) from None
        entries = self._zip.infolist()
        self._members = {entry.filename.partition("/")[2]: entry for entry in entries}
        limit = _FREE_ALLOWANCE + _GREATEST_EXPANSION * size
        if sum(entry.file_size for entry in entries) > limit:
            raise self.refusal(f"it unpacks to more than the limit of {limit} bytes")
        if "model.json" in self._members:
            raise self._not_an_archive("in the format of torch 1.2 or older; save it again")
        if "data.pkl" not in self._members:
            raise self._not_an_archive("a zip file without data.pkl")
        if "constants.pkl" not in self._members:
            raise self._not_an_archive(
                "a torch.save checkpoint, which holds weights but no program"
            )
        self.version = self._read_version()
        is_big = "byteorder" in self and self.read("byteorder").strip() == b"big"
        self.byte_order = "big" if is_big else "little"

    def _not_an_archive(self, what: str) -> CompileError:
        return CompileError(f"{self.name} is not a TorchScript archive: it is {what}")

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

    def code(self) -> dict[str, str]:
        """The text of each of its modules, by qualified name."""
        members = [m for m in self._members if m.startswith("code/") and m.endswith(".py")]
        if sum(self._members[member].file_size for member in members) > LARGEST_CODE:
            raise self.refusal(f"its code is over the limit of {LARGEST_CODE} bytes")
        return {m[5:-3].replace("/", "."): self.read(m).decode(errors="replace") for m in members}

    def _read_version(self) -> int:
        text = self.read(".data/version" if ".data/version" in self else "version").strip()
        if not (text.isdigit() and len(text) < 4 and 1 <= int(text) <= NEWEST_VERSION):
            shown = text[:16].decode(errors="replace")
            raise self.refusal(f"its format version is {shown}; 1 to {NEWEST_VERSION} can be read")
        return int(text)
