"""What surrounds a long command: a check of its output's path, its progress, and its errors."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lampwork.cli.common import UsageError

_QUIET_SECONDS = 1.0
_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 5.0


def check_writable(file: Path, suffixes: tuple[str, ...]) -> None:
    """Refuse now what would otherwise fail once all the work is done."""
    if file.suffix.lower() not in suffixes:
        raise UsageError(f"the output's name must end in {' or '.join(suffixes)}, unlike {file}")
    real = Path(os.path.realpath(file))
    if not real.parent.is_dir():
        raise UsageError(f"cannot write {file}: there is no folder {real.parent}")
    if real.exists() and not real.is_file():
        raise UsageError(f"cannot write {file}: it is not an ordinary file")
    if not all(os.access(path, os.W_OK) for path in (real.parent, real) if path.exists()):
        raise UsageError(f"cannot write {file}: permission denied")


@contextmanager
def progress(message: str) -> Iterator[Callable[[str], None]]:
    """Once the work has taken a second, show its latest message on standard error."""
    start, messages, finished = time.monotonic(), [message], threading.Event()
    is_terminal = sys.stderr.isatty()

    def show() -> None:
        if finished.wait(_QUIET_SECONDS if is_terminal else _LOG_SECONDS):
            return
        while True:
            line = f"[{time.monotonic() - start:.0f} s] {messages[-1]}"
            columns = shutil.get_terminal_size().columns - 1
            sys.stderr.write(f"\r\x1b[K{line[:columns]}" if is_terminal else f"{line}\n")
            sys.stderr.flush()
            if finished.wait(_TERMINAL_SECONDS if is_terminal else _LOG_SECONDS):
                sys.stderr.write("\r\x1b[K" * is_terminal)
                return

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield messages.append
    finally:
        finished.set()
        thread.join()


@contextmanager
def model_errors() -> Iterator[None]:
    """A model may raise anything, and its text already has the model's own line."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        notes = getattr(error, "__notes__", ())
        raise UsageError("\n".join([f"{type(error).__name__}: {error}", *notes])) from None
