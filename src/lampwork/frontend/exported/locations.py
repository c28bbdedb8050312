"""The user's line, from the stack trace that a node of an FX graph keeps."""

from __future__ import annotations

import re

from lampwork.errors import Source

_FRAME = re.compile(r'^ *File "([^"\n]*)", line (\d{1,9}), in (\S+)\n(.*)', re.MULTILINE)
_IN_TORCH = re.compile(r"-packages[/\\]torch[/\\]")


def source_of(stack_trace: str) -> Source | None:
    """The innermost frame that is not torch's own, if there is one."""
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if not _IN_TORCH.search(frame[0])]
    for file, line, function, text in (outside or frames)[-1:]:
        return Source(file, int(line), function, text)
    return None
