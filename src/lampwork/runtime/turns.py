"""Makes calls that change the same object take turns, so that no thread's update is lost.

Eager runs `self.count += 1` in one go. A compiled call reads the attribute first and assigns it
last, and other threads run in between. So it holds a turn at each object that it changes. Calls
that change nothing, or other objects, never come here or never wait.

There is no deadlock among turns, because a call gives up those that it has before it waits for
another. A call may also run the user's Python while it has a turn, and that may wait for anything:
so a turn is taken away from a thread that stands still in Python.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import NamedTuple

from lampwork.runtime.python_code import FILE_NAME
from lampwork.system import process

# The id of a call's thread, and then those of the objects that it has asked for. Each call makes
# one, so it is the cheapest thing that will do.
Turn = list[int]

PATIENCE_SECONDS = 1.0


class _Waiter(NamedTuple):
    key: int
    turn: Turn
    is_served: threading.Event


_holders: dict[int, Turn] = {}  # By the id of the object.
_waiters: list[_Waiter] = []  # First come, first served.
_queueing = threading.RLock()


def take(turn: Turn, owner: object) -> bool:
    """False if it had to wait: the call then has only this turn, and must read everything again."""
    turn.append(key := id(owner))
    holder = _holders.setdefault(key, turn)
    # Another call of the same thread is further up the stack, and cannot be waited for.
    if holder[0] == turn[0]:
        return True
    end(turn)
    turn.append(key)
    _wait(_Waiter(key, turn, threading.Event()))
    return False


def take_late(turn: Turn, *owners: object) -> None:
    """For a call that has read nothing of theirs, and so need not start again."""
    while not all(map(take, repeat(turn), owners)):
        pass


@contextmanager
def holding(owners: Iterable[object]) -> Iterator[None]:
    """For whoever will put these back as they were, which would undo other threads' updates too."""
    turn = [threading.get_ident()]
    try:
        take_late(turn, *owners)
        yield
    finally:
        end(turn)


def end(turn: Turn) -> None:
    while len(turn) > 1:
        if _holders.get(turn[-1]) is turn:
            _holders.pop(turn[-1], None)
        turn.pop()
    if _waiters:
        _serve()


def _serve() -> None:
    """Turns are handed on, since a thread that calls in a loop would otherwise always win."""
    with _queueing:
        for key, turn, is_served in _waiters:
            if _holders.setdefault(key, turn) is turn:
                is_served.set()


def _wait(waiter: _Waiter) -> None:
    try:
        with _queueing:
            _waiters.append(waiter)
        _serve()
        last_seen = None
        while not waiter.is_served.wait(PATIENCE_SECONDS):
            holder = _holders.get(waiter.key)
            frame = sys._current_frames().get(holder[0]) if holder else None
            is_native = frame is not None and frame.f_code.co_filename == FILE_NAME
            seen = id(holder), frame, frame and frame.f_lasti
            if seen == last_seen and not is_native:
                _holders.pop(waiter.key, None)
            last_seen = seen
            _serve()
    finally:
        with _queueing:
            _waiters[:] = [other for other in _waiters if other is not waiter]


def _forget_other_threads() -> None:
    global _queueing
    _queueing = threading.RLock()
    _holders.clear()
    _waiters.clear()


process.at_fork(after_in_child=_forget_other_threads)
