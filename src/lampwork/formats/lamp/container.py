"""The safetensors file round a program: its description as metadata, and storages as bytes."""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from mmap import mmap
from typing import Any

import numpy as np

from lampwork.errors import CompileError
from lampwork.formats.tensors import Bytes

VERSION = 1
LARGEST_HEADER = 100_000_000  # As in safetensors.

_VERSION_KEY, _PROGRAM_KEY = "lampwork.version", "lampwork.program"
_LENGTH_BYTES = 8
_ALIGNMENT = 64


def is_safetensors(head: bytes) -> bool:
    return head[4 : _LENGTH_BYTES + 1] == b"\0\0\0\0{"


def pack(
    program: dict[str, Any], storages: Sequence[Bytes], extra_files: Mapping[str, str | bytes]
) -> bytes:
    from safetensors.numpy import save

    extra = {
        name: b64encode(content.encode() if isinstance(content, str) else content).decode()
        for name, content in extra_files.items()
    }
    text = json.dumps(program | {"extra_files": extra}, separators=(",", ":"), allow_nan=False)
    if len(json.dumps(text)) > LARGEST_HEADER:
        raise CompileError(f"cannot save a program of more than {LARGEST_HEADER} bytes")
    padded = {str(n): np.pad(data, (0, -len(data) % _ALIGNMENT)) for n, data in enumerate(storages)}
    return save(padded, {_VERSION_KEY: str(VERSION), _PROGRAM_KEY: text})


class Contents:
    """Storages are slices of `data`, which safetensors' own reader would copy."""

    def __init__(self, data: mmap | bytearray) -> None:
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
        self.program = _parse(metadata[_PROGRAM_KEY])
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

    def extra_files(self) -> dict[str, bytes]:
        return {name: b64decode(text) for name, text in self.program.get("extra_files", {}).items()}


def _parse(text: str | bytes | bytearray) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("its header nests too deeply") from None
    except ValueError as error:
        raise ValueError(f"its header is damaged ({error})") from None
