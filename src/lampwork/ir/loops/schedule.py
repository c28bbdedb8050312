"""How a kernel is run, as opposed to what it computes."""

from __future__ import annotations

from dataclasses import dataclass, field

from lampwork.ir.expr import ONE, Expr, Var
from lampwork.ir.expr.buffers import Load


@dataclass(eq=False, slots=True)
class CpuSchedule:
    """Vectors, threads and prefetching."""

    # The vectorised axes: one of the kernel's at most, and the last of any reduction's own.
    lanes: dict[Var, int] = field(default_factory=dict)
    parallel: int = 0  # How many of the leading axes threads share, as one range of steps.
    # The vector axis rounded down to a multiple of its lanes, for addresses in packed panels.
    tile_start: Var | None = None
    prefetches: list[Load] = field(default_factory=list)  # Of no value, and at any address.
    work: Expr = ONE  # Roughly, operations on single elements.

    def copy(self) -> CpuSchedule:
        lanes, prefetches = dict(self.lanes), list(self.prefetches)
        return CpuSchedule(lanes, self.parallel, self.tile_start, prefetches, self.work)
