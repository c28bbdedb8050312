"""One program tried by one way in, and what came of it."""

import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import NamedTuple

import lampwork as lw
from lampwork.dispatch.executor import observed


class Kind(StrEnum):
    NATIVE = "native"
    FELL_BACK = "fell back"  # The answer was right, and some of it came from torch.
    RAISED = "raised alike"
    NOT_JUDGED = "not judged"  # Eager has no one answer.
    NOT_APPLICABLE = "not applicable"
    REFUSED = "refused"
    WRONG = "wrong"


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""


class NotApplicable(BaseException):
    """Torch's own front end does not take the program, or the way has no such feature.

    It is no `Exception`, so that it is never taken for an error that the program raised.
    """


class Refused(BaseException):
    """lampwork said plainly that it does not take the program or the call."""


def summary(error: BaseException, width: int = 160) -> str:
    return textwrap.shorten(str(error).strip().partition("\n")[0], width) or type(error).__name__


def stop_if_refusal(error: object) -> None:
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
    is_barred = isinstance(error, TypeError) and str(error).startswith("a file may")
    if is_barred or isinstance(error, lw.CompileError | lw.GuardFailed):
        raise Refused(summary(error))


def verdict_of(check: Callable[[], Verdict]) -> Verdict:
    try:
        try:
            return check()
        except Exception as error:
            stop_if_refusal(error)
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{type(error).__name__} in {place.name}: {error}"
            return Verdict(Kind.WRONG, textwrap.shorten(text, 600))
    except NotApplicable as reason:
        return Verdict(Kind.NOT_APPLICABLE, str(reason))
    except Refused as reason:
        return Verdict(Kind.REFUSED, str(reason))


@contextmanager
def noting_fallbacks() -> Iterator[list[str]]:
    """Why the calls made meanwhile were not native. The list is filled when the block ends."""
    reasons: list[str] = []
    token = observed.set(variants := [])
    try:
        yield reasons
    finally:
        observed.reset(token)
    refusals = [variant.refusal for variant in variants if variant.refusal]
    reasons += [f"{why.culprit.kind if why.culprit else 'all'}: {why}" for why in refusals]


def agreed(fallbacks: list[str]) -> Verdict:
    return Verdict(Kind.FELL_BACK, fallbacks[0]) if fallbacks else Verdict(Kind.NATIVE)


# Told whether torch alone is running, so that a crash of the process can be blamed rightly.
blame: ContextVar[Callable[[bool], None]] = ContextVar("blame", default=lambda is_torch: None)


@contextmanager
def torch_alone() -> Iterator[None]:
    blame.get()(True)
    try:
        yield
    finally:
        blame.get()(False)
