"""`torch.cond` gives zeros as the gradient of what only the side that it did not take reads."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.frontend.python.prelude_control import tied_to
from lampwork.hosts.torch.shapes_only import tracked_tensors_read_by


def tied_to_reads(other_side: Callable[[], object], results: list[object]) -> list[object]:
    tied: list[object] = tied_to(results, tracked_tensors_read_by(other_side))
    return tied
