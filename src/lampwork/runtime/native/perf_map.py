"""Names loaded code for Linux's `perf`, which looks in /tmp/perf-PID.map for what no file holds."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lampwork.system import process
from lampwork.system.log import note_once

# Of 64-bit ELF: where the file's header has its sections, a section's header, and a symbol.
_FILE, _SECTION, _SYMBOL = map(struct.Struct, ("<40xQ12xH", "<4xI16xQQI20x", "<IBxHQQ"))
_SYMBOL_TABLE, _FUNCTION, _GLOBAL = 2, 2, 1

_lines: list[str] = []  # A child of this process has the same code, and needs a map of its own.


class Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int
    offset: int
    size: int


def functions_in(part: bytes) -> Iterator[Symbol]:
    start, count = _FILE.unpack_from(part)
    sections = [*_SECTION.iter_unpack(part[start : start + count * _SECTION.size])]
    for kind, first, length, link in sections:
        if kind == _SYMBOL_TABLE:
            for at, info, *place in _SYMBOL.iter_unpack(part[first : first + length]):
                if info & 0xF == _FUNCTION:
                    at += sections[link][1]
                    yield Symbol(
                        part[at : part.index(0, at)].decode(), info >> 4 == _GLOBAL, *place
                    )


def add(
    parts: Sequence[Sequence[Symbol]], address: Callable[[str], int], labels: Mapping[str, str]
) -> None:
    """The linker gives the addresses only of global functions. The others are found from those."""
    lines = []
    for symbols in parts:
        starts = {x.section: address(x.name) - x.offset for x in symbols if x.is_global}
        for x in symbols:
            label = " ".join(labels.get(x.name.removesuffix(".task"), x.name).split())
            lines.append(f"{starts[x.section] + x.offset:x} {x.size:x} lampwork::{label}\n")
    _lines.extend(lines)
    _append(lines)


def _append(lines: Sequence[str]) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    try:
        with open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "wb") as file:
            file.write("".join(lines).encode(errors="replace"))
    except OSError as error:
        note_once(f"kernels cannot be named for perf: {error}")


process.at_fork(after_in_child=lambda: _append(_lines))
