"""Makes the errors that a program raises, and puts the user's lines in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from lampwork.errors import CompileError, GuardFailed, Source, located

_CALLERS_SHOWN = 12


class _Located(str):
    """Equal to an error's own message, but shown with the user's lines."""

    source: Source | None

    def __new__(cls, message: str, source: Source | None = None) -> Self:
        text = super().__new__(cls, message)
        text.source = source
        return text

    def __str__(self) -> str:
        return located(self[:], self.source)

    def __repr__(self) -> str:
        """This is what `KeyError` shows."""
        return located(repr(self[:]), self.source)


def made_error(cls: type[BaseException], make: Callable[[], object]) -> BaseException:
    """`make` gives the error, or its message. In a file it may have been left out."""
    try:
        made = make()
    except CompileError:
        made = "(the message needs Python)"
        cls = RuntimeError if cls is BaseException else cls
    return made if isinstance(made, BaseException) else cls(made)


def handler_of(error: BaseException, classes: Sequence[Any]) -> int | None:
    """The position of the `except` that takes it, which is to see it as it was raised."""
    # A refusal of ours is no error of the program's, so only a `finally` may see it.
    is_ours = isinstance(error, CompileError | GuardFailed)
    for position, cls in enumerate(classes):
        if cls is BaseException:
            return position
        if isinstance(error, cls) and not is_ours:
            _remove_location(error)
            return position
    return None


def add_location(error: BaseException, source: Source | None) -> None:
    """Say where it arose, or name one more caller of that place. That goes in its text if it has
    only a text, and in a note if its arguments are data."""
    if source is None:
        return
    args, inner, depth = getattr(error, "_lampwork_location", (error.args, None, 0))
    if depth >= _CALLERS_SHOWN:
        return
    source = inner.called_from(source) if inner else source
    with suppress(AttributeError):  # An exception class may forbid new attributes.
        _remove_location(error)
        error._lampwork_location = (args, source, depth + 1)  # type: ignore[attr-defined]
        is_text = len(args) == 1 and isinstance(args[0], str)
        if is_text or (not args and type(error).__str__ is BaseException.__str__):
            error.args = (_Located("".join(args), source),)
        else:
            error.add_note(source.render())


def _remove_location(error: BaseException) -> None:
    if location := vars(error).pop("_lampwork_location", None):
        error.args, source, _ = location
        with suppress(AttributeError, ValueError):
            error.__notes__.remove(source.render())
