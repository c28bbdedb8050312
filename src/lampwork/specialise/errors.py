"""Errors inside a `try`.

An error that is certain is caught while specialising. Native code cannot go on from one that
depends on data. If the handlers only raise, it leaves and Python runs them. Otherwise the
interpreter runs that `try`, round a body that is native by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lampwork.errors import NotNative
from lampwork.ir.loops.program import Statement
from lampwork.ops.builtins.objects import bound_class
from lampwork.ops.symbolic.emission import Failure, Text
from lampwork.ops.symbolic.values import Abstract

Classes = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Catcher:
    """A `try` whose body is being specialised."""

    classes: Sequence[Classes]  # Of each `except`.
    block: list[Statement] | None  # Where an error is certain. None if Python must make the error.
    handler: object = None  # A function and its arguments, if every `except` ends by raising.
    is_intact: Callable[[], bool] | None = None  # Whether the body has left those arguments alone.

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


def follow_marker(catchers: list[Catcher], args: Sequence[Abstract]) -> list[object]:
    """In a graph that has been specialised before, a `try` is a node at each end of its body."""
    if args:
        catchers.append(Catcher(args[0], None, args[1]))
    else:
        catchers.pop()
    return []


def check_uncaught(
    catchers: Sequence[Catcher], error: type[BaseException], certain_in: list[Statement] | None
) -> None:
    """`certain_in` is the block that is sure to raise the error, if there is one."""
    for catcher in reversed(catchers):
        if (handler := catcher.handler_of(error)) is None:
            continue
        if certain_in is not None and certain_in is catcher.block and error is not BaseException:
            raise Caught(catcher, handler)
        if catcher.handler is None or (catcher.is_intact and not catcher.is_intact()):
            raise NotNative(f"a `try` may have to catch its {error.__name__}")
        error = BaseException


def with_handlers(catchers: Sequence[Catcher], failure: Failure) -> Failure:
    """The failure as it is to leave native code, with the handlers that Python then runs."""
    check_uncaught(catchers, failure.error, None)
    error = failure.error
    for catcher in reversed(catchers):
        if catcher.handler_of(error) is not None:
            items = catcher.classes, catcher.handler, failure.error, failure.maker or failure.text
            handled = bound_class("handled", None)(items)
            failure, error = Failure(failure.error, Text("{}", (handled,))), BaseException
    return failure
