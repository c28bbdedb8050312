"""Shows on standard error what long work is doing."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_QUIET_SECONDS = 1.0
_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 5.0
_BAR_COLUMNS = 20

# Work inside other work shows nothing of its own.
_is_showing = ContextVar("is_showing", default=False)


def is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # There may be no stream, or a closed one.
        return sys.stderr.isatty()
    return False


@contextmanager
def progress(message: str, in_logs: bool = True) -> Iterator[Callable[[str], None]]:
    """Once the work has taken a second, show its latest message. A terminal gets one line that is
    redrawn. With `in_logs`, any other stream gets a new line every few seconds."""
    messages, finished = [message], threading.Event()
    is_wanted = os.environ.get("LAMPWORK_PROGRESS") != "0" and (in_logs or is_terminal())
    if _is_showing.get() or not is_wanted:
        yield messages.append
        return
    thread = threading.Thread(target=_show, args=(messages, finished), daemon=True)
    token = _is_showing.set(True)
    thread.start()
    try:
        yield messages.append
    finally:
        _is_showing.reset(token)
        finished.set()
        thread.join()


def bar(part: float) -> str:
    filled = round(_BAR_COLUMNS * part)
    return f"[{'#' * filled:-<{_BAR_COLUMNS}}] {part:4.0%}"


def _show(messages: list[str], finished: threading.Event) -> None:
    start, redraws = time.monotonic(), is_terminal()
    if finished.wait(_QUIET_SECONDS if redraws else _LOG_SECONDS):
        return
    import shutil

    while True:
        line = f"[{time.monotonic() - start:.0f} s] {messages[-1]}"
        columns = shutil.get_terminal_size().columns - 1
        sys.stderr.write(f"\r\x1b[K{line[:columns]}" if redraws else f"{line}\n")
        sys.stderr.flush()
        if finished.wait(_TERMINAL_SECONDS if redraws else _LOG_SECONDS):
            sys.stderr.write("\r\x1b[K" * redraws)
            sys.stderr.flush()
            return
