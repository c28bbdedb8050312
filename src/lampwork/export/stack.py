"""How much stack a call of an exported model can take, from the frames that LLVM lays out."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lampwork.codegen.target import Target
from lampwork.export.library import MENTION, Library
from lampwork.runtime.native.jit import object_code

# For what no frame shows: calls through the context, and those of the C library, whose `snprintf`,
# `malloc` and lazy binding take up to 4 KiB each in glibc.
_UNSEEN_BYTES = 16 << 10
# A return address, a red zone, and the padding that aligns a frame.
_FRAME_OVERHEAD = 256
# Only sorting sizes its frames at run time. This covers all levels of its recursion.
_DYNAMIC_BYTES = 64 << 10
_PAGE_BYTES = 4096

_REPORT = re.compile(rb".*stack frame size \((\d+)\) exceeds limit .* in function '(.*)'\r?\n")
_DYNAMIC_FRAME = re.compile(r"= alloca [^,\n]+, i64 %")


def compile_and_measure(library: Library, target: Target) -> tuple[bytes, int]:
    """The object code, and the most bytes of stack that any of its public functions needs."""
    # LLVM tells a frame's size, spills included, only in a warning that it is over a limit.
    library.annotate('"warn-stack-size"="0"')
    with _reported_frames() as frames:
        code = object_code(library.text(), target)
    texts, depths = library.functions | library.public, dict[str, int]()
    deepest = max(_depth(name, texts, frames, depths) for name in library.public)
    return code, -(-(deepest + _UNSEEN_BYTES) // _PAGE_BYTES) * _PAGE_BYTES


def _depth(
    name: str, texts: Mapping[str, str], frames: Mapping[str, int], depths: dict[str, int]
) -> int:
    """A function is taken to call each one that it names."""
    if name not in depths:
        depths[name] = 0
        callees = texts.keys() & MENTION.findall(texts[name])
        below = max(_depth(callee, texts, frames, depths) for callee in callees)
        dynamic = _DYNAMIC_BYTES if _DYNAMIC_FRAME.search(texts[name]) else 0
        depths[name] = frames.get(name, 0) + _FRAME_OVERHEAD + dynamic + below
    return depths[name]


@contextmanager
def _reported_frames() -> Iterator[dict[str, int]]:
    """Take LLVM's warnings out of the standard error stream, and pass the rest of it on."""
    frames: dict[str, int] = {}
    original = os.dup(2)
    with tempfile.TemporaryFile() as captured, open(original, "wb") as stream:
        os.dup2(captured.fileno(), 2)
        try:
            yield frames
        finally:
            os.dup2(original, 2)
            captured.seek(0)
            for line in captured:
                if report := _REPORT.fullmatch(line):
                    frames[report[2].decode()] = int(report[1])
                else:
                    stream.write(line)
