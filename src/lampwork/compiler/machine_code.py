"""Has LLVM compile a program on every core, while Python goes on with other work."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from lampwork.codegen.splitting import split
from lampwork.runtime.native import jit
from lampwork.runtime.native.threads import cpu_allowance


@contextmanager
def compiling(
    text: str, quick: bool = False, glue: Collection[str] = ()
) -> Iterator[Callable[[], jit.ObjectCode]]:
    """Starts what `jit.compile_text` does, and gives a function that finishes it. The functions
    named in `glue` may be compiled as if `quick`."""
    key = jit.cache_key(text, quick, *glue)
    if (code := jit.fetch_code(key)) is not None:
        yield lambda: code
        return
    with ExitStack() as stack:
        work = _Work()
        stack.callback(work.resources.close)
        stack.callback(work.stop)
        for part in split(text, () if quick else glue):
            work.add(part.text, quick or part.is_glue)
        yield lambda: jit.store_code(key, text, work.finish())


class _Work:
    """The thread that waits for it takes a share too, and does it all if there can be no other.
    A pool from `concurrent.futures` would refuse work once the main thread has ended."""

    def __init__(self) -> None:
        self.resources = ExitStack()
        self._emitters: list[jit.Emitter] = []
        self._waiting: deque[jit.Emitter] = deque()
        self._seats = range(1, min(cpu_allowance(), jit.MOST_THREADS))
        self._helpers: dict[int, threading.Thread] = {}  # By seat.

    def add(self, text: str, quick: bool) -> None:
        emitter = self.resources.enter_context(jit.emitter(text, quick))
        self._emitters.append(emitter)
        self._waiting.append(emitter)
        taken = {seat for seat, helper in self._helpers.items() if helper.is_alive()}
        if seat := min(set(self._seats) - taken, default=0):
            helper = threading.Thread(target=self._take_parts, args=(seat,), name="lampwork-llvm")
            with suppress(RuntimeError):
                helper.start()
                self._helpers[seat] = helper

    def _take_parts(self, seat: int) -> None:
        with suppress(IndexError):
            while True:
                self._waiting.popleft().run(seat)

    def finish(self) -> list[bytes]:
        self._take_parts(0)
        self.stop()
        return [emitter.result() for emitter in self._emitters]

    def stop(self) -> None:
        self._waiting.clear()
        for helper in self._helpers.values():
            helper.join()
