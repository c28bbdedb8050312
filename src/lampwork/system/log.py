"""The `lampwork` logger. All that it says is at the level INFO."""

from __future__ import annotations

import logging
from functools import cache

LOGGER = logging.getLogger("lampwork")


def is_listening() -> bool:
    return LOGGER.isEnabledFor(logging.INFO)


def note_once(message: str) -> None:
    """For a cause that lasts, and would otherwise be repeated for each entry of a cache."""
    if is_listening():
        _note(message)


@cache
def _note(message: str) -> None:
    LOGGER.info("%s", message)
