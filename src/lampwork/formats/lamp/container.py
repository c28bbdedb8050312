"""The safetensors file round a program: its description as metadata, and storages as bytes."""

from __future__ import annotations

import json
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from functools import cache, partial
from mmap import ACCESS_COPY, mmap
from typing import IO, Any

import numpy as np

from lampwork.errors import CompileError
from lampwork.formats.tensors import Bytes
from lampwork.runtime.weights.paging import Pages, Spill

VERSION = 2
LARGEST_HEADER = 100_000_000  # As in safetensors.

_VERSION_KEY, _PROGRAM_KEY = "lampwork.version", "lampwork.program"
_CHECKSUM_KEY, _NO_CHECKSUM_YET = "lampwork.checksum", "--------"
_LATER_KINDS = ("encoded_tensor", "quantized", "packed", "numpy_scalar")
_LENGTH_BYTES = 8
_ALIGNMENT = 64
# The graphs come last, after the only line break, so that the rest can be parsed without them.
_GRAPHS = ',\n"graphs":'


def is_safetensors(head: bytes) -> bool:
    return head[4 : _LENGTH_BYTES + 1] == b"\0\0\0\0{"


def _oldest_version(program: Mapping[str, Any]) -> int:
    """A reader of version 1 would skip the fields that came later, and so run another program.
    It would take a later kind of value for damage."""

    def is_later(block: Mapping[str, Any]) -> bool:
        return any(
            "compares_as_python" in node or any(map(is_later, node.get("blocks", ())))
            for node in block["nodes"]
        )

    has_later_values = any(x["kind"] in _LATER_KINDS or "entry" in x for x in program["values"])
    return 2 if has_later_values or any(map(is_later, program["graphs"])) else 1


def pack(
    program: dict[str, Any], storages: Sequence[Bytes], extra_files: Mapping[str, str | bytes]
) -> bytes:
    from safetensors.numpy import save

    extra = {
        name: b64encode(content.encode() if isinstance(content, str) else content).decode()
        for name, content in extra_files.items()
    }
    dumps = partial(json.dumps, separators=(",", ":"), allow_nan=False)
    others = {key: part for key, part in program.items() if key != "graphs"}
    head = dumps(others | {"extra_files": extra}).removesuffix("}")
    text = f"{head}{_GRAPHS}{dumps(program['graphs'])}}}"
    if len(json.dumps(text)) > LARGEST_HEADER:
        raise CompileError(f"cannot save a program of more than {LARGEST_HEADER} bytes")
    padded = {str(n): np.pad(data, (0, -len(data) % _ALIGNMENT)) for n, data in enumerate(storages)}
    version = str(_oldest_version(program))
    metadata = {_VERSION_KEY: version, _PROGRAM_KEY: text, _CHECKSUM_KEY: _NO_CHECKSUM_YET}
    data = save(padded, metadata)
    # safetensors chooses the order of the storages, so the checksum is put in afterwards.
    body = memoryview(data)[_body_start(data) :]
    blank, filled = (
        f'"{_CHECKSUM_KEY}":"{checksum}"'.encode()
        for checksum in (_NO_CHECKSUM_YET, _checksum(zlib.crc32(body), text))
    )
    return data.replace(blank, filled, 1)


def _body_start(head: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")


def _checksum(of_storages: int, program: str) -> str:
    return f"{zlib.crc32(program.encode(), of_storages):08x}"


class _Summed:
    """Reads a file, and sums its storages as they pass. Reading them again from the copy would
    bring all the weights into memory."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        file.seek(start)
        self._file, self._header_left = file, _body_start(file.read(_LENGTH_BYTES))
        file.seek(start)
        self.checksum = 0

    def read(self, size: int = -1, /) -> bytes:
        piece = self._file.read(size)
        self.checksum = zlib.crc32(
            memoryview(piece)[min(self._header_left, len(piece)) :], self.checksum
        )
        self._header_left = max(self._header_left - len(piece), 0)
        return piece


def _copy_of(file: IO[bytes]) -> tuple[mmap | bytearray, Pages | None, int]:
    """Its bytes, the pages that hold them if they are many, and the checksum of its storages."""
    start = file.tell()
    with Spill(file.seek(0, os.SEEK_END) - start, 0) as spill:
        source = _Summed(file, start)
        if (pages := spill.filled_from(source.read)) is not None:
            return pages.mapping, pages, source.checksum
    source = _Summed(file, start)
    return bytearray(source.read()), None, source.checksum


def _mapping_of(file: IO[bytes]) -> tuple[mmap | bytearray, Pages | None, int]:
    pages = Pages(file, ACCESS_COPY)
    return pages.mapping, pages, 0


class Contents:
    """A copy of a file, which may be changed or cut short while the model is in use.

    Storages are slices of that copy, which safetensors' own reader would copy again.
    """

    def __init__(self, file: IO[bytes], in_place: bool = False) -> None:
        """A file that is known to be sound and to stay so can be used `in_place`, unread. Its
        program's graphs are then a function that gives them."""
        data, self.pages, of_storages = _mapping_of(file) if in_place else _copy_of(file)
        self.size = int.from_bytes(data[:_LENGTH_BYTES], "little")
        if self.size > LARGEST_HEADER:
            raise ValueError(f"its header is over the limit of {LARGEST_HEADER} bytes")
        start = _LENGTH_BYTES + self.size
        if start > len(data):
            raise ValueError("it is truncated")
        header = _parse(data[_LENGTH_BYTES:start])
        metadata = header.pop("__metadata__", None) or {}
        if _VERSION_KEY not in metadata:
            raise ValueError("it is a safetensors file that holds weights but no program")
        if (version := metadata[_VERSION_KEY]) not in map(str, range(1, VERSION + 1)):
            raise ValueError(
                f"its format version is {version!s:.16}, and the newest that this lampwork reads "
                f"is {VERSION}; upgrade lampwork"
            )
        self.storages: dict[str, Bytes] = {}
        body, position = memoryview(data)[start:], 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            first, end = entry["data_offsets"]
            if first != position or (entry["dtype"], entry["shape"]) != ("U8", [end - first]):
                raise ValueError("its storages are not bytes that follow one another")
            if not first <= end <= len(body):
                raise ValueError("it is truncated")
            if (start + first) % _LENGTH_BYTES:
                raise ValueError("a storage is not aligned")
            self.storages[name], position = np.frombuffer(body[first:end], np.uint8), end
        if in_place:
            head, _, graphs = metadata[_PROGRAM_KEY].partition(_GRAPHS)
            self.program = _parse(head + "}") | {"graphs": cache(lambda: _parse(graphs[:-1]))}
            return
        actual = _checksum(of_storages, metadata[_PROGRAM_KEY])
        if metadata.get(_CHECKSUM_KEY, actual) != actual:
            raise ValueError("it is damaged: its checksum does not match")
        self.program = _parse(metadata[_PROGRAM_KEY])

    def extra_files(self) -> dict[str, bytes]:
        return {name: b64decode(text) for name, text in self.program.get("extra_files", {}).items()}


def _parse(text: str | bytes | bytearray) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("its header nests too deeply") from None
    except ValueError as error:
        raise ValueError(f"its header is damaged ({error})") from None
