"""Keeps Python's cycle collector out of the compiler's way."""

from __future__ import annotations

import gc
import sys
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


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For importing, whose objects all last. They go straight to the oldest generation, which
    spares the collector two walks over them: a tenth of the time to a first result."""
    with rare_collections():
        modules = len(sys.modules)
        yield
        # Thawing would undo the user's own `gc.freeze`.
        if len(sys.modules) > modules and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
