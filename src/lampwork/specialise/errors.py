"""Errors inside a `try`.

An error that is certain is caught while specialising. Native code cannot go on from one that
depends on data, so the interpreter runs that `try`, round a body that is native by itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lampwork.errors import NotNative
from lampwork.ir.loops.program import Statement

Classes = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Catcher:
    """A `try` whose body is being specialised."""

    classes: Sequence[Classes]  # Of each `except`.
    block: list[Statement] | None  # Where an error is certain. None if Python must make the error.

    def handler_of(self, error: type[BaseException]) -> int | None:
        """`BaseException` stands for a class that is not known."""
        fits = (error is BaseException or issubclass(error, one) for one in self.classes)
        return next((position for position, fit in enumerate(fits) if fit), None)


class Caught(Exception):
    """Control goes to this `except` of this `try`."""

    def __init__(self, catcher: Catcher, handler: int) -> None:
        self.catcher, self.handler = catcher, handler


@contextmanager
def catching(catchers: list[Catcher], catcher: Catcher) -> Iterator[None]:
    catchers.append(catcher)
    try:
        yield
    finally:
        catchers.pop()


def check_uncaught(
    catchers: Sequence[Catcher], error: type[BaseException], certain_in: list[Statement] | None
) -> None:
    """`certain_in` is the block that is sure to raise the error, if there is one."""
    for catcher in reversed(catchers):
        if (handler := catcher.handler_of(error)) is None:
            continue
        if certain_in is not None and certain_in is catcher.block and error is not BaseException:
            raise Caught(catcher, handler)
        raise NotNative(f"a `try` may have to catch its {error.__name__}")
