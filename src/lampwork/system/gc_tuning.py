"""Keeps Python's cycle collector out of the compiler's way."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# New objects between collections. A full one, which comes after some hundred others, takes 0.1 s
# over torch's heap: a quarter of the time to a small program's first result.
_ALLOCATIONS = 200_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """For work that makes many objects that last. Only the outermost use changes the setting."""
    young, *older = gc.get_threshold()
    if not 0 < young < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
