"""Lets another core get ahead with work that mostly runs without the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def beside(work: Callable[[], object]) -> Iterator[None]:
    """Try `work` on another thread meanwhile. It should remember its result, and be called again
    afterwards: that raises any error, and does the work if no thread could be started."""

    def attempt() -> None:
        with suppress(Exception):
            work()

    helper = threading.Thread(target=attempt, name="lampwork-helper")
    with suppress(RuntimeError):
        helper.start()
    try:
        yield
    finally:
        if helper.ident is not None:
            helper.join()
